"""Finds damage in a journal's events that their fields' types do not show."""

from elastic_fsm.machine import events

_LONGEST_SECONDS = 1e11
_SHORTEST_STEP_SECONDS = 1e-12


def is_damaged(event: events.Event) -> bool:
    match event:
        case events.Stored(new_nan=path, step_without_nan=step):
            return not (isinstance(path, str) and type(step) is int and 0 <= step < 2**63)
        case events.Logged():
            return not _are_curves(event.curves)
        case events.NumbersBad():
            return event.fault is None or not _are_curves(event.curves)
        case events.Timed(straggler=slow):
            step_times = (slow.step_seconds, slow.expected_seconds) if slow else ()
            return not (
                all(map(_is_duration, (event.step_seconds, event.slow_for)))
                and all(_SHORTEST_STEP_SECONDS < seconds < _LONGEST_SECONDS for seconds in step_times)
            )
    return False


def _is_duration(seconds: float | None) -> bool:
    return seconds is not None and 0 <= seconds < _LONGEST_SECONDS


def _are_curves(curves: tuple[events.Curve, ...] | None) -> bool:
    return curves is not None and all(
        len(curve.steps) == len(curve.values) and min(curve.steps, default=0) >= 0 for curve in curves
    )
