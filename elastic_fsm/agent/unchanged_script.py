"""Runs a script that knows nothing of us, for `--progress-from`: reports its checkpoints, and how it ends."""

import atexit
import logging
import os
import signal
import threading
import traceback
import types

from elastic_fsm.agent.orbax_directory import newest_step
from elastic_fsm.agent.script import execute
from elastic_fsm.agent.sigterm_relay import SigtermRelay
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.rpc import process_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.own_loop_client import OwnLoopClient
from elastic_fsm.runtime.supervisor_client import SupervisorClient, flush_open_files

_LOOK_SECONDS = 0.5
_BUCKET_LOOK_SECONDS = 5.0  # each listing is a request that is paid for

logger = logging.getLogger("elastic_fsm")


class UnchangedScript:
    """Rank 0 watches the directory, since the supervisor's host need not see it."""

    def __init__(self, client: SupervisorClient, directory: str) -> None:
        self._client = client
        self._directory = directory
        self._relay = SigtermRelay(client.on_signal)
        self._own_loop = OwnLoopClient(client, self._on_message)
        self._is_over = threading.Event()  # the script's last line has run
        self._was_told_to_stop = False
        self._newest: int | None = None
        self._has_warned = False

    def run(self, module: types.ModuleType) -> None:
        """Raises the script's error, unless it was told to stop. After a return, let the interpreter exit."""
        client = self._client
        # Python first joins the script's threads, which may still be saving, and runs the script's `atexit` functions.
        atexit.register(self._report_end, os.getpid())
        try:
            with self._relay.listening(client.policy.preemption.signals):
                self._join()
                try:
                    execute(module, *client.attempt.command)
                finally:
                    self._is_over.set()
        except BaseException as error:
            is_success = isinstance(error, SystemExit) and not error.code
            if not (is_success or self._relay.was_signalled):
                self._look()
                raise
            if not isinstance(error, SystemExit):
                traceback.print_exception(error)
        self._was_told_to_stop = self._relay.was_signalled

    def _join(self) -> None:
        if self._client.rank:
            self._own_loop.join()
            return
        self._newest = newest_step(self._directory)
        self._own_loop.join(found_step=self._newest or 0)
        threading.Thread(target=self._watch, name="elastic-fsm progress", daemon=True).start()

    def _report_end(self, worker_pid: int) -> None:
        if os.getpid() != worker_pid:  # a child that the script has forked
            return
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # there is nothing left to stop
        self._look()
        flush_open_files()
        self._client.report(wire.OwnLoopEnded(self._was_told_to_stop))
        if self._own_loop.wait_for_outcome() is not Outcome.COMPLETED:
            self._client.wait_to_be_killed()

    def _on_message(self, message: Message) -> None:
        if isinstance(message, wire.PassOnSigterm) and not self._is_over.is_set() and not self._relay.pass_on():
            # Waiting would save nothing, so it ends as any process without a handler does.
            self._look()  # for a checkpoint that is newer than the last regular look
            self._client.report(wire.OwnLoopEnded(was_told_to_stop=True, has_heard=False))

    def _watch(self) -> None:
        while not self._is_over.wait(_BUCKET_LOOK_SECONDS if "://" in self._directory else _LOOK_SECONDS):
            self._look()

    def _look(self) -> None:
        if self._client.rank:
            return
        try:
            step = newest_step(self._directory)
        except Exception as error:  # the script finds out by itself if it cannot save
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "cannot look for checkpoints in %s (%s); will look again", self._directory, summarize(error)
                )
            return
        if step is not None and (self._newest is None or step > self._newest):
            self._client.report(wire.OwnCheckpointSaved(step))
            self._newest = step
