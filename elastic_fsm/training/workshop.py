"""What all the attempts of a run share. A supervised worker has stand-ins for the parts that are protocols."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.driver import Postbox
from elastic_fsm.runtime.health import Health
from elastic_fsm.runtime.listeners import Audience
from elastic_fsm.runtime.meetings import Team
from elastic_fsm.runtime.orders import Orders
from elastic_fsm.runtime.watchdog import Watch
from elastic_fsm.training.fitting import Fitting
from elastic_fsm.training.job import Job
from elastic_fsm.training.snapshot import Snapshot
from elastic_fsm.training.structure import Template
from elastic_fsm.training.topology import Topology


class Keeper(Protocol):
    """`Saves` explains each member."""

    last_checkpoint: Progress

    @property
    def has_disk(self) -> bool: ...
    @property
    def wants_start(self) -> bool: ...
    @property
    def would_wait(self) -> bool: ...
    def load(self, learn_template: Callable[[], Template | None]) -> Snapshot | None: ...
    def holds(self, step: int) -> bool: ...
    def take(self, surveyed: Snapshot) -> None: ...
    def begin_write(self) -> None: ...
    def wait(self) -> None: ...
    def check(self) -> None: ...


class Watcher(Protocol):
    def watch(self, watch: Watch | None) -> None: ...


@dataclass(frozen=True)
class Workshop:
    job: Job
    policy: Policy
    topology: Topology
    fitting: Fitting
    health: Health
    saves: Keeper
    inbox: Postbox
    orders: Orders
    team: Team
    audience: Audience
    watchdog: Watcher
