"""Gives a storage task to a checkpoint writer on some host, and waits for its answer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any, TypeVar

from elastic_fsm.coordinator.agent_client import AgentClient
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.rpc.agent_messages import Kill, StartWriter
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import FileSource
from elastic_fsm.rpc.storage_messages import TaskFailed
from elastic_fsm.runtime.errors import StorageError

_Answer = TypeVar("_Answer", bound=Message)


def transient_error(message: str) -> StorageError:
    return StorageError(TaskFailed(Trigger.TRANSIENT, message))


def local_names(sources: Iterable[FileSource]) -> tuple[str, ...]:
    """The files that the reader's agent is to hand it."""
    return tuple(source.info.name for source in sources if source.holder is None)


@contextlib.asynccontextmanager
async def running_task(
    agent: AgentClient, task: Message, expected: type[_Answer], files: Iterable[FileSource] = ()
) -> AsyncIterator[_Answer]:
    """Yields the answer, or raises `StorageError`. The writer is killed when the block ends, or is cancelled."""
    if agent.lost.done():
        raise transient_error(f"{agent.name} was lost ({agent.lost.result()})")
    process = agent.new_process("checkpoint")
    answered: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
    process.on_message = lambda message: None if answered.done() else answered.set_result(message)
    agent.send(StartWriter(process.number, local_names(files), task))
    try:
        waits: list[asyncio.Future[Any]] = [answered, process.exited]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if not answered.done():
            raise transient_error(f"the checkpoint writer on {agent.name} {process.exited.result().description}")
        if isinstance(answer := answered.result(), TaskFailed):
            process.log(answer.traceback)
            raise StorageError(answer)
        assert isinstance(answer, expected)
        yield answer
    finally:
        if not process.exited.done():
            agent.send(Kill((process.number,)))


async def run_task(
    agent: AgentClient, task: Message, expected: type[_Answer], files: Iterable[FileSource] = ()
) -> _Answer:
    async with running_task(agent, task, expected, files) as answer:
        return answer
