"""Joins the `jax.distributed` job, then runs the user's script from its top, as a supervised worker does."""

import traceback

import jax

from elastic_fsm.agent.script import NO_LIMIT, execute, new_main, without_proxy
from elastic_fsm.api import Overrides
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.runtime import endings
from elastic_fsm.runtime.errors import Preempted
from elastic_fsm.runtime.listeners import Listener
from elastic_fsm.task.arguments import Task
from elastic_fsm.task.ledger import Ledger
from elastic_fsm.training import jax_patches


class _Witness(Listener):
    """Records a failure at once: JAX may abort this process before it can exit 1."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def on_transition(self, transition: Transition) -> None:
        if transition.outcome == Outcome.FAILED:
            self._ledger.record_failure()


def run_script(task: Task, ledger: Ledger) -> None:
    module = new_main(task.restarts + 1, task.rank, task.rank // task.workers_per_slice)
    Overrides.current = Overrides(task.policy, task.run_dir, task.checkpoint_dir, task.slices, _Witness(ledger))
    try:
        with without_proxy():
            _join(task)
    except Exception:  # a peer that never came is a loss, not a bug
        traceback.print_exc()
        endings.exit_now(task.policy.exit_codes.restart)
    try:
        execute(module, *task.command)
    except BaseException as error:
        if task.workers > 1 and (code := _code(error)) and not isinstance(error, Preempted):
            endings.exit_despite(lambda: True, code)  # JAX would wait for the others, and they for this one
        raise


def _code(error: BaseException) -> int:
    return 0 if isinstance(error, SystemExit) and error.code is None else endings.exit_code(error)


def _join(task: Task) -> None:
    if task.workers > 1:
        jax.config.update("jax_enable_preemption_service", False)  # it would sit on SIGTERM until a step has ended
        jax_patches.cache_compilations_of_every_process()
        jax.distributed.initialize(
            task.coordinator,
            num_processes=task.workers,
            process_id=task.rank,
            cluster_detection_method="deactivate",  # under Slurm, that would leave each process one GPU of its node
            initialization_timeout=int(min(task.policy.timeouts.wait + 1, NO_LIMIT)),
            shutdown_timeout_seconds=NO_LIMIT,  # one process may have much to do after the run
        )
    jax.distributed.initialize = lambda *args, **options: None  # the script's own call
