"""Gives an attempt its state and its data iterator: from the newest snapshot or checkpoint, else from `init_fn`."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from elastic_fsm.checkpoint import json_values, matching, serialization, snapshot, tree_structure
from elastic_fsm.checkpoint.layout import ActiveMesh, Layout
from elastic_fsm.checkpoint.serialization import SavedState, own_version
from elastic_fsm.checkpoint.snapshot import CheckpointMetadata, StateSnapshot
from elastic_fsm.checkpoint.tree_structure import Template
from elastic_fsm.machine import events
from elastic_fsm.machine.actions import StepPlan
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training.data_skips import CountingIterator
from elastic_fsm.training.job import Context
from elastic_fsm.training.run_context import RunContext

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class InitialState:
    """The state that an attempt starts from, already on its devices."""

    state: Any
    metadata: CheckpointMetadata
    layout: Layout
    is_imported: bool = False


class _SizeRuledOutError(Exception):
    """The job cannot run on this attempt's number of slices, and the state machine has been told so."""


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

    def restore(self, ctx: Context, plan: StepPlan) -> InitialState | None:
        """Places the newest saved state on `ctx.mesh`. If nothing is saved, calls `init_fn`."""
        template = functools.cache(functools.partial(self._call_init_fn, _learn_template, ctx))
        try:
            read = self._run.snapshot_store.restore(ctx.attempt, plan, functools.partial(self._read, ctx, template))
            if read is None:
                return self._initialize(ctx)
        except _SizeRuledOutError:
            return None
        saved, values, is_imported = read
        metadata = replace(saved.metadata, position=self._first_position) if is_imported else saved.metadata
        with jax.set_mesh(None):
            return InitialState(snapshot.assemble(saved, values), metadata, saved.layout, is_imported)

    def open_data(self, ctx: Context, start: InitialState) -> None:
        """Sets `ctx.data` to the user's iterator, at the position that was saved with the state."""
        if self._run.job.data is None:
            return
        ctx.data = self._run.job.data(ctx)
        if not (hasattr(ctx.data, "get_state") and hasattr(ctx.data, "set_state")):
            raise TypeError(
                f"data must return an iterator with get_state and set_state, not {type(ctx.data).__name__}; "
                "for a Grain dataset, return iter(dataset)"
            )
        if start.metadata.position is not None:
            ctx.data.set_state(own_version(start.metadata.position, "the data position"))
        elif ctx.step and not start.is_imported:
            raise ElasticRuntimeError(
                f"step {ctx.step} was saved without a data position, so data= would start again from its "
                "first sample; leave data= out, or choose another run_dir"
            )
        else:
            if ctx.step and jax.process_index() == 0:
                logger.warning("an imported checkpoint has no data position, so data= starts from its first sample")
            # A retry from here must rewind, because `data` may return the same, advanced iterator.
            self._first_position = data_position(ctx)
        if self._run.policy.numerics.watch:
            ctx.data = CountingIterator(ctx.data)

    def _read(
        self, ctx: Context, template: Callable[[], Template | None], found: SavedState | StateSnapshot
    ) -> tuple[StateSnapshot, list[Any], bool]:
        """Returns the saved state, the values of its leaves, and whether it was imported."""
        saved = found if isinstance(found, StateSnapshot) else self._give_classes(ctx, template, found)
        shardings = self._shardings(ctx, saved)
        with jax.set_mesh(None):
            values = snapshot.read_leaves(saved.leaves, shardings)
        return saved, values, isinstance(found, SavedState) and found.is_imported

    def _shardings(self, ctx: Context, saved: StateSnapshot) -> Mapping[str, jax.sharding.Sharding]:
        """Where each saved array goes, by its path."""
        shapes, active_mesh = saved.shapes(), ActiveMesh(ctx.mesh, ctx.devices)
        self._require_fit(ctx, saved.layout, shapes)
        self._run.resharder.warn_of_lost_axes(saved.layout, active_mesh)
        return self._run.resharder.shardings(saved.layout, shapes, active_mesh)

    def _give_classes(self, ctx: Context, template: Callable[[], Template | None], saved: SavedState) -> StateSnapshot:
        job = self._run.job
        if not (saved.is_imported and job.init_fn):
            known = template()
            if not (known and job.allow_new_leaves and saved.lacks_leaves_of(known)):
                return serialization.with_template(saved, known)
        with _restoring(ctx, not job.allow_new_leaves):
            state = self._call_init_fn(_fresh_state, ctx)
        metadata = replace(saved.metadata, first_signature=tree_structure.signature(state), nan_at_start=None)
        with jax.set_mesh(None):
            fresh = snapshot.flatten_state(state, metadata, Layout(), ActiveMesh(ctx.mesh, ctx.devices))
        return matching.fill_in(fresh, saved, state, job.allow_new_leaves)

    def _initialize(self, ctx: Context) -> InitialState:
        if ctx.attempt > 1 and jax.process_index() == 0:
            logger.warning("nothing has been saved yet, so attempt %d starts from step 0", ctx.attempt)
        state = self._call_init_fn(_fresh_state, ctx)
        paths, leaves, treedef = tree_structure.flatten(state)
        snapshot.require_saveable(paths, leaves)
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ElasticRuntimeError(f"{path} has been donated already; init_fn must build a new state each time")
        layout = Layout().seen(paths, leaves, ActiveMesh(ctx.mesh, ctx.devices))
        self._require_fit(ctx, layout, treedef.unflatten(map(_shape_of, leaves)))
        return InitialState(state, self._first_metadata(state), layout)

    def _first_metadata(self, state: Any) -> CheckpointMetadata:
        return CheckpointMetadata(
            progress=Progress(),
            position=self._first_position,
            finished_within=None,
            first_signature=tree_structure.signature(state),
        )

    def _call_init_fn(self, how: Callable[[Callable[[Context], Any], Context], Any], ctx: Context) -> Any:
        """Returns `how(init_fn, ctx)`, or None if there is no `init_fn`."""
        if (init_fn := self._run.job.init_fn) is None:
            return None
        try:
            with jax.set_mesh(ctx.mesh):
                return how(init_fn, ctx)
        except ValueError as error:
            if not is_indivisible(error):
                raise
            self._rule_out_size(ctx.attempt, ctx.slices, error)
            raise _SizeRuledOutError from error

    def _require_fit(self, ctx: Context, layout: Layout, shapes: Any) -> None:
        """Reports the sizes that the state cannot be sharded over, and raises if this attempt's is among them."""
        ruled_out = self._run.resharder.measure(layout, shapes)
        self._run.event_queue.post(events.Measured(ctx.attempt, ruled_out))
        if len(ctx.slices) in ruled_out:
            raise _SizeRuledOutError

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


def _fresh_state(init_fn: Callable[[Context], Any], ctx: Context) -> Any:
    return init_fn(ctx)


@contextlib.contextmanager
def _restoring(ctx: Context, is_restoring: bool = True) -> Iterator[None]:
    """Sets `ctx.restoring` for the length of the block."""
    ctx.restoring = is_restoring
    try:
        yield
    except OSError:
        if is_restoring:
            logger.warning("a restore needs only the shapes of init_fn's state; skip loading weights if ctx.restoring")
        raise
    finally:
        ctx.restoring = False


def _learn_template(init_fn: Callable[[Context], Any], ctx: Context) -> Template:
    """Finds the structure of `init_fn`'s state, which gives a checkpoint its classes back.

    `init_fn` is only traced, so that it allocates nothing. If it cannot be traced, it is called.
    """
    seen: list[tuple[Any, list[Any], tree_structure.Signature]] = []

    def call_init_fn() -> None:
        state = init_fn(ctx)
        leaves, treedef = jax.tree.flatten(state)
        seen.append((treedef, [leaf if callable(leaf) else 0 for leaf in leaves], tree_structure.signature(state)))

    with _restoring(ctx):
        with contextlib.suppress(Exception):
            jax.eval_shape(call_init_fn)
        if not seen:
            call_init_fn()
    treedef, placeholders, signature = seen[0]
    return Template(treedef.unflatten(placeholders), signature)
