"""Lists what a run decided about bad numbers, each decision with its evidence."""

from dataclasses import dataclass
from enum import StrEnum, auto

from elastic_fsm.machine import events
from elastic_fsm.machine.numerics import NumericsState
from elastic_fsm.machine.skips import SkippedRange, total_steps
from elastic_fsm.machine.state import NO_NUMERICS
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.runtime.journal import Entry


class Remedy(StrEnum):
    REPLAY = auto()
    TRIAL = auto()
    QUARANTINE = auto()
    SKIP = auto()
    FAIL = auto()
    LEAVE = auto()  # the run ended for another reason, such as a signal


@dataclass(frozen=True)
class RecordedVerdict:
    """One `bad_numbers` or `trial_ended` decision."""

    time: float  # since the first start
    step: int
    event: Trigger
    slices: tuple[int, ...]  # of the attempt that it ended
    evidence: str
    decision: Remedy
    good_step: int | None  # of the save to go back to; None if nothing is watched, so that it is the last save
    quarantined: tuple[int, ...]
    skipped: SkippedRange | None

    @property
    def is_rollback(self) -> bool:
        return self.decision in (Remedy.REPLAY, Remedy.QUARANTINE, Remedy.SKIP)


def is_in_trial(entry: Entry) -> bool:
    return bool(entry.numerics and entry.numerics.is_bisecting)


def newest_usable_step(entry: Entry, step: int) -> int:
    """`step`, or the good save's if bad numbers have put the saves after that in doubt."""
    known = entry.numerics
    if known and known.good_step is not None and (known.must_discard or known.is_bisecting):
        return max(0, min(step, known.good_step))
    return step


class VerdictLog:
    """Reads a journal's lines in order. A table may name its rows freely, so it goes by what each one changed."""

    def __init__(self, first: Entry) -> None:
        self.verdicts: list[RecordedVerdict] = []
        self.steps_skipped = 0  # ever, so with the skips that a failed run has since given up
        self._origin = first.input.time
        self._previous = first

    def add(self, entry: Entry) -> RecordedVerdict | None:
        """Returns this line's verdict, if it has one."""
        previous, self._previous = self._previous, entry
        ends_trial = entry.line.get("event") == Trigger.TRIAL_ENDED
        if not (ends_trial or isinstance(entry.input, events.NumbersBad)):
            return None
        before, after = previous.numerics or NO_NUMERICS, entry.numerics or NO_NUMERICS
        quarantined = tuple(each.slice for each in after.quarantined if each not in before.quarantined)
        skipped = after.skips[-1] if len(after.skips) > len(before.skips) else None
        self.steps_skipped += max(0, total_steps(after.skips) - total_steps(before.skips))
        verdict = RecordedVerdict(
            time=max(0.0, entry.input.time - self._origin),
            step=entry.step,
            event=Trigger.TRIAL_ENDED if ends_trial else Trigger.BAD_NUMBERS,
            slices=previous.slices,
            evidence=_evidence(entry.input),
            decision=_remedy(entry.outcome, after, bool(quarantined), skipped is not None),
            good_step=after.good_step,
            quarantined=quarantined,
            skipped=skipped,
        )
        self.verdicts.append(verdict)
        return verdict


def _evidence(event: events.Event) -> str:
    if isinstance(event, events.NumbersBad):
        return event.fault.message
    return f"cannot run on so few slices ({event.message})" if isinstance(event, events.Faulted) else "no fault"


def _remedy(outcome: Outcome | None, after: NumericsState, has_quarantined: bool, has_skipped: bool) -> Remedy:
    if outcome:
        return Remedy.FAIL if outcome is Outcome.FAILED else Remedy.LEAVE
    if has_quarantined:
        return Remedy.QUARANTINE
    if has_skipped:
        return Remedy.SKIP
    return Remedy.TRIAL if after.is_bisecting else Remedy.REPLAY
