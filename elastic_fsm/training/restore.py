"""Gives an attempt its state and its data iterator: from the newest snapshot or checkpoint, else from `init_fn`."""

import contextlib
import functools
import logging
from dataclasses import dataclass
from typing import Any

import jax

from elastic_fsm.checkpoint import json_values, snapshot, tree_structure
from elastic_fsm.checkpoint.layout import ActiveMesh, Layout
from elastic_fsm.checkpoint.serialization import own_version
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata
from elastic_fsm.checkpoint.tree_structure import Template
from elastic_fsm.machine import events
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training.job import Context, TrainingJob
from elastic_fsm.training.run_context import RunContext

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class InitialState:
    """The state that an attempt starts from, already on its devices."""

    state: Any
    metadata: CheckpointMetadata
    layout: Layout


class Restorer:
    """Prepares the mesh, the state and the data iterator for each attempt.

    A method returns None if the job cannot run on the attempt's number of slices. It has then told the state machine
    so, and the machine chooses another size.
    """

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._first_position: Any = None

    def mesh(self, attempt: int, slices: tuple[int, ...]) -> jax.sharding.Mesh | None:
        """Builds the mesh over these slices."""
        try:
            return self._run.topology.mesh(slices)
        except (ValueError, AssertionError) as error:
            self._rule_out_size(attempt, slices, error)
            return None

    def restore(self, ctx: Context) -> InitialState | None:
        """Places the newest saved state on `ctx.mesh`. If nothing is saved, calls `init_fn`."""
        run = self._run
        active_mesh = ActiveMesh(ctx.mesh, ctx.devices)
        try:
            saved = run.snapshot_store.load(functools.partial(_learn_template, run.job, ctx))
        except ValueError as error:
            if not is_indivisible(error):
                raise
            self._rule_out_size(ctx.attempt, ctx.slices, error)
            return None
        if saved is None:
            return self._initialize(ctx, active_mesh)
        shapes = saved.shapes()
        if not self._fits(ctx, saved.layout, shapes):
            return None
        run.resharder.warn_of_lost_axes(saved.layout, active_mesh)
        shardings = run.resharder.shardings(saved.layout, shapes, active_mesh)
        with jax.set_mesh(None):
            return InitialState(snapshot.place(saved, shardings), saved.metadata, saved.layout)

    def open_data(self, ctx: Context, metadata: CheckpointMetadata) -> None:
        """Sets `ctx.data` to the user's iterator, at the position that was saved with the state."""
        if self._run.job.data is None:
            return
        ctx.data = self._run.job.data(ctx)
        if not (hasattr(ctx.data, "get_state") and hasattr(ctx.data, "set_state")):
            raise TypeError(
                f"data must return an iterator with get_state and set_state, not {type(ctx.data).__name__}; "
                "for a Grain dataset, return iter(dataset)"
            )
        if metadata.position is not None:
            ctx.data.set_state(own_version(metadata.position, "the data position"))
        elif ctx.step:
            raise ElasticRuntimeError(
                f"step {ctx.step} was saved without a data position, so data= would start again from its "
                "first sample; leave data= out, or choose another run_dir"
            )
        else:
            # A retry from step 0 must rewind, because `data` may return the same, advanced iterator.
            self._first_position = data_position(ctx)

    def _initialize(self, ctx: Context, active_mesh: ActiveMesh) -> InitialState | None:
        if ctx.attempt > 1 and jax.process_index() == 0:
            logger.warning("nothing has been saved yet, so attempt %d starts from step 0", ctx.attempt)
        init_fn = self._run.job.init_fn
        try:
            with jax.set_mesh(ctx.mesh):
                state = init_fn(ctx) if init_fn else None
        except ValueError as error:
            if not is_indivisible(error):
                raise
            self._rule_out_size(ctx.attempt, ctx.slices, error)
            return None
        paths, leaves, treedef = tree_structure.flatten(state)
        snapshot.require_saveable(paths, leaves)
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ElasticRuntimeError(f"{path} has been donated already; init_fn must build a new state each time")
        layout = Layout().seen(paths, leaves, active_mesh)
        if not self._fits(ctx, layout, treedef.unflatten(map(_shape_of, leaves))):
            return None
        metadata = CheckpointMetadata(
            progress=Progress(),
            position=self._first_position,
            finished_within=None,
            first_signature=tree_structure.signature(state),
        )
        return InitialState(state, metadata, layout)

    def _fits(self, ctx: Context, layout: Layout, shapes: Any) -> bool:
        """Reports the sizes that the state cannot be sharded over, and returns whether this attempt's size works."""
        ruled_out = self._run.resharder.measure(layout, shapes)
        self._run.event_queue.post(events.Measured(ctx.attempt, ruled_out))
        return len(ctx.slices) not in ruled_out

    def _rule_out_size(self, attempt: int, slices: tuple[int, ...], error: Exception) -> None:
        """Rules out this number of slices, because the user's code raised `error` on it.

        The job was written for its largest size, so there the error is the user's bug, and is raised again.
        """
        if len(slices) == self._run.policy.sizes(self._run.topology.total)[-1]:
            raise error
        self._run.event_queue.post(events.Measured(attempt, self._run.resharder.refuse(len(slices), error)))


def data_position(ctx: Context) -> Any:
    """Returns the data iterator's position, encoded for `CheckpointMetadata`, or None if there is no iterator."""
    if ctx.data is None:
        return None
    position = ctx.data.get_state()
    try:
        return [json_values.encode(position)]
    except TypeError as error:
        raise TypeError(f"cannot save the data position: {error}; have get_state return plain values") from None


def is_indivisible(error: ValueError) -> bool:
    """Whether this is JAX's error for an array that cannot be split evenly over a mesh."""
    return any(words in str(error) for words in ("divisible", "evenly divide"))


def _shape_of(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return leaf


def _learn_template(job: TrainingJob, ctx: Context) -> Template | None:
    """Finds the structure of `init_fn`'s state, which gives a checkpoint its classes back.

    `init_fn` is only traced, so that it allocates nothing. If it cannot be traced, it is called.
    """
    if (init_fn := job.init_fn) is None:
        return None
    seen: list[tuple[Any, list[Any], tree_structure.Signature]] = []

    def call_init_fn() -> None:
        state = init_fn(ctx)
        leaves, treedef = jax.tree.flatten(state)
        seen.append((treedef, [leaf if callable(leaf) else 0 for leaf in leaves], tree_structure.signature(state)))

    with jax.set_mesh(ctx.mesh):
        with contextlib.suppress(Exception):
            jax.eval_shape(call_init_fn)
        if not seen:
            call_init_fn()
    treedef, placeholders, signature = seen[0]
    return Template(treedef.unflatten(placeholders), signature)
