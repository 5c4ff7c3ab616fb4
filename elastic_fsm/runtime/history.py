"""What a launch learns from the journal of the launches before it, and how it opens the run directory."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from elastic_fsm.machine import events
from elastic_fsm.machine.control import ControlState
from elastic_fsm.machine.numerics import NumericsState
from elastic_fsm.machine.state import Budget
from elastic_fsm.machine.stragglers import SpeedState
from elastic_fsm.policy.vocabulary import Outcome, State
from elastic_fsm.runtime.journal import FILE_NAME, Entry, Journal, JournalReader
from elastic_fsm.runtime.lock import LOCK_WAIT_SECONDS, is_locked, lock_run_dir

_SAVES_REMEMBERED = 1000  # among which to find the good one
_EXIT_SECONDS = 30.0


@dataclass(frozen=True)
class History:
    """What the journal says about earlier launches in this run directory. The defaults describe a new run."""

    budget: Budget | None = None
    outcome: Outcome | None = None
    mid_attempt: bool = False  # the process died while an attempt was running
    step: int = 0  # the last step recorded, saved or not
    saved_at: int | None = 0  # the step at which the last attempt stopped and saved, if it did
    data_end: int | None = None  # where the data ran out, if the last launch left the replay up to there to this one
    inherited_step: int | None = None  # the step at which the run's first attempt began, once one has
    checkpoint_dir: str | None = None  # of the last launch that began an attempt, so not a mistyped one
    newest_save: tuple[int, int] = (0, 0)  # the attempt and the step of the last save that was committed or restored
    launch_has_attempt: bool = False  # the last launch has begun an attempt
    numerics: NumericsState | None = None
    speed: SpeedState | None = None
    control: ControlState | None = None
    discarded: tuple[int, int] = (0, 0)  # the saves of this attempt and earlier ones, after this step, are in doubt

    @property
    def stored_step(self) -> int:
        """The step of the newest checkpoint that the journal records, or 0."""
        return self.budget.stored_step if self.budget else 0

    @property
    def was_cut_short(self) -> bool:
        """Whether the last launch died, and did not end."""
        return self.budget is not None and self.outcome is None

    def may_continue_from(self, attempt: int, step: int) -> bool:
        """Whether a snapshot is still of this run's present course: the run has not passed it, or gone back past it."""
        newest_attempt, newest_step = self.newest_save
        if attempt <= self.discarded[0] and step > self.discarded[1]:
            return False
        return attempt >= newest_attempt and step >= max(newest_step, self.stored_step, 1)

    def started(self, total_slices: int, work_left: bool, supervised: bool = False) -> events.Started:
        """The first event of the next launch."""
        return events.Started(
            total_slices=total_slices,
            budget=self.budget,
            outcome=self.outcome,
            mid_attempt=self.mid_attempt,
            work_left=work_left,
            supervised=supervised,
            data_end=self.data_end,
            numerics=self.numerics,
            speed=self.speed,
            control=self.control,
        )


@contextlib.contextmanager
def open_run_dir(
    run_dir: Path, checkpoint_dir: str | None = None, waits_for_lock: bool = False
) -> Iterator[tuple[History, Journal]]:
    """Locks the run directory for the length of the block. Yields its history, and its journal open for appending."""
    with lock_run_dir(run_dir, LOCK_WAIT_SECONDS if waits_for_lock else seconds_to_wait_for_exit(run_dir)):
        history = read_history(run_dir / FILE_NAME)
        with contextlib.closing(Journal(run_dir / FILE_NAME, checkpoint_dir)) as journal_writer:
            yield history, journal_writer


def seconds_to_wait_for_exit(run_dir: Path) -> float:
    """A run that has ended still holds its lock while its hooks and agents finish. A live one is not waited for."""
    return _EXIT_SECONDS if is_locked(run_dir) and read_history(run_dir / FILE_NAME).outcome else 0


def read_history(path: Path) -> History:
    """Reads the whole journal. If there is none, returns the history of a new run."""
    return history_of(JournalReader(path))


def history_of(entries: Iterable[Entry]) -> History:
    history = History()
    launched_with = None
    recent_saves = collections.deque[tuple[int, int]](maxlen=_SAVES_REMEMBERED)
    for entry in entries:
        saved_at = None if entry.state is State.RUNNING else history.saved_at
        saved_at = entry.step if isinstance(entry.input, events.Drained) and entry.input.saved else saved_at
        data_end, inherited_step, checkpoint_dir = history.data_end, history.inherited_step, history.checkpoint_dir
        if isinstance(entry.input, events.DataEnded):
            data_end = entry.input.step
        elif isinstance(entry.input, events.Started):
            data_end = entry.input.data_end
            launched_with = entry.line.get("checkpoint_dir")
        elif isinstance(entry.input, events.Resumed):
            checkpoint_dir = launched_with
            inherited_step = entry.input.step if inherited_step is None else inherited_step
        newest_save, discarded = _newest_save(history.newest_save, entry.input), history.discarded
        if isinstance(entry.input, events.Committed):
            recent_saves.append(newest_save)
        if entry.numerics and entry.numerics.must_discard:
            good_step = entry.numerics.good_step or 0
            attempt = entry.input.attempt if isinstance(entry.input, events.NumbersBad) else discarded[0]
            discarded = attempt, good_step
            newest_save = max((save for save in recent_saves if save[1] == good_step), default=discarded)
        history = History(
            budget=entry.budget,
            outcome=entry.outcome,
            mid_attempt=bool(entry.slices),
            step=entry.step,
            saved_at=saved_at,
            data_end=data_end,
            inherited_step=inherited_step,
            checkpoint_dir=checkpoint_dir,
            launch_has_attempt=bool(entry.slices)
            or (history.launch_has_attempt and not isinstance(entry.input, events.Started)),
            newest_save=newest_save,
            numerics=entry.numerics,
            speed=entry.speed,
            control=entry.control,
            discarded=discarded,
        )
    # After any other ending, the user may have added data.
    return history if history.outcome is Outcome.RESTART else dataclasses.replace(history, data_end=None)


def _newest_save(earlier: tuple[int, int], event: events.Event) -> tuple[int, int]:
    if isinstance(event, events.Resumed) and event.step >= earlier[1]:
        return earlier[0], event.step  # it goes on from an earlier attempt's save
    return (event.attempt, event.step) if isinstance(event, events.Committed | events.Resumed) else earlier
