"""Carries out the machine's actions under the supervisor: starts, saves and ends attempts, and answers polls."""

import asyncio
import collections
import logging
from collections.abc import Callable
from typing import Any

from elastic_fsm.coordinator.agent_client import ProcessExit
from elastic_fsm.machine import events, schedule, timing
from elastic_fsm.machine.actions import Abort, Action, Close, Discard, Poll, Resume, Run, Save, SaveNow, Write
from elastic_fsm.machine.frozen_dataclass import replace
from elastic_fsm.machine.narration import name_slices
from elastic_fsm.machine.state import Decision, MachineState
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy.quantities import NEVER, format_duration
from elastic_fsm.policy.vocabulary import Outcome, State, Trigger
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.process_messages import TransitionTaken
from elastic_fsm.rpc.snapshot_messages import CheckpointStored
from elastic_fsm.supervisor.attempt import Phase, SupervisedAttempt
from elastic_fsm.supervisor.state import SupervisorState
from elastic_fsm.supervisor.worker_group import WorkerHandle

MAX_UNDELIVERED_NEWS = 100

logger = logging.getLogger("elastic_fsm")


class SupervisorExecutor:
    def __init__(self, state: SupervisorState, machine_state: Callable[[], MachineState]) -> None:
        self._state = state
        self._machine_state = machine_state
        self._attempt: SupervisedAttempt | None = None
        self._decision: Decision | None = None  # the newest, which explains the actions that follow it
        self._undelivered_news: collections.deque[Message] = collections.deque(maxlen=MAX_UNDELIVERED_NEWS)
        self._starting: asyncio.Task[None] | None = None
        self._teardown: asyncio.Task[None] | None = None
        self._fallback_write: asyncio.Task[None] | None = None
        self._early_poll: asyncio.Handle | None = None
        self._healed: set[int] = set()  # the machine has yet to hear of these
        self._renewed: set[int] = set()  # those of them that have other hosts now
        state.assembly.on_new_hosts = self._on_new_hosts
        state.membership.on_slice_added = state.health.on_slice_added
        state.health.on_healed = self._on_healed
        state.checkpoints.on_stored = self._on_stored
        state.health.on_change = self._poll_soon

    @property
    def attempt(self) -> SupervisedAttempt | None:
        """The newest, even if it is over."""
        return self._attempt

    @property
    def has_freed_devices(self) -> bool:
        """Whether the newest attempt's workers have all gone. Any thread may ask."""
        attempt, teardown = self._attempt, self._teardown
        return attempt is None or (attempt.phase is Phase.OVER and teardown is not None and teardown.done())

    @property
    def step(self) -> int:
        workers = self._attempt.group.workers if self._attempt else ()
        return max((worker.progress[0] for worker in workers if worker.progress), default=self._state.step)

    def carry_out(self, action: Action, time_left: float) -> None:
        state, attempt = self._state, self._attempt
        match action:
            case Decision():
                self._on_decision(action, time_left)
            case Poll():
                state.tasks.spawn(self._answer_poll(action.attempt, action.phase))
            case Resume():
                state.step = self.step
                state.health.prober = None
                previous_teardown = self._tear_down(None, time_left)  # its devices must be free
                self._starting = state.tasks.spawn(self._start(action, previous_teardown))
            case Run() if attempt:
                attempt.run()
            case Save() if attempt:
                self._plan_fallback_write(time_left)
                attempt.save(action.to_disk)
            case Write():
                state.checkpoints.write_again()
            case SaveNow(is_stepping=True) if attempt:
                attempt.checkpoint_now()
            case SaveNow():
                state.checkpoints.write_soon()
            case Discard():
                state.coordinator.discard_after(action.after)
            case Abort():
                state.tasks.spawn(self._report_aborted(action.attempt, self._tear_down(None, time_left)))
            case Close():
                state.tasks.spawn(self._close(action, time_left))

    def tell_listeners(self, transition: Transition) -> None:
        self._tell_listeners(TransitionTaken(transition), is_last=transition.outcome is not None)

    async def wait_for_scripts(self, timeout: float) -> int:
        """Waits for what the scripts do after the run is complete, and gives the job's exit code."""
        assert self._attempt
        attempt = self._attempt
        try:
            async with asyncio.timeout(None if timeout == NEVER else timeout):
                failure = await _first_failure(attempt)
        except TimeoutError:
            message = "the training is complete and saved, but the script still runs %s later (%s); ending it"
            logger.error(message, format_duration(timeout), self._state.policy.cite("timeouts.job"))
            return 1
        if failure is None:
            return 0
        worker, end = failure
        # Its peers may be waiting for it in a collective, so they get only a moment to end by themselves.
        await asyncio.wait([each.process.exited for each in attempt.group.workers], timeout=timing.GRACE_SECONDS)
        message = "the training is complete and saved, but afterwards %s %s; its output is in logs/rank-%d.log"
        logger.error(message, worker, end.description, worker.rank)
        return end.code if end.code > 0 else 1

    def _on_decision(self, decision: Decision, time_left: float) -> None:
        self._decision = decision
        self._state.assembly.set_in_use(self._machine_state().slices_in_use)
        if decision.trigger is Trigger.TERMINATE and decision.source is State.DRAINING:
            self._plan_fallback_write(time_left)  # the signal has brought the deadline forward
        elif decision.trigger is Trigger.DRAINED and decision.to is not State.DRAINING and not decision.outcome:
            self._tear_down(None, self._state.policy.timeouts.drain)
        elif decision.trigger in (Trigger.CTL_PAUSE, Trigger.CTL_DRAIN) and decision.to is State.WAITING_FOR_SLICES:
            self._tear_down(None, self._state.policy.timeouts.drain)  # the worker that was kept for the probe

    async def _answer_poll(self, attempt: int, phase: State) -> None:
        await self._state.health.refresh()
        healthy = self._state.health.healthy(self._machine_state().slices_in_use)
        self._state.post(events.Polled(attempt, phase, healthy), None)

    def _on_healed(self, index: int) -> None:
        self._healed.add(index)
        self._poll_soon()

    def _on_new_hosts(self, index: int) -> None:
        self._renewed.add(index)
        self._on_healed(index)

    def _poll_soon(self) -> None:
        """A change of health does not wait for the next regular poll. Changes that come together share one."""

        def poll() -> None:
            self._early_poll = None
            if self._healed:
                self._state.post(
                    events.Replaced(frozenset(self._healed), frozenset(self._healed - self._renewed)), None
                )
                self._healed.clear()
                self._renewed.clear()
            machine = self._machine_state()
            if machine.total_slices and machine.phase in schedule.POLLING_STATES:
                self._state.tasks.spawn(self._answer_poll(machine.budget.attempt, machine.phase))

        self._early_poll = self._early_poll or asyncio.get_running_loop().call_soon(poll)

    async def _start(self, resume: Resume, previous_teardown: asyncio.Task[None]) -> None:
        state = self._state
        await asyncio.shield(previous_teardown)
        if gone := state.membership.absent().intersection(resume.slices):
            message = f"a host of {name_slices(gone)} was lost as the attempt began"
            healthy = state.health.healthy(in_use=resume.slices)
            state.post(events.Faulted(resume.attempt, Trigger.SLICE_DOWN, message, healthy=healthy), None)
            return
        self._attempt = SupervisedAttempt(state, resume)
        self._deliver_news(self._attempt)

    def _on_stored(self, stored: CheckpointStored) -> None:
        self._state.post(stored.event(), None)
        self._tell_listeners(stored)

    def _tell_listeners(self, news: Message, is_last: bool = False) -> None:
        """The listeners are in the workers. What happens between attempts waits for the next one's, or for the end."""

        def send() -> None:
            if self._attempt and (self._attempt.phase is not Phase.OVER or is_last):
                self._deliver_news(self._attempt)

        self._undelivered_news.append(news)
        asyncio.get_running_loop().call_soon(send)  # after the decision's actions, which may end the attempt

    def _deliver_news(self, attempt: SupervisedAttempt) -> None:
        while self._undelivered_news:
            attempt.group.broadcast(self._undelivered_news.popleft())

    def _tear_down(self, outcome: Outcome | None, time_left: float) -> asyncio.Task[None]:
        """Ends the newest attempt. The task is done once its workers have exited, or have been given up on."""
        state, attempt, decision, previous_teardown = self._state, self._attempt, self._decision, self._teardown
        assert decision
        for task in filter(None, (self._starting, self._fallback_write)):
            task.cancel()
        # The worker that runs the script's probe is kept to answer polls, unless an operator wants the devices.
        probe_worker = None if outcome or self._machine_state().control.suspends_waiting else state.health.prober
        are_idle = attempt is not None and attempt.phase is Phase.STOPPED and probe_worker is None
        plan = timing.plan_teardown(state.policy, decision, outcome, are_idle, time_left)
        if attempt:
            if attempt.must_be_killed:  # given a grace, it could write a checkpoint that the journal would miss
                plan = replace(plan, grace=None)
            if timing.is_stall(decision):
                attempt.blame_frozen_workers()
            attempt.end()
            if outcome is None:
                attempt.replace_noticed_slices()

        async def tear_down() -> None:
            if previous_teardown:
                await previous_teardown
            if attempt:
                await attempt.group.tear_down(plan, outcome, probe_worker)

        self._teardown = state.tasks.spawn(tear_down())
        return self._teardown

    async def _report_aborted(self, attempt: int, teardown: asyncio.Task[None]) -> None:
        await teardown
        self._state.post(events.Drained(attempt, saved=False), None)

    async def _close(self, close: Close, time_left: float) -> None:
        attempt, ending = self._attempt, self._decision
        assert ending
        if close.salvage and attempt and attempt.phase is Phase.STEPPING:
            attempt.save(to_disk=False)
            await asyncio.wait([attempt.stopped], timeout=timing.salvage_timeout(close, time_left))
        # A table may complete a run that has steps left. Its scripts must not go on as if it had none.
        is_cut_short = ending.outcome is Outcome.COMPLETED and not (attempt and attempt.has_finished)
        teardown = self._tear_down(Outcome.FAILED if is_cut_short else ending.outcome, time_left)
        # A run that ends as it starts must still save what its hosts kept for it, and tell them to exit.
        await self._state.assembly.gathering.wait_for_expected(min(self._state.policy.slices.lease, time_left / 2))
        if error := await self._state.checkpoints.write_newest():
            logger.error("the last checkpoint could not be written (%s); the one before it stands", error)
        await asyncio.wait([teardown], timeout=close.timeout)
        self._state.post(events.Closed(), None)

    def _plan_fallback_write(self, time_left: float) -> None:
        async def write_unless_stopped() -> None:
            await asyncio.sleep(timing.fallback_write_delay(time_left))
            if self._attempt and not self._attempt.stopped.done():
                self._state.checkpoints.write_soon()

        if self._fallback_write:
            self._fallback_write.cancel()
        self._fallback_write = self._state.tasks.spawn(write_unless_stopped())


async def _first_failure(attempt: SupervisedAttempt) -> tuple[WorkerHandle, ProcessExit] | None:
    """Waits until a script fails, or every worker has exited with code 0."""
    running = attempt.group.workers
    while not attempt.script_failure.done():
        for worker in running:
            if worker.process.exited.done() and (end := worker.process.exited.result()).code:
                return worker, end
        if not (running := [worker for worker in running if not worker.process.exited.done()]):
            return None
        waits: list[asyncio.Future[Any]] = [attempt.script_failure, *(worker.process.exited for worker in running)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    worker, code = attempt.script_failure.result()
    return worker, ProcessExit.from_code(code)
