"""Books every slice's time to one part, in whole microseconds, so that the parts sum to the whole exactly."""

from elastic_fsm.sim.results import Part

TICKS = 1_000_000

_OF_ALL_SLICES = (Part.WAITING, Part.STOPPED)


def ticks(seconds: float) -> int:
    return round(seconds * TICKS)


class Ledger:
    def __init__(self, slices: int) -> None:
        self.slices = slices
        self.spent = dict.fromkeys(Part, 0)  # in slice-microseconds
        self._since, self._part, self._busy = 0, Part.WAITING, slices

    def turn_to(self, part: Part, busy: int, now: float) -> None:
        """From now on, `busy` slices work on `part`, and the others are idle."""
        if (length := ticks(now) - self._since) > 0:
            self.spent[self._part] += length * self._busy
            self.spent[Part.IDLE_SLICES] += length * (self.slices - self._busy)
            self._since += length
        self._part, self._busy = part, self.slices if part in _OF_ALL_SLICES else busy

    def rebook(self, amount: int, part: Part) -> None:
        """What was taken for goodput has turned out to be something else."""
        self.spent[Part.GOODPUT] -= amount
        self.spent[part] += amount

    def shares(self, end: float, kept: int) -> dict[Part, float]:
        """Leaves the ledger as it is. All work beyond `kept` was lost."""
        spent, length = dict(self.spent), max(0, ticks(end) - self._since)
        spent[self._part] += length * self._busy
        spent[Part.IDLE_SLICES] += length * (self.slices - self._busy)
        spent[Part.LOST_WORK] += spent[Part.GOODPUT] - kept
        spent[Part.GOODPUT] = kept
        if not (whole := sum(spent.values())):
            spent[self._part] = whole = 1
        return {part: amount / whole for part, amount in spent.items()}
