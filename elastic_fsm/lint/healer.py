"""Proves that the healer never abandons a slice, however its heals and starts fail.

It runs the production `healing.step` on one slice through every possible event, and checks that each status which
the slice can reach still has a path back to HEALTHY.
"""

import dataclasses
from collections.abc import Callable, Iterator

from elastic_fsm.lint.catalog import finding
from elastic_fsm.machine import healing
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.healing import HealerEvent, HealerState, HealStage, SliceStatus
from elastic_fsm.policy.findings import Finding
from elastic_fsm.policy.model import Healing, Policy
from elastic_fsm.policy.quantities import NEVER

_MAX_COUNT = 3
"""Counters and the quarantine's limit are capped here, to keep the search finite. Higher ones add no behaviour."""

HealerStep = Callable[[Healing, HealerState, HealerEvent], tuple[HealerState, object]]


def prove(policy: Policy, step: HealerStep = healing.step) -> Iterator[Finding]:
    predecessors = _explore(_with_capped_quarantine(policy.healing), step)
    ends = {HealStage.HEALTHY}
    if policy.healing.quarantine.duration == NEVER:  # the policy asks for the slice to be given up on
        ends.add(HealStage.QUARANTINED)
    can_end = [status for status in predecessors if status.stage in ends]
    for status in can_end:  # the list grows as it is walked
        can_end += predecessors[status].difference(can_end)
    for status in predecessors:
        if status not in can_end:
            message = f"a slice can stay {status.stage} for ever; shorten the healing settings, and report this"
            yield finding("stuck-healer", policy.settings["healing.resume_delay"].position, message)
            return


def _with_capped_quarantine(settings: Healing) -> Healing:
    quarantine = settings.quarantine
    after = quarantine.after if quarantine.after == NEVER else min(quarantine.after, _MAX_COUNT)
    return dataclasses.replace(settings, quarantine=dataclasses.replace(quarantine, after=after))


def _explore(settings: Healing, step: HealerStep) -> dict[SliceStatus, set[SliceStatus]]:
    """Every status that a slice can reach, with the statuses that lead to it in one step."""
    predecessors: dict[SliceStatus, set[SliceStatus]] = {SliceStatus(): set()}
    found = [SliceStatus()]
    for status in found:  # the list grows as it is walked
        for before, event in _possible_events(status):
            state, _ = step(settings, HealerState({0: before}), event)
            reached = _normalized(state.slices[0])
            if reached not in predecessors:
                found.append(reached)
            predecessors.setdefault(reached, set()).add(status)
    return predecessors


def _possible_events(status: SliceStatus) -> Iterator[tuple[SliceStatus, HealerEvent]]:
    """Each event, with the status to apply it to. The clock stays at 0, so a deadline passes by being moved to 0."""
    for healthy, at_start in ((True, False), (False, False), (False, True)):
        yield status, healing.HealthObserved({0: healthy}, as_of=0.0, at_start=at_start)
    for committed in (True, False):
        yield status, healing.Progressed(frozenset({0}), committed)
    if status.stage in (HealStage.SUSPENDING, HealStage.RESUMING):
        for worked in (True, False):
            yield status, healing.HealAnswered(healing.Heal(0, status.stage, ordered=0.0), worked)
    if status.until != NEVER:
        yield replace(status, until=0.0), HealerEvent()


def _normalized(status: SliceStatus) -> SliceStatus:
    """Drops the details that do not change where the slice can go next, so that the search ends."""
    return replace(
        status,
        until=NEVER if status.until == NEVER else 1.0,
        needs_resume=False,
        backoff_level=min(_MAX_COUNT, status.backoff_level),
        failed_heals=min(_MAX_COUNT, status.failed_heals),
        failed_starts=min(_MAX_COUNT, status.failed_starts),
    )
