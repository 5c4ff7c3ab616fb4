"""Reads and writes `journal.jsonl`, the record of a run's events and of the decisions made on them.

A later launch continues from it, with the same retry budgets, and `elastic-fsm report` is computed from it.
"""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from elastic_fsm.machine import events
from elastic_fsm.machine.control import ControlState
from elastic_fsm.machine.numerics import NumericFault, NumericsState
from elastic_fsm.machine.state import NO_CONTROL, NO_NUMERICS, NO_SPEED, Budget, Decision, MachineState
from elastic_fsm.machine.stragglers import SpeedState, Straggler
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.runtime.background import BackgroundWriter
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.journal_checks import is_damaged
from elastic_fsm.runtime.typed_json import from_json, to_json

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
    "same_hosts": frozenset,
    "slices": frozenset,
    **{
        name: functools.partial(from_json, hint)
        for name, hint in {
            "control": ControlState,
            "curves": tuple[events.Curve, ...],
            "fault": NumericFault,
            "numerics": NumericsState,
            "speed": SpeedState,
            "straggler": Straggler,
            **dict.fromkeys(("step_seconds", "slow_for", "seconds_left", "restart_seconds"), float),
        }.items()
    },
}


def describe(event: events.Event, state: MachineState, decision: Decision | None, step: int) -> Line:
    """Builds the journal line for an event. `state` is the state machine's state after that event."""
    fields = event_fields(event)
    line = {"version": VERSION, "time": event.time, "event": decision.trigger if decision else fields["type"]}
    if decision and (decision.outcome or (decision.row and decision.row.to)):
        line |= {"from": decision.source, "to": decision.to}
    line |= {"step": step, "state": state.phase, "slices": state.slices_in_use}
    if decision and decision.row:
        line |= {"row": decision.row.name, "row_at": str(decision.row.position)}
    if state.ending:
        line["outcome"] = state.ending.outcome
    if state.numerics != NO_NUMERICS:
        line["numerics"] = to_json(state.numerics)
    if state.speed != NO_SPEED:
        line["speed"] = to_json(state.speed)
    if state.control != NO_CONTROL:
        line["control"] = to_json(state.control)
    return line | {"budget": vars(state.budget), "input": fields}


def event_fields(event: events.Event) -> dict[str, Any]:
    """Returns the event's type and its fields, except for its time."""
    fields = to_json(event)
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
    numerics: NumericsState | None = None
    speed: SpeedState | None = None
    control: ControlState | None = None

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
        if is_damaged(event):
            raise ValueError("a field of the event is missing or out of range")
        outcome = Outcome(line["outcome"]) if "outcome" in line else None
        kept = {name: _FIELD_TYPES[name](line[name]) for name in ("numerics", "speed", "control") if name in line}
        return cls(number, event, line["step"], State(line["state"]), slices, budget, outcome, line, **kept)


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
