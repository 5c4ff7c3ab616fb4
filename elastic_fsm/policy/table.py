"""The transition table: its rows, what makes one impossible, and how a child edits its parent's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic_fsm.policy.document import Document, KeyPath, listed
from elastic_fsm.policy.findings import Position, quote, suggest
from elastic_fsm.policy.guards import Guard, GuardError, compile_guard
from elastic_fsm.policy.vocabulary import LOSSES, Effect, ErrorKind, Outcome, State, Trigger

_LIVE_STATES = tuple(state for state in State if state is not State.FAILED)
_WAYS_TO_DRAIN = frozenset({Effect.ABORT, Effect.SNAPSHOT, Effect.CHECKPOINT})
# After these the attempt has no state left to save; after the next, it has nothing left to do.
_WRECKS = frozenset({Trigger.MISFIT, Trigger.DATA_ENDED, *(Trigger(kind) for kind in ErrorKind)})
_STANDSTILLS = _WRECKS | {Trigger.RESUMED, Trigger.FINISHED, Trigger.DRAINED, Trigger.STRANDED}


@dataclass(frozen=True)
class Row:
    name: str | None
    sources: tuple[State, ...]
    triggers: tuple[Trigger, ...]
    guard: Guard | None
    to: State | None
    effects: frozenset[Effect]
    outcome: Outcome | None
    position: Position = field(compare=False)

    def __str__(self) -> str:
        return f"row {self.name!r} at {self.position}" if self.name else f"the row at {self.position}"


def read_table(document: Document, inherited: Sequence[Row]) -> list[Row]:
    """New rows come before the inherited ones; a row with an inherited name takes that row's place."""
    inherited_names = [row.name for row in inherited if row.name]
    added: list[Row] = []
    replaced: dict[str | None, Row | None] = {}
    lines: dict[str, int] = {}
    for index, entry in enumerate(document.data.get("transitions") or ()):
        if entry is None:
            continue
        path, name = ("transitions", index), entry.get("name")
        if name in lines:
            document.report(
                (*path, "name"), f"line {lines[name]} already has a row {quote(name)}; rename one", "duplicate-key"
            )
        elif name:
            lines[name] = document.position(path).line
        if "remove" in entry:
            _check_removal(document, path, entry, inherited_names)
            row = None
        else:
            row = _read_row(document, path, entry)
        if name in inherited_names:
            replaced[name] = row
        elif row:
            added.append(row)
    return added + [kept for row in inherited if (kept := replaced.get(row.name, row))]


def _check_removal(document: Document, path: KeyPath, entry: dict[str, Any], names: list[str]) -> None:
    if entry.keys() != {"name", "remove"}:
        document.report(path, "to remove a row, write only `{name: ITS-NAME, remove: true}`", "impossible-row")
    elif entry["name"] not in names:
        advice = suggest(entry["name"], names) if names else "add `extends`"
        document.report((*path, "name"), f"no inherited row is named {quote(entry['name'])}; {advice}", "bad-value")


def _read_row(document: Document, path: KeyPath, entry: dict[str, Any]) -> Row | None:
    missing = [key for key in ("from", "on") if key not in entry]
    for key in missing:
        example = {"from": "RUNNING", "on": "slice_down"}[key]
        document.report(path, f"this row needs `{key}`; add `{key}: {example}`, for example", "missing-key")
    guard = None
    if entry.get("guard") is not None:
        try:
            guard = compile_guard(entry["guard"])
        except GuardError as error:
            for problem in error.problems:
                document.report((*path, "guard"), problem, "bad-guard")
    if missing or any(entry.get(key, "") is None for key in ("from", "on", "to", "do", "outcome")):
        return None
    to = State(entry["to"]) if "to" in entry else None
    row = Row(
        name=entry.get("name"),
        sources=_expand(entry["from"], State, {"any": _LIVE_STATES}),
        triggers=_expand(entry["on"], Trigger, {"loss": LOSSES}),
        guard=guard,
        to=to,
        effects=frozenset(map(Effect, listed(entry.get("do")))),
        outcome=Outcome(entry["outcome"]) if "outcome" in entry else Outcome.FAILED if to is State.FAILED else None,
        position=document.position(path),
    )
    for key, problem in _impossibilities(row):
        document.report((*path, key), problem, "impossible-row")
    return row


def _expand(words: Any, kind: type, groups: dict[str, tuple[Any, ...]]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(member for word in listed(words) for member in groups.get(word) or [kind(word)]))


def _impossibilities(row: Row) -> Iterator[tuple[str, str]]:
    """What no runtime could carry out, each with the key to point at."""
    ways = row.effects & _WAYS_TO_DRAIN
    if row.outcome:
        home = State.FAILED if row.outcome is Outcome.FAILED else State.DRAINING
        if row.to is not home:
            yield "outcome", f"a run with the outcome {row.outcome} ends in {home}; write `to: {home}`"
        if ways - {Effect.SNAPSHOT}:
            yield (
                "do",
                "every ending stops the attempt and writes the newest snapshot; write `do: snapshot` or no `do`",
            )
    elif row.to is State.DRAINING and len(ways) != 1:
        yield "do", "a row to DRAINING does exactly one of abort, snapshot and checkpoint; write one in `do`"
    elif row.to is not State.DRAINING and ways:
        yield "do", f"`{min(ways)}` leaves the attempt; write `to: DRAINING`"
    elif ways - {Effect.ABORT} and (wrecks := _WRECKS.intersection(row.triggers)):
        yield "do", f"after {min(wrecks)} there is no state left to save; write `abort` instead"
    elif row.to is None and (standstills := _STANDSTILLS.intersection(row.triggers)):
        yield "on", f"after {min(standstills)} the run would stand still for ever; add a `to`"
    if row.to is State.RUNNING and (row.sources, row.triggers) != ((State.RESUMING,), (Trigger.RESUMED,)):
        yield "to", "only a restored state can run; write `from: RESUMING` and `on: resumed`, or another `to`"
