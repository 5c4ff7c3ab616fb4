"""Carries out the machine's actions with real processes. All but `carry_out` runs on one event loop."""

import asyncio
import collections
import functools
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from elastic_fsm.healer.threaded import Healer
from elastic_fsm.launch.archive import Archive, StorageError
from elastic_fsm.launch.base import Base
from elastic_fsm.launch.lookout import Lookout
from elastic_fsm.launch.plan import Plan
from elastic_fsm.launch.pool import Pool, describe_end
from elastic_fsm.launch.shift import Shift
from elastic_fsm.launch.vault import Vault
from elastic_fsm.machine import events, schedule
from elastic_fsm.machine.actions import Abort, Action, Close, Poll, Resume, Run, Save
from elastic_fsm.machine.healing import HealStage
from elastic_fsm.machine.state import Decision
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.runtime.driver import EventQueue
from elastic_fsm.runtime.journal import History
from elastic_fsm.runtime.listeners import Transition
from elastic_fsm.runtime.watchdog import TimeLimit, Watchdog

COURTESY_SECONDS = 2.0
"""How long idle workers have for their listeners and their scripts' `finally` blocks."""
MAX_MISSED_TRANSITIONS = 100

logger = logging.getLogger("elastic_fsm")


class Fleet:
    def __init__(self, policy: Policy, pool: Pool, event_queue: EventQueue, history: History, plan: Plan) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(self._on_own_fault)
        healer = Healer(policy, pool, self.from_any_thread(self._on_healing))
        self.base = Base(
            policy=policy,
            pool=pool,
            event_queue=event_queue,
            vault=Vault(),
            archive=Archive(policy, pool, event_queue, plan, history.stored_step),
            healer=healer,
            lookout=Lookout(policy, plan.slices, healer, pool),
            watchdog=Watchdog(self._progress, self.from_any_thread(self._on_hang)),
            step=history.step,
            saved_at=history.saved_at,
        )
        self._shift: Shift | None = None
        self._attempt = history.budget.attempt if history.budget else 0
        self._decision: Decision | None = None
        self._missed: collections.deque[Transition] = collections.deque(maxlen=MAX_MISSED_TRANSITIONS)
        self._starting = self._fallback = self.base.spawn(asyncio.sleep(0))
        self._clearing: asyncio.Task[None] | None = None  # the end of the newest shift

    @property
    def step(self) -> int:
        shift = self._shift
        steps = [member.progress[0] for member in shift.crew.members if member.progress] if shift else []
        return max(steps, default=self.base.step)

    def from_any_thread(self, function: Callable[..., object]) -> Callable[..., Any]:
        return functools.partial(self._loop.call_soon_threadsafe, function)

    def carry_out(self, action: Action, time_left: float) -> None:
        self.from_any_thread(self._carry_out)(action, time_left)

    def relay(self, transition: Transition) -> None:
        """To the script's listeners. New workers hear of what happened between attempts."""
        self._missed.append(transition)
        while self._missed and self._shift and self._shift.crew.reporting:
            self._shift.crew.tell("transition", transition=asdict(self._missed.popleft()))

    def on_hosts(self, index: int, present: bool) -> None:
        if present:
            self.base.healer.look_now()
            self.base.event_queue.post(events.Replaced(frozenset({index})))
            self._answer_unasked()
        else:
            self.base.vault.lose({index})  # its workers' deaths, if it had any, tell the machine

    async def epilogue(self) -> int:
        """Waits for what the scripts do after the run has completed, and gives the job's exit code."""
        assert self._shift
        members = {member.process.exited: member for member in self._shift.crew.members}
        while members:
            done, _ = await asyncio.wait(members, return_when=asyncio.FIRST_COMPLETED)
            for member in [members.pop(exited) for exited in done]:
                if code := member.process.exited.result():
                    end = describe_end(member.process)
                    logger.error("the training is complete and saved, but afterwards %s %s", member, end)
                    return code if code > 0 else 1
        return 0

    def _carry_out(self, action: Action, time_left: float) -> None:
        shift = self._shift
        match action:
            case Decision():
                self._note(action, time_left)
            case Poll():
                self.base.spawn(self._answer(action.attempt, action.phase))
            case Resume():
                self._attempt = action.attempt
                self._starting = self.base.spawn(self._start(action))
            case Run() if shift:
                shift.run()
            case Save() if shift:
                self._plan_fallback_write(time_left)
                shift.save(action.to_disk)
            case Abort():
                self.base.spawn(self._abort(action.attempt, self._clear()))
            case Close():
                self.base.spawn(self._close(action, time_left))

    def _note(self, decision: Decision, time_left: float) -> None:
        self._decision = decision
        if decision.trigger is Trigger.TERMINATE and decision.source is State.DRAINING:
            self._plan_fallback_write(time_left)
        elif decision.trigger is Trigger.DRAINED and not decision.outcome:
            self._clear()

    async def _answer(self, attempt: int, phase: State) -> None:
        self.base.event_queue.post(events.Polled(attempt, phase, await self.base.lookout.healthy()))

    async def _start(self, resume: Resume) -> None:
        self.base.step, self.base.lookout.prober = self.step, None
        if self._shift:
            await asyncio.shield(self._clear())
            await self._shift.crew.end()  # their devices must be free
        if gone := self.base.pool.absent().intersection(resume.slices):
            message, healthy = f"slice {min(gone)} went as the attempt began", self.base.lookout.healthy_now()
            self.base.event_queue.post(events.Faulted(resume.attempt, Trigger.SLICE_DOWN, message, healthy=healthy))
        else:
            self._shift, self._clearing = Shift(self.base, resume), None

    async def _abort(self, attempt: int, clearing: asyncio.Task[None]) -> None:
        await clearing
        self.base.event_queue.post(events.Drained(attempt, saved=False))

    def _clear(self, outcome: Outcome | None = None) -> asyncio.Task[None]:
        """Ends the newest shift, once."""
        shift, decision = self._shift, self._decision
        self._fallback.cancel()
        if asyncio.current_task() is not self._starting:
            self._starting.cancel()
        if self._clearing is None:
            stalled = decision is not None and decision.trigger in (Trigger.HANG, Trigger.TIMEOUT)
            if shift and shift.crew.reporting and stalled:
                shift.give_up_silent_slices(NEVER)
            if shift:
                shift.stand_down()
                if not outcome:
                    shift.give_up_noticed_slices()
            self._clearing = self.base.spawn(self._end_crew(shift, stalled, outcome))
        return self._clearing

    async def _end_crew(self, shift: Shift | None, stalled: bool, outcome: Outcome | None) -> None:
        if shift is None:
            return
        if stalled:
            logger.warning("asking each worker for its stacks")
            await shift.crew.dump_stacks()
        elif outcome or (shift.stopped.is_set() and not self.base.lookout.prober):
            await shift.crew.dismiss(outcome, 0 if outcome is Outcome.COMPLETED else COURTESY_SECONDS)
        if outcome is not Outcome.COMPLETED:
            shift.crew.tell("halt")
            await shift.crew.end(spare=None if outcome else self.base.lookout.prober)  # it still answers polls

    async def _close(self, close: Close, time_left: float) -> None:
        shift, ending = self._shift, self._decision
        assert ending
        if close.salvage and shift and shift.crew.reporting and ending.source is not State.RESUMING:
            shift.save(to_disk=False)
            await _within(min(close.patience, time_left / 2), shift.stopped.wait())
        finished = shift and shift.stopped.is_set() and shift.finished
        clearing = self._clear(
            Outcome.FAILED if ending.outcome is Outcome.COMPLETED and not finished else ending.outcome
        )
        await self._write_newest()
        await _within(close.patience, asyncio.shield(clearing))
        self.base.event_queue.post(events.Closed())

    def _plan_fallback_write(self, time_left: float) -> None:
        async def wait_and_write() -> None:
            await asyncio.sleep(schedule.fallback_write(time_left))
            if self._shift and not self._shift.stopped.is_set():
                self.base.spawn(self._write_newest())

        self._fallback.cancel()
        self._fallback = self.base.spawn(wait_and_write())

    async def _write_newest(self) -> None:
        try:
            await self.base.archive.write(self.base.vault.newest)
        except StorageError as error:
            logger.error("%s", error)

    def _progress(self) -> object:
        shift = self._shift
        return shift and shift.crew.progress

    def _on_hang(self, watch: TimeLimit) -> None:
        if self._shift:
            self._shift.on_hang(watch)

    def _on_healing(self, index: int, stage: HealStage) -> None:
        if stage is HealStage.SUSPENDING:
            self.base.vault.lose({index})
        elif stage is HealStage.HEALTHY:
            self.base.event_queue.post(events.Replaced(frozenset({index})))
        if stage in (HealStage.SUSPENDING, HealStage.HEALTHY):
            self._answer_unasked()

    def _answer_unasked(self) -> None:
        """What is known now does not wait for the next poll."""
        phase = self._decision.to if self._decision else State.WAITING_FOR_SLICES
        if phase in (State.WAITING_FOR_SLICES, State.RUNNING):
            self.base.spawn(self._answer(self._attempt, phase))

    def _on_own_fault(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self.base.report(context.get("exception") or RuntimeError(context["message"]))


async def _within(seconds: float, work: Any) -> None:
    await asyncio.wait([task := asyncio.ensure_future(work)], timeout=seconds)
    task.cancel()
