"""One attempt's workers, heard as one: a result counts when all have reported it, and a breakdown counts once."""

import asyncio
import collections
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from elastic_fsm.launch import incident
from elastic_fsm.launch.incident import Evidence
from elastic_fsm.launch.pool import Process, describe_end
from elastic_fsm.launch.vault import Generation, Part, next_slice
from elastic_fsm.machine import events
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.channel import Message
from elastic_fsm.runtime.step_sync import SyncLeader
from elastic_fsm.runtime.watchdog import TimeLimit

HEARSAY_SECONDS = 0.1
"""How long an error waits for word of a death that would explain it."""
DYING_SECONDS = 2.0
_AGREE = "ctx.finish() and num_steps must agree in all"


class Command(Protocol):
    """Whom a crew reports to."""

    def on_event(self, event: events.Event) -> None: ...
    def on_snapshot(self, generation: Generation, seconds: float) -> None: ...
    def on_request(self, message: Message) -> None: ...
    def on_watch(self, watch: TimeLimit | None) -> None: ...
    def on_breakdown(self, cause: Evidence, lost: set[int]) -> None: ...


@dataclass(eq=False)
class Member:
    rank: int
    slice: int
    process: Process
    heard_at: float
    progress: tuple[int, ...] = ()  # the step, and the markers passed
    watch: TimeLimit | None = None

    def __str__(self) -> str:
        return f"rank {self.rank} on slice {self.slice}"


class Crew:
    def __init__(self, attempt: int, workers: Sequence[tuple[int, Process]], command: Command) -> None:
        self.attempt = attempt
        self.members = [Member(rank, *worker, heard_at=time.monotonic()) for rank, worker in enumerate(workers)]
        self.slices = sorted({member.slice for member in self.members})
        self.chair = SyncLeader(len(workers), self.tell)
        self.started = False  # every worker has finished a step
        self.reporting = True
        self._command = command
        self._reports: dict[str, dict[int, Any]] = collections.defaultdict(dict)
        self._watches = collections.Counter[TimeLimit | None]()  # how many members are under each
        self._errors: dict[Member, Evidence] = {}
        self._trouble: list[tuple[Member, bool]] = []  # in the order of arrival, and whether it is a death
        self._inquest: asyncio.Task[None] | None = None
        self._present = set(self.members)
        self._all_left = asyncio.Event()
        for member in self.members:
            member.process.link.listen(functools.partial(self._hear, member))

    @property
    def progress(self) -> tuple[int, ...]:
        """That of the slowest worker."""
        return min(member.progress for member in self.members)

    def tell(self, kind: str, /, **fields: Any) -> None:
        for member in self.members:
            member.process.link.send(kind, **fields)

    def silent(self, seconds: float) -> list[Member]:
        """Those that are frozen, or hold the GIL. If all are silent, this process may be what was frozen."""
        for member in self.members:
            member.process.link.drain()
        quiet = [member for member in self.members if time.monotonic() - member.heard_at > seconds]
        return quiet if len(quiet) < len(self.members) or len(quiet) == 1 else []

    def fail_if_some_went_on(self, by: int) -> bool:
        """Whether one worker has finished, and another that has not is `by` steps or more past it."""
        if not (finished := self._reports["Finished"]):
            return False
        first = self.members[min(finished)]
        others = [member for member in self.members if member.rank not in finished]
        if not any(member.progress[:1] >= (first.progress[0] + by,) for member in others):
            return False
        message = f"{first} finished at step {first.progress[0]}, and others did not; {_AGREE}"
        self._break_down(Evidence(first.rank, Trigger.FATAL, message), set())
        return True

    async def dump_stacks(self) -> None:
        for member in reversed(self.members):
            member.process.dump_stacks_and_exit()
        await _exits(self.members, DYING_SECONDS)

    async def dismiss(self, outcome: str | None, patience: float) -> None:
        """Lets idle workers' listeners and scripts finish what they have to."""
        self.tell("end", outcome=outcome)
        await asyncio.wait([waiting := asyncio.ensure_future(self._all_left.wait())], timeout=patience)
        waiting.cancel()

    async def end(self, spare: Member | None = None) -> None:
        doomed = [member for member in reversed(self.members) if member is not spare]  # the coordinator last
        for member in doomed:
            member.process.kill()
        await _exits(doomed, None)

    def _hear(self, member: Member, message: Message) -> None:
        member.heard_at = time.monotonic()
        member.progress = tuple(message.get("progress") or member.progress)
        kind = message["kind"]
        if kind in ("left", "gone"):
            self._present.discard(member)
            if not self._present:
                self._all_left.set()
        if kind in ("event", "failed"):
            self._hear_event(member, journal.recorded_event(message), message)
        elif not self.reporting or self.fail_if_some_went_on(by=1):
            return
        elif kind == "gone":
            self._investigate(member, died=True)
        elif kind in ("wish", "bound"):
            self.chair.hear(message)
        elif kind == "watch":
            self._set_watch(member, message["watch"] and TimeLimit(**message["watch"]))
        elif kind == "share":
            if shares := self._collect(kind, member, message):
                self._assemble(shares)
            self._set_watch(member, member.watch if shares else None)  # the last one's limit covers the commit
        elif member.rank == 0:
            self._command.on_request(message)

    def _hear_event(self, member: Member, event: events.Event, message: Message) -> None:
        match event:
            case events.Polled():
                self._command.on_event(event)
            case _ if not self.reporting:
                pass
            case events.Faulted():
                details = event.rule, message["traceback"], message.get("wanted_code")
                self._errors.setdefault(
                    member, Evidence(member.rank, event.kind, f"{member}: {event.message}", *details)
                )
                self._investigate(member, died=False)
            case events.Noticed():
                self._command.on_event(event)
            case events.Measured() if member.rank == 0:
                self._command.on_event(event)
            case events.Resumed() | events.Stepped() | events.Finished() | events.Drained():
                if reports := self._collect(type(event).__name__, member, event):
                    self.started |= isinstance(event, events.Stepped)
                    self._command.on_event(reports[0])

    def _collect(self, kind: str, member: Member, report: Any) -> list[Any] | None:
        """Every rank's report, once this is the last."""
        self._reports[kind][member.rank] = report
        if len(self._reports[kind]) < len(self.members):
            return None
        return [report for _, report in sorted(self._reports.pop(kind).items())]

    def _set_watch(self, member: Member, watch: TimeLimit | None) -> None:
        """All wait for the one that was allowed longest, such as the only rank that evaluates."""
        self._watches[member.watch] -= 1
        self._watches[watch] += 1
        member.watch, self._watches = watch, +self._watches
        self._command.on_watch(max(filter(None, self._watches), key=lambda each: each.seconds, default=None))

    def _assemble(self, shares: Sequence[Message]) -> None:
        if len(steps := sorted({share["step"] for share in shares})) > 1:
            message = f"the workers stopped at different steps, {steps}; {_AGREE}"
            self._break_down(Evidence(0, Trigger.FATAL, message), set())
            return
        parts = [
            Part(file, keeper, frozenset(contents))
            for member, share in zip(self.members, shares, strict=True)
            for file, contents, keeper in zip(
                share["files"], share["contents"], (member.slice, next_slice(member.slice, self.slices)), strict=False
            )
        ]
        self._command.on_snapshot(
            Generation(steps[0], [share["digest"] for share in shares], parts), shares[0]["seconds"]
        )

    def _investigate(self, member: Member, died: bool) -> None:
        self._trouble.append((member, died))
        self._inquest = self._inquest or asyncio.create_task(self._hold_inquest())

    async def _hold_inquest(self) -> None:
        if not self._trouble[0][1]:
            await asyncio.sleep(HEARSAY_SECONDS)
        await _exits([member for member, died in self._trouble if died], DYING_SECONDS)
        evidence = [_death(member) if died else self._errors[member] for member, died in self._trouble]
        if self.reporting:
            lost = {self.members[rank].slice for rank in incident.casualties(evidence)}
            self._break_down(incident.first_cause(evidence), lost)

    def _break_down(self, cause: Evidence, lost: set[int]) -> None:
        self.reporting = False
        self._command.on_breakdown(cause, lost)


def _death(member: Member) -> Evidence:
    exited = member.process.exited
    message = f"{member} {describe_end(member.process)}"
    return Evidence(member.rank, Trigger.SLICE_DOWN, message, exit_code=exited.result() if exited.done() else 1)


async def _exits(members: Sequence[Member], patience: float | None) -> None:
    if members:
        await asyncio.wait([member.process.exited for member in members], timeout=patience)
