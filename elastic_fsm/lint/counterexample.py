"""Counterexamples: moves that break an invariant. One can be printed, saved as JSON, and replayed from that file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elastic_fsm.lint import invariants
from elastic_fsm.lint.shrink import ShrunkenPolicy
from elastic_fsm.lint.state_space import Edge, StateSpace
from elastic_fsm.policy.findings import quote
from elastic_fsm.policy.loader import policy_from_data, policy_to_data
from elastic_fsm.policy.vocabulary import Outcome

VERSION = 1
MAX_BYTES = 2**21
MAX_SLICES = 1000


class ReplayError(ValueError):
    """A file is not a counterexample that this release can replay."""


@dataclass(frozen=True)
class Counterexample:
    rule: str
    model: ShrunkenPolicy
    edges: Sequence[Edge]
    repeats_from: int | None = None  # the moves from this one on can go round for ever

    def __str__(self) -> str:
        lines = [f"  with {self.model}:"]
        for number, edge in enumerate(self.edges, start=1):
            lines.append(f"  {number:>3}. {edge.move.name}{_consequence(edge)}")
        if self.repeats_from is not None:
            lines.append(f"  and from {self.repeats_from + 1} again, for ever")
        return "\n".join(lines)

    def shows_its_fault(self) -> bool:
        """Whether these moves really break the rule that the counterexample names."""
        if self.rule == "never-completes":
            return [edge.move for edge in self.edges] == [
                edge.move for edge in fault_free_run(StateSpace(self.model))
            ] and not completes(self.edges)
        if self.repeats_from is None:
            return self.rule in dict(invariants.violations(self.model, self.edges[-1]))
        cycle = self.edges[self.repeats_from :]
        return (
            cycle[-1].after == cycle[0].before
            and any(map(invariants.is_more_than_a_poll, cycle))
            and not any(invariants.may_be_in_cycle(self.model, edge) for edge in cycle)
            and invariants.cycle_violation(cycle)[0] == self.rule
        )

    def write(self, path: Path) -> None:
        fields = {
            "version": VERSION,
            "rule": self.rule,
            "moves": [edge.move.name for edge in self.edges],
            "repeats_from": self.repeats_from,
            "total_slices": self.model.total_slices,
            "backs_off": self.model.backs_off,
            "policy": policy_to_data(self.model.policy),
        }
        path.write_text(json.dumps(fields, indent=1))


def replay(path: Path) -> Counterexample:
    """Feeds the file's moves to the machine again. Raises `ReplayError` or `PolicyError`."""
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(MAX_BYTES))
        if fields["version"] != VERSION:
            raise ValueError(f"it has format version {quote(fields['version'])}, and this release reads {VERSION}")
        names, total, start = list(fields["moves"]), fields["total_slices"], fields["repeats_from"]
        if total not in range(1, MAX_SLICES) or not names or start not in (None, *range(len(names))):
            raise ValueError("a number in it is out of range")
        model = ShrunkenPolicy(policy_from_data(fields["policy"], str(path)), int(total), bool(fields["backs_off"]))
        return Counterexample(str(fields["rule"]), model, _follow(StateSpace(model), names), start and int(start))
    except (OSError, LookupError, TypeError, ValueError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ReplayError(f"{path} is not a counterexample that can be replayed: {reason}") from None


def fault_free_run(space: StateSpace) -> list[Edge]:
    """The moves of a run in which nothing goes wrong, until it ends or returns to an earlier state."""
    edges, state, seen = [], space.start, set()
    while not state.ending and state not in seen:
        seen.add(state)
        moves = {move.name: move for move in space.moves(state)}
        edges.append(space.take(state, next(iter(moves.values()))))
        if edges[-1].after == state and "the last step is done" in moves:
            edges[-1] = space.take(state, moves["the last step is done"])
        state = edges[-1].after
    return edges


def completes(edges: Sequence[Edge]) -> bool:
    state = edges[-1].reached
    return bool(state.ending and state.ending.outcome is Outcome.COMPLETED and state.finished)


def _follow(space: StateSpace, names: Sequence[str]) -> list[Edge]:
    """Applies the named moves in order, from the start of a run."""
    edges, state = [], space.start
    for number, name in enumerate(names, start=1):
        if not (move := next((move for move in space.moves(state) if move.name == name), None)):
            raise ValueError(f"move {number}, {quote(name)}, cannot happen in {state.phase}")
        edges.append(space.take(state, move))
        state = edges[-1].after
    return edges


def _consequence(edge: Edge) -> str:
    """Words the decision that a move led to, for its line in a printed counterexample."""
    if not (decision := edge.decision):
        return ""
    if not decision.row:
        return f": no row answers it in {decision.source}"
    change = f"{decision.source} -> {decision.to}" if decision.row.to else f"stays in {decision.source}"
    return f": {change}{f' ({decision.outcome})' if decision.outcome else ''}, by {decision.row}"
