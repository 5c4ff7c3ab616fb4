"""The kept programs of one worker: those that it was offered, and those that it hands to its agent."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import ClassVar

from elastic_fsm.rpc import program_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import KeepFiles, WithFiles
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.runtime.background import in_background
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.training.programs.checks import ProgramChecks
from elastic_fsm.training.programs.interface import NotKeptError
from elastic_fsm.training.programs.program_file import KeptProgram
from elastic_fsm.training.programs.python_state import PythonState

_Write = Callable[[], tuple[SharedFile, str]]

logger = logging.getLogger("elastic_fsm")


class KeptPrograms:
    in_use: ClassVar["KeptPrograms | None"] = None
    """Set while the steps run. Before that, the ranks could not be sure to have heard of the same programs."""

    def __init__(self, send: Callable[[Message], None], rank: int, workers: int) -> None:
        """Call it on the thread that runs the steps."""
        self.thread = threading.get_ident()
        self.checks = ProgramChecks(send)
        self._offered: dict[str, KeptProgram] = {}  # by key
        self._send = send
        self._is_leader = rank == 0
        self._workers = workers
        self._may_run_unchecked = False
        self._keys_in_use: set[str] = set()  # of the programs that this worker has published, or run unchecked
        self._warned_of: set[str] = set()

    def on_offer(self, offer: WithFiles, message: wire.ProgramsOffered) -> None:
        names = map(wire.ProgramName.parse, offer.names)
        for name, file in zip(names, offer.files, strict=True):
            self._offered[name.key] = KeptProgram(file, name.digest)
        self._may_run_unchecked = message.may_run_unchecked

    def start(self) -> None:
        if self._may_run_unchecked:
            self.checks.open()
        KeptPrograms.in_use = self

    def stop(self) -> None:
        KeptPrograms.in_use = None

    def with_key(self, key: str) -> KeptProgram | None:
        program = self._offered.get(key)
        return program if program and program.is_intact else None

    def with_fingerprint(self, fingerprint: str) -> KeptProgram | None:
        return next(
            (each for each in self._offered.values() if each.fingerprint == fingerprint and each.is_intact), None
        )

    @property
    def can_publish(self) -> bool:
        """The ranks run one program together, so rank 0's serves them all."""
        return self._is_leader and len(self._keys_in_use) < wire.MAX_PROGRAMS

    def lacks(self, key: str, fingerprint: str) -> bool:
        offered = self.with_key(key)
        return key not in self._keys_in_use and not (offered and offered.fingerprint == fingerprint)

    def note_in_use(self, key: str) -> None:
        self._keys_in_use.add(key)

    def publish(self, function: str, key: str, python_state: PythonState, write: _Write) -> None:
        """Hands the program to the agent, behind the steps, unless the rest of this step shows it cannot be checked."""

        def after_step() -> None:
            if change := python_state.find_change():
                self.warn_once(function, NotKeptError(change))
            else:
                in_background(functools.partial(self._publish, function, key, write))

        self.note_in_use(key)
        self.checks.call_after_step(after_step)

    def warn_once(self, function: str, error: Exception) -> None:
        if self._is_leader and function not in self._warned_of:
            self._warned_of.add(function)
            reason = error if isinstance(error, NotKeptError) else summarize(error)
            logger.warning(
                "elastic_fsm.jit falls back to jax.jit for %s, which each worker traces: %s", function, reason
            )

    def _publish(self, function: str, key: str, write: _Write) -> None:
        try:
            file, digest = write()
            name = str(wire.ProgramName(self._workers, key, digest))
            self._send(KeepFiles((name,), (file,), wire.ProgramCompiled(name)))
        except Exception as error:
            self.warn_once(function, error)
