"""Tracks which slices an attempt may use, from the answers to polls and from preemption notices."""

from elastic_fsm.machine.frozen_dataclass import replace, value

_SliceTimes = tuple[tuple[int, float], ...]


@value
class SliceAvailability:
    """A slice is `healthy` if it answers polls, is not under notice, and has done so for `slices.stable_for`."""

    healthy: frozenset[int] = frozenset()
    stabilizing: _SliceTimes = ()  # slices that came back, and when each will have been stable for long enough
    notices: _SliceTimes = ()  # slices under notice, and when each one's grace ends
    polled: bool = False  # whether any poll has been answered yet

    def after_poll(self, answering: frozenset[int], now: float, stable_for: float) -> "SliceAvailability":
        """Records a poll that the slices in `answering` passed. At the first poll, they are healthy at once."""
        if not (stable_for or self.notices):
            return SliceAvailability(answering, (), (), True)
        # A slice that is seen down has gone, so whatever answers under its id later is its replacement.
        notices = tuple((index, end) for index, end in self.notices if index in answering and now < end)
        candidates = answering.difference(index for index, _ in notices)
        known = dict(self.stabilizing)
        fresh = now + stable_for if self.polled else now
        ready_at = {index: known.get(index, fresh) for index in candidates - self.healthy}
        stabilizing = tuple(sorted((index, time) for index, time in ready_at.items() if now < time))
        return SliceAvailability(
            candidates.difference(index for index, _ in stabilizing), stabilizing, notices, polled=True
        )

    def after_notice(self, slices: frozenset[int], now: float, grace: float) -> "SliceAvailability":
        """Bars these slices from use until the grace period of their preemption notice ends."""
        # A repeated notice does not put the end off, but one that comes after the end is a new notice.
        standing = {index: end for index, end in self.notices if index not in slices or now < end}
        return replace(
            self,
            healthy=self.healthy - slices,
            stabilizing=tuple(entry for entry in self.stabilizing if entry[0] not in slices),
            notices=tuple(sorted((dict.fromkeys(slices, now + grace) | standing).items())),
        )

    def after_replacement(self, slices: frozenset[int]) -> "SliceAvailability":
        """Lifts the notices on slices that the supervisor has replaced."""
        return replace(self, notices=tuple(entry for entry in self.notices if entry[0] not in slices))

    def choose(self, count: int, preferred: tuple[int, ...]) -> tuple[int, ...]:
        """Picks `count` healthy slices for an attempt, keeping as many of `preferred` as it can."""
        if count == len(self.healthy):
            return tuple(sorted(self.healthy))
        kept = self.healthy.intersection(preferred)
        return tuple(sorted([*sorted(kept), *sorted(self.healthy - kept)][:count]))
