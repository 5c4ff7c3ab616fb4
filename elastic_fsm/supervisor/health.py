"""Says which slices may be used: they have their hosts, are not being healed, and pass the script's probe."""

import asyncio
import logging
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from elastic_fsm.coordinator.agent_client import RemoteProcess
from elastic_fsm.machine import blame, healing
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.healing import HealStage
from elastic_fsm.machine.narration import name_slices
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration
from elastic_fsm.rpc.process_messages import RunProbe
from elastic_fsm.runtime.healing_log import log_changes
from elastic_fsm.runtime.hosts_file import HostRecord
from elastic_fsm.supervisor.host_records import HostRecords
from elastic_fsm.supervisor.membership import Membership

logger = logging.getLogger("elastic_fsm")


class SliceHealth:
    """We cannot restart a host. So a heal only keeps workers off a slice, and succeeds once the slice has hosts."""

    def __init__(
        self,
        policy: Policy,
        total_slices: int,
        membership: Membership,
        records: HostRecords | None,
        now: Callable[[], float],
    ) -> None:
        """`records` is None if the slices share one host. `now` gives Unix time, in which the records are kept."""
        self.on_change: Callable[[], None] = lambda: None
        self.on_healed: Callable[[int], None] = lambda index: None
        self.prober: RemoteProcess | None = None  # the worker that runs the script's probe, if the script has one
        self.ruled_out: frozenset[int] = frozenset()  # numbers of slices over which the state does not divide
        self._policy = policy
        self._slices = frozenset(range(total_slices))
        self._membership = membership
        self._records = records
        self._now = now
        self._loop = asyncio.get_running_loop()
        self._has_had_hosts: set[int] = set()
        self.healer = healing.HealerState()
        self._healer_timer: asyncio.TimerHandle | None = None
        self.suspects = blame.Suspects()
        self._suspects_offered: frozenset[int] = frozenset()
        self._unreaped: dict[RemoteProcess, int] = {}  # killed workers that have not exited, with their slices
        self._silent: dict[asyncio.Future[None], int] = {}  # their slices, until the agent has answered a ping
        self._accepted = self._slices  # by the script's probe
        self._accepted_at = 0.0
        self._probe_answer: asyncio.Future[None] = self._loop.create_future()

    @property
    def unreaped_slices(self) -> frozenset[int]:
        return frozenset(self._unreaped.values())

    def healthy(self, in_use: Collection[int], down: Collection[int] = ()) -> frozenset[int]:
        """The slices to report to the machine. Suspicion alone never takes away one that is `in_use`."""
        being_healed = (index for index, status in self.healer.slices.items() if status.stage is not HealStage.HEALTHY)
        healthy = self._accepted.difference(being_healed, self._membership.absent(), self._silent.values(), down)
        avoided = (self.suspects.at(self._now()) | self.unreaped_slices).difference(in_use)
        sizes = self._policy.sizes(len(self._slices))
        fewest = next((size for size in sizes if size not in self.ruled_out), sizes[-1])
        offered = blame.offered_slices(healthy, avoided, fewest)
        if needed := (offered & avoided) - self._suspects_offered:
            logger.warning("trying %s again, though suspect, since the job cannot run without it", name_slices(needed))
        self._suspects_offered = offered & avoided
        return offered

    async def refresh(self) -> None:
        """Asks the script's probe again, if a worker is there to run it."""
        self._check_hosts()
        if (prober := self.prober) and prober.is_connected:
            if self._probe_answer.done():
                self._probe_answer = self._loop.create_future()
            prober.send(RunProbe())
            waits: list[asyncio.Future[Any]] = [self._probe_answer, prober.exited]
            await asyncio.wait(waits, timeout=self._policy.slices.probe_timeout, return_when=asyncio.FIRST_COMPLETED)
        elif self._loop.time() - self._accepted_at > self._policy.slices.poll_interval:
            self._accepted = self._slices  # only new workers can ask the probe again

    def on_probe_answer(self, accepted: frozenset[int] | None) -> None:
        if accepted is not None:
            self._accepted = accepted
            self._accepted_at = self._loop.time()
        if not self._probe_answer.done():
            self._probe_answer.set_result(None)

    def on_diagnosis(self, diagnosis: blame.Diagnosis, at_start: bool) -> None:
        now, rules = self._now(), self._policy.healing.blame
        before, self.suspects = self.suspects, self.suspects.after_diagnosis(rules, diagnosis, now)
        if added := self.suspects.at(now) - before.at(now):
            message = "suspecting the hardware of %s; leaving it out for %s, if the job can run without it"
            self._log_after_decision(logger.warning, message, name_slices(added), format_duration(rules.avoid_for))
        self._keep_records(added)
        self.heal(diagnosis.down, at_start)

    def on_unreaped(self, index: int, process: RemoteProcess) -> None:
        """A killed worker has not exited. Either it is stuck in the kernel, or its whole host has stopped answering."""
        self._unreaped[process] = index
        self._silent[answered := process.agent.sync()] = index
        process.exited.add_done_callback(lambda _: self._forget(self._unreaped, process))
        answered.add_done_callback(lambda _: self._forget(self._silent, answered))

    def on_slice_added(self, index: int) -> None:
        hosts = [slot.agent.name for slot in self._membership.slices[index]]
        if self._records and (record := self._records.assign(index, hosts)):
            self._take_over(index, record)
        if index in self._has_had_hosts:
            self.on_healed(index)
        self._has_had_hosts.add(index)
        self.on_change()

    def heal(self, slices: Collection[int], at_start: bool = False) -> None:
        """`at_start` says that they failed before the attempt's first step."""
        if slices:
            self._step(healing.HealthObserved(dict.fromkeys(sorted(slices), False), self._now(), at_start))

    def report_progress(self, slices: Collection[int], committed: bool) -> None:
        if self.healer.slices:
            self._step(healing.Progressed(frozenset(slices), committed))

    def _take_over(self, index: int, record: HostRecord) -> None:
        """Gives the slice the record of its new hosts, in place of its own."""
        self.suspects = self.suspects.after_replacement(index, record.suspect_until)
        if record.status != self.healer.slices.get(index, healing.SliceStatus()):
            before, self.healer = self.healer, self.healer.with_status(index, record.status)
            if record.status.stage is HealStage.QUARANTINED and (left := record.status.until - self._now()) > 0:
                logger.warning("slice %d has hosts that are quarantined for another %s", index, format_duration(left))
            if record.status.until < before.next_deadline:
                self._schedule_healer()

    def _keep_records(self, slices: Iterable[Hashable]) -> None:
        for index in slices:
            assert isinstance(index, int)
            if self._records:
                status = self.healer.slices.get(index, healing.SliceStatus())
                self._records.update(index, HostRecord(status, self.suspects.avoid_until.get(index, 0.0)))

    def _schedule_healer(self) -> None:
        if self._healer_timer:
            self._healer_timer.cancel()
        if (deadline := self.healer.next_deadline) != NEVER:
            self._healer_timer = self._loop.call_later(deadline - self._now(), self._step, healing.HealerEvent())

    def _log_after_decision(self, log: Callable[..., None], *arguments: Any) -> None:
        """The machine has yet to log the fault, and the log should give the cause before its consequences."""
        self._loop.call_soon(log, *arguments)

    def _forget(self, table: dict[Any, int], key: object) -> None:
        del table[key]
        self.on_change()

    def _check_hosts(self) -> None:
        if any(status.stage is not HealStage.HEALTHY for status in self.healer.slices.values()):
            self._step(self._observe_hosts())

    def _observe_hosts(self) -> healing.HealthObserved:
        unknown = self._membership.absent() | self.healer.needs_resume
        return healing.HealthObserved(
            {index: None if index in unknown else True for index in self._slices}, self._now(), whole=True
        )

    def _step(self, event: healing.HealerEvent) -> None:
        """Feeds the healer the event, and then the answer to each action that follows from it."""
        first, now = self.healer, self._now()
        pending: list[healing.HealerEvent | healing.CheckHealth] = [event]
        for item in pending:
            before, item = self.healer, self._observe_hosts() if isinstance(item, healing.CheckHealth) else item
            self.healer, actions = healing.step(self._policy.healing, before, replace(item, time=now))
            pending += [healing.HealAnswered(act, True) if isinstance(act, healing.Heal) else act for act in actions]
            for index, status in self.healer.slices.items():
                if status.stage is HealStage.HEALTHY and before.stage_of(index) is not HealStage.HEALTHY:
                    assert isinstance(index, int)
                    self.on_healed(index)
        self._log_after_decision(log_changes, self._policy, "slice", first, self.healer)
        self._schedule_healer()
        self._keep_records(index for index, status in self.healer.slices.items() if status != first.slices.get(index))
        if len(pending) > 1 or any(self.healer.stage_of(index) is not first.stage_of(index) for index in first.slices):
            self.on_change()
