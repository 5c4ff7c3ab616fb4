"""One supervised attempt: tells its crew what the machine wants, and the machine what the crew reports."""

import asyncio
from dataclasses import replace

from elastic_fsm.launch.archive import StorageError
from elastic_fsm.launch.base import Base
from elastic_fsm.launch.crew import HEARSAY_SECONDS, Crew
from elastic_fsm.launch.incident import Evidence, WorkerError
from elastic_fsm.launch.processes import silence_seconds
from elastic_fsm.launch.vault import Generation
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import Resume
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.policy.vocabulary import State, Trigger
from elastic_fsm.runtime.channel import Message
from elastic_fsm.runtime.step_sync import SyncRequest
from elastic_fsm.runtime.watchdog import TimeLimit


class Shift:
    def __init__(self, base: Base, resume: Resume) -> None:
        self.crew = Crew(resume.attempt, base.pool.start_workers(resume.attempt, resume.slices), self)
        self.stopped = asyncio.Event()  # every worker has saved, and is idle
        self.finished = False
        self._base = base
        self._noticed: set[int] = set()
        self._to_disk = False
        self._restoring = base.spawn(self._restore())

    def run(self) -> None:
        self._base.saved_at = None
        self.crew.tell("run")

    def save(self, to_disk: bool) -> None:
        self._to_disk |= to_disk
        self.crew.chair.call(SyncRequest.STOP)

    def stand_down(self) -> None:
        """From now on, what the workers report is late."""
        self.crew.reporting = False
        self._restoring.cancel()
        self._base.watchdog.watch(None)

    def give_up_noticed_slices(self) -> None:
        base, noticed, self._noticed = self._base, self._noticed, set()
        if base.vault.newest and not base.vault.newest.without(noticed):
            base.spawn(self.write(base.vault.newest))  # there is still time for that
        base.vault.lose(noticed)
        base.healer.report_sick(noticed)

    def give_up_silent_slices(self, limit: float) -> None:
        self._lose({member.slice for member in self.crew.silent(self._silence(limit))})

    async def write(self, generation: Generation | None) -> bool:
        """Whether it is on disk. If not, the machine has been told."""
        base = self._base
        try:
            await base.archive.write(generation)
        except StorageError as error:
            base.owes_checkpoint = True
            base.event_queue.post(replace(error.fault, attempt=self.crew.attempt), error)
            return False
        newest = base.vault.newest
        if base.policy.snapshot.every.never and generation and newest and newest.step == generation.step:
            base.vault.newest = None
        return True

    def on_hang(self, watch: TimeLimit) -> None:
        if not self.crew.reporting or watch.attempt != self.crew.attempt:
            return
        silent = self.crew.silent(self._silence(watch.seconds))
        if not silent and self.crew.fail_if_some_went_on(by=0):
            return
        behind = [member for member in self.crew.members if member.progress[:1] == self.crew.progress[:1]]
        message = f"no work finished in time: {watch.description}"
        if silent:
            message = f"{silent[0]} does not answer, and {message}"
        elif len(behind) < len(self.crew.members):
            message = f"{behind[0]} is behind the others, and {message}"
        self.stand_down()
        self.on_breakdown(Evidence(0, Trigger.HANG, message), {member.slice for member in silent})

    def on_breakdown(self, cause: Evidence, lost: set[int]) -> None:
        base = self._base
        if cause.traceback:
            self.crew.members[cause.rank].process.record(cause.traceback, show=False)
        healthy = base.lookout.healthy_now(lost) if lost or cause.kind is Trigger.UNKNOWN else None
        fault = events.Faulted(self.crew.attempt, cause.kind, cause.message, cause.rule, healthy)
        base.event_queue.post(fault, WorkerError(cause.message, cause.traceback, cause.rank, cause.wanted_code))
        self._lose(lost)

    def on_event(self, event: events.Event) -> None:
        base = self._base
        match event:
            case events.Polled():
                base.lookout.hear(event.healthy)
            case events.Resumed():
                base.step = event.step
                self._restoring = base.spawn(self._check_and_resume(event))
            case events.Stepped():
                base.event_queue.post(event)
                base.healer.report_progress(self.crew.slices, committed=False)
                if not base.is_warm:
                    self.crew.members[0].process.link.send("name_imports")
            case events.Drained():
                base.saved_at = self.crew.progress[0]
                self.stopped.set()
                base.spawn(self._finish_save(event))
            case events.Measured():
                # These workers can try no size above their own.
                larger = {size for size in base.ruled_out if size > len(self.crew.slices)}
                base.ruled_out = event.ruled_out | larger
                base.event_queue.post(replace(event, ruled_out=base.ruled_out))
            case events.Noticed():
                self._noticed |= event.slices
                base.event_queue.post(event)
            case events.Finished():
                self.finished = self._to_disk = True  # the order for this may come after the workers have stopped
                base.event_queue.post(event)

    def on_snapshot(self, generation: Generation, seconds: float) -> None:
        self._base.spawn(self._commit(generation, seconds))

    def on_request(self, message: Message) -> None:
        base = self._base
        match message["kind"]:
            case "joined":
                base.num_steps = message["num_steps"]
                base.lookout.prober = self.crew.members[0] if message["has_probe"] else None
            case "imports":
                base.is_warm = True
                base.pool.warm_up(message["modules"])
            case "checkpoint":
                base.last_checkpoint = Progress(**message["at"])
                base.spawn(self._write_as_scheduled(base.vault.newest))

    def on_watch(self, watch: TimeLimit | None) -> None:
        self._base.watchdog.watch(watch)

    async def _commit(self, generation: Generation, seconds: float) -> None:
        """A snapshot counts once its second copies have reached the slices that keep them."""
        base, parts = self._base, generation.parts
        try:
            files = await asyncio.gather(*(base.pool.hand_over(part.file, part.keeper or 0) for part in parts))
        except OSError as error:
            await asyncio.sleep(HEARSAY_SECONDS)  # word of the node's loss says more
            if self.crew.reporting:
                message = f"the snapshot could not be copied to another slice: {error}"
                base.event_queue.post(events.Faulted(self.crew.attempt, Trigger.TRANSIENT, message), error)
            return
        if self.crew.reporting and not base.pool.absent().intersection(self.crew.slices):
            kept = [replace(part, file=file) for part, file in zip(parts, files, strict=True)]
            older, base.vault.newest = base.vault.newest, replace(generation, parts=kept)
            base.healer.report_progress(self.crew.slices, committed=True)
            base.event_queue.post(events.Committed(self.crew.attempt, generation.step, seconds))
            self.crew.tell("committed", may_reuse=not base.archive.is_reading(older))

    async def _restore(self) -> None:
        base, generation = self._base, self._base.vault.newest
        if generation is None:
            try:
                generation = await base.archive.read()
            except StorageError as error:
                base.event_queue.post(replace(error.fault, attempt=self.crew.attempt), error)
                return
            base.last_checkpoint = Progress(generation.step if generation else 0)
        elif base.owes_checkpoint:
            base.spawn(self.write(generation))
        base.owes_checkpoint = False
        for member in self.crew.members:
            member.process.link.send_files(generation.files(member.slice) if generation else [])
        digests = generation.versions if generation else []
        self.crew.tell("resume", digests=digests, saved_at=base.saved_at, last_checkpoint=vars(base.last_checkpoint))
        await base.vault.replicate(self.crew.slices, base.pool.copy)

    async def _check_and_resume(self, resumed: events.Resumed) -> None:
        if self._base.lookout.prober:  # the script's probe has had no say yet in this attempt's slices
            self._base.event_queue.post(
                events.Polled(resumed.attempt, State.RESUMING, await self._base.lookout.healthy())
            )
        self._base.event_queue.post(resumed)

    async def _write_as_scheduled(self, generation: Generation | None) -> None:
        if await self.write(generation):
            self.crew.members[0].process.link.send("written")

    async def _finish_save(self, drained: events.Drained) -> None:
        if not self._to_disk or await self.write(self._base.vault.newest):
            self._base.event_queue.post(drained)

    def _lose(self, slices: set[int]) -> None:
        self._base.vault.lose(slices)
        self._base.healer.report_sick(slices, at_start=not self.crew.started and not slices & self._noticed)

    def _silence(self, limit: float) -> float:
        return silence_seconds(self._base.policy, len(self.crew.members), limit)
