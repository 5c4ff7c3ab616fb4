"""`journal.jsonl`: every event that changed the machine or timed the work, and what was decided."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_fsm.machine import events
from elastic_fsm.machine.state import Budget, Decision, MachineState
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.lock import lock_run_dir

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
    """The line for an event that led to `state`."""
    fields = event_fields(event)
    line = {"version": VERSION, "time": event.time, "event": decision.trigger if decision else fields["type"]}
    if decision and (decision.outcome or (decision.row and decision.row.to)):
        line |= {"from": decision.source, "to": decision.to}
    line |= {"step": step, "state": state.phase, "slices": state.active if state.live else ()}
    if decision and decision.row:
        line |= {"row": decision.row.name, "row_at": str(decision.row.position)}
    if state.ending:
        line["outcome"] = state.ending.outcome
    return line | {"budget": dataclasses.asdict(state.budget), "input": fields}


def event_fields(event: events.Event) -> dict[str, Any]:
    """All but its time."""
    fields = {name: value for name, value in dataclasses.asdict(event).items() if name != "time"}
    return {"type": type(event).__name__.lower(), **fields}


def recorded_event(line: Line) -> events.Event:
    """The event that a line was written for, ready to feed the machine again."""
    fields = dict(line["input"])
    kind = _EVENT_TYPES[fields.pop("type")]
    for name in fields.keys() & _FIELD_TYPES.keys():
        fields[name] = None if fields[name] is None else _FIELD_TYPES[name](fields[name])
    return kind(time=line.get("time", 0.0), **fields)


@dataclass(frozen=True)
class History:
    """What the last call on a run folder left behind."""

    budget: Budget | None = None
    outcome: Outcome | None = None
    mid_attempt: bool = False
    step: int = 0
    saved_at: int | None = 0  # the step at which the last attempt stopped and saved, if it did

    @property
    def stored_step(self) -> int:
        return self.budget.stored_step if self.budget else 0


@contextlib.contextmanager
def open_run_dir(run_dir: Path) -> Iterator[tuple[History, "Journal"]]:
    """Holds the folder's lock."""
    with lock_run_dir(run_dir):
        history = read_history(run_dir / FILE_NAME)
        with contextlib.closing(Journal(run_dir / FILE_NAME)) as journal_writer:
            yield history, journal_writer


def read_history(path: Path) -> History:
    history = History()
    for entry in JournalReader(path):
        saved_at = None if entry.state is State.RUNNING else history.saved_at
        saved_at = entry.step if isinstance(entry.input, events.Drained) and entry.input.saved else saved_at
        history = History(entry.budget, entry.outcome, bool(entry.slices), entry.step, saved_at)
    return history


@dataclass(frozen=True)
class Entry:
    """A line, as far as it is the same in every journal."""

    number: int
    input: events.Event
    step: int
    state: State
    slices: tuple[int, ...]
    budget: Budget
    outcome: Outcome | None
    line: Line

    @classmethod
    def of(cls, number: int, line: Line) -> "Entry":
        event, budget, slices = recorded_event(line), Budget(**line["budget"]), tuple(line["slices"])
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
    """Each pass goes on where the last one ended. Skips a torn last line, and warns of other damage."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = self._number = 0

    def __iter__(self) -> Iterator[Entry]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for raw in iter(lambda: file.readline(MAX_LINE_BYTES), b""):
                line, whole = _parse(raw), raw.endswith(b"\n")
                if line is None and not whole and len(raw) < MAX_LINE_BYTES:
                    return
                entry = self._read(line) if raw.strip() and (line or whole) else None
                self._offset, self._number = self._offset + len(raw), self._number + whole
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


def _parse(raw: bytes) -> Line | None:
    try:
        line = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and isinstance(line.get("version"), int | float) else None


class Journal:
    """Appends whole lines. A line that cannot be written is no reason to stop training."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("a+b", buffering=0)
        self._failing = False
        self._mend_last_line()

    def append(self, line: Line) -> None:
        data = json.dumps(line, default=sorted).encode() + b"\n"
        end = self._file.tell()
        try:
            while data:
                data = data[self._file.write(data) :]
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("cannot write to %s (%s); the journal will have a gap", self._path, error)
            self._failing = True
            with contextlib.suppress(OSError):
                self._file.seek(self._file.truncate(end))

    def close(self) -> None:
        self._file.close()

    def _mend_last_line(self) -> None:
        size = self._file.tell()
        self._file.seek(max(0, size - MAX_LINE_BYTES))
        tail = self._file.readall().rpartition(b"\n")[2]
        # Only half of one of our own lines is dropped; anything else is kept, on a line of its own.
        if b'{"version":'.startswith(tail[:11]) and _parse(tail) is None:
            self._file.seek(self._file.truncate(size - len(tail)))
        else:
            self._file.write(b"\n")
