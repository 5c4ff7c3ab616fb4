"""Shrinks a policy's limits and slice counts until all of its states can be explored.

Guards only compare, so each number can be replaced by its rank among the others without changing which rows match.
"""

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
class ShrunkenPolicy:
    """The copy of a policy that the linter explores, and the size of the job that it is explored for."""

    policy: Policy
    total_slices: int
    backs_off: bool  # whether a retry ever waits under the real policy

    def __str__(self) -> str:
        retries, (fewest, most) = self.policy.retries, self.policy.bounds(self.total_slices)
        limits = {"max": retries.max, "unexplained": retries.unexplained, "total": retries.total}
        shown = ", ".join(f"retries.{name} {'never' if value == NEVER else value}" for name, value in limits.items())
        return f"{shown}, slices.min {fewest}, slices.max {most}, of {self.total_slices} slices"


def shrink(policy: Policy) -> ShrunkenPolicy:
    retries, slices = policy.retries, policy.slices
    limits = {"max": retries.max, "unexplained": retries.unexplained, "total": retries.total}
    own_guards = [row.guard for row in policy.transitions if row.guard and not row.position.is_bundled]
    # `failed_writes` starts at 1, so a guard such as `failed_writes < 3` must not shrink to `failed_writes < 1`.
    first_failure = [1] if any("failed_writes" in guard.variables for guard in own_guards) else []
    retry_ranks = _ranks([*limits.values(), *first_failure], policy, of_slices=False)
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
    return ShrunkenPolicy(replace(override(policy, changes, "the model"), transitions=rows), total, backs_off)


class _Number(NamedTuple):
    """A number that a guard compares a variable with."""

    node: ast.Constant
    value: int
    of_slices: bool
    separates_next: bool  # whether the comparison tells it from the next number, as `x > 3` does and `x >= 3` does not


def _ranks(limits: Iterable[float], policy: Policy, of_slices: bool) -> dict[float, int]:
    """Maps the limits and the guards' numbers to the smallest ones that keep their order.

    If a guard can tell the values between two numbers from both, a gap of one is left between their ranks.
    """
    trees = (ast.parse(row.guard.text) for row in policy.transitions if row.guard)
    numbers = [number for tree in trees for number in _numbers(tree) if number.of_slices == of_slices]
    before_a_gap = {number.value for number in numbers if number.separates_next}
    ranks: dict[float, int] = {0: 0}
    previous: float = 0
    for value in sorted({*limits, *(number.value for number in numbers)} - {0, NEVER}):
        ranks[value], previous = ranks[previous] + 1 + (previous in before_a_gap and value > previous + 1), value
    return ranks


def _numbers(tree: ast.AST) -> Iterator[_Number]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            for (left, right), op in zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True):
                for name, number, same_for_next in ((left, right, ast.Lt | ast.GtE), (right, left, ast.Gt | ast.LtE)):
                    if (
                        isinstance(name, ast.Name)
                        and isinstance(number, ast.Constant)
                        and isinstance(number.value, int)
                        and not name.id.endswith("rollbacks")  # no state keeps that count, so it need not shrink
                    ):
                        yield _Number(
                            number, number.value, name.id.endswith("_slices"), not isinstance(op, same_for_next)
                        )


def _with_ranks(row: Row, retry_ranks: dict[float, int], slice_ranks: dict[float, int]) -> Row:
    """The row, with each number in its guard replaced by its rank."""
    if not row.guard:
        return row
    tree = ast.parse(row.guard.text)
    numbers = [number for number in _numbers(tree) if number.value]
    for number in numbers:
        number.node.value = (slice_ranks if number.of_slices else retry_ranks)[number.value]
    return replace(row, guard=compile_guard(ast.unparse(tree), max_length=NEVER)) if numbers else row
