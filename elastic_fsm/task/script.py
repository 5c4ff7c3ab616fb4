"""Joins the `jax.distributed` job, then runs the user's script from its top, as a supervised worker does."""

import os
import sys
import traceback
import types
from pathlib import Path

import jax

from elastic_fsm.api import Overrides
from elastic_fsm.launch import warmth
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.runtime import endings
from elastic_fsm.runtime.errors import Preempted
from elastic_fsm.runtime.listeners import Listener, Transition
from elastic_fsm.task.arguments import Task
from elastic_fsm.task.ledger import Ledger
from elastic_fsm.training import private

_NO_LIMIT = 2**31 // 1000  # seconds


class _Witness(Listener):
    """Records a failure at once: JAX may abort this process before it can exit 1."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def on_transition(self, transition: Transition) -> None:
        if transition.outcome == Outcome.FAILED:
            self._ledger.record_failure()


def run_script(task: Task, ledger: Ledger) -> None:
    os.environ["ELASTIC_FSM_ATTEMPT"] = str(task.restarts + 1)
    os.environ["ELASTIC_FSM_RANK"] = str(task.rank)
    os.environ["ELASTIC_FSM_SLICE"] = str(task.rank // task.workers_per_slice)
    Overrides.current = Overrides(task.policy, task.run_dir, task.slices, _Witness(ledger))
    try:
        _join(task)
    except Exception:  # a peer that never came is a loss, not a bug
        traceback.print_exc()
        endings.exit_now(task.policy.exit_codes.restart)
    try:
        _execute(*task.command)
    except BaseException as error:
        if task.workers > 1 and (code := _code(error)) and not isinstance(error, Preempted):
            endings.exit_despite(lambda: True, code)  # JAX would wait for the others, and they for this one
        raise


def _code(error: BaseException) -> int:
    return 0 if isinstance(error, SystemExit) and error.code is None else endings.exit_code(error)


def _join(task: Task) -> None:
    if task.workers > 1:
        jax.config.update("jax_enable_preemption_service", False)  # it would sit on SIGTERM until a step has ended
        private.cache_compilations_of_every_process()
        jax.distributed.initialize(
            task.coordinator,
            num_processes=task.workers,
            process_id=task.rank,
            cluster_detection_method="deactivate",  # under Slurm, that would leave each process one GPU of its node
            initialization_timeout=int(min(task.policy.timeouts.wait + 1, _NO_LIMIT)),
            shutdown_timeout_seconds=_NO_LIMIT,  # one process may have much to do after the run
        )
    jax.distributed.initialize = lambda *args, **options: None  # the script's own call


def _execute(script: str, *arguments: str) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(Path(script).absolute())
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    warmth.apply_environment_at_first_import()
    exec(compile(Path(script).read_bytes(), module.__file__, "exec"), vars(module))
