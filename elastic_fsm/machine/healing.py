"""Decides when to suspend, resume or quarantine each slice: `step(state, event) -> (state, actions)`."""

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


class HealStage(StrEnum):
    HEALTHY = auto()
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


_WAITING = (HealStage.BACKING_OFF, HealStage.QUEUED, HealStage.QUARANTINED)
_CALL_IN_FLIGHT = (HealStage.SUSPENDING, HealStage.RESUMING)
_COUNTED_AGAINST_LIMIT = (*_CALL_IN_FLIGHT, HealStage.SUSPENDED, HealStage.COOLING_DOWN)


@value
class SliceStatus:
    stage: HealStage = HealStage.HEALTHY
    since: float = -math.inf
    until: float = NEVER
    backoff_level: int = 0  # what the backoff grows with
    failed_heals: int = 0
    failed_starts: int = 0
    needs_resume: bool = False  # a resume, because we may have suspended it
    doubt_until: float = -math.inf  # a suspend that got no answer may still take effect


@value
class HealerState:
    slices: Mapping[Hashable, SliceStatus] = field(default_factory=dict)  # a slice that has never been sick has none
    externally_managed: bool = (
        False  # others manage these slices too, so a heal begins only on a fresh list that calls for it
    )
    hold_started: float = NEVER  # since when most have looked sick
    stopping: bool = False
    missing: Mapping[Hashable, float] = field(default_factory=dict)  # from the list, and since when

    def stage_of(self, name: Hashable) -> HealStage:
        return self.slices[name].stage if name in self.slices else HealStage.HEALTHY

    @property
    def next_deadline(self) -> float:
        return min((status.until for status in self.slices.values()), default=NEVER)

    @property
    def needs_resume(self) -> frozenset[Hashable]:
        return frozenset(name for name, status in self.slices.items() if status.needs_resume)


@value
class HealerEvent:
    """By itself, says only that time has passed."""

    time: float = field(default=0.0, kw_only=True)


@value
class HealthObserved(HealerEvent):
    """What was true at `as_of`. A slice's health is None if it is unknown, or if the slice is suspended."""

    health: Mapping[Hashable, bool | None]
    as_of: float
    at_start: bool = False  # the sick ones failed before their first step
    whole: bool = False  # it names every slice


@value
class HealAnswered(HealerEvent):
    """The answer to a `Heal`."""

    heal: "Heal"
    worked: bool | None  # None if there was no answer


@value
class Progressed(HealerEvent):
    """These slices finished a first step or, with `committed`, a save."""

    slices: frozenset[Hashable]
    committed: bool


@value
class FoundSuspended(HealerEvent):
    """An earlier healer left these slices suspended."""

    slices: frozenset[Hashable]


@value
class HealerStopping(HealerEvent):
    """From now on, only resume what is needs_resume."""


@value
class Heal:
    """Suspend the slice, or resume it."""

    slice: Hashable
    stage: HealStage
    ordered: float


@value
class CheckHealth:
    """Ask for the slices' health now, ahead of the next poll."""


def step(policy: Healing, before: HealerState, event: HealerEvent) -> tuple[HealerState, list[Heal | CheckHealth]]:
    state, now = _survey(policy, before, event), event.time
    slices = {**state.slices, **_observe(policy, state, event)}
    for name, status in slices.items():
        while status.until <= now:
            status = _move_on(policy, state, status, now)
        slices[name] = _part_with(policy, status, now) if state.stopping else status
    for name in _admitted(policy, replace(state, slices=slices), event):
        slices[name] = _enter(slices[name], HealStage.SUSPENDING, now, policy.timeout, needs_resume=True)
    moved = {
        name: status for name, status in slices.items() if status.since == now and status != before.slices.get(name)
    }
    actions: list[Heal | CheckHealth] = [
        Heal(name, c.stage, now) for name, c in moved.items() if c.stage in _CALL_IN_FLIGHT
    ]
    stages = {status.stage for status in moved.values()}
    if stages & {HealStage.AWAITING_VERDICT, HealStage.IN_DOUBT} or (
        HealStage.QUEUED in stages and not isinstance(event, HealthObserved)
    ):
        actions.append(CheckHealth())
    return replace(state, slices=slices), actions


def _survey(policy: Healing, state: HealerState, event: HealerEvent) -> HealerState:
    if isinstance(event, HealerStopping):
        return replace(state, stopping=True)
    if not (isinstance(event, HealthObserved) and event.whole):
        return state
    sick = len(
        {name for name, well in event.health.items() if well is False} | (state.needs_resume & event.health.keys())
    )
    alarmed = sick >= FEWEST_FOR_A_HOLD and sick > policy.hold.above * len(event.health)
    missing = {name: state.missing.get(name, event.time) for name in state.slices if name not in event.health}
    slices = {
        name: status for name, status in state.slices.items() if event.time < missing.get(name, NEVER) + _FORGET_AFTER
    }
    return replace(
        state, slices=slices, missing=missing, hold_started=min(state.hold_started, event.time) if alarmed else NEVER
    )


def _admitted(policy: Healing, state: HealerState, event: HealerEvent) -> list[Hashable]:
    queue = [name for name, status in state.slices.items() if status.stage is HealStage.QUEUED]
    if state.externally_managed:
        health = event.health if isinstance(event, HealthObserved) else {}
        queue = [name for name in queue if health.get(name) is False]
    limit = policy.parallel
    if state.hold_started != NEVER:
        limit = 1 if event.time >= state.hold_started + policy.hold.duration else 0
    free = (
        0 if state.stopping else limit - sum(status.stage in _COUNTED_AGAINST_LIMIT for status in state.slices.values())
    )
    return sorted(queue, key=lambda name: state.slices[name].since)[: int(max(0, min(free, len(queue))))]


def _observe(policy: Healing, state: HealerState, event: HealerEvent) -> Mapping[Hashable, SliceStatus]:
    slices, now = state.slices, event.time
    match event:
        case HealthObserved():
            named = {name: well for name, well in event.health.items() if name in slices or well is False}
            return {
                name: _judge(policy, state, slices.get(name, SliceStatus()), well, event)
                for name, well in named.items()
            }
        case HealAnswered(Heal(name, stage, ordered)) if name in slices:
            if (slices[name].stage, slices[name].since) != (stage, ordered):
                return {}
            return {name: _after_treatment(policy, state, slices[name], event.worked, now)}
        case Progressed():
            well = [name for name in event.slices if name in slices and slices[name].stage is HealStage.HEALTHY]
            return {name: SliceStatus() if event.committed else replace(slices[name], failed_starts=0) for name in well}
        case FoundSuspended():
            return dict.fromkeys(event.slices, SliceStatus(HealStage.SUSPENDED, now, now, needs_resume=True))
    return {}


def _after_treatment(
    policy: Healing, state: HealerState, status: SliceStatus, worked: bool | None, now: float
) -> SliceStatus:
    suspending = status.stage is HealStage.SUSPENDING
    if worked and suspending:
        return _enter(status, HealStage.SUSPENDED, now, policy.resume_delay)
    if worked and status.doubt_until <= now:
        return _enter(status, HealStage.COOLING_DOWN, now, policy.cooldown, needs_resume=False)
    if not state.externally_managed:
        return _after_failed_heal(policy, status, now)
    if suspending:
        doubt_until = now + policy.timeout if worked is None and policy.timeout != NEVER else now
        return _enter(replace(status, doubt_until=doubt_until), HealStage.IN_DOUBT, now, NEVER)
    status = replace(status, backoff_level=status.backoff_level + 1)
    return _enter(status, HealStage.LEFT_SUSPENDED, now, _backoff(policy, status))


def _judge(
    policy: Healing, state: HealerState, status: SliceStatus, well: bool | None, event: HealthObserved
) -> SliceStatus:
    now = event.time
    if event.as_of < status.since:
        return status
    if well is None and status.stage is HealStage.IN_DOUBT:  # the suspend has worked after all
        return _enter(replace(status, doubt_until=now), HealStage.SUSPENDED, now, policy.resume_delay)
    if well is None or event.as_of < status.doubt_until:
        return status
    if status.stage in (HealStage.IN_DOUBT, HealStage.LEFT_SUSPENDED):  # it is not suspended
        status = replace(status, stage=HealStage.AWAITING_VERDICT, needs_resume=False)
    if well and state.externally_managed and status.stage in _WAITING:  # it got better by itself, or by another's hand
        status = replace(status, stage=HealStage.AWAITING_VERDICT)
    if status.stage is HealStage.AWAITING_VERDICT:
        healed = replace(status, failed_heals=0)
        return _enter(healed, HealStage.HEALTHY, now, NEVER) if well else _after_failed_heal(policy, status, now)
    if well or status.stage is not HealStage.HEALTHY:
        return status
    relapsed = now - status.since < policy.relapse_window or (event.at_start and status.failed_starts)
    backoff_level = status.backoff_level + 1 if relapsed else 0
    return _back_off(
        policy, replace(status, backoff_level=backoff_level, failed_starts=status.failed_starts + event.at_start), now
    )


def _move_on(policy: Healing, state: HealerState, status: SliceStatus, now: float) -> SliceStatus:
    """The stage's time is up."""
    match status.stage:
        case HealStage.BACKING_OFF:
            return _enter(status, HealStage.QUEUED, now, NEVER)
        case HealStage.SUSPENDED | HealStage.LEFT_SUSPENDED:
            return _enter(status, HealStage.RESUMING, now, policy.timeout)
        case HealStage.COOLING_DOWN:
            return _enter(status, HealStage.AWAITING_VERDICT, now, NEVER)
        case HealStage.QUARANTINED:
            return SliceStatus(HealStage.QUEUED, now, needs_resume=status.needs_resume)
    return _after_treatment(policy, state, status, None, now)


def _part_with(policy: Healing, status: SliceStatus, now: float) -> SliceStatus:
    """Resumes a slice that is needs_resume it: at once, or after a pause if that has only just been tried."""
    if not status.needs_resume or status.stage in _CALL_IN_FLIGHT:
        return status
    if status.stage is HealStage.LEFT_SUSPENDED and now < status.since + _PARTING_PAUSE:
        return replace(status, until=status.since + _PARTING_PAUSE)
    return _enter(status, HealStage.RESUMING, now, policy.timeout)


def _after_failed_heal(policy: Healing, status: SliceStatus, now: float) -> SliceStatus:
    return _back_off(
        policy, replace(status, backoff_level=status.backoff_level + 1, failed_heals=status.failed_heals + 1), now
    )


def _back_off(policy: Healing, status: SliceStatus, now: float) -> SliceStatus:
    if status.failed_heals + status.failed_starts >= policy.quarantine.after:
        return _enter(status, HealStage.QUARANTINED, now, policy.quarantine.duration)
    return _enter(status, HealStage.BACKING_OFF, now, _backoff(policy, status))


def _backoff(policy: Healing, status: SliceStatus) -> float:
    return (
        min(policy.backoff.max, grown_delay(policy.backoff, status.backoff_level - 1)) if status.backoff_level else 0.0
    )


def _enter(status: SliceStatus, stage: HealStage, now: float, seconds: float, **changes: bool) -> SliceStatus:
    return replace(status, stage=stage, since=now, until=now + seconds, **changes)
