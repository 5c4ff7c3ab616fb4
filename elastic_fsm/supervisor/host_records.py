"""Keeps what is held against a slice with its hosts, so that the record follows them, and outlives the supervisor."""

from collections.abc import Callable, Mapping, Sequence

from elastic_fsm.machine.healing import HealStage
from elastic_fsm.runtime.hosts_file import HostRecord

_FORGET_AFTER_SECONDS = 86400.0
_CLEAN = HostRecord()


class HostRecords:
    def __init__(self, known: Mapping[str, HostRecord], now: float) -> None:
        self.by_host = {name: each for name, each in known.items() if now < _last_time(each) + _FORGET_AFTER_SECONDS}
        self.on_change: Callable[[], None] = lambda: None
        self._hosts: dict[int, Sequence[str]] = {}  # those that each slice has, or last had

    def assign(self, index: int, hosts: Sequence[str]) -> HostRecord | None:
        """The record that the slice takes over from its new hosts, or None if they are those that it had.

        Blame falls on whole slices, so one new host clears a slice: the host that it replaces may have been at fault.
        """
        if self._hosts.get(index) == hosts:
            return None
        self._hosts[index] = hosts
        return self.by_host[hosts[0]] if all(name in self.by_host for name in hosts) else _CLEAN

    def update(self, index: int, record: HostRecord) -> None:
        for name in self._hosts.get(index, ()):
            if self.by_host.get(name, _CLEAN) != record:
                self.by_host[name] = record
                if record == _CLEAN:
                    del self.by_host[name]
                self.on_change()


def _last_time(record: HostRecord) -> float:
    status = record.status
    return max(record.suspect_until, status.until if status.stage is HealStage.QUARANTINED else status.since)
