"""Turns the values of a policy's sections into the types that the model holds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from elastic_fsm.policy.document import Document, KeyPath, listed
from elastic_fsm.policy.findings import Finding, quote
from elastic_fsm.policy.model import Policy, Setting, Timeouts
from elastic_fsm.policy.quantities import NEVER, Interval, SliceCount, parse_duration

SECTIONS = {field.name: field.type for field in fields(Policy) if is_dataclass(field.type) and field.compare}

SHORTEST_LEARNED_LIMIT = 10.0
"""Under `timeouts.step: auto`. A pause of a few seconds, as for garbage collection, is no hang."""


def _positive_duration(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("write a duration above zero")
    return seconds


def _limit(value: int | str) -> float:
    return NEVER if value in ("never", "all") else int(value)


def _factor(value: float | str) -> float:
    return NEVER if value == "never" else float(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "slices.min": SliceCount.parse,
    "slices.max": SliceCount.parse,
    "slices.sizes": lambda value: None if value == "any" else tuple(sorted(map(int, value))),
    "slices.poll_interval": _positive_duration,
    "slices.probe_timeout": _positive_duration,
    "slices.lease": _positive_duration,
    "slices.stable_for": parse_duration,
    "retries.max": _limit,
    "retries.total": _limit,
    "retries.unexplained": _limit,
    "retries.backoff.initial": parse_duration,
    "retries.backoff.factor": float,
    "retries.backoff.max": parse_duration,
    "retries.backoff.jitter": float,
    "retries.backoff.seed": int,
    **{f"timeouts.{field.name}": _positive_duration for field in fields(Timeouts) if field.type is float},
    "timeouts.step": lambda value: SHORTEST_LEARNED_LIMIT if value == "auto" else _positive_duration(value),
    "snapshot.every": Interval.parse,
    "snapshot.copies": int,
    "checkpoint.every": Interval.parse,
    "checkpoint.keep": _limit,
    "checkpoint.keep_every": Interval.parse,
    "checkpoint.keep_best.by": str,
    "checkpoint.keep_best.mode": str,
    "checkpoint.keep_best.count": int,
    "preemption.grace": parse_duration,
    "preemption.signals": listed,
    "cleanup.clear_caches": bool,
    "cleanup.delete_live_arrays": bool,
    "healing.resume_delay": parse_duration,
    "healing.cooldown": parse_duration,
    "healing.timeout": _positive_duration,
    "healing.relapse_window": parse_duration,
    "healing.backoff.initial": _positive_duration,
    "healing.backoff.factor": float,
    "healing.backoff.max": _positive_duration,
    "healing.quarantine.after": _limit,
    "healing.quarantine.duration": _positive_duration,
    "healing.parallel": _limit,
    "healing.hold.above": lambda value: float(SliceCount.parse(value).share),
    "healing.hold.duration": parse_duration,
    "healing.blame.errors": listed,
    "healing.blame.hangs": _limit,
    "healing.blame.avoid_for": parse_duration,
    "numerics.watch": listed,
    "numerics.spike.window": int,
    "numerics.spike.deviations": _factor,
    "numerics.spike.rise": lambda value: float(value.rstrip("% ")) / 100,
    "numerics.spike.in_a_row": int,
    "numerics.compare_replicas": bool,
    "numerics.max_rollbacks": _limit,
    "numerics.max_trials": int,
    "numerics.quarantine_for": _positive_duration,
    "numerics.skip.initial": int,
    "numerics.skip.factor": float,
    "numerics.skip.total": _limit,
    "stragglers.slower_by": _factor,
    "stragglers.evict": bool,
    "stragglers.avoid_for": _positive_duration,
    "exit_codes.preempted": int,
    "exit_codes.restart": int,
}


def read_settings(document: Document) -> dict[str, Setting]:
    """The document's usable settings, by dotted name."""
    settings = {}
    for path, value in _leaves({key: document.data.get(key) for key in SECTIONS}, ()):
        name = ".".join(map(str, path))
        try:
            _PARSERS[name](value)
        except ValueError as error:
            document.report(path, f"{name} cannot be {quote(value)}; {error}", "bad-value")
        else:
            settings[name] = Setting(value, document.position(path))
    return settings


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Every value under nested mappings, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif value is not None:
        yield path, value


def build_sections(settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Builds the model's section objects, such as `Retries`, from settings by dotted name."""

    def build(name: str, kind: Any) -> Any:
        if name == "timeouts.learns_step":
            return settings["timeouts.step"].value == "auto"
        if name in _PARSERS:
            return _PARSERS[name](settings[name].value)
        return kind(**{field.name: build(f"{name}.{field.name}", field.type) for field in fields(kind)})

    return {name: build(name, kind) for name, kind in SECTIONS.items()}


def contradictions(policy: Policy) -> Iterator[Finding]:
    """Settings that cannot hold together, whatever the size of the job."""
    fewest, most = policy.slices.min, policy.slices.max
    if 0 < most.count < fewest.count or 0 < most.share < fewest.share < 1:
        advice = f"lower it, or raise the maximum ({policy.cite('slices.max')})"
        yield Finding(policy.settings["slices.min"].position, f"slices.min is above slices.max; {advice}", "no-size")
    elif (sizes := policy.slices.sizes) and not any(fewest.count <= size <= (most.count or size) for size in sizes):
        advice = f"add one ({policy.cite('slices.min')}, and {policy.cite('slices.max')})"
        yield Finding(
            policy.settings["slices.sizes"].position, f"slices.sizes has no allowed size; {advice}", "no-size"
        )
