"""Tells operators what the healer has decided, and what it will do next."""

import logging

from elastic_fsm.machine.healing import HealerState, HealStage, SliceStatus
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration

logger = logging.getLogger("elastic_fsm")


def log_changes(policy: Policy, noun: str, before: HealerState, after: HealerState) -> None:
    """Logs what one step of the healer changed. `noun` is the reader's word for a slice: "slice" or "cell"."""
    if before.hold_started == NEVER and after.hold_started != NEVER:
        logger.warning(
            "many %ss look sick at once (%s); holding back for %s, then healing one at a time",
            noun,
            policy.cite("healing.hold.above"),
            format_duration(policy.healing.hold.duration),
        )
    if before.exempt != after.exempt:
        _log_exemptions(noun, before, after)
    for name, status in after.slices.items():
        if status.stage is not before.stage_of(name):
            _log_new_stage(policy, f"{noun} {name!r}", status)
            if after.externally_managed:
                _log_external_stage(f"{noun} {name!r}", before.stage_of(name), status)


def _log_exemptions(noun: str, before: HealerState, after: HealerState) -> None:
    for name in sorted(after.exempt - before.exempt, key=str):
        logger.info("%s %r is exempt; it will not be suspended or resumed", noun, name)
    for name in sorted(before.exempt - after.exempt, key=str):
        logger.info("%s %r is no longer exempt; it will be healed if it is sick", noun, name)
    for name in before.needs_resume - after.needs_resume:
        logger.warning("%s %r was exempted in the middle of a heal; it may stay suspended", noun, name)


def _log_new_stage(policy: Policy, subject: str, status: SliceStatus) -> None:
    duration = format_duration(status.until - status.since)
    match status.stage:
        case HealStage.QUARANTINED:
            failures = f"{status.failed_heals} failed heals and {status.failed_starts} failed starts"
            limit = policy.cite("healing.quarantine.after")
            logger.warning("%s is quarantined after %s (%s); next try: %s", subject, failures, limit, duration)
        case HealStage.BACKING_OFF:
            logger.warning("%s has failed again; healing it in %s", subject, duration)
        case HealStage.SUSPENDED:
            logger.info("%s is suspended; resuming it in %s", subject, duration)
        case HealStage.LEFT_SUSPENDED:
            logger.warning("%s may still be suspended; resuming it again in %s", subject, duration)
        case HealStage.HEALTHY:
            logger.info("%s is healed", subject)


def _log_external_stage(subject: str, earlier: HealStage, status: SliceStatus) -> None:
    """The stages that the supervisor reports in its own words, and that a healer of cells must report here."""
    match status.stage:
        case HealStage.QUEUED if earlier is HealStage.HEALTHY:
            logger.warning("%s is sick; it is queued for a heal", subject)
        case HealStage.SUSPENDING:
            logger.warning("%s is sick; suspending it", subject)
        case HealStage.COOLING_DOWN:
            logger.info(
                "%s is resumed; checking its health in %s", subject, format_duration(status.until - status.since)
            )
