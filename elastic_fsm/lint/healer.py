"""Explores the production healer for one slice: however heals and starts fail, it is always healed again."""

import dataclasses
from collections.abc import Callable, Iterator

from elastic_fsm.lint.catalog import finding
from elastic_fsm.machine import healing
from elastic_fsm.machine.healing import Case, Stage
from elastic_fsm.machine.values import replace
from elastic_fsm.policy.findings import Finding
from elastic_fsm.policy.model import Healing, Policy
from elastic_fsm.policy.quantities import NEVER

_SMALL = 3  # failures, and setbacks, past which nothing new happens

Step = Callable[[Healing, healing.Ward, healing.Event], tuple[healing.Ward, object]]


def prove(policy: Policy, step: Step = healing.step) -> Iterator[Finding]:
    quarantine = policy.healing.quarantine
    after = quarantine.after if quarantine.after == NEVER else min(quarantine.after, _SMALL)
    settings = dataclasses.replace(policy.healing, quarantine=dataclasses.replace(quarantine, after=after))
    cases, sources = [Case()], {Case(): set[Case]()}
    for case in cases:
        for before, event in _moves(case):
            reached = _essence(step(settings, healing.Ward({0: before}), event)[0].cases[0])
            if reached not in sources:
                cases.append(reached)
            sources.setdefault(reached, set()).add(case)
    for_good = Stage.QUARANTINED if quarantine.duration == NEVER else Stage.WELL
    hopeful = [case for case in cases if case.stage in (Stage.WELL, for_good)]
    for case in hopeful:
        hopeful += sources[case].difference(hopeful)
    for case in cases:
        if case not in hopeful:
            message = f"a slice can stay {case.stage} for ever; shorten the healing settings, and report this"
            yield finding("stuck-healer", policy.settings["healing.resume_delay"].position, message)
            return


def _moves(case: Case) -> Iterator[tuple[Case, healing.Event]]:
    for well, at_start in ((True, False), (False, False), (False, True)):
        yield case, healing.Examined({0: well}, 0.0, at_start)
    for committed in (True, False):
        yield case, healing.Proved(frozenset({0}), committed)
    if case.stage in (Stage.SUSPENDING, Stage.RESUMING):
        yield from ((case, healing.Treated(healing.Treat(0, case.stage, 0.0), worked)) for worked in (True, False))
    if case.until != NEVER:
        yield replace(case, until=0.0), healing.Event()


def _essence(case: Case) -> Case:
    counts = {name: min(_SMALL, getattr(case, name)) for name in ("setbacks", "failed_heals", "failed_starts")}
    return replace(case, until=NEVER if case.until == NEVER else 1.0, owed=False, **counts)
