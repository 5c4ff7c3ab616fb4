"""Decides which checkpoints are kept, and why."""

from collections.abc import Mapping

from elastic_fsm.checkpoint.manifest import Summary
from elastic_fsm.policy.model import Checkpoint


def is_permanent(rules: Checkpoint, step: int, previous_step: int) -> bool:
    """Whether this is the first checkpoint at or after a multiple of `keep_every`: after, if writes failed there."""
    return step // rules.keep_every.steps > previous_step // rules.keep_every.steps


def best_steps(rules: Checkpoint, summaries: Mapping[int, Summary]) -> list[int]:
    """The steps that `keep_best` keeps. Of two with the same value the older wins, since it is nearer the reading."""
    best = rules.keep_best
    sign = 1 if best.mode == "min" else -1
    ranked = sorted((sign * each.scores[best.by], step) for step, each in summaries.items() if best.by in each.scores)
    return [step for _, step in ranked[: best.count]]


def newest_good_step(summaries: Mapping[int, Summary], checked_through: int | None = None) -> int:
    """Of the newest checkpoint with no new NaN, among those up to `checked_through` if that is set. 0 if none."""
    steps = (step for step, summary in summaries.items() if not summary.new_nan)
    return max((step for step in steps if checked_through is None or step <= checked_through), default=0)


def expired_steps(rules: Checkpoint, summaries: Mapping[int, Summary], checked_through: int | None = None) -> list[int]:
    """The steps to delete, of those that have these summaries."""
    kept = [*best_steps(rules, summaries), newest_good_step(summaries, checked_through) or None]
    older = (step for place, step in enumerate(sorted(summaries, reverse=True)) if place >= rules.keep)
    return [step for step in older if not summaries[step].permanent and step not in kept]
