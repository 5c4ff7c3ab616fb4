"""Decides when to suspend, resume or quarantine each slice: `step(ward, event) -> (ward, actions)`."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import field
from enum import StrEnum, auto

from elastic_fsm.machine.budget import grown_delay
from elastic_fsm.machine.values import replace, value
from elastic_fsm.policy.model import Healing
from elastic_fsm.policy.quantities import NEVER

FEWEST_FOR_A_HOLD = 3
"""One or two sick slices are no sign of a common cause, even if they are all that there is."""
_PARTING_PAUSE = 1.0
_FORGET_AFTER = 3600.0  # a server that restarts may list nothing for a while


class Stage(StrEnum):
    WELL = auto()
    BACKING_OFF = auto()
    QUEUED = auto()
    SUSPENDING = auto()
    SUSPENDED = auto()
    IN_DOUBT = auto()  # its suspend failed, and the next list says what came of it
    LEFT_SUSPENDED = auto()  # its resume failed, and is tried again whatever the limits
    RESUMING = auto()
    COOLING_DOWN = auto()
    AWAITING_VERDICT = auto()
    QUARANTINED = auto()


_WAITING = (Stage.BACKING_OFF, Stage.QUEUED, Stage.QUARANTINED)
_TREATED = (Stage.SUSPENDING, Stage.RESUMING)
_IN_A_BED = (*_TREATED, Stage.SUSPENDED, Stage.COOLING_DOWN)


@value
class Case:
    stage: Stage = Stage.WELL
    since: float = -math.inf
    until: float = NEVER
    setbacks: int = 0  # what the backoff grows with
    failed_heals: int = 0
    failed_starts: int = 0
    owed: bool = False  # a resume, because we may have suspended it
    doubt_until: float = -math.inf  # a suspend that got no answer may still take effect


@value
class Ward:
    cases: Mapping[Hashable, Case] = field(default_factory=dict)  # a slice that has never been sick has none
    listed: bool = False  # others manage these slices too, so a heal begins only on a fresh list that calls for it
    alarmed_at: float = NEVER  # since when most have looked sick
    closing: bool = False
    missing: Mapping[Hashable, float] = field(default_factory=dict)  # from the list, and since when

    @property
    def next_deadline(self) -> float:
        return min((case.until for case in self.cases.values()), default=NEVER)

    @property
    def owed(self) -> frozenset[Hashable]:
        return frozenset(name for name, case in self.cases.items() if case.owed)


@value
class Event:
    """By itself, says only that time has passed."""

    time: float = field(default=0.0, kw_only=True)


@value
class Examined(Event):
    """What was true at `as_of`. A slice's health is None if it is unknown, or if the slice is suspended."""

    health: Mapping[Hashable, bool | None]
    as_of: float
    at_start: bool = False  # the sick ones failed before their first step
    whole: bool = False  # it names every slice


@value
class Treated(Event):
    """The answer to a `Treat`."""

    treatment: "Treat"
    worked: bool | None  # None if there was no answer


@value
class Proved(Event):
    """These slices finished a first step or, with `committed`, a save."""

    slices: frozenset[Hashable]
    committed: bool


@value
class Inherited(Event):
    """An earlier healer left these slices suspended."""

    slices: frozenset[Hashable]


@value
class Closing(Event):
    """From now on, only resume what is owed."""


@value
class Treat:
    """Suspend the slice, or resume it."""

    slice: Hashable
    stage: Stage
    ordered: float


@value
class Examine:
    """Ask for the slices' health now, ahead of the next poll."""


def step(policy: Healing, before: Ward, event: Event) -> tuple[Ward, list[Treat | Examine]]:
    ward, now = _survey(policy, before, event), event.time
    cases = {**ward.cases, **_observe(policy, ward, event)}
    for name, case in cases.items():
        while case.until <= now:
            case = _move_on(policy, ward, case, now)
        cases[name] = _part_with(policy, case, now) if ward.closing else case
    for name in _admitted(policy, replace(ward, cases=cases), event):
        cases[name] = _enter(cases[name], Stage.SUSPENDING, now, policy.timeout, owed=True)
    moved = {name: case for name, case in cases.items() if case.since == now and case != before.cases.get(name)}
    actions: list[Treat | Examine] = [Treat(name, c.stage, now) for name, c in moved.items() if c.stage in _TREATED]
    stages = {case.stage for case in moved.values()}
    if stages & {Stage.AWAITING_VERDICT, Stage.IN_DOUBT} or (
        Stage.QUEUED in stages and not isinstance(event, Examined)
    ):
        actions.append(Examine())
    return replace(ward, cases=cases), actions


def _survey(policy: Healing, ward: Ward, event: Event) -> Ward:
    if isinstance(event, Closing):
        return replace(ward, closing=True)
    if not (isinstance(event, Examined) and event.whole):
        return ward
    sick = len({name for name, well in event.health.items() if well is False} | (ward.owed & event.health.keys()))
    alarmed = sick >= FEWEST_FOR_A_HOLD and sick > policy.hold.above * len(event.health)
    missing = {name: ward.missing.get(name, event.time) for name in ward.cases if name not in event.health}
    cases = {name: case for name, case in ward.cases.items() if event.time < missing.get(name, NEVER) + _FORGET_AFTER}
    return replace(
        ward, cases=cases, missing=missing, alarmed_at=min(ward.alarmed_at, event.time) if alarmed else NEVER
    )


def _admitted(policy: Healing, ward: Ward, event: Event) -> list[Hashable]:
    queue = [name for name, case in ward.cases.items() if case.stage is Stage.QUEUED]
    if ward.listed:
        health = event.health if isinstance(event, Examined) else {}
        queue = [name for name in queue if health.get(name) is False]
    beds = policy.parallel
    if ward.alarmed_at != NEVER:
        beds = 1 if event.time >= ward.alarmed_at + policy.hold.duration else 0
    free = 0 if ward.closing else beds - sum(case.stage in _IN_A_BED for case in ward.cases.values())
    return sorted(queue, key=lambda name: ward.cases[name].since)[: int(max(0, min(free, len(queue))))]


def _observe(policy: Healing, ward: Ward, event: Event) -> Mapping[Hashable, Case]:
    cases, now = ward.cases, event.time
    match event:
        case Examined():
            named = {name: well for name, well in event.health.items() if name in cases or well is False}
            return {name: _judge(policy, ward, cases.get(name, Case()), well, event) for name, well in named.items()}
        case Treated(Treat(name, stage, ordered)) if name in cases:
            if (cases[name].stage, cases[name].since) != (stage, ordered):
                return {}
            return {name: _after_treatment(policy, ward, cases[name], event.worked, now)}
        case Proved():
            well = [name for name in event.slices if name in cases and cases[name].stage is Stage.WELL]
            return {name: Case() if event.committed else replace(cases[name], failed_starts=0) for name in well}
        case Inherited():
            return dict.fromkeys(event.slices, Case(Stage.SUSPENDED, now, now, owed=True))
    return {}


def _after_treatment(policy: Healing, ward: Ward, case: Case, worked: bool | None, now: float) -> Case:
    suspending = case.stage is Stage.SUSPENDING
    if worked and suspending:
        return _enter(case, Stage.SUSPENDED, now, policy.resume_delay)
    if worked and case.doubt_until <= now:
        return _enter(case, Stage.COOLING_DOWN, now, policy.cooldown, owed=False)
    if not ward.listed:
        return _after_failed_heal(policy, case, now)
    if suspending:
        doubt_until = now + policy.timeout if worked is None and policy.timeout != NEVER else now
        return _enter(replace(case, doubt_until=doubt_until), Stage.IN_DOUBT, now, NEVER)
    case = replace(case, setbacks=case.setbacks + 1)
    return _enter(case, Stage.LEFT_SUSPENDED, now, _backoff(policy, case))


def _judge(policy: Healing, ward: Ward, case: Case, well: bool | None, event: Examined) -> Case:
    now = event.time
    if event.as_of < case.since:
        return case
    if well is None and case.stage is Stage.IN_DOUBT:  # the suspend has worked after all
        return _enter(replace(case, doubt_until=now), Stage.SUSPENDED, now, policy.resume_delay)
    if well is None or event.as_of < case.doubt_until:
        return case
    if case.stage in (Stage.IN_DOUBT, Stage.LEFT_SUSPENDED):  # it is not suspended
        case = replace(case, stage=Stage.AWAITING_VERDICT, owed=False)
    if well and ward.listed and case.stage in _WAITING:  # it got better by itself, or by another's hand
        case = replace(case, stage=Stage.AWAITING_VERDICT)
    if case.stage is Stage.AWAITING_VERDICT:
        healed = replace(case, failed_heals=0)
        return _enter(healed, Stage.WELL, now, NEVER) if well else _after_failed_heal(policy, case, now)
    if well or case.stage is not Stage.WELL:
        return case
    relapsed = now - case.since < policy.relapse_window or (event.at_start and case.failed_starts)
    setbacks = case.setbacks + 1 if relapsed else 0
    return _back_off(policy, replace(case, setbacks=setbacks, failed_starts=case.failed_starts + event.at_start), now)


def _move_on(policy: Healing, ward: Ward, case: Case, now: float) -> Case:
    """The stage's time is up."""
    match case.stage:
        case Stage.BACKING_OFF:
            return _enter(case, Stage.QUEUED, now, NEVER)
        case Stage.SUSPENDED | Stage.LEFT_SUSPENDED:
            return _enter(case, Stage.RESUMING, now, policy.timeout)
        case Stage.COOLING_DOWN:
            return _enter(case, Stage.AWAITING_VERDICT, now, NEVER)
        case Stage.QUARANTINED:
            return Case(Stage.QUEUED, now, owed=case.owed)
    return _after_treatment(policy, ward, case, None, now)


def _part_with(policy: Healing, case: Case, now: float) -> Case:
    """Resumes a slice that is owed it: at once, or after a pause if that has only just been tried."""
    if not case.owed or case.stage in _TREATED:
        return case
    if case.stage is Stage.LEFT_SUSPENDED and now < case.since + _PARTING_PAUSE:
        return replace(case, until=case.since + _PARTING_PAUSE)
    return _enter(case, Stage.RESUMING, now, policy.timeout)


def _after_failed_heal(policy: Healing, case: Case, now: float) -> Case:
    return _back_off(policy, replace(case, setbacks=case.setbacks + 1, failed_heals=case.failed_heals + 1), now)


def _back_off(policy: Healing, case: Case, now: float) -> Case:
    if case.failed_heals + case.failed_starts >= policy.quarantine.after:
        return _enter(case, Stage.QUARANTINED, now, policy.quarantine.duration)
    return _enter(case, Stage.BACKING_OFF, now, _backoff(policy, case))


def _backoff(policy: Healing, case: Case) -> float:
    return min(policy.backoff.max, grown_delay(policy.backoff, case.setbacks - 1)) if case.setbacks else 0.0


def _enter(case: Case, stage: Stage, now: float, seconds: float, **changes: bool) -> Case:
    return replace(case, stage=stage, since=now, until=now + seconds, **changes)
