"""Reads the rows of the transition table, applies a child policy's edits, and refuses rows that cannot work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic_fsm.policy.document import Document, KeyPath, listed
from elastic_fsm.policy.findings import Position, quote, suggest
from elastic_fsm.policy.guards import Guard, GuardError, compile_guard
from elastic_fsm.policy.vocabulary import LOSSES, REQUESTS, VERDICTS, Effect, ErrorKind, Outcome, State, Trigger

_NON_FINAL_STATES = tuple(state for state in State if state is not State.FAILED)
_DRAIN_EFFECTS = frozenset({Effect.ABORT, Effect.SNAPSHOT, Effect.CHECKPOINT})
# After these the attempt's training state is unusable.
_NOTHING_TO_SAVE_AFTER = VERDICTS | {
    Trigger.MISFIT,
    Trigger.DATA_ENDED,
    Trigger.STALE_PROGRAM,
    *(Trigger(kind) for kind in ErrorKind),
}
# After these the attempt sends no further event, so a row that stays in its state would stall the run.
_NEED_A_TARGET = _NOTHING_TO_SAVE_AFTER | {Trigger.RESUMED, Trigger.FINISHED, Trigger.DRAINED, Trigger.STRANDED}
# These effects act on what only certain events report.
_ONLY_AFTER = {
    **dict.fromkeys((Effect.ROLLBACK, Effect.BISECT, Effect.QUARANTINE, Effect.SKIP), VERDICTS),
    Effect.EVICT: frozenset({Trigger.SLOW_SLICE}),
    Effect.READMIT: frozenset({Trigger.STILL_SLOW}),
}


@dataclass(frozen=True)
class Row:
    """One transition. `sources`, `triggers` and `effects` are the file's `from`, `on` and `do`."""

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
    """The table after this document's edits to the inherited one.

    New rows come before the inherited ones. A row with an inherited name replaces or removes that row.
    """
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
    """Reads one row and reports its mistakes. Returns None if too little of it is usable."""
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
        sources=_expand(entry["from"], State, {"any": _NON_FINAL_STATES}),
        triggers=_expand(entry["on"], Trigger, {"loss": LOSSES, "request": REQUESTS}),
        guard=guard,
        to=to,
        effects=frozenset(map(Effect, listed(entry.get("do")))),
        outcome=Outcome(entry["outcome"]) if "outcome" in entry else Outcome.FAILED if to is State.FAILED else None,
        position=document.position(path),
    )
    for key, problem in _row_problems(row):
        document.report((*path, key), problem, "impossible-row")
    return row


def _expand(words: Any, kind: type, groups: dict[str, tuple[Any, ...]]) -> tuple[Any, ...]:
    """The members of the enum `kind` that `words` name, with groups such as `any` spelled out."""
    return tuple(dict.fromkeys(member for word in listed(words) for member in groups.get(word) or [kind(word)]))


def _row_problems(row: Row) -> Iterator[tuple[str, str]]:
    """Each reason why no run could carry out this row, with the key that the finding should point at."""
    drain_effects = row.effects & _DRAIN_EFFECTS
    if row.outcome:
        final_state = State.FAILED if row.outcome is Outcome.FAILED else State.DRAINING
        if row.to is not final_state:
            yield "outcome", f"a run with the outcome {row.outcome} ends in {final_state}; write `to: {final_state}`"
        if drain_effects - {Effect.SNAPSHOT}:
            yield (
                "do",
                "every ending stops the attempt and writes the newest snapshot; write `do: snapshot` or no `do`",
            )
    elif row.to is State.DRAINING and len(drain_effects) != 1:
        yield "do", "a row to DRAINING does exactly one of abort, snapshot and checkpoint; write one in `do`"
    elif row.to is not State.DRAINING and drain_effects:
        yield "do", f"`{min(drain_effects)}` leaves the attempt; write `to: DRAINING`"
    elif drain_effects - {Effect.ABORT} and (triggers := _NOTHING_TO_SAVE_AFTER.intersection(row.triggers)):
        yield "do", f"after {min(triggers)} there is no state left to save; write `abort` instead"
    elif row.to is None and (triggers := _NEED_A_TARGET.intersection(row.triggers)):
        yield "on", f"after {min(triggers)} the run would stand still for ever; add a `to`"
    for effect in sorted(row.effects & _ONLY_AFTER.keys()):
        if not _ONLY_AFTER[effect].issuperset(row.triggers):
            yield "do", f"`{effect}` answers only {' and '.join(sorted(_ONLY_AFTER[effect]))}; change `on` or `do`"
    if Effect.CHARGE in row.effects and not set(REQUESTS).isdisjoint(row.triggers):
        yield "do", "an operator's request is no fault, and spends no retry; leave `charge` out"
    if row.to is State.RUNNING and (row.sources, row.triggers) != ((State.RESUMING,), (Trigger.RESUMED,)):
        yield "to", "only a restored state can run; write `from: RESUMING` and `on: resumed`, or another `to`"
