"""Decides when to heal each sick slice: `step(policy, state, event) -> (state, actions)`.

A heal suspends the slice, waits, resumes it, and checks its health again:

    HEALTHY -> BACKING_OFF -> QUEUED -> SUSPENDING -> SUSPENDED -> RESUMING -> COOLING_DOWN -> AWAITING_VERDICT

From there the slice is HEALTHY again, or the heal has failed and the slice backs off or is QUARANTINED.

The supervisor heals slices that only it controls. `elastic-fsm heal` heals cells that their own server and its
operators also stop and start (`HealerState.externally_managed`), so there each call is checked against the next list.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import field
from enum import StrEnum, auto
from typing import Final, Literal, TypeAlias

from elastic_fsm.machine.budget import grown_delay
from elastic_fsm.machine.frozen_dataclass import replace, value
from elastic_fsm.policy.model import Healing
from elastic_fsm.policy.quantities import NEVER

STOPPED: Final = "stopped"
"""The health of a slice that is known not to run: it was suspended, or it crashed and its server stopped it."""

ObservedHealth: TypeAlias = bool | Literal["stopped"] | None
"""True is healthy, and False and `STOPPED` are sick. None is unknown, which does not rule out that it is suspended."""

FEWEST_FOR_A_HOLD = 3
"""One or two sick slices are no sign of a common cause, even if the job has no others."""

# While the healer stops: the seconds between two resumes of a slice, and the wait for a list that confirms one.
_FINAL_RETRY_SECONDS = 1.0
_FINAL_CHECK_SECONDS = 5.0
# A server that restarts may list nothing for a while, which must not end a backoff or a quarantine.
_FORGET_AFTER_SECONDS = 3600.0


class HealStage(StrEnum):
    HEALTHY = auto()
    BACKING_OFF = auto()
    QUEUED = auto()  # due for a heal, and waiting for the concurrency limit or a hold to allow it
    SUSPENDING = auto()
    SUSPENDED = auto()
    IN_DOUBT = auto()  # the suspend call failed; the next list shows whether it took effect anyway
    LEFT_SUSPENDED = auto()  # the resume call failed; it is retried regardless of limits and holds
    RESUMING = auto()
    COOLING_DOWN = auto()
    AWAITING_VERDICT = auto()  # the next health check shows whether the heal worked
    QUARANTINED = auto()


_WAITING_FOR_A_HEAL = (HealStage.BACKING_OFF, HealStage.QUEUED, HealStage.QUARANTINED)
_CALL_IN_FLIGHT = (HealStage.SUSPENDING, HealStage.RESUMING)
_RESUME_ACKNOWLEDGED = (HealStage.COOLING_DOWN, HealStage.AWAITING_VERDICT)
_COUNTED_AGAINST_LIMIT = (*_CALL_IN_FLIGHT, HealStage.SUSPENDED, HealStage.COOLING_DOWN)


@value
class SliceStatus:
    """Where one slice is in its heal, and how its earlier heals went."""

    stage: HealStage = HealStage.HEALTHY
    since: float = -math.inf  # when the stage began
    until: float = NEVER  # when the stage times out
    backoff_level: int = 0  # recent failed heals and relapses; each lengthens the next backoff
    failed_heals: int = 0
    failed_starts: int = 0
    needs_resume: bool = False  # we may have suspended it, and do not yet know that it runs again
    doubt_until: float = -math.inf  # until then, a suspend call that got no answer may still take effect


@value
class HealerState:
    slices: Mapping[Hashable, SliceStatus] = field(default_factory=dict)  # only those that have been sick
    externally_managed: bool = False  # others stop and start these slices too, so a heal needs a fresh list
    hold_started: float = NEVER  # since when so many slices have looked sick that heals are held back
    stopping: bool = False
    missing_since: Mapping[Hashable, float] = field(default_factory=dict)  # slices that have left the list
    exempt: frozenset[Hashable] = frozenset()

    def stage_of(self, name: Hashable) -> HealStage:
        return self.slices[name].stage if name in self.slices else HealStage.HEALTHY

    def with_status(self, name: Hashable, status: SliceStatus) -> "HealerState":
        return replace(self, slices={**self.slices, name: status})

    def is_exempt(self, name: Hashable) -> bool:
        # A name read from a file is text, even where the slices are numbered.
        return name in self.exempt or str(name) in self.exempt

    @property
    def next_deadline(self) -> float:
        """When `step` must next be called with a plain `HealerEvent`, if nothing else happens first."""
        return min((status.until for status in self.slices.values()), default=NEVER)

    @property
    def needs_resume(self) -> frozenset[Hashable]:
        """The slices that would stay suspended by our doing if the healer ended now."""
        return frozenset(name for name, status in self.slices.items() if status.needs_resume)


@value
class HealerEvent:
    """The base of the healer's events. By itself, it says only that time has passed."""

    time: float = field(default=0.0, kw_only=True)


@value
class HealthObserved(HealerEvent):
    """The health of some slices, as it was at the time `as_of`."""

    health: Mapping[Hashable, ObservedHealth]
    as_of: float
    at_start: bool = False  # the sick slices failed before their first step
    whole: bool = False  # `health` names every slice that exists


@value
class HealAnswered(HealerEvent):
    """The call that a `Heal` action asked for has ended."""

    heal: "Heal"
    worked: bool | None  # None if the call timed out


@value
class Progressed(HealerEvent):
    """These slices finished their first step or, with `committed`, a save."""

    slices: frozenset[Hashable]
    committed: bool


@value
class FoundSuspended(HealerEvent):
    """The state file says that an earlier healer left these slices suspended."""

    slices: frozenset[Hashable]


@value
class ExemptionsRead(HealerEvent):
    """These are now all the slices that operators want left alone. A heal of one of them is abandoned."""

    slices: frozenset[Hashable]


@value
class HealerStopping(HealerEvent):
    """The healer is about to exit. It begins no more heals, and resumes the slices that it has suspended."""


@value
class Heal:
    """An action: suspend the slice if `stage` is SUSPENDING, or resume it if RESUMING. Answer with `HealAnswered`."""

    slice: Hashable
    stage: HealStage
    ordered: float  # when; it tells a late answer from the answer to a newer call


@value
class CheckHealth:
    """An action: ask for the slices' health now, ahead of the next poll. Answer with `HealthObserved`."""


def step(policy: Healing, before: HealerState, event: HealerEvent) -> tuple[HealerState, list[Heal | CheckHealth]]:
    """Applies the event, and every deadline that has passed by `event.time`."""
    now = event.time
    if isinstance(event, HealthObserved) and before.exempt:
        event = replace(event, health={name: seen for name, seen in event.health.items() if not before.is_exempt(name)})
    state = _apply_to_healer(policy, before, event)
    slices = {**state.slices, **_apply_to_slices(policy, state, event)}
    for name, status in slices.items():
        while status.until <= now:
            status = _after_deadline(policy, state, status, now)
        slices[name] = _wind_down(policy, status, now) if state.stopping else status
    state = replace(state, slices=slices)
    for name in _heals_to_begin(policy, state, event):
        slices[name] = _enter(slices[name], HealStage.SUSPENDING, now, policy.timeout, needs_resume=True)
    return state, _actions(before, state, event)


def _actions(before: HealerState, after: HealerState, event: HealerEvent) -> list[Heal | CheckHealth]:
    """What the stages that have just begun call for."""
    entered = {
        name: status.stage
        for name, status in after.slices.items()
        if status.since == event.time and status != before.slices.get(name)
    }
    actions: list[Heal | CheckHealth] = [
        Heal(name, stage, event.time) for name, stage in entered.items() if stage in _CALL_IN_FLIGHT
    ]
    need_fresh_health = {HealStage.AWAITING_VERDICT, HealStage.IN_DOUBT}
    if not isinstance(event, HealthObserved):
        need_fresh_health.add(HealStage.QUEUED)
    if need_fresh_health.intersection(entered.values()):
        actions.append(CheckHealth())
    return actions


def is_sick(health: ObservedHealth) -> bool:
    return health is False or health == STOPPED


def _apply_to_healer(policy: Healing, state: HealerState, event: HealerEvent) -> HealerState:
    """The event's effect on the healer as a whole."""
    match event:
        case HealerStopping():
            return replace(state, stopping=True)
        case ExemptionsRead():
            state = replace(state, exempt=event.slices)
            return replace(state, slices={name: s for name, s in state.slices.items() if not state.is_exempt(name)})
        case HealthObserved(whole=True):
            return _forget_missing(_update_hold(policy, state, event), event)
    return state


def _update_hold(policy: Healing, state: HealerState, event: HealthObserved) -> HealerState:
    """Holds heals back while most slices look sick, because the cause is then probably not in the slices."""
    suspended = state.needs_resume
    sick = sum(is_sick(health) or (health is None and name in suspended) for name, health in event.health.items())
    on_hold = sick >= FEWEST_FOR_A_HOLD and sick > policy.hold.above * len(event.health)
    return replace(state, hold_started=min(state.hold_started, event.time) if on_hold else NEVER)


def _forget_missing(state: HealerState, event: HealthObserved) -> HealerState:
    now = event.time
    missing_since = {name: state.missing_since.get(name, now) for name in state.slices if name not in event.health}
    forgotten = {name for name, since in missing_since.items() if now >= since + _FORGET_AFTER_SECONDS}
    slices = {name: status for name, status in state.slices.items() if name not in forgotten}
    return replace(state, slices=slices, missing_since=missing_since)


def _heals_to_begin(policy: Healing, state: HealerState, event: HealerEvent) -> list[Hashable]:
    """The slices that have been queued longest, as many as the concurrency limit allows."""
    if state.stopping:
        return []
    queue = [name for name, status in state.slices.items() if status.stage is HealStage.QUEUED]
    if state.externally_managed:
        health = event.health if isinstance(event, HealthObserved) else {}
        queue = [name for name in queue if is_sick(health.get(name))]
    limit = policy.parallel
    if state.hold_started != NEVER:
        limit = 1 if event.time >= state.hold_started + policy.hold.duration else 0
    free = limit - sum(status.stage in _COUNTED_AGAINST_LIMIT for status in state.slices.values())
    queue.sort(key=lambda name: state.slices[name].since)
    return queue[: int(max(0, min(free, len(queue))))]


def _apply_to_slices(policy: Healing, state: HealerState, event: HealerEvent) -> Mapping[Hashable, SliceStatus]:
    """The new status of each slice that the event concerns."""
    slices = state.slices
    now = event.time
    match event:
        case HealthObserved():
            return {
                name: _after_health_check(policy, state, slices.get(name, SliceStatus()), health, event)
                for name, health in event.health.items()
                if name in slices or is_sick(health)
            }
        case HealAnswered(Heal(name, stage, ordered)) if name in slices:
            if (slices[name].stage, slices[name].since) != (stage, ordered):  # the call was given up on
                return {}
            return {name: _after_call(policy, state, slices[name], event.worked, now)}
        case Progressed():
            return {
                name: SliceStatus() if event.committed else replace(slices[name], failed_starts=0)
                for name in event.slices
                if name in slices and slices[name].stage is HealStage.HEALTHY
            }
        case FoundSuspended():
            due_now = SliceStatus(HealStage.SUSPENDED, since=now, until=now, needs_resume=True)
            return {name: due_now for name in event.slices if not state.is_exempt(name)}
    return {}


def _after_call(
    policy: Healing, state: HealerState, status: SliceStatus, worked: bool | None, now: float
) -> SliceStatus:
    """A suspend or resume call has succeeded, failed or timed out."""
    suspending = status.stage is HealStage.SUSPENDING
    if worked and suspending:
        return _enter(status, HealStage.SUSPENDED, now, policy.resume_delay)
    if worked and status.doubt_until <= now:
        # A server can acknowledge a resume and then lose it, so only a later list shows that the slice runs.
        return _enter(status, HealStage.COOLING_DOWN, now, policy.cooldown, needs_resume=state.externally_managed)
    if not state.externally_managed:
        return _after_failed_heal(policy, status, now)
    if suspending:
        doubt_until = now + policy.timeout if worked is None and policy.timeout != NEVER else now
        return _enter(replace(status, doubt_until=doubt_until), HealStage.IN_DOUBT, now, NEVER)
    return _retry_resume(policy, status, now)


def _after_health_check(
    policy: Healing, state: HealerState, status: SliceStatus, health: ObservedHealth, event: HealthObserved
) -> SliceStatus:
    now = event.time
    if event.as_of < status.since:  # the check began before this stage did, so it says nothing about it
        return status
    may_be_suspended = health is None or health == STOPPED
    if status.stage is HealStage.IN_DOUBT and may_be_suspended:  # the suspend took effect after all
        return _enter(replace(status, doubt_until=now), HealStage.SUSPENDED, now, policy.resume_delay)
    if event.as_of < status.doubt_until:
        return status
    if status.stage in (HealStage.IN_DOUBT, HealStage.LEFT_SUSPENDED):
        if may_be_suspended:
            return status
        status = replace(status, stage=HealStage.AWAITING_VERDICT, needs_resume=False)
    if state.externally_managed and status.stage in (*_RESUME_ACKNOWLEDGED, *_WAITING_FOR_A_HEAL):
        if health != STOPPED:
            status = replace(status, needs_resume=False)
        elif state.stopping and status.needs_resume:  # the resume was lost, and no later heal will make up for it
            return _retry_resume(policy, status, now)
        if health is True and status.stage in _WAITING_FOR_A_HEAL:  # it recovered, or someone else restarted it
            status = replace(status, stage=HealStage.AWAITING_VERDICT)
    if status.stage is HealStage.AWAITING_VERDICT and health is True:
        return _enter(replace(status, failed_heals=0), HealStage.HEALTHY, now, NEVER)
    if status.stage is HealStage.AWAITING_VERDICT and is_sick(health):
        return _after_failed_heal(policy, status, now)
    if status.stage is HealStage.HEALTHY and is_sick(health):
        return _after_falling_sick(policy, status, event)
    return status


def _after_deadline(policy: Healing, state: HealerState, status: SliceStatus, now: float) -> SliceStatus:
    match status.stage:
        case HealStage.BACKING_OFF:
            return _enter(status, HealStage.QUEUED, now, NEVER)
        case HealStage.SUSPENDED | HealStage.LEFT_SUSPENDED:
            return _enter(status, HealStage.RESUMING, now, policy.timeout)
        case HealStage.COOLING_DOWN:
            return _enter(status, HealStage.AWAITING_VERDICT, now, NEVER)
        case HealStage.AWAITING_VERDICT:  # only while stopping: no list came, so believe the acknowledgement
            return replace(status, until=NEVER, needs_resume=False)
        case HealStage.QUARANTINED:
            return SliceStatus(HealStage.QUEUED, since=now, needs_resume=status.needs_resume)
    return _after_call(policy, state, status, None, now)


def _wind_down(policy: Healing, status: SliceStatus, now: float) -> SliceStatus:
    """The healer is stopping: skips the waits that stand between a suspended slice and its confirmed resume."""
    if not status.needs_resume or status.stage in _CALL_IN_FLIGHT:
        return status
    if status.stage is HealStage.AWAITING_VERDICT and status.until != NEVER:  # its final check is under way
        return status
    if status.stage in _RESUME_ACKNOWLEDGED:
        return _enter(status, HealStage.AWAITING_VERDICT, now, _FINAL_CHECK_SECONDS)
    if status.stage is HealStage.LEFT_SUSPENDED and now < status.since + _FINAL_RETRY_SECONDS:
        return replace(status, until=status.since + _FINAL_RETRY_SECONDS)
    return _enter(status, HealStage.RESUMING, now, policy.timeout)


def _retry_resume(policy: Healing, status: SliceStatus, now: float) -> SliceStatus:
    status = replace(status, backoff_level=status.backoff_level + 1)
    return _enter(status, HealStage.LEFT_SUSPENDED, now, _backoff_seconds(policy, status))


def _after_falling_sick(policy: Healing, status: SliceStatus, event: HealthObserved) -> SliceStatus:
    """The first heal begins at once. A slice that was healed only recently backs off first."""
    relapsed = event.time - status.since < policy.relapse_window or (event.at_start and status.failed_starts > 0)
    status = replace(
        status,
        backoff_level=status.backoff_level + 1 if relapsed else 0,
        failed_starts=status.failed_starts + event.at_start,
    )
    return _back_off_or_quarantine(policy, status, event.time)


def _after_failed_heal(policy: Healing, status: SliceStatus, now: float) -> SliceStatus:
    status = replace(status, backoff_level=status.backoff_level + 1, failed_heals=status.failed_heals + 1)
    return _back_off_or_quarantine(policy, status, now)


def _back_off_or_quarantine(policy: Healing, status: SliceStatus, now: float) -> SliceStatus:
    if status.failed_heals + status.failed_starts >= policy.quarantine.after:
        return _enter(status, HealStage.QUARANTINED, now, policy.quarantine.duration)
    return _enter(status, HealStage.BACKING_OFF, now, _backoff_seconds(policy, status))


def _backoff_seconds(policy: Healing, status: SliceStatus) -> float:
    if status.backoff_level == 0:
        return 0.0
    return min(policy.backoff.max, grown_delay(policy.backoff, status.backoff_level - 1))


def _enter(status: SliceStatus, stage: HealStage, now: float, seconds: float, **changes: bool) -> SliceStatus:
    """Begins a stage that times out after `seconds`."""
    return replace(status, stage=stage, since=now, until=now + seconds, **changes)
