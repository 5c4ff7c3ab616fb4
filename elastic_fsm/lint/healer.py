"""Explores the production healer for one slice: however heals and starts fail, it is always healed again."""

import dataclasses
from collections.abc import Callable, Iterator

from elastic_fsm.lint.catalog import finding
from elastic_fsm.machine import healing
from elastic_fsm.machine.healing import HealStage, SliceStatus
from elastic_fsm.machine.values import replace
from elastic_fsm.policy.findings import Finding
from elastic_fsm.policy.model import Healing, Policy
from elastic_fsm.policy.quantities import NEVER

_SMALL = 3  # failures, and backoff_level, past which nothing new happens

Step = Callable[[Healing, healing.HealerState, healing.HealerEvent], tuple[healing.HealerState, object]]


def prove(policy: Policy, step: Step = healing.step) -> Iterator[Finding]:
    quarantine = policy.healing.quarantine
    after = quarantine.after if quarantine.after == NEVER else min(quarantine.after, _SMALL)
    settings = dataclasses.replace(policy.healing, quarantine=dataclasses.replace(quarantine, after=after))
    slices, sources = [SliceStatus()], {SliceStatus(): set[SliceStatus]()}
    for status in slices:
        for before, event in _moves(status):
            reached = _essence(step(settings, healing.HealerState({0: before}), event)[0].slices[0])
            if reached not in sources:
                slices.append(reached)
            sources.setdefault(reached, set()).add(status)
    for_good = HealStage.QUARANTINED if quarantine.duration == NEVER else HealStage.HEALTHY
    hopeful = [status for status in slices if status.stage in (HealStage.HEALTHY, for_good)]
    for status in hopeful:
        hopeful += sources[status].difference(hopeful)
    for status in slices:
        if status not in hopeful:
            message = f"a slice can stay {status.stage} for ever; shorten the healing settings, and report this"
            yield finding("stuck-healer", policy.settings["healing.resume_delay"].position, message)
            return


def _moves(status: SliceStatus) -> Iterator[tuple[SliceStatus, healing.HealerEvent]]:
    for well, at_start in ((True, False), (False, False), (False, True)):
        yield status, healing.HealthObserved({0: well}, 0.0, at_start)
    for committed in (True, False):
        yield status, healing.Progressed(frozenset({0}), committed)
    if status.stage in (HealStage.SUSPENDING, HealStage.RESUMING):
        yield from (
            (status, healing.HealAnswered(healing.Heal(0, status.stage, 0.0), worked)) for worked in (True, False)
        )
    if status.until != NEVER:
        yield replace(status, until=0.0), healing.HealerEvent()


def _essence(status: SliceStatus) -> SliceStatus:
    counts = {name: min(_SMALL, getattr(status, name)) for name in ("backoff_level", "failed_heals", "failed_starts")}
    return replace(status, until=NEVER if status.until == NEVER else 1.0, needs_resume=False, **counts)
