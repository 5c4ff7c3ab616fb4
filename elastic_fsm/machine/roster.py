"""Which slices may be used, going by polls and notices."""

from elastic_fsm.machine.values import replace, value

_Times = tuple[tuple[int, float], ...]


@value
class Roster:
    healthy: frozenset[int] = frozenset()
    settling: _Times = ()  # slices that came back, and when each will have been stable for long enough
    notices: _Times = ()  # slices under notice, and when each one's grace ends
    polled: bool = False

    def after_poll(self, answering: frozenset[int], now: float, stable_for: float) -> "Roster":
        if not (stable_for or self.notices):
            return Roster(answering, (), (), True)
        # A slice that is seen down has gone, so whatever answers under its id later is its replacement.
        notices = tuple((index, end) for index, end in self.notices if index in answering and now < end)
        candidates = answering.difference(index for index, _ in notices)
        known = dict(self.settling)
        fresh = now + stable_for if self.polled else now
        ready_at = {index: known.get(index, fresh) for index in candidates - self.healthy}
        settling = tuple(sorted((index, time) for index, time in ready_at.items() if now < time))
        return Roster(candidates.difference(index for index, _ in settling), settling, notices, polled=True)

    def after_notice(self, slices: frozenset[int], now: float, grace: float) -> "Roster":
        # A repeated notice does not put the end off, but one that comes after the end is a new notice.
        standing = {index: end for index, end in self.notices if index not in slices or now < end}
        return replace(
            self,
            healthy=self.healthy - slices,
            settling=tuple(entry for entry in self.settling if entry[0] not in slices),
            notices=tuple(sorted((dict.fromkeys(slices, now + grace) | standing).items())),
        )

    def after_replacement(self, slices: frozenset[int]) -> "Roster":
        return replace(self, notices=tuple(entry for entry in self.notices if entry[0] not in slices))

    def choose(self, count: int, preferred: tuple[int, ...]) -> tuple[int, ...]:
        """`count` healthy slices, keeping as many of `preferred` as it can."""
        if count == len(self.healthy):
            return tuple(sorted(self.healthy))
        kept = self.healthy.intersection(preferred)
        return tuple(sorted([*sorted(kept), *sorted(self.healthy - kept)][:count]))
