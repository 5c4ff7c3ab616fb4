"""Gives an attempt the kept programs of `elastic_fsm.jit`, and learns whether it was right to run them."""

import asyncio
import logging
from collections.abc import Callable

from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc import program_messages as wire
from elastic_fsm.rpc.agent_messages import Deliver
from elastic_fsm.supervisor.state import SupervisorState
from elastic_fsm.supervisor.worker_group import WorkerGroup, WorkerHandle

logger = logging.getLogger("elastic_fsm")


class AttemptPrograms:
    def __init__(self, state: SupervisorState, group: WorkerGroup, on_stale: Callable[[str], None]) -> None:
        self.is_unchecked = False  # some worker runs a program that not every rank has confirmed yet
        self._state = state
        self._registry = state.programs
        self._group = group
        self._on_stale = on_stale
        self._offered = self._registry.for_size(len(group.workers))

    async def offer(self) -> None:
        """Gives the workers the programs that all their hosts have, or can get.

        On accelerators the ranks compile together, so one that had to compile alone would wait for ever.
        """
        group = self._group
        are_copied = await asyncio.gather(*(self._registry.copy(name, group.agents) for name in self._offered))
        self._offered = [name for name, is_copied in zip(self._offered, are_copied, strict=True) if is_copied]
        if self._offered:
            can_go_back = self._state.policy.has_row_for(Trigger.STALE_PROGRAM)
            names, message = tuple(map(str, self._offered)), wire.ProgramsOffered(may_run_unchecked=can_go_back)
            group.send_to_agents(lambda numbers: Deliver(numbers, names, message))

    def on_message(self, worker: WorkerHandle, message: wire.ProgramMessage) -> None:
        match message:
            case wire.ProgramCompiled():
                self._registry.add(name := wire.ProgramName.parse(message.name))
                self._state.tasks.spawn(self._registry.copy(name, self._group.agents))
            case wire.RunningUnchecked():
                self.is_unchecked = True
                self._registry.note_in_use(message.key)
            case wire.ProgramsAgree() if self._group.collect(worker, message):
                if self.is_unchecked:
                    logger.info("the kept program agrees with the trace on every rank")
                self.is_unchecked = False
                self._group.broadcast(wire.ProgramsConfirmed())
            case wire.ProgramDiffers():
                self._on_stale(f"{worker}: {message.reason}")

    def discard(self) -> None:
        """The next attempt of this size then traces first, so it cannot end for the same reason."""
        self._registry.discard(self._offered)
