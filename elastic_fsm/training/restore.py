"""Gets an attempt its state and data: from the newest whole copy, else from `init_fn`."""

import contextlib
import functools
import logging
from dataclasses import dataclass
from typing import Any

import jax

from elastic_fsm.machine import events
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training import plain, snapshot, structure
from elastic_fsm.training.job import Context, Job
from elastic_fsm.training.layout import Layout, Site
from elastic_fsm.training.snapshot import Bookmark
from elastic_fsm.training.stored import own_version
from elastic_fsm.training.structure import Template
from elastic_fsm.training.workshop import Workshop

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class Start:
    state: Any
    bookmark: Bookmark
    layout: Layout


class Restorer:
    """Each method that returns None has told the machine that this number of slices will not do."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._first_position: Any = None

    def mesh(self, attempt: int, slices: tuple[int, ...]) -> jax.sharding.Mesh | None:
        try:
            return self._shop.topology.mesh(slices)
        except (ValueError, AssertionError) as error:
            self._refuse(attempt, slices, error)
            return None

    def restore(self, ctx: Context) -> Start | None:
        shop, site = self._shop, Site(ctx.mesh, ctx.devices)
        try:
            saved = shop.saves.load(functools.partial(_learn_template, shop.job, ctx))
        except ValueError as error:
            if not is_indivisible(error):
                raise
            self._refuse(ctx.attempt, ctx.slices, error)
            return None
        if saved is None:
            return self._initialize(ctx, site)
        shapes = saved.shapes()
        if not self._fits(ctx, saved.layout, shapes):
            return None
        shop.fitting.warn_of_lost_axes(saved.layout, site)
        shardings = shop.fitting.shardings(saved.layout, shapes, site)
        with jax.set_mesh(None):
            return Start(snapshot.place(saved, shardings), saved.bookmark, saved.layout)

    def open_data(self, ctx: Context, bookmark: Bookmark) -> None:
        """Sets `ctx.data`, at the position saved with the state."""
        if self._shop.job.data is None:
            return
        ctx.data = self._shop.job.data(ctx)
        if not (hasattr(ctx.data, "get_state") and hasattr(ctx.data, "set_state")):
            raise TypeError(
                f"data must return an iterator with get_state and set_state, not {type(ctx.data).__name__}; "
                "for a Grain dataset, return iter(dataset)"
            )
        if bookmark.position is not None:
            ctx.data.set_state(own_version(bookmark.position, "the data position"))
        elif ctx.step:
            raise ElasticRuntimeError(
                f"step {ctx.step} was saved without a data position, so data= would start again from its "
                "first sample; leave data= out, or choose another run_dir"
            )
        else:
            self._first_position = data_position(ctx)  # `data` may return the same iterator again

    def _initialize(self, ctx: Context, site: Site) -> Start | None:
        if ctx.attempt > 1:
            logger.warning("nothing has been saved yet, so attempt %d starts from step 0", ctx.attempt)
        init_fn = self._shop.job.init_fn
        try:
            with jax.set_mesh(ctx.mesh):
                state = init_fn(ctx) if init_fn else None
        except ValueError as error:
            if not is_indivisible(error):
                raise
            self._refuse(ctx.attempt, ctx.slices, error)
            return None
        paths, leaves, treedef = structure.flatten(state)
        snapshot.require_saveable(paths, leaves)
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ElasticRuntimeError(f"{path} has been donated already; init_fn must build a new state each time")
        layout = Layout().seen(paths, leaves, site)
        if not self._fits(ctx, layout, treedef.unflatten(map(_shape_of, leaves))):
            return None
        return Start(state, Bookmark(Progress(), self._first_position, None, structure.signature(state)), layout)

    def _fits(self, ctx: Context, layout: Layout, shapes: Any) -> bool:
        ruled_out = self._shop.fitting.measure(layout, shapes)
        self._shop.inbox.post(events.Measured(ctx.attempt, ruled_out))
        return len(ctx.slices) not in ruled_out

    def _refuse(self, attempt: int, slices: tuple[int, ...], error: Exception) -> None:
        """An error on fewer slices than the job was written for is the size's fault; on all, the user's."""
        if len(slices) == self._shop.policy.sizes(self._shop.topology.total)[-1]:
            raise error
        self._shop.inbox.post(events.Measured(attempt, self._shop.fitting.refuse(len(slices), error)))


def data_position(ctx: Context) -> Any:
    if ctx.data is None:
        return None
    position = ctx.data.get_state()
    try:
        return [plain.encode(position)]
    except TypeError as error:
        raise TypeError(f"the data iterator's position: {error}; have get_state return plain values") from None


def is_indivisible(error: ValueError) -> bool:
    return any(words in str(error) for words in ("divisible", "evenly divide"))


def _shape_of(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return leaf


def _learn_template(job: Job, ctx: Context) -> Template | None:
    """Traces `init_fn`, so that it allocates nothing; calls it if it cannot be traced."""
    if (init_fn := job.init_fn) is None:
        return None
    seen: list[tuple[Any, list[Any], structure.Signature]] = []

    def look() -> None:
        state = init_fn(ctx)
        leaves, treedef = jax.tree.flatten(state)
        seen.append((treedef, [leaf if callable(leaf) else 0 for leaf in leaves], structure.signature(state)))

    with jax.set_mesh(ctx.mesh):
        with contextlib.suppress(Exception):
            jax.eval_shape(look)
        if not seen:
            look()
    treedef, placeholders, signature = seen[0]
    return Template(treedef.unflatten(placeholders), signature)
