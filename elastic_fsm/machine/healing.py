"""Decides when to suspend, resume or quarantine each slice: `step(ward, event) -> (ward, actions)`."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import field
from enum import IntEnum, StrEnum, auto

from elastic_fsm.machine.budget import grown_delay
from elastic_fsm.machine.values import replace, value
from elastic_fsm.policy.model import Healing
from elastic_fsm.policy.quantities import NEVER

FEWEST_FOR_A_HOLD = 3
"""One or two sick slices are no sign of a common cause, even if they are all that there is."""
_PARTING_PAUSE = 0.5


class Stage(StrEnum):
    WELL = auto()
    BACKING_OFF = auto()
    QUEUED = auto()
    SUSPENDING = auto()
    SUSPENDED = auto()
    RESUMING = auto()
    COOLING_DOWN = auto()
    AWAITING_VERDICT = auto()
    QUARANTINED = auto()


_WAITING = (Stage.BACKING_OFF, Stage.QUEUED, Stage.QUARANTINED)
_TREATED = (Stage.SUSPENDING, Stage.RESUMING)
_IN_A_BED = (*_TREATED, Stage.SUSPENDED, Stage.COOLING_DOWN)


class Debt(IntEnum):
    """Whether a slice is owed a resume. A suspend that failed may still have worked."""

    NONE = 0
    MAYBE = 1
    SURE = 2


@value
class Case:
    stage: Stage = Stage.WELL
    since: float = -math.inf
    until: float = NEVER
    setbacks: int = 0  # what the backoff grows with
    failed_heals: int = 0
    failed_starts: int = 0
    debt: Debt = Debt.NONE


@value
class Ward:
    cases: Mapping[Hashable, Case] = field(default_factory=dict)  # a slice that has never been sick has none
    listed: bool = False  # others manage these slices too, so a heal begins only on a fresh list that calls for it
    alarmed_at: float = NEVER  # since when most have looked sick
    closing: bool = False

    @property
    def next_deadline(self) -> float:
        return min((case.until for case in self.cases.values()), default=NEVER)

    @property
    def owed(self) -> frozenset[Hashable]:
        return frozenset(name for name, case in self.cases.items() if case.debt)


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
    worked: bool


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
            case = _move_on(policy, case, now)
        cases[name] = _part_with(policy, case, now) if ward.closing else case
    for name in _admitted(policy, replace(ward, cases=cases), event):
        cases[name] = _enter(cases[name], Stage.SUSPENDING, now, policy.timeout, debt=max(Debt.MAYBE, cases[name].debt))
    moved = {name: case for name, case in cases.items() if case.since == now and case != before.cases.get(name)}
    actions: list[Treat | Examine] = [Treat(name, c.stage, now) for name, c in moved.items() if c.stage in _TREATED]
    wanting_news = (Stage.AWAITING_VERDICT,) if isinstance(event, Examined) else (Stage.AWAITING_VERDICT, Stage.QUEUED)
    if any(case.stage in wanting_news for case in moved.values()):
        actions.append(Examine())
    return replace(ward, cases=cases), actions


def _survey(policy: Healing, ward: Ward, event: Event) -> Ward:
    if isinstance(event, Closing):
        return replace(ward, closing=True)
    if not (isinstance(event, Examined) and event.whole):
        return ward
    sick = sum(_is_sick(ward.cases.get(name), well) for name, well in event.health.items())
    alarmed = sick >= FEWEST_FOR_A_HOLD and sick > policy.hold.above * len(event.health)
    # A slice that has left the list is forgotten, unless its heal is under way or it may come back suspended.
    cases = {n: case for n, case in ward.cases.items() if n in event.health or case.stage in _IN_A_BED or case.debt}
    return replace(ward, cases=cases, alarmed_at=min(ward.alarmed_at, event.time) if alarmed else NEVER)


def _is_sick(case: Case | None, well: bool | None) -> bool:
    """One that we have left suspended is ours to heal. One that another has suspended is not."""
    return well is False or (well is None and case is not None and bool(case.debt))


def _admitted(policy: Healing, ward: Ward, event: Event) -> list[Hashable]:
    queue = [name for name, case in ward.cases.items() if case.stage is Stage.QUEUED]
    if ward.listed:
        health = event.health if isinstance(event, Examined) else {}
        queue = [name for name in queue if name in health and _is_sick(ward.cases[name], health[name])]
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
            if not event.worked:
                return {name: _after_failed_heal(policy, cases[name], now)}
            if stage is Stage.SUSPENDING:
                return {name: _enter(cases[name], Stage.SUSPENDED, now, policy.resume_delay, debt=Debt.SURE)}
            return {name: _enter(cases[name], Stage.COOLING_DOWN, now, policy.cooldown, debt=Debt.NONE)}
        case Proved():
            well = [name for name in event.slices if name in cases and cases[name].stage is Stage.WELL]
            return {name: Case() if event.committed else replace(cases[name], failed_starts=0) for name in well}
        case Inherited():
            return dict.fromkeys(event.slices, Case(Stage.SUSPENDED, now, now, debt=Debt.SURE))
    return {}


def _judge(policy: Healing, ward: Ward, case: Case, well: bool | None, event: Examined) -> Case:
    now = event.time
    if event.as_of < case.since or well is None:
        return case
    if ward.listed and case.stage in _WAITING:
        if well:  # it got better by itself, or by another's hand
            return _enter(replace(case, failed_heals=0), Stage.WELL, now, NEVER, debt=Debt.NONE)
        return replace(case, debt=Debt.NONE) if case.debt is Debt.MAYBE else case
    if case.stage is Stage.AWAITING_VERDICT:
        healed = replace(case, failed_heals=0)
        return _enter(healed, Stage.WELL, now, NEVER) if well else _after_failed_heal(policy, case, now)
    if well or case.stage is not Stage.WELL:
        return case
    relapsed = now - case.since < policy.relapse_window or (event.at_start and case.failed_starts)
    setbacks = case.setbacks + 1 if relapsed else 0
    return _back_off(policy, replace(case, setbacks=setbacks, failed_starts=case.failed_starts + event.at_start), now)


def _move_on(policy: Healing, case: Case, now: float) -> Case:
    """The stage's time is up."""
    match case.stage:
        case Stage.BACKING_OFF:
            return _enter(case, Stage.QUEUED, now, NEVER)
        case Stage.SUSPENDED:
            return _enter(case, Stage.RESUMING, now, policy.timeout)
        case Stage.COOLING_DOWN:
            return _enter(case, Stage.AWAITING_VERDICT, now, NEVER)
        case Stage.QUARANTINED:
            return Case(Stage.QUEUED, now, debt=case.debt)
    return _after_failed_heal(policy, case, now)


def _part_with(policy: Healing, case: Case, now: float) -> Case:
    """Resumes a slice that is owed it: at once, or after a pause if that has only just failed."""
    if (
        not case.debt
        or case.stage in _TREATED
        or (case.stage is Stage.SUSPENDED and case.until <= now + _PARTING_PAUSE)
    ):
        return case
    if case.since == now and case.stage is not Stage.SUSPENDED:
        return _enter(case, Stage.SUSPENDED, now, _PARTING_PAUSE)
    return _enter(case, Stage.RESUMING, now, policy.timeout)


def _after_failed_heal(policy: Healing, case: Case, now: float) -> Case:
    return _back_off(policy, replace(case, setbacks=case.setbacks + 1, failed_heals=case.failed_heals + 1), now)


def _back_off(policy: Healing, case: Case, now: float) -> Case:
    if case.failed_heals + case.failed_starts >= policy.quarantine.after:
        return _enter(case, Stage.QUARANTINED, now, policy.quarantine.duration)
    delay = min(policy.backoff.max, grown_delay(policy.backoff, case.setbacks - 1)) if case.setbacks else 0.0
    return _enter(case, Stage.BACKING_OFF, now, delay)


def _enter(case: Case, stage: Stage, now: float, seconds: float, **changes: Debt) -> Case:
    return replace(case, stage=stage, since=now, until=now + seconds, **changes)
