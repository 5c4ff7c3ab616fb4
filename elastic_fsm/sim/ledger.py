"""Books every slice's time to one part, in whole microseconds, so that the parts sum to the whole exactly."""

from elastic_fsm.sim.results import BreakdownPart

MICROSECONDS_PER_SECOND = 1_000_000

_OF_ALL_SLICES = (BreakdownPart.WAITING, BreakdownPart.STOPPED)


def to_microseconds(seconds: float) -> int:
    return round(seconds * MICROSECONDS_PER_SECOND)


class TimeLedger:
    def __init__(self, slices: int) -> None:
        self.slices = slices
        self.spent = dict.fromkeys(BreakdownPart, 0)  # in slice-microseconds
        self._since, self._part, self._busy = 0, BreakdownPart.WAITING, slices

    def switch_to(self, part: BreakdownPart, busy: int, now: float) -> None:
        """From now on, `busy` slices work on `part`, and the others are idle."""
        if (length := to_microseconds(now) - self._since) > 0:
            self.spent[self._part] += length * self._busy
            self.spent[BreakdownPart.IDLE_SLICES] += length * (self.slices - self._busy)
            self._since += length
        self._part, self._busy = part, self.slices if part in _OF_ALL_SLICES else busy

    def reassign(self, amount: int, part: BreakdownPart) -> None:
        """What was taken for goodput has turned out to be something else."""
        self.spent[BreakdownPart.GOODPUT] -= amount
        self.spent[part] += amount

    def shares(self, end: float, kept: int) -> dict[BreakdownPart, float]:
        """Leaves the ledger as it is. All work beyond `kept` was lost."""
        spent, length = dict(self.spent), max(0, to_microseconds(end) - self._since)
        spent[self._part] += length * self._busy
        spent[BreakdownPart.IDLE_SLICES] += length * (self.slices - self._busy)
        spent[BreakdownPart.LOST_WORK] += spent[BreakdownPart.GOODPUT] - kept
        spent[BreakdownPart.GOODPUT] = kept
        if not (whole := sum(spent.values())):
            spent[self._part] = whole = 1
        return {part: amount / whole for part, amount in spent.items()}
