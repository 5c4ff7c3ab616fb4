"""A copy of a policy whose counts are the smallest that keep their order, small enough to explore."""

import ast
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from elastic_fsm.policy.guards import compile_guard
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.table import Row


@dataclass(frozen=True)
class Model:
    policy: Policy
    total_slices: int
    backs_off: bool  # whether the real policy ever does

    def __str__(self) -> str:
        retries, (fewest, most) = self.policy.retries, self.policy.bounds(self.total_slices)
        limits = {"max": retries.max, "unexplained": retries.unexplained, "total": retries.total}
        shown = ", ".join(f"retries.{name} {'never' if value == NEVER else value}" for name, value in limits.items())
        return f"{shown}, slices.min {fewest}, slices.max {most}, of {self.total_slices} slices"


def shrink(policy: Policy) -> Model:
    retries, slices = policy.retries, policy.slices
    limits = {"max": retries.max, "unexplained": retries.unexplained, "total": retries.total}
    retry_ranks = _ranks(limits.values(), policy, of_slices=False)
    slice_ranks = _ranks([1, slices.min.count, slices.max.count], policy, of_slices=True)
    top = max(slice_ranks.values())
    # A share of the job lies above every count, as it does in a large job.
    is_share = not slices.min.count and slices.min.share < 1
    most = slice_ranks[slices.max.count] or top + 1 + is_share
    fewest = slice_ranks[slices.min.count] or (most if slices.max.count else most - is_share)
    total = most if slices.max.share == 1 else max(most, top) + 1
    changes = {
        "retries": {name: retry_ranks.get(value, "never") for name, value in limits.items()},
        "slices": {"min": fewest, "max": most, "sizes": "any", "stable_for": "0s"},
        "preemption": {"grace": "1d"},
    }
    rows = tuple(_with_ranks(row, retry_ranks, slice_ranks) for row in policy.transitions)
    backs_off = retries.backoff.initial > 0 and retries.backoff.max > 0 and min(retries.max, retries.total) > 1
    return Model(replace(override(policy, changes, "the model"), transitions=rows), total, backs_off)


class _Number(NamedTuple):
    """One that a guard compares a variable with."""

    node: ast.Constant
    value: int
    of_slices: bool
    is_told_from_next: bool  # as by `x > 3`, and not by `x >= 3`


def _ranks(limits: Iterable[float], policy: Policy, of_slices: bool) -> dict[float, int]:
    """Where a guard can tell the values between two numbers from both, one of those values is kept too."""
    trees = (ast.parse(row.guard.text) for row in policy.transitions if row.guard)
    numbers = [number for tree in trees for number in _numbers(tree) if number.of_slices == of_slices]
    before_a_gap = {number.value for number in numbers if number.is_told_from_next}
    ranks: dict[float, int] = {0: 0}
    previous: float = 0
    for value in sorted({*limits, *(number.value for number in numbers)} - {0, NEVER}):
        ranks[value], previous = ranks[previous] + 1 + (previous in before_a_gap and value > previous + 1), value
    return ranks


def _numbers(tree: ast.AST) -> Iterator[_Number]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            for (left, right), op in zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True):
                for name, number, lumping in ((left, right, ast.Lt | ast.GtE), (right, left, ast.Gt | ast.LtE)):
                    if (
                        isinstance(name, ast.Name)
                        and isinstance(number, ast.Constant)
                        and isinstance(number.value, int)
                    ):
                        yield _Number(number, number.value, name.id.endswith("_slices"), not isinstance(op, lumping))


def _with_ranks(row: Row, retry_ranks: dict[float, int], slice_ranks: dict[float, int]) -> Row:
    if not row.guard:
        return row
    tree = ast.parse(row.guard.text)
    numbers = [number for number in _numbers(tree) if number.value]
    for number in numbers:
        number.node.value = (slice_ranks if number.of_slices else retry_ranks)[number.value]
    return replace(row, guard=compile_guard(ast.unparse(tree), max_length=NEVER)) if numbers else row
