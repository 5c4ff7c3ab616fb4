"""Groups the hosts that join into the job's slices, by the slice name that each gives.

A name takes one of the job's slice indices once it has enough usable hosts. Further hosts and names stand by.
"""

import collections
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.machine import events
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc.channel import Link
from elastic_fsm.rpc.join_messages import Join
from elastic_fsm.runtime.driver import PostEvent
from elastic_fsm.supervisor.gathering import Gathering
from elastic_fsm.supervisor.membership import Membership, WorkerSlot

_MOST_SLICES_LOGGED = 32  # at the start, where a line for each would bury the rest

logger = logging.getLogger("elastic_fsm")


@dataclass(eq=False)
class JoinedHost:
    agent: AgentClient
    join: Join
    is_noticed: bool = False  # it is about to be taken away, so no attempt may start on it


class SliceAssembly:
    def __init__(
        self,
        policy: Policy,
        membership: Membership,
        post: PostEvent,
        total_slices: int,
        width: int,
        known_indices: Mapping[str, int],
    ) -> None:
        """`width` is the number of hosts in a slice. `known_indices` are those that an earlier supervisor gave."""
        self.width = width
        self.hosts: dict[str, JoinedHost] = {}  # by `Join.instance`
        self.groups: dict[str, list[JoinedHost]] = collections.defaultdict(list)  # by slice name
        self.on_new_index: Callable[[], None] = lambda: None
        self.on_new_hosts: Callable[[int], None] = lambda index: None  # not those that the slice last had
        self.gathering = Gathering(policy, total_slices, on_end=self._form_first_slices)
        self._membership = membership
        self._post = post
        self._total_slices = total_slices
        self._last_name = {index: name for name, index in known_indices.items() if 0 <= index < total_slices}
        self._last_hosts: dict[int, list[str]] = {}
        self._last_index = {name: index for index, name in self._last_name.items()}
        self._by_agent: dict[AgentClient, JoinedHost] = {}
        self._filled: dict[str, list[JoinedHost]] = {}  # the names that have an index, with the hosts in use
        self._free = set(range(total_slices))
        self._standing_by: dict[str, None] = {}  # names with enough hosts and no index, longest waiting first
        self._in_use: Collection[int] = frozenset()
        self._deferred: dict[str, None] = {}  # names whose hosts change once the attempt has left them
        self._host_names: dict[str, str] = {}  # by instance; a host that comes back gets the same

    @property
    def indices(self) -> dict[str, int]:
        """The index that each name has, or last had."""
        return dict(self._last_index)

    def is_in_a_slice(self, host: JoinedHost) -> bool:
        return host in self._filled.get(host.join.slice_name, ())

    def host_of(self, agent: AgentClient) -> JoinedHost | None:
        """None for the supervisor's own agent, and for one that has been lost."""
        return self._by_agent.get(agent)

    def admit(self, join: Join, link: Link) -> JoinedHost:
        if earlier := self.hosts.get(join.instance):
            earlier.agent.disconnect("it has connected again")
        if join.ready.files and not self._filled:  # every slice was cut off, and the others will be back too
            self.gathering.begin_again()
        agent = self._membership.add_agent(self._unique_name(join), link, join.ready)
        host = self.hosts[join.instance] = JoinedHost(agent, join)
        self._by_agent[agent] = host
        agent.after_loss = lambda: self._remove(host)
        self.groups[join.slice_name].append(host)
        self.update(join.slice_name)
        if not self.gathering.is_over:
            if len(self.hosts) <= _MOST_SLICES_LOGGED:
                ready = len(self._standing_by)
                logger.info("%s has joined; %d of %d slices have their hosts", agent.name, ready, self._total_slices)
            self.gathering.on_arrival(self._standing_by.keys())
        elif not self.is_in_a_slice(host):
            self._explain_wait(join.slice_name)
        return host

    def set_width(self, width: int) -> None:
        self.width = width
        for name in list(self.groups):
            self.update(name)

    def set_in_use(self, slices: Collection[int]) -> None:
        """The slices of the live attempt. They keep their hosts until it ends, unless one is lost."""
        self._in_use = frozenset(slices)
        for name in [name for name in self._deferred if self._last_index[name] not in self._in_use]:
            self.update(name)

    def update(self, name: str) -> None:
        """Call it whenever a host of this name has come, gone, or changed in whether it is usable."""
        current, chosen = self._filled.get(name), self._choose(name)
        if current is not None and current != chosen:
            index = self._last_index[name]
            if not any(host.agent.lost.done() for host in current):
                if name not in self._deferred:
                    self._post(events.Noticed(frozenset({index})), None)
                if index in self._in_use:
                    self._deferred[name] = None
                    return
            self._vacate(name)
            if chosen:
                self._fill(name, index)
        elif current is None and chosen:
            self._standing_by[name] = None
        elif current is None:
            self._standing_by.pop(name, None)
        self._deferred.pop(name, None)
        self._fill_free_indices()

    def _choose(self, name: str) -> list[JoinedHost] | None:
        """The hosts that should make up this slice, if there are enough. Those in use stay."""
        current = set(self._filled.get(name, ()))
        usable = [host for host in self.groups.get(name, ()) if not host.is_noticed]
        chosen = sorted(usable, key=lambda host: host not in current)[: self.width]
        chosen.sort(key=lambda host: (host.join.place, len(host.agent.name), host.agent.name))
        return chosen if len(chosen) == self.width else None

    def _fill_free_indices(self, is_quiet: bool = False) -> None:
        if not (self.gathering.is_over and self._free):
            return
        for name in list(self._standing_by):  # first those that have an index of their own
            own = self._last_index.get(name, int(name) if name.isdecimal() and len(name) < 10 else None)
            if own in self._free:
                self._fill(name, own, is_quiet)
        if self._standing_by:
            unclaimed_first = sorted(self._free, key=lambda index: (index in self._last_name, index))
            for name, index in zip(list(self._standing_by), unclaimed_first, strict=False):
                self._fill(name, index, is_quiet)

    def _fill(self, name: str, index: int, is_quiet: bool = False) -> None:
        hosts = self._filled[name] = self._choose(name) or []
        self._standing_by.pop(name, None)
        self._free.remove(index)
        names = sorted(host.agent.name for host in hosts)
        if self._last_name.get(index, name) != name or self._last_hosts.get(index, names) != names:
            self.on_new_hosts(index)
        self._last_hosts[index] = names
        if self._last_name.get(index) != name:
            self._last_index.pop(self._last_name.get(index, ""), None)
            self._last_name.pop(self._last_index.get(name, -1), None)
            self._last_name[index] = name
            self._last_index[name] = index
            self.on_new_index()
        if not is_quiet:
            logger.info("slice %d is %s", index, f"{name}, of {len(hosts)} hosts" if hosts[1:] else hosts[0].agent.name)
        slots = [WorkerSlot(host.agent, sees_run_dir=host.join.sees_run_dir) for host in hosts]
        self._membership.add_slice(index, slots)

    def _vacate(self, name: str) -> None:
        del self._filled[name]
        self._free.add(index := self._last_index[name])
        self._membership.remove_slice(index)

    def _remove(self, host: JoinedHost) -> None:
        name = host.join.slice_name
        del self.hosts[host.join.instance], self._by_agent[host.agent]
        self.groups[name].remove(host)
        if not self.groups[name]:
            del self.groups[name]
        self.update(name)

    def _unique_name(self, join: Join) -> str:
        numbered = (f"{join.name} #{number}" for number in itertools.count(2))
        choices = itertools.chain([self._host_names.get(join.instance, join.name), join.name], numbered)
        name = self._host_names[join.instance] = next(each for each in choices if each not in self._membership.agents)
        return name

    def _form_first_slices(self) -> None:
        names = sorted(self._standing_by, key=lambda name: (name not in self._last_index, len(name), name))
        self._standing_by = dict.fromkeys(names)
        self._fill_free_indices(is_quiet=len(names) > _MOST_SLICES_LOGGED)
        for name in itertools.islice(filter(self._has_idle_hosts, self.groups), _MOST_SLICES_LOGGED):
            self._explain_wait(name)

    def _has_idle_hosts(self, name: str) -> bool:
        return len(self.groups[name]) > len(self._filled.get(name, ()))

    def _explain_wait(self, name: str) -> None:
        count = sum(not host.is_noticed for host in self.groups[name])
        if count < self.width:
            logger.info("the slice named %s has %d of its %d hosts so far", name, count, self.width)
        elif name in self._standing_by:
            logger.info("the slice named %s stands by, since the job has all its slices (--slices)", name)
        elif count > self.width:
            message = "the slice named %s has %d hosts, and uses %d (--workers-per-slice); the others stand by"
            logger.warning(message, name, count, self.width)
