"""The `Worker` of a loop that the user owns: in place of calling `step_fn`, it returns whenever steps are wanted."""

import logging
import sys
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from elastic_fsm.checkpoint import tree_structure
from elastic_fsm.checkpoint.layout import Layout
from elastic_fsm.checkpoint.serialization import own_version
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.machine.actions import Run
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training.attempt import Attempt
from elastic_fsm.training.job import Context
from elastic_fsm.training.restore import InitialState, Restorer, data_position
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.training_commands import Worker

logger = logging.getLogger("elastic_fsm")


class _LikeRestorer(Restorer):
    """Places each saved array as the user's own state is placed. It knows nothing of the user's mesh at other sizes."""

    def __init__(self, run: RunContext, like: Any) -> None:
        super().__init__(run)
        paths, leaves, _ = tree_structure.flatten(like)
        self._is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
        self._given = {path: getattr(leaf, "sharding", None) for path, leaf in zip(paths, leaves, strict=True)}

    def _shardings(self, ctx: Context, saved: StateSnapshot) -> Mapping[str, Sharding]:
        named = {path: each for path, each in self._given.items() if _has_devices(each)}
        if not named:
            default = SingleDeviceSharding(jax.local_devices()[0])
            return {path: self._given.get(path) or default for path in saved.layout.placements}
        # Restored onto one device, a leaf such as optax's count could not be used together with the others.
        replicated = NamedSharding(next(iter(named.values())).mesh, PartitionSpec())
        return {path: named.get(path, replicated) for path in saved.layout.placements}

    def _initialize(self, ctx: Context) -> InitialState:
        if self._is_abstract:  # there is no state before the first step has returned one
            assert self._run.job.init_fn
            return InitialState(None, self._first_metadata(self._run.job.init_fn(ctx)), Layout())
        return super()._initialize(ctx)

    def _require_fit(self, ctx: Context, layout: Layout, shapes: Any) -> None:
        """The user's mesh has taken this size, and `slices.sizes` speaks for the others."""


def _has_devices(sharding: Any) -> TypeGuard[NamedSharding]:
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)


class AttachedWorker(Worker):
    def __init__(self, run: RunContext, step: int, saved_at: int | None) -> None:
        super().__init__(run, step, saved_at)
        self.is_closed = False
        self._bursts: Generator[int, None, None] | None = None
        self._burst_end = 0
        self._position: Any = None  # of the data, before the step that is under way

    @property
    def attempt(self) -> Attempt:
        assert self._attempt
        return self._attempt

    def begin(self, like: Any, data: Any) -> None:
        """Restores a state like this one. Returns once the first step is wanted, or the run has closed."""
        if callable(like) and jax.tree_util.treedef_is_leaf(jax.tree.structure(like)):
            raise TypeError("job.restore takes a state, and not a function; call it, or pass jax.eval_shape of it")
        job = replace(self._run.job, init_fn=lambda ctx: like, data=None if data is None else lambda ctx: data)
        self._run = replace(self._run, job=job)
        self._restorer = _LikeRestorer(self._run, like)
        self._serve_until_steps_are_wanted()
        self._note_position()
        like = jax.tree.map(_without_values, like)  # all that an attempt after a pause needs, so the rest can be freed

    def after_step(self, state: Any) -> None:
        """Returns once the next step is wanted, or the run has closed."""
        attempt = self.attempt
        if attempt.ctx.step == 0 and attempt.state is not None and type(state) is not type(attempt.state):
            message = "job.advance was given a %s, but job.restore a %s; name each logged value, as in loss=loss"
            logger.warning(message, type(state).__name__, type(attempt.state).__name__)
        is_first_state, attempt.state = attempt.state is None, state
        if is_first_state:
            attempt.prepare_snapshots()
        attempt.step_until(attempt.ctx.step + 1)  # with a `step_fn` that returns its state
        if attempt.ctx.step >= self._burst_end or self._commands.interrupt.is_set:
            self._serve_until_steps_are_wanted()
        self._note_position()

    def finish(self) -> None:
        """The user's loop has ended. Returns once the run has closed."""
        if not self.is_closed:
            self._return_to_last_step()
        while not self.is_closed:  # more than once only if a pause came at the same time
            self.attempt.finish()
            self._serve_until_steps_are_wanted()

    def fail(self, error: BaseException) -> None:
        """The user's code has raised. Returns once the run has closed."""
        if self._bursts and self.command:
            self._report_error(self.command, error)
        else:
            self._run.event_queue.post(describe_fault(self._run.policy, error, attempt=None), error)
        self.cancel(sys.maxsize)  # this process has left its loop, so it can run no further attempt
        self.run_until_closed()
        self.is_closed = True

    def leave(self) -> None:
        self._drop_attempt()
        self.stopped.set()

    def _note_position(self) -> None:
        if not self.is_closed:
            self._position = data_position(self.attempt.ctx)

    def _return_to_last_step(self) -> None:
        """A loop may draw a batch, or even step, before it breaks."""
        ctx = self.attempt.ctx
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(self.attempt.state)):
            raise ElasticRuntimeError(
                f"the state of step {ctx.step} has been donated; call job.advance after every step, before any break"
            )
        if ctx.step == 0:
            logger.warning("the block of `attach` has ended without calling job.advance, so no step is saved")
        if data_position(ctx) != self._position:
            ctx.data.set_state(own_version(self._position, "the data position"))

    def _serve_until_steps_are_wanted(self) -> None:
        if self._bursts:
            assert isinstance(self.command, Run)
            self._execute_interruptibly(self.command)
        while not (self._bursts or self.is_closed):
            self.is_closed = not self.run_next_command()

    def _step_on(self, attempt: Attempt) -> None:
        bursts, self._bursts = self._bursts or attempt.bursts(), None
        if (end := next(bursts, None)) is not None:
            self._bursts = bursts
            self._burst_end = end

    def _drop_attempt(self) -> None:
        if self._bursts:
            self._bursts.close()
            self._bursts = None
        super()._drop_attempt()


def _without_values(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf
