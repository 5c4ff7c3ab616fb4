"""A copy of a policy whose counts are the smallest that keep their order, small enough to explore."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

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
    retry_ranks = _ranks(limits.values(), constants(policy, of_slices=False))
    slice_ranks = _ranks([1, slices.min.count, slices.max.count], constants(policy, of_slices=True))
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


def constants(policy: Policy, of_slices: bool) -> set[int]:
    """The numbers that guards compare with counts of slices, or else of retries."""
    trees = (ast.parse(row.guard.text) for row in policy.transitions if row.guard)
    return {value for tree in trees for _, value, with_slices in _numbers(tree) if with_slices == of_slices}


def _ranks(limits: Iterable[float], numbers: set[int]) -> dict[float, int]:
    """A guard can tell a value that lies between two numbers from both, so then such gaps are kept."""
    widest_step = 2 if numbers - {0} else 1
    ranks: dict[float, int] = {0: 0}
    previous: float = 0
    for value in sorted({*limits, *numbers} - {0, NEVER}):
        ranks[value], previous = ranks[previous] + int(min(widest_step, value - previous)), value
    return ranks


def _numbers(tree: ast.AST) -> Iterator[tuple[ast.Constant, int, bool]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            terms = [node.left, *node.comparators]
            names = [term.id for term in terms if isinstance(term, ast.Name)]
            for term in terms if names else ():
                if isinstance(term, ast.Constant) and isinstance(term.value, int):
                    yield term, term.value, any(name.endswith("_slices") for name in names)


def _with_ranks(row: Row, retry_ranks: dict[float, int], slice_ranks: dict[float, int]) -> Row:
    if not row.guard:
        return row
    tree = ast.parse(row.guard.text)
    numbers = [number for number in _numbers(tree) if number[1]]
    for node, value, with_slices in numbers:
        node.value = (slice_ranks if with_slices else retry_ranks)[value]
    return replace(row, guard=compile_guard(ast.unparse(tree), max_length=NEVER)) if numbers else row
