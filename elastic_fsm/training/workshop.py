"""What all the attempts of a run share."""

from dataclasses import dataclass

from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.driver import Inbox
from elastic_fsm.runtime.listeners import Audience
from elastic_fsm.runtime.orders import Orders
from elastic_fsm.runtime.watchdog import Watchdog
from elastic_fsm.training.fitting import Fitting
from elastic_fsm.training.health import Health
from elastic_fsm.training.job import Job
from elastic_fsm.training.saves import Saves
from elastic_fsm.training.topology import Topology


@dataclass(frozen=True)
class Workshop:
    job: Job
    policy: Policy
    topology: Topology
    fitting: Fitting
    health: Health
    saves: Saves
    inbox: Inbox
    orders: Orders
    audience: Audience
    watchdog: Watchdog
