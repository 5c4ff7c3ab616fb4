"""Reads and writes `journal.jsonl`, the record of a run's events and of the decisions made on them.

A later launch continues from it, with the same retry budgets, and `elastic-fsm report` is computed from it.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from elastic_fsm.machine import events
from elastic_fsm.machine.state import Budget, Decision, MachineState
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.runtime.background import BackgroundWriter
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.lock import LOCK_WAIT_SECONDS, lock_run_dir

VERSION = 1
FILE_NAME = "journal.jsonl"
MAX_LINE_BYTES = 16 * 2**20

logger = logging.getLogger("elastic_fsm")

Line = dict[str, Any]

_EVENT_TYPES = {kind.__name__.lower(): kind for kind in events.Event.__subclasses__()}
_FIELD_TYPES: dict[str, Any] = {
    "budget": lambda fields: Budget(**fields),
    "healthy": frozenset,
    "kind": Trigger,
    "outcome": Outcome,
    "phase": State,
    "ruled_out": frozenset,
    "slices": frozenset,
}


def describe(event: events.Event, state: MachineState, decision: Decision | None, step: int) -> Line:
    """Builds the journal line for an event. `state` is the state machine's state after that event."""
    fields = event_fields(event)
    line = {"version": VERSION, "time": event.time, "event": decision.trigger if decision else fields["type"]}
    if decision and (decision.outcome or (decision.row and decision.row.to)):
        line |= {"from": decision.source, "to": decision.to}
    line |= {"step": step, "state": state.phase, "slices": state.active if state.live else ()}
    if decision and decision.row:
        line |= {"row": decision.row.name, "row_at": str(decision.row.position)}
    if state.ending:
        line["outcome"] = state.ending.outcome
    return line | {"budget": vars(state.budget), "input": fields}


def event_fields(event: events.Event) -> dict[str, Any]:
    """Returns the event's type and its fields, except for its time."""
    fields = {name: vars(value) if isinstance(value, Budget) else value for name, value in vars(event).items()}
    del fields["time"]
    return {"type": type(event).__name__.lower(), **fields}


def recorded_event(line: Line) -> events.Event:
    """Rebuilds the event that a line records, so that it can be replayed through the state machine."""
    fields = dict(line["input"])
    kind = _EVENT_TYPES[fields.pop("type")]
    for name in fields.keys() & _FIELD_TYPES.keys():
        fields[name] = None if fields[name] is None else _FIELD_TYPES[name](fields[name])
    return kind(time=line.get("time", 0.0), **fields)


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
        )


@contextlib.contextmanager
def open_run_dir(
    run_dir: Path, checkpoint_dir: str | None = None, waits_for_lock: bool = False
) -> Iterator[tuple[History, "Journal"]]:
    """Locks the run directory for the length of the block. Yields its history, and its journal open for appending."""
    with lock_run_dir(run_dir, LOCK_WAIT_SECONDS if waits_for_lock else 0):
        history = read_history(run_dir / FILE_NAME)
        with contextlib.closing(Journal(run_dir / FILE_NAME, checkpoint_dir)) as journal_writer:
            yield history, journal_writer


def read_history(path: Path) -> History:
    """Reads the whole journal. If there is none, returns the history of a new run."""
    return history_of(JournalReader(path))


def history_of(entries: Iterable["Entry"]) -> History:
    history = History()
    launched_with = None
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
            newest_save=_newest_save(history.newest_save, entry.input),
        )
    # After any other ending, the user may have added data.
    return history if history.outcome is Outcome.RESTART else dataclasses.replace(history, data_end=None)


def _newest_save(earlier: tuple[int, int], event: events.Event) -> tuple[int, int]:
    if isinstance(event, events.Resumed) and event.step >= earlier[1]:
        return earlier[0], event.step  # it goes on from an earlier attempt's save
    return (event.attempt, event.step) if isinstance(event, events.Committed | events.Resumed) else earlier


@dataclass(frozen=True)
class Entry:
    """A parsed journal line, with the fields that every line has."""

    number: int  # the line number, from 1
    input: events.Event
    step: int
    state: State
    slices: tuple[int, ...]
    budget: Budget
    outcome: Outcome | None
    line: Line  # all the fields, unchecked

    @classmethod
    def of(cls, number: int, line: Line) -> "Entry":
        """Parses and checks a line. A damaged one raises `AttributeError`, `KeyError`, `TypeError` or `ValueError`."""
        event = recorded_event(line)
        budget = Budget(**line["budget"])
        slices = tuple(line["slices"])
        first_start, *counts = vars(budget).values()
        counts += [line["step"], *slices, *(vars(event).get(name, 0) for name in ("step", "total_slices"))]
        counts += [index for name in ("healthy", "slices") for index in vars(event).get(name) or ()]
        if not all(type(count) is int and 0 <= count < 2**63 for count in counts):
            raise TypeError("a count is not a whole number")
        seconds = vars(event).get("seconds")
        if not all(0 <= time < 1e11 for time in (first_start, event.time, 0 if seconds is None else seconds)):
            raise ValueError("a time is out of range")
        outcome = Outcome(line["outcome"]) if "outcome" in line else None
        return cls(number, event, line["step"], State(line["state"]), slices, budget, outcome, line)


class JournalReader:
    """Iterates over a journal's entries. Each iteration continues after the last, so it can follow a live run.

    An incomplete last line is left for the next iteration. Any other damaged line is skipped with a warning.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0  # the bytes read so far
        self._number = 0  # the lines read so far

    def __iter__(self) -> Iterator[Entry]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for raw in iter(lambda: file.readline(MAX_LINE_BYTES), b""):
                line = _parse(raw)
                has_newline = raw.endswith(b"\n")
                if line is None and not has_newline and len(raw) < MAX_LINE_BYTES:
                    return
                if line and _has_flipped_version(line, file):
                    line = None
                entry = self._read(line) if raw.strip() and (line or has_newline) else None
                self._offset += len(raw)
                self._number += has_newline
                if entry:
                    yield entry

    def _read(self, line: Line | None) -> Entry | None:
        place = f"{self.path}:{self._number + 1}"
        if line is None:
            logger.warning("%s: skipped a damaged line", place)
        elif line["version"] != VERSION:
            raise ElasticRuntimeError(
                f"{place}: this journal has format version {line['version']!r}, "
                f"and this release reads version {VERSION}; upgrade elastic-fsm"
            )
        else:
            try:
                return Entry.of(self._number + 1, line)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                logger.warning("%s: skipped a damaged line (%r)", place, error)
        return None


def _has_flipped_version(line: Line, file: BinaryIO) -> bool:
    """Whether the version is ours with one bit flipped. A later release would have given the next line the same."""
    if not differs_by_one_bit(line["version"], VERSION):
        return False
    position = file.tell()
    following = _parse(file.readline(MAX_LINE_BYTES))
    file.seek(position)
    return following is None or following["version"] != line["version"]


def differs_by_one_bit(found: object, version: int) -> bool:
    """Whether one flipped bit in a file turns the one-digit `version` into `found`."""
    return type(found) is int and 0 <= found <= 9 and (found ^ version).bit_count() == 1


def _parse(raw: bytes) -> Line | None:
    try:
        line = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and isinstance(line.get("version"), int | float) else None


class Journal:
    """Appends lines to the journal from a thread of its own. A line that cannot be written is dropped."""

    def __init__(self, path: Path, checkpoint_dir: str | None = None) -> None:
        """`checkpoint_dir` is recorded at each launch, for the commands that are given only the run directory."""
        self._path = path
        self._checkpoint_dir = checkpoint_dir
        self._file = path.open("a+b", buffering=0)
        self._failing = False
        self._lines_appended = 0
        self._last_to_sync = 0  # the number of the newest line that is to be synced
        self._repair_last_line()
        self._writer = BackgroundWriter("the journal")

    def append(self, line: Line) -> None:
        """Never blocks, even if the run directory does."""
        if self._checkpoint_dir and "policy" in line:
            line = line | {"checkpoint_dir": self._checkpoint_dir}
        data = json.dumps(line, default=sorted).encode() + b"\n"
        self._lines_appended += 1
        self._writer.submit(functools.partial(self._write, data), len(data))
        if "to" in line or line.get("event") == "stored":
            self._writer.submit(functools.partial(self._sync, self._lines_appended), 0)
            self._last_to_sync = self._lines_appended

    def close(self) -> None:
        self._writer.submit(self._file.close, 0)
        self._writer.close()

    def _write(self, data: bytes) -> None:
        """Writes the whole line, or nothing if that fails. Warns once for each streak of failures."""
        end = self._file.tell()
        try:
            while data:
                data = data[self._file.write(data) :]
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("cannot write to %s (%s); the run goes on, with a gap in its journal", self._path, error)
            self._failing = True
            with contextlib.suppress(OSError):
                self._file.seek(self._file.truncate(end))

    def _sync(self, line_number: int) -> None:
        """GCS FUSE uploads a file only when it is synced. One sync serves all the transitions that wait for it."""
        if line_number >= self._last_to_sync:
            os.fsync(self._file.fileno())

    def _repair_last_line(self) -> None:
        """Makes the file end at a line boundary, so that the next line does not join what a crash left."""
        size = self._file.tell()
        self._file.seek(max(0, size - MAX_LINE_BYTES))
        tail = self._file.readall().rpartition(b"\n")[2]
        # Drop only a line of ours that a crash cut short. Anything else is kept, and gets its newline.
        if b'{"version":'.startswith(tail[:11]) and _parse(tail) is None:
            self._file.seek(self._file.truncate(size - len(tail)))
        else:
            self._file.write(b"\n")
