"""A policy once it is read, merged and checked. Durations are in seconds, and `never` is infinity.

Each section of the file has a class here, with a field for each key. `docs/policies.md` explains the keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from elastic_fsm.policy.error_rules import ErrorRule
from elastic_fsm.policy.findings import Finding, PolicyError, Position
from elastic_fsm.policy.quantities import Interval, SliceCount
from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Trigger


@dataclass(frozen=True)
class Slices:
    min: SliceCount
    max: SliceCount
    sizes: tuple[int, ...] | None
    poll_interval: float
    probe_timeout: float
    lease: float
    stable_for: float


@dataclass(frozen=True)
class Growth:
    """A wait that starts at `initial` and is multiplied by `factor` each time, up to `max`."""

    initial: float
    factor: float
    max: float


@dataclass(frozen=True)
class Backoff(Growth):
    jitter: float
    seed: int


@dataclass(frozen=True)
class Retries:
    max: float
    total: float
    unexplained: float
    backoff: Backoff


@dataclass(frozen=True)
class Timeouts:
    job: float
    first_step: float
    step: float  # under `auto`, the shortest limit that may be learned
    drain: float
    save: float
    wait: float
    resume: float
    kill: float
    learns_step: bool = False  # `step` is `auto`


@dataclass(frozen=True)
class Snapshot:
    every: Interval
    copies: int


@dataclass(frozen=True)
class KeepBest:
    by: str  # a name given to `ctx.log`; empty if no checkpoint is kept for its value
    mode: str  # "min" or "max"
    count: int


@dataclass(frozen=True)
class Checkpoint:
    every: Interval
    keep: float
    keep_every: Interval  # always in steps
    keep_best: KeepBest


@dataclass(frozen=True)
class Preemption:
    grace: float
    signals: tuple[str, ...]


@dataclass(frozen=True)
class Cleanup:
    clear_caches: bool
    delete_live_arrays: bool


@dataclass(frozen=True)
class Quarantine:
    after: float
    duration: float


@dataclass(frozen=True)
class Hold:
    above: float  # a share of all slices
    duration: float


@dataclass(frozen=True)
class Blame:
    errors: tuple[str, ...]  # names of error rules
    hangs: float
    avoid_for: float


@dataclass(frozen=True)
class Healing:
    resume_delay: float
    cooldown: float
    timeout: float
    relapse_window: float
    backoff: Growth
    quarantine: Quarantine
    parallel: float
    hold: Hold
    blame: Blame


@dataclass(frozen=True)
class Spike:
    window: int
    deviations: float
    rise: float  # a share of the median
    in_a_row: int


@dataclass(frozen=True)
class Skip:
    """Each amount is in steps' worth of data."""

    initial: int
    factor: float
    total: float


@dataclass(frozen=True)
class Numerics:
    watch: tuple[str, ...]  # names given to `ctx.log`
    spike: Spike
    compare_replicas: bool
    max_rollbacks: float
    max_trials: int
    quarantine_for: float
    skip: Skip


@dataclass(frozen=True)
class Stragglers:
    slower_by: float
    evict: bool
    avoid_for: float


@dataclass(frozen=True)
class ExitCodes:
    preempted: int
    restart: int


@dataclass(frozen=True)
class Setting:
    """A value as it was written, and where."""

    value: object
    position: Position


@dataclass(frozen=True)
class Policy:
    """How a job recovers: its settings, error rules and transition table. `load_policy` returns one."""

    slices: Slices
    retries: Retries
    timeouts: Timeouts
    snapshot: Snapshot
    checkpoint: Checkpoint
    preemption: Preemption
    cleanup: Cleanup
    healing: Healing
    numerics: Numerics
    stragglers: Stragglers
    exit_codes: ExitCodes
    errors: tuple[ErrorRule, ...]
    transitions: tuple[Row, ...] = field(repr=False)
    position: Position = field(compare=False, repr=False)  # of its own file's table, else of that file
    settings: Mapping[str, Setting] = field(compare=False, repr=False)
    _bounds: dict[int, tuple[int, int]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def file(self) -> str:
        """The path of the policy's file. Messages use `position.label`, which names a bundled policy."""
        return self.position.file

    def cite(self, name: str) -> str:
        """Words a setting for a message, as in `retries.max is 3 at policy.yaml:4:8`."""
        setting = self.settings[name]
        return f"{name} is {setting.value} at {setting.position}"

    def has_row_for(self, trigger: Trigger) -> bool:
        return any(trigger in row.triggers for row in self.transitions)

    def bounds(self, total: int) -> tuple[int, int]:
        """The fewest and the most slices that may step, in a job that has `total`."""
        if total not in self._bounds:
            most = min(total, max(1, self.slices.max.of(total, round_up=False)))
            # "all" and "75%" stand for whatever the job has, so they give way to a maximum; a count does not.
            self._bounds[total] = self.slices.min.count or min(most, self.slices.min.of(total, round_up=True)), most
        return self._bounds[total]

    def sizes(self, total: int) -> list[int]:
        """The numbers of slices that may step. Raises `PolicyError` if there are none."""
        fewest, most = self.bounds(total)
        listed = self.slices.sizes
        sizes = [size for size in range(fewest, most + 1) if listed is None or size in listed]
        if fewest > most:
            name, advice = "slices.min", f"is above the {most} that this job can use; write {most} or fewer"
        elif not sizes:
            name, advice = "slices.sizes", f"has no size from {fewest} to {most}, as this job needs; add one"
        else:
            return sizes
        raise PolicyError([Finding(self.settings[name].position, f"{name} {advice}", "no-size")])
