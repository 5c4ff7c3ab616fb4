"""Decides when to suspend, resume or quarantine each slice: `step(ward, event) -> (ward, actions)`."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from elastic_fsm.machine.budget import grown_delay
from elastic_fsm.policy.model import Healing
from elastic_fsm.policy.quantities import NEVER


class Stage(StrEnum):
    WELL = auto()
    BACKING_OFF = auto()
    SUSPENDING = auto()
    SUSPENDED = auto()
    RESUMING = auto()
    COOLING_DOWN = auto()
    AWAITING_VERDICT = auto()
    QUARANTINED = auto()


@dataclass(frozen=True)
class Case:
    stage: Stage = Stage.WELL
    since: float = -math.inf
    until: float = NEVER
    setbacks: int = 0  # what the backoff grows with
    failed_heals: int = 0
    failed_starts: int = 0


Ward = Mapping[Hashable, Case]
"""A slice that has never been sick has no case."""


@dataclass(frozen=True)
class Event:
    """By itself, says only that time has passed."""

    time: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True)
class Examined(Event):
    """What was true at `as_of`. A slice whose health is unknown is left out."""

    health: Mapping[Hashable, bool]
    as_of: float
    at_start: bool = False  # the sick ones failed before their first step


@dataclass(frozen=True)
class Treated(Event):
    """The answer to a `Treat`."""

    treatment: "Treat"
    worked: bool


@dataclass(frozen=True)
class Proved(Event):
    """These slices finished a first step or, with `committed`, a save."""

    slices: frozenset[Hashable]
    committed: bool


@dataclass(frozen=True)
class Treat:
    """Suspend the slice, or resume it."""

    slice: Hashable
    stage: Stage
    ordered: float


@dataclass(frozen=True)
class Examine:
    """Ask for the slices' health now, ahead of the next poll."""


def next_deadline(ward: Ward) -> float:
    return min((case.until for case in ward.values()), default=NEVER)


def step(policy: Healing, ward: Ward, event: Event) -> tuple[Ward, list[Treat | Examine]]:
    after = {**ward, **_observe(policy, ward, event)}
    actions: list[Treat | Examine] = []
    for name, case in after.items():
        while case.until <= event.time:
            case = after[name] = _move_on(policy, case, event.time)
        if case != ward.get(name) and case.since == event.time:
            if case.stage in (Stage.SUSPENDING, Stage.RESUMING):
                actions.append(Treat(name, case.stage, case.since))
            elif case.stage is Stage.AWAITING_VERDICT and Examine() not in actions:
                actions.append(Examine())
    return after, actions


def _observe(policy: Healing, ward: Ward, event: Event) -> Ward:
    match event:
        case Examined():
            cases = {name: ward.get(name, Case()) for name, well in event.health.items() if name in ward or not well}
            return {name: _judge(policy, case, event.health[name], event) for name, case in cases.items()}
        case Treated(treatment=Treat(name, stage, ordered)) if (ward[name].stage, ward[name].since) == (stage, ordered):
            if not event.worked:
                return {name: _after_failed_heal(policy, ward[name], event.time)}
            if stage is Stage.SUSPENDING:
                return {name: _enter(ward[name], Stage.SUSPENDED, event.time, policy.resume_delay)}
            return {name: _enter(ward[name], Stage.COOLING_DOWN, event.time, policy.cooldown)}
        case Proved():
            well = [name for name in event.slices if name in ward and ward[name].stage is Stage.WELL]
            return {name: Case() if event.committed else replace(ward[name], failed_starts=0) for name in well}
    return {}


def _judge(policy: Healing, case: Case, well: bool, event: Examined) -> Case:
    now = event.time
    if event.as_of < case.since:
        return case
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
            return _enter(case, Stage.SUSPENDING, now, policy.timeout)
        case Stage.SUSPENDED:
            return _enter(case, Stage.RESUMING, now, policy.timeout)
        case Stage.COOLING_DOWN:
            return _enter(case, Stage.AWAITING_VERDICT, now, NEVER)
        case Stage.QUARANTINED:
            return _enter(Case(), Stage.SUSPENDING, now, policy.timeout)
    return _after_failed_heal(policy, case, now)


def _after_failed_heal(policy: Healing, case: Case, now: float) -> Case:
    return _back_off(policy, replace(case, setbacks=case.setbacks + 1, failed_heals=case.failed_heals + 1), now)


def _back_off(policy: Healing, case: Case, now: float) -> Case:
    if case.failed_heals + case.failed_starts >= policy.quarantine.after:
        return _enter(case, Stage.QUARANTINED, now, policy.quarantine.duration)
    delay = min(policy.backoff.max, grown_delay(policy.backoff, case.setbacks - 1)) if case.setbacks else 0.0
    return _enter(case, Stage.BACKING_OFF, now, delay)


def _enter(case: Case, stage: Stage, now: float, seconds: float) -> Case:
    return replace(case, stage=stage, since=now, until=now + seconds)
