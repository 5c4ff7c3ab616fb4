"""Adds up the time of every slice by part of the breakdown, for both simulated and real runs."""

from elastic_fsm.sim.results import BreakdownPart

MICROSECONDS_PER_SECOND = 1_000_000

_PARTS_OF_ALL_SLICES = (BreakdownPart.WAITING, BreakdownPart.STOPPED)  # no slice counts as idle during these


def to_microseconds(seconds: float) -> int:
    return round(seconds * MICROSECONDS_PER_SECOND)


def to_seconds(microseconds: int) -> float:
    return microseconds / MICROSECONDS_PER_SECOND


class TimeLedger:
    """Counts in whole slice-microseconds, so that the parts sum to the total exactly."""

    def __init__(self, slices: int) -> None:
        self.slices = slices
        self.spent = dict.fromkeys(BreakdownPart, 0)  # in slice-microseconds
        self._since = 0
        self._part = BreakdownPart.WAITING
        self._busy = slices

    def switch_to(self, part: BreakdownPart, busy: int, now: float) -> None:
        """From now on, `busy` slices work on `part`, and the others are idle."""
        if (length := to_microseconds(now) - self._since) > 0:
            self.spent[self._part] += length * self._busy
            self.spent[BreakdownPart.IDLE_SLICES] += length * (self.slices - self._busy)
            self._since += length
        self._part = part
        self._busy = self.slices if part in _PARTS_OF_ALL_SLICES else busy

    def reassign(self, amount: int, part: BreakdownPart) -> None:
        """Moves `amount` slice-microseconds from goodput to `part`, once it is known what they were spent on."""
        self.spent[BreakdownPart.GOODPUT] -= amount
        self.spent[part] += amount

    def shares(self, end: float, kept: int) -> dict[BreakdownPart, float]:
        """Each part's share of the time up to `end`. Goodput beyond `kept` slice-microseconds is lost work.

        The ledger is not changed, so a live run can be asked again later.
        """
        spent = dict(self.spent)
        length = max(0, to_microseconds(end) - self._since)
        spent[self._part] += length * self._busy
        spent[BreakdownPart.IDLE_SLICES] += length * (self.slices - self._busy)
        spent[BreakdownPart.LOST_WORK] += spent[BreakdownPart.GOODPUT] - kept
        spent[BreakdownPart.GOODPUT] = kept
        if not any(spent.values()):  # no time has passed, but the shares must still sum to 1
            spent[self._part] = 1
        whole = sum(spent.values())
        return {part: amount / whole for part, amount in spent.items()}
