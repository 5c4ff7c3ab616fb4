"""What the supervisor is asked to run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.runtime.hooks import Hooks

MAX_HOSTS = 10_000


@dataclass(frozen=True)
class JobSpec:
    command: tuple[str, ...]  # the script, or `-m` and a module; then the arguments
    run_dir: Path
    slices: int
    workers_per_slice: int | None = None  # None leaves it to the cluster
    devices_per_slice: int | None = None
    environment: Mapping[str, str] = field(default_factory=os.environ.copy)
    checkpoint_dir: str | None = None
    working_dir: str | None = None  # for the workers of hosts that have it
    is_scheduled: bool = False  # a scheduler may have started it in place of one that died, so it waits for the lock
    hooks: Hooks = field(default_factory=Hooks)
    progress_from: str | None = None  # the Orbax directory of a script that knows nothing of us
    progress_timeout: float = NEVER  # how long a script that saves itself may go without a new checkpoint

    @property
    def compile_cache(self) -> Path:
        return self.run_dir / "compile-cache"
