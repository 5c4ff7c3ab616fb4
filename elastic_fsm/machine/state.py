"""All that the machine knows, as immutable values."""

from dataclasses import field

from elastic_fsm.machine.roster import Roster
from elastic_fsm.machine.values import value
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Facts, Outcome, State, Trigger


@value
class Budget:
    """The part of the state that outlives a process."""

    first_start: float = 0.0
    attempt: int = 0
    retries: int = 0
    unexplained_retries: int = 0
    total_retries: int = 0
    best_step: int = 0
    stored_step: int = 0


@value
class Deadline:
    time: float = NEVER
    setting: str = ""

    def __lt__(self, other: "Deadline") -> bool:
        return self.time < other.time


@value
class Decision:
    """A row that was taken. `row` is None where the table had no answer, which fails the run."""

    trigger: Trigger
    source: State
    to: State
    row: Row | None
    outcome: Outcome | None
    limits: tuple[str, ...]  # of an ending: the settings that had run out


@value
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
    retry_refused: bool = False  # by the caller, in the newest clean-up

    failed_writes: int = 0  # of checkpoints, in a row
    write_again_at: float = NEVER
    data_end: int | None = None  # the step at which the data runs out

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
        if self.closed:
            return NEVER
        if self.job_end == NEVER == self.write_again_at:  # the common case, kept quick for replays
            return self.timeout.time
        return min(self.timeout.time, self.job_deadline, NEVER if self.ending else self.write_again_at)

    @property
    def noticed(self) -> bool:
        notices = self.roster.notices
        return bool(notices) and self.live and any(index in self.active for index, _ in notices)


def facts(policy: Policy, state: MachineState, now: float) -> Facts:
    """What the guards see."""
    budget, retries, live, total = state.budget, policy.retries, state.live, state.total_slices
    fewest, most = policy.bounds(total)
    healthy = len(state.roster.healthy)
    usable = healthy if healthy < most else most
    if state.ruled_out or policy.slices.sizes:
        sizes = reversed(policy.slices.sizes or range(usable + 1))
        usable = next((size for size in sizes if size <= usable and size not in state.ruled_out), 0)
    return Facts(
        budget.retries,
        retries.max,
        budget.total_retries,
        retries.total,
        budget.unexplained_retries,
        retries.unexplained,
        healthy,
        usable,
        len(state.active) if live else 0,
        len(state.lost),
        fewest,
        most,
        total,
        now < state.backoff_until,
        state.progressed,
        state.noticed,
        live and state.phase is State.DRAINING,
        state.finished,
        state.signal is not None,
        state.retry_refused,
        state.failed_writes,
    )
