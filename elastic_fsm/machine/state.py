"""The machine's state, as immutable values, and the variables that guards read from it."""

from dataclasses import field

from elastic_fsm.machine.availability import SliceAvailability
from elastic_fsm.machine.control import ControlState
from elastic_fsm.machine.frozen_dataclass import value
from elastic_fsm.machine.numerics import NumericsState, Verdict
from elastic_fsm.machine.stragglers import SpeedState, Straggler
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Facts, Outcome, State, Trigger

NO_NUMERICS = NumericsState()
NO_SPEED = SpeedState()
NO_CONTROL = ControlState()
NO_VERDICT = Verdict()


@value
class Budget:
    """The retry counts and the progress of a run. They outlive a process: the journal carries them to the next."""

    first_start: float = 0.0
    attempt: int = 0
    retries: int = 0  # in a row, since the last progress
    unexplained_retries: int = 0
    total_retries: int = 0
    best_step: int = 0  # the highest step ever committed or, under `numerics.watch`, ever checked
    stored_step: int = 0  # the step of the newest checkpoint on disk


@value
class Deadline:
    """When a timeout runs out, and the name of the setting that it comes from."""

    time: float = NEVER
    setting: str = ""

    def __lt__(self, other: "Deadline") -> bool:
        return self.time < other.time


@value
class Decision:
    """The row that was taken for a trigger. `row` is None if the table had none, which fails the run."""

    trigger: Trigger
    source: State
    to: State
    row: Row | None
    outcome: Outcome | None
    limits: tuple[str, ...]  # if the run ends: the names of the settings that had run out


@value
class MachineState:
    """Everything that the machine knows between two events."""

    phase: State = State.WAITING_FOR_SLICES
    since: float = 0.0  # when this phase began
    budget: Budget = field(default_factory=Budget)

    total_slices: int = 0
    availability: SliceAvailability = field(default_factory=SliceAvailability)
    ruled_out: frozenset[int] = frozenset()  # numbers of slices over which the training state cannot be divided

    live: bool = False  # an attempt is under way, and its results count
    active: tuple[int, ...] = ()  # the slices of the newest attempt
    lost: frozenset[int] = frozenset()  # those of `active` that a probe found down
    progressed: bool = False  # the newest attempt has committed a new best step
    finished: bool = False  # the attempt has done the last step
    retry_refused: bool = False  # the caller's own retry policy said no, in the newest clean-up

    failed_writes: int = 0  # checkpoint writes that have failed since the last one that worked
    write_again_at: float = NEVER
    data_end: int | None = None  # the step at which the data runs out

    numerics: NumericsState = NO_NUMERICS
    verdict: Verdict = NO_VERDICT
    is_trial: bool = False  # the newest attempt is one
    speed: SpeedState = NO_SPEED
    straggler: Straggler | None = None  # in the newest attempt, as of its last timing
    eviction_pays: bool = False
    control: ControlState = NO_CONTROL

    backoff_until: float = 0.0
    timeout: Deadline = field(default_factory=Deadline)  # of this phase
    job_end: float = NEVER  # when timeouts.job runs out
    job_end_seen: bool = False  # `job_timeout` was raised in this phase; it is raised again in the next
    signal: str | None = None  # the first signal that told the run to exit
    leave_by: float = NEVER  # when a signalled run must have exited

    ending: Decision | None = None  # the decision that ended the run
    closed: bool = False  # the ending is carried out, or has timed out

    @property
    def slices_in_use(self) -> tuple[int, ...]:
        """The slices of the live attempt. Unlike `active`, it is empty between attempts."""
        return self.active if self.live else ()

    @property
    def job_deadline(self) -> float:
        """When `job_timeout` is next raised."""
        return NEVER if self.job_end_seen or self.ending else self.job_end

    @property
    def next_deadline(self) -> float:
        """When the driver must send the next `Tick`."""
        if self.closed:
            return NEVER
        if self.job_end == NEVER == self.write_again_at:  # the common case, kept quick for replays
            return self.timeout.time
        return min(self.timeout.time, self.job_deadline, NEVER if self.ending else self.write_again_at)

    @property
    def noticed(self) -> bool:
        """Whether a slice of the live attempt is under a preemption notice."""
        notices = self.availability.notices
        return bool(notices) and self.live and any(index in self.active for index, _ in notices)


def wait_deadline(policy: Policy, state: MachineState, now: float) -> Deadline:
    """When `timeouts.wait` runs out. It counts from the end of any backoff."""
    if state.control.suspends_waiting:
        return Deadline()
    return Deadline(max(now, state.backoff_until) + policy.timeouts.wait, "timeouts.wait")


def usable_size(policy: Policy, state: MachineState, healthy: int) -> int:
    """How many of this many healthy slices an attempt would use."""
    most = policy.bounds(state.total_slices)[1]
    usable = healthy if healthy < most else most
    if state.ruled_out or policy.slices.sizes:
        sizes = reversed(policy.slices.sizes or range(usable + 1))
        return next((size for size in sizes if size <= usable and size not in state.ruled_out), 0)
    return usable


def allowed_sizes(policy: Policy, state: MachineState) -> list[int]:
    return [size for size in policy.sizes(state.total_slices) if size not in state.ruled_out]


def facts(policy: Policy, state: MachineState, now: float, interrupts: bool = False) -> Facts:
    """The values of the guard variables in this state. `interrupts` is about the request that is being decided."""
    budget, retries, live, total = state.budget, policy.retries, state.live, state.total_slices
    fewest, most = policy.bounds(total)
    healthy = len(state.availability.healthy)
    usable = usable_size(policy, state, healthy)
    if live and state.is_trial:  # it is small on purpose, and must not grow
        usable = min(usable, len(state.active))
    if state.control.paused:
        usable = len(state.active) if live else 0
    verdict = state.verdict
    return Facts(  # in the order of its fields: keywords take three times as long, at every decision of a replay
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
        state.numerics.rollbacks,
        policy.numerics.max_rollbacks,
        verdict.can_bisect,
        bool(verdict.blamed),
        verdict.skip is not None,
        verdict.can_skip,
        state.eviction_pays,
        interrupts,
    )
