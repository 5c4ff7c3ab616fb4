"""Messages about the programs of `elastic_fsm.jit`. Each program is a file that the agents keep."""

from typing import NamedTuple

from elastic_fsm.rpc.codec import Message, record

MAX_PROGRAMS = 16
"""How many programs a job keeps. A new one replaces the one that was used longest ago."""

PROGRAM_PREFIX = "program-"


class ProgramName(NamedTuple):
    """The name of a program's file. It says all that a new supervisor needs to know of it."""

    workers: int  # in the attempt that compiled it
    key: str  # of the call that it answers
    digest: str  # of the file

    def __str__(self) -> str:
        return f"{PROGRAM_PREFIX}{self.workers}-{self.key}-{self.digest}"

    @classmethod
    def parse(cls, name: str) -> "ProgramName":
        workers, key, digest = name.removeprefix(PROGRAM_PREFIX).split("-")
        return cls(int(workers), key, digest)


@record
class ProgramMessage(Message):
    pass


# Worker to supervisor.


@record
class ProgramCompiled(ProgramMessage):
    """Comes with the file, which the worker's agent has kept."""

    name: str


@record
class RunningUnchecked(ProgramMessage):
    """The worker is about to run a kept program that it has not traced yet."""

    key: str


@record
class ProgramsAgree(ProgramMessage):
    """Each kept program that the worker ran is what its function traces to. It will run no more of them unchecked."""


@record
class ProgramDiffers(ProgramMessage):
    reason: str


# Supervisor to worker.


@record
class ProgramsOffered(ProgramMessage):
    """Comes with the files, before the steps start. Every worker gets the same ones."""

    may_run_unchecked: bool  # otherwise they only spare a traced function its compilation


@record
class ProgramsConfirmed(ProgramMessage):
    """Every rank has sent `ProgramsAgree`."""
