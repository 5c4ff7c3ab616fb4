"""Works out the parts of a status that a live run and a reader of its journal find in the same way."""

from collections.abc import Collection

from elastic_fsm.machine.numerics import NumericsState, standing
from elastic_fsm.machine.state import Budget, MachineState
from elastic_fsm.machine.stragglers import SpeedState
from elastic_fsm.policy.model import Retries
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.runtime.journal import Line
from elastic_fsm.runtime.status_file import Health, LastSave, RetriesLeft

_FREQUENT_EVENTS = ("committed", "checked", "logged")


def is_news(line: Line) -> bool:
    """Whether the status file is replaced at once for this line. The rest may come with every step."""
    return line.get("event") not in _FREQUENT_EVENTS


class RecentHistory:
    """What journal lines say and the machine's state does not: the times of the saves, the speed, the last message."""

    def __init__(self) -> None:
        self.time = 0.0  # of the newest line
        self.message = ""
        self.snapshot: LastSave | None = None
        self.step_seconds: float | None = None  # between the attempt's last two commits
        self._checkpoint = LastSave(0, None)
        self._timed: tuple[int, float] | None = None  # a step of this attempt, and the stepping time up to it

    def add(self, line: Line) -> None:
        event = line["input"]
        match event["type"]:
            case "started":
                self.snapshot = self.step_seconds = self._timed = None
            case "resumed":
                self.step_seconds = self._timed = None
                if self.snapshot and self.snapshot.step > event["step"]:  # it was lost, or given up
                    self.snapshot = None
            case "stepped":
                self._time_steps(event["step"], event["seconds"])
            case "committed":
                self.snapshot = LastSave(event["step"], line["time"])
                self._time_steps(event["step"], event.get("seconds"))
            case "stored":
                self._checkpoint = LastSave(event["step"], line["time"])
        self.message = str(line.get("message", self.message))
        self.time = line["time"]

    def checkpoint(self, stored_step: int) -> LastSave | None:
        """The newest checkpoint, with no time if its line was not among those added."""
        if not stored_step:
            return None
        return self._checkpoint if self._checkpoint.step == stored_step else LastSave(stored_step, None)

    def _time_steps(self, step: int, seconds: float | None) -> None:
        if seconds is None:
            return
        if self._timed and step > self._timed[0] and seconds > self._timed[1]:
            self.step_seconds = (seconds - self._timed[1]) / (step - self._timed[0])
        self._timed = step, seconds


def retries_left(limits: Retries, budget: Budget) -> RetriesLeft:
    def left(limit: float, spent: int) -> int | None:
        return None if limit == NEVER else max(0, int(limit) - spent)

    return RetriesLeft(left(limits.max, budget.retries), left(limits.total, budget.total_retries))


def excluded_slices(
    numerics: NumericsState, speed: SpeedState, drained: Collection[int], now: float
) -> dict[int, Health]:
    """The slices that the machine leaves out. These outlive a launch."""
    return {
        **{each.slice: Health.EVICTED for each in standing(speed.evicted, now)},
        **{each.slice: Health.QUARANTINED for each in standing(numerics.quarantined, now)},
        **dict.fromkeys(drained, Health.DRAINED),
    }


def slice_health(state: MachineState, now: float) -> dict[int, Health]:
    """Each slice's health, as far as the machine knows it. A later entry overrides an earlier one."""
    availability, straggler = state.availability, state.straggler
    active = state.slices_in_use
    noticed = dict.fromkeys((index for index, _ in availability.notices), Health.NOTICED)
    return {
        **dict.fromkeys(range(state.total_slices), Health.DOWN if availability.polled else Health.UNKNOWN),
        **dict.fromkeys(availability.healthy, Health.SPARE),
        **dict.fromkeys((index for index, _ in availability.stabilizing), Health.STABILIZING),
        **noticed,
        **excluded_slices(state.numerics, state.speed, state.control.drained, now),
        **{index: noticed.get(index, Health.ACTIVE) for index in active},
        **dict.fromkeys((straggler.slice, *straggler.other_slices) if straggler and active else (), Health.SLOW),
    }
