"""All that the machine knows, as immutable values."""

from dataclasses import dataclass, field

from elastic_fsm.machine.roster import Roster
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Facts, Outcome, State, Trigger


@dataclass(frozen=True)
class Budget:
    """The part of the state that outlives a process."""

    first_start: float = 0.0
    attempt: int = 0
    retries: int = 0
    unexplained_retries: int = 0
    total_retries: int = 0
    best_step: int = 0
    stored_step: int = 0


@dataclass(frozen=True)
class Deadline:
    time: float = NEVER
    setting: str = ""

    def __lt__(self, other: "Deadline") -> bool:
        return self.time < other.time


@dataclass(frozen=True)
class Decision:
    """A row that was taken. `row` is None where the table had no answer, which fails the run."""

    trigger: Trigger
    source: State
    to: State
    row: Row | None
    outcome: Outcome | None
    limits: tuple[str, ...]  # the settings that had run out


@dataclass(frozen=True)
class MachineState:
    phase: State = State.WAITING_FOR_SLICES
    since: float = 0.0
    budget: Budget = field(default_factory=Budget)

    total_slices: int = 0
    roster: Roster = field(default_factory=Roster)
    ruled_out: frozenset[int] = frozenset()

    live: bool = False  # an attempt is under way, and its results count
    active: tuple[int, ...] = ()  # the slices of the newest attempt
    lost: frozenset[int] = frozenset()
    progressed: bool = False
    finished: bool = False

    backoff_until: float = 0.0
    timeout: Deadline = field(default_factory=Deadline)
    job_end: float = NEVER
    job_end_seen: bool = False  # in this phase; a table that lets it pass is asked again in the next
    signal: str | None = None
    leave_by: float = NEVER

    ending: Decision | None = None
    closed: bool = False

    @property
    def job_deadline(self) -> float:
        return NEVER if self.job_end_seen or self.ending else self.job_end

    @property
    def next_deadline(self) -> float:
        """When the machine wants a `Tick`."""
        return NEVER if self.closed else min(self.timeout.time, self.job_deadline)

    @property
    def noticed(self) -> bool:
        return self.live and any(index in self.active for index, _ in self.roster.notices)


def facts(policy: Policy, state: MachineState, now: float) -> Facts:
    """What the guards see."""
    fewest, most = policy.bounds(state.total_slices)
    ceiling = min(most, len(state.roster.healthy))
    sizes = range(ceiling, 0, -1) if policy.slices.sizes is None else reversed(policy.slices.sizes)
    return Facts(
        retries=state.budget.retries,
        max_retries=policy.retries.max,
        total_retries=state.budget.total_retries,
        max_total_retries=policy.retries.total,
        unexplained_retries=state.budget.unexplained_retries,
        max_unexplained_retries=policy.retries.unexplained,
        healthy_slices=len(state.roster.healthy),
        usable_slices=next((size for size in sizes if size <= ceiling and size not in state.ruled_out), 0),
        active_slices=len(state.active) if state.live else 0,
        lost_slices=len(state.lost),
        min_slices=fewest,
        max_slices=most,
        total_slices=state.total_slices,
        backing_off=now < state.backoff_until,
        progressed=state.progressed,
        noticed=state.noticed,
        saving=state.live and state.phase is State.DRAINING,
        finished=state.finished,
        leaving=state.signal is not None,
    )
