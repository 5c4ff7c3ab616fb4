"""Joins the `jax.distributed` job, runs the user's script, and tells the job file whether to start it again.

It tells by its exit code, and by markers in `RUN_DIR/starts/JOB`:

    failed              No restart may follow. A bug ends one process with 1 and its peers with 42, and the scheduler
                        may see only the 42.
    RESTART/            The tasks of this start ran, so the batch script need not limit the restarts itself.
    RESTART/starting    The run has not begun, so the journal knows nothing of this start, and cannot count it.
"""

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from elastic_fsm.api import Overrides
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy.vocabulary import LOSSES, Outcome
from elastic_fsm.runtime import endings, signals
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.listeners import Listener
from elastic_fsm.task.arguments import Task, read_task


class _Markers(Listener):
    """Reads and writes the markers. As a listener it records a failure at once, before JAX can abort the process."""

    def __init__(self, task: Task) -> None:
        self.has_run_begun = False
        self._restarts = task.restarts
        self._directory = task.run_dir / "starts" / task.job
        self._starting = self._directory / str(task.restarts) / "starting"

    def has_failed(self) -> bool:
        return "failed" in _names(self._directory)

    def false_starts(self) -> int:
        """Returns how many starts in a row, just before this one, died before the run began."""
        earlier = reversed(range(self._restarts))
        good = (count for count, start in enumerate(earlier) if "starting" not in _names(self._directory / str(start)))
        return next(good, self._restarts)

    def mark_starting(self) -> None:
        self._starting.parent.mkdir(parents=True, exist_ok=True)
        self._starting.touch()

    def clear_starting(self) -> None:
        with contextlib.suppress(OSError):  # another task was first
            self._starting.unlink()

    def mark_failed(self) -> None:
        with contextlib.suppress(OSError):  # the exit code still tells
            (self._directory / "failed").touch()

    def on_transition(self, transition: Transition) -> None:
        if not self.has_run_begun:
            self.has_run_begun = True
            self.clear_starting()
        if transition.outcome == Outcome.FAILED:
            self.mark_failed()


def _names(directory: Path) -> list[str]:
    """Lists the directory, because NFS may answer a test for one file from a stale cache."""
    try:
        return [path.name for path in directory.iterdir()]
    except OSError:
        return []


def main(task: Task) -> None:
    markers = _Markers(task)

    def leave(signal_name: str) -> NoReturn:  # outside the run there is nothing to save
        markers.clear_starting()
        os._exit(task.policy.exit_codes.preempted)

    with signals.report_signals(task.policy.preemption.signals, leave):
        _begin(task, markers)
        try:
            _run_script(task, markers)
        except BaseException as error:
            _end(task, markers, error)
            raise


def _begin(task: Task, markers: _Markers) -> None:
    """Records this start, or exits 1 if the job must not run again."""
    if markers.has_failed():  # the journal alone would take this for a new launch, with fresh retries
        sys.exit("elastic-fsm: this job has already failed; submit it again to go on")
    if markers.false_starts() > task.policy.retries.max:
        markers.mark_failed()
        sys.exit("elastic-fsm: more than retries.max starts in a row died before the run began; see their output")
    try:
        markers.mark_starting()
    except OSError as error:
        sys.exit(f"elastic-fsm: cannot use {task.run_dir} as the run directory: {error}")


def _end(task: Task, markers: _Markers, error: BaseException) -> None:
    """Exits for a restart if `error` is a loss that the run never saw, and marks the job if it is a failure."""
    codes = task.policy.exit_codes
    if isinstance(error, SystemExit) and not error.code:
        return
    is_early = isinstance(error, Exception) and not markers.has_run_begun
    if is_early and describe_fault(task.policy, error, attempt=None).kind in LOSSES:
        _exit_for_restart(task)
    code = endings.exit_code(error)
    if code not in (codes.preempted, codes.restart):
        markers.mark_failed()
    if task.workers > 1 and code != codes.preempted:
        endings.exit_despite(lambda: True, code)  # at exit JAX would wait for the others, and they for this one


def _exit_for_restart(task: Task) -> NoReturn:
    traceback.print_exc()
    endings.exit_now(task.policy.exit_codes.restart)


def _run_script(task: Task, markers: _Markers) -> None:
    # JAX takes seconds to import, so that waits until the signals are handled.
    import jax

    from elastic_fsm.agent.script import NO_LIMIT, execute, new_main, without_proxy
    from elastic_fsm.training import jax_patches

    module = new_main(task.restarts + 1, task.rank, task.rank // task.workers_per_slice)
    Overrides.current = Overrides(task.policy, task.run_dir, task.checkpoint_dir, task.slices, markers)
    if task.workers > 1:
        jax.config.update("jax_enable_preemption_service", False)  # it would sit on SIGTERM until a step has ended
        jax_patches.cache_compilations_of_every_process()
        try:
            with without_proxy():
                jax.distributed.initialize(
                    task.coordinator,
                    num_processes=task.workers,
                    process_id=task.rank,
                    cluster_detection_method="deactivate",  # under Slurm, that would leave each process one GPU
                    initialization_timeout=int(min(task.policy.timeouts.wait + 1, NO_LIMIT)),
                    shutdown_timeout_seconds=NO_LIMIT,  # one process may have much to do after the run
                )
        except Exception:  # a peer that never came is a loss, not a bug
            _exit_for_restart(task)
    jax.distributed.initialize = lambda *args, **options: None  # the script's own call has nothing left to do
    execute(module, *task.command)


main(read_task(sys.argv[1:], os.environ))
