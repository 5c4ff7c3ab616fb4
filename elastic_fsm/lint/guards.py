"""Finds rows that are never taken, whatever the limits and the job's size: false guards and shadowed rows.

A guard only compares, so each of its cases is a set of constraints `x - y <= c`. These can all hold unless they form
a cycle of negative length.
"""

import ast
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from elastic_fsm.lint.catalog import finding
from elastic_fsm.policy.findings import Finding, quote
from elastic_fsm.policy.guards import FLAGS
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.table import Row
from elastic_fsm.policy.vocabulary import Facts, State, Trigger

MAX_CASES = 20_000  # for a whole table; past this, every guard is taken to be able to hold
MAX_EARLIER_ROWS = 50

_Bound = tuple[str, str, int]  # (x, y, c) stands for x - y <= c
_Formula = Any  # a _Bound, or ("all" | "any", formulas)

# What the machine guarantees of the variables: always, and in each state.
_ALWAYS = " and ".join(
    [
        *(f"0 <= {name}" for name in Facts._fields),
        *(f"{name} <= 1" for name in sorted(FLAGS)),
        "1 <= min_slices <= max_slices <= total_slices >= healthy_slices >= usable_slices <= max_slices",
        "active_slices <= max_slices >= lost_slices and unexplained_retries <= retries <= total_retries",
    ]
)
_IN_STATE = {
    State.WAITING_FOR_SLICES: "not saving and not noticed and not finished and active_slices == 0",
    State.RESUMING: "not saving and not finished and active_slices > 0",
    State.RUNNING: "not saving and active_slices > 0",
}
_OPPOSITES: dict[type, type[ast.cmpop]] = {
    ast.Lt: ast.GtE,
    ast.LtE: ast.Gt,
    ast.Gt: ast.LtE,
    ast.GtE: ast.Lt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}


def check(policy: Policy) -> Iterator[Finding]:
    search = _Search()
    earlier: dict[tuple[State, Trigger], list[Row]] = {}
    for row in policy.transitions:
        cases = [
            (source, earlier.setdefault((source, trigger), [])) for source in row.sources for trigger in row.triggers
        ]
        if row.guard and not any(search.can_be_taken(row, source, []) for source in row.sources):
            message = f"{quote(row.guard.text)} never holds in {' or '.join(row.sources)}; mend it, or remove the row"
            yield finding("false-guard", row.position, message)
        elif not any(search.can_be_taken(row, source, rows) for source, rows in cases):
            first = next(other for _, rows in cases for other in rows if search.overlaps(row, other))
            advice = "move this row up" if first.position.file == row.position.file else "replace this row by its name"
            message = (
                f"this row is never taken, as earlier ones such as {first} take all its cases; guard those, or {advice}"
            )
            yield finding("shadowed-row", row.position, message)
        for _, rows in cases:
            if len(rows) < MAX_EARLIER_ROWS:
                rows.append(row)


class _Search:
    """A small satisfiability solver for guards. One table's questions share a budget of `MAX_CASES`."""

    def __init__(self) -> None:
        self._cases = 0

    def can_be_taken(self, row: Row, source: State, earlier: Sequence[Row]) -> bool:
        """Whether the row's guard can hold in `source` while the guards of all `earlier` rows fail."""
        known = [_formula(_ALWAYS, True), _formula(_IN_STATE.get(source, "true"), True), _guard(row, True)]
        if row.triggers == (Trigger.WRITE_FAILED,):
            known.append(_formula("failed_writes > 0", True))
        return self._can_hold([*known, *(_guard(other, False) for other in earlier)], [])

    def overlaps(self, row: Row, other: Row) -> bool:
        return self._can_hold([_formula(_ALWAYS, True), _guard(row, True), _guard(other, True)], [])

    def _can_hold(self, formulas: Sequence[_Formula], bounds: Sequence[_Bound]) -> bool:
        stack = [(list(formulas), list(bounds))]
        while stack and self._cases < MAX_CASES:
            self._cases += 1
            waiting, known = stack.pop()
            choices = []
            while waiting:
                match waiting.pop():
                    case ("all", parts):
                        waiting += parts
                    case ("any", _) as choice:
                        choices.append(choice)
                    case bound:
                        known.append(bound)
            if _consistent(known):
                if not choices:
                    return True
                (_, parts), *rest = sorted(choices, key=lambda choice: len(choice[1]))
                stack += [([part, *rest], list(known)) for part in parts]
        return bool(stack)


def _consistent(bounds: Sequence[_Bound]) -> bool:
    """Whether the bounds can all hold. Bellman-Ford converges unless they form a negative cycle."""
    values = {name: 0 for x, y, _ in bounds for name in (x, y)}
    for _ in range(len(values) + 1):
        broken = False
        for x, y, most in bounds:
            if values[x] - values[y] > most:
                values[x], broken = values[y] + most, True
        if not broken:
            return True
    return False


def _guard(row: Row, holds: bool) -> _Formula:
    return _formula(row.guard.text if row.guard else "true", holds)


@functools.lru_cache(maxsize=256)
def _formula(text: str, holds: bool) -> _Formula:
    return _translate(ast.parse(text, mode="eval").body, holds)


def _translate(node: ast.expr, holds: bool) -> _Formula:
    """The formula for a guard being true, or with `holds` False for its being false."""
    match node:
        case ast.BoolOp(op=op, values=values):
            return "all" if isinstance(op, ast.And) == holds else "any", [_translate(value, holds) for value in values]
        case ast.UnaryOp(operand=operand):
            return _translate(operand, not holds)
        case ast.Compare(left=left, ops=ops, comparators=others):
            links = zip(itertools.pairwise([left, *others]), map(type, ops), strict=True)
            parts = [_compare(a, op if holds else _OPPOSITES[op], b) for (a, b), op in links]
            return "all" if holds else "any", parts
    return _compare(node, ast.Gt if holds else ast.LtE, ast.Constant(0))


def _compare(left: ast.expr, op: type[ast.cmpop], right: ast.expr) -> _Formula:
    if op in (ast.Gt, ast.GtE):
        return _compare(right, ast.Lt if op is ast.Gt else ast.LtE, left)
    if op in (ast.Eq, ast.NotEq):
        join, half = ("all", ast.LtE) if op is ast.Eq else ("any", ast.Lt)
        return join, [_compare(left, half, right), _compare(right, half, left)]
    (x, x_offset), (y, y_offset) = _term(left), _term(right)
    return x, y, y_offset - x_offset - (op is ast.Lt)


def _term(node: Any) -> tuple[str, int]:
    """A variable and an offset. A constant is an offset from the variable `0`."""
    if hasattr(node, "value"):
        return "0", node.value
    return ("0", node.id == "true") if node.id in ("true", "false") else (node.id, 0)
