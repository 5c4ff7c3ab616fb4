"""Words the faults that raise no error, bad numbers and slow hosts, for the text and for the page."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from elastic_fsm.machine.narration import name_slices
from elastic_fsm.machine.numerics import NumericsState
from elastic_fsm.machine.skips import SkippedRange, merged, total_steps
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.report.slow_hosts import Eviction, SlowHostLog, SlowSpell
from elastic_fsm.report.verdicts import RecordedVerdict, Remedy

Item = TypeVar("Item")

_MOST_RANGES = 8


class ReportTable(NamedTuple):
    """Plain text, which may hold users' names."""

    title: str
    headings: Sequence[str]
    words: Sequence[str]  # the headings of the columns that are not numbers
    rows: Sequence[Sequence[str]]


def describe_numerics(known: NumericsState) -> Iterator[str]:
    """Lines for the summary."""
    if known.good_step is not None:
        yield f"newest good save: step {known.good_step}"
    if ranges := merged(known.skips):
        more = f", and {len(ranges) - _MOST_RANGES:,} more ranges" if len(ranges) > _MOST_RANGES else ""
        listed = ", ".join(map(_name_range, ranges[:_MOST_RANGES]))
        yield f"skipped data: steps {listed}{more} ({total_steps(ranges):,} steps' worth)"
    if known.quarantined:
        yield f"quarantined for corrupting results: {name_slices({each.slice for each in known.quarantined})}"


def describe_slow_time(seconds: float) -> str:
    return f"slow hosts added {format_duration(seconds)} to the steps that were kept, which counts as lost work"


def tables(verdicts: Sequence[RecordedVerdict], slow_hosts: SlowHostLog, most_rows: int) -> list[ReportTable]:
    """Those that have a row."""

    def table(
        title: str, headings: str, words: int, items: Sequence[Item], row: Callable[[Item], list[str]]
    ) -> ReportTable:
        if len(items) > most_rows:
            title += f" (the last {most_rows} of {len(items):,}; --json has them all)"
        columns = headings.split(", ")
        return ReportTable(title, columns, columns[-words:], [row(item) for item in items[-most_rows:]])

    every = [
        table("Verdicts on bad numbers", "after, step, decision, evidence", 2, verdicts, _verdict),
        table("Slow workers", "after, step, lasted, worker, a step took, evidence", 3, slow_hosts.spells, _spell),
        table("Evictions", "after, step, evicted, result", 2, slow_hosts.evictions, _eviction),
    ]
    return [each for each in every if each.rows]


def _verdict(verdict: RecordedVerdict) -> list[str]:
    trial = f"trial on {name_slices(verdict.slices)}: " if verdict.event is Trigger.TRIAL_ENDED else ""
    return [format_duration(verdict.time), str(verdict.step), _decision(verdict), trial + verdict.evidence]


def _decision(verdict: RecordedVerdict) -> str:
    good_save = "the last save" if verdict.good_step is None else f"step {verdict.good_step}"
    match verdict.decision:
        case Remedy.FAIL | Remedy.LEAVE:
            return f"{verdict.decision}, keeping {good_save}"
        case Remedy.TRIAL:
            return f"run a trial from {good_save}"
    remedies = [f"quarantine {name_slices(verdict.quarantined)}"] if verdict.quarantined else []
    if verdict.skipped:
        remedies.append(f"skip the data of steps {_name_range(verdict.skipped)}")
    return ", ".join([*remedies, f"replay from {good_save}"])


def _spell(spell: SlowSpell) -> list[str]:
    return [
        format_duration(spell.time),
        str(spell.step),
        format_duration(spell.duration),
        f"rank {spell.rank} on slice {spell.slice}",
        f"{format_duration(spell.step_seconds)} in place of {format_duration(spell.expected_seconds)}",
        spell.evidence,
    ]


def _eviction(eviction: Eviction) -> list[str]:
    result = "not undone"
    if eviction.undone_at is not None:
        result = f"undone {format_duration(eviction.undone_at - eviction.time)} later, as the steps were no faster"
    return [format_duration(eviction.time), str(eviction.step), f"slice {eviction.slice}", result]


def _name_range(skipped: SkippedRange) -> str:
    return f"{skipped.start} to {skipped.stop - 1}"
