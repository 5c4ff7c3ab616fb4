"""One attempt, once its state is in place: stepping, and saving when a save is due or ordered."""

import time
from dataclasses import replace
from typing import Any

import jax

from elastic_fsm.machine import events
from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.policy.quantities import NEVER, Interval, format_duration
from elastic_fsm.runtime.meetings import Need
from elastic_fsm.runtime.watchdog import Watch
from elastic_fsm.training import restore, snapshot, structure
from elastic_fsm.training.job import Context
from elastic_fsm.training.layout import Site
from elastic_fsm.training.metrics import Metrics
from elastic_fsm.training.pacer import Pacer
from elastic_fsm.training.workshop import Workshop


class Attempt:
    def __init__(self, shop: Workshop, number: int, slices: tuple[int, ...], mesh: jax.sharding.Mesh) -> None:
        topology = shop.topology
        self.ctx = Context(0, number, slices, topology.total, topology.devices(slices), mesh, None, self)
        self.state: Any = None
        self.pacer = Pacer(None)
        self.metrics = Metrics(shop.audience, number)
        self._shop = shop
        self._finishing = False
        self._unusual_step = True  # under a limit of its own, as the first is
        self._checkpoint_interval = shop.policy.checkpoint.every if shop.saves.has_disk else Interval()

    def begin(self, start: restore.Start) -> None:
        self.state, self._bookmark, self._layout = start.state, start.bookmark, start.layout
        self.ctx.step, self._seconds = start.bookmark.progress.step, start.bookmark.progress.seconds
        self._finishing = start.bookmark.is_complete(self._shop.job.num_steps)
        self.pacer = Pacer(self.state)

    @property
    def work_left(self) -> bool:
        return not self._finishing

    def keep_start(self) -> None:
        """`init_fn` may hand out objects that steps then change or donate, so it is not asked twice."""
        if self._shop.saves.wants_start:
            self._take_snapshot()

    def release(self) -> None:
        """Lets go of the devices' memory at once, even if the user has kept `ctx`."""
        self.state = self.ctx.data = None
        self.pacer, self.metrics = Pacer(None), Metrics(self._shop.audience, self.ctx.attempt)

    def finish(self) -> None:
        self._finishing = self._shop.orders.bell.rung = True

    def allow(self, seconds: float, giver: str = "ctx.allow") -> None:
        self._shop.watchdog.watch(Watch(self.ctx.attempt, seconds, f"{giver} gave it {format_duration(seconds)}"))
        self._unusual_step = self._shop.orders.bell.rung = True

    def log(self, values: dict[str, Any]) -> None:
        self.metrics.add(self.ctx.step, values)

    def notice(self, index: int) -> None:
        self._shop.inbox.deliver(events.Noticed(frozenset({index})))

    def run(self) -> None:
        """Steps until the work is done or there is another order."""
        shop, ctx, orders, team = self._shop, self.ctx, self._shop.orders, self._shop.team
        start, last = ctx.step, NEVER if shop.job.num_steps is None else shop.job.num_steps
        self._watch("first_step")
        self._plan_saves()
        with jax.set_mesh(ctx.mesh):
            while not self._finishing and ctx.step < last:
                if orders.bell.rung:
                    orders.bell.rung = False
                    shop.inbox.deliver()  # a signal rings before the machine has heard of it
                need = team.agree(ctx.step, self._due(self._seconds, self._due_seconds))
                if need is Need.STOP:
                    return
                if self._save_as_scheduled(max(need, self._due(ctx.step, self._due_steps))):
                    continue
                first, started = ctx.step, time.monotonic()
                self._step_until(
                    int(max(first + 1, min(first + self.pacer.stride, *self._due_steps, team.horizon, last)))
                )
                self._keep_pace(ctx.step - first)
                self._seconds += time.monotonic() - started
                if first == start:
                    shop.inbox.post(events.Stepped(ctx.attempt, ctx.step, self._seconds))
        shop.inbox.deliver(events.Finished(ctx.attempt))

    def save(self, to_disk: bool) -> None:
        """Returns once the save is whole."""
        saves = self._shop.saves
        if not saves.has_disk and (self._finishing or self.ctx.step == self._shop.job.num_steps):
            self._settle()  # the result is the state itself; nothing would ever read a copy
        else:
            self._commit(to_disk)
        if to_disk:
            saves.wait()
        self._shop.watchdog.watch(None)

    def _step_until(self, end: int) -> None:
        step_fn, ctx, bell = self._shop.job.step_fn, self.ctx, self._shop.orders.bell
        state, self.state = self.state, None
        had_state = state is not None
        for completed in range(ctx.step + 1, end + 1):
            state = step_fn(state, ctx)
            ctx.step = completed
            if bell.rung:
                break
        if had_state and state is None:
            raise TypeError("step_fn returned None; it must return the new state")
        self.state = state

    def _keep_pace(self, steps: int) -> None:
        self.pacer.pace(self.state, steps)
        if self._unusual_step:
            self._settle()
            snapshot.require_saveable(*structure.flatten(self.state)[:2])  # now, and not at the first save
            self._unusual_step = False
            self._watch("step")
        self.metrics.deliver(wait=False)
        self._shop.saves.check()

    def _settle(self) -> None:
        """Waits for all the work of the steps so far, and raises any error in it."""
        self.pacer.catch_up()
        jax.block_until_ready([leaf for leaf in jax.tree.leaves(self.state) if isinstance(leaf, jax.Array)])
        self.metrics.deliver(wait=True)

    def _plan_saves(self) -> None:
        snapshot_due = next_save(self._shop.policy.snapshot.every, self._bookmark.progress)
        checkpoint_due = next_save(self._checkpoint_interval, self._shop.saves.last_checkpoint)
        self._due_steps, self._due_seconds = zip(snapshot_due, checkpoint_due, strict=True)

    def _due(self, reached: float, marks: tuple[float, ...]) -> Need:
        """What a count of steps or seconds calls for. Counts agree between processes, and clocks do not."""
        if reached < min(marks) or self.ctx.step == self._bookmark.progress.step:
            return Need.NOTHING
        return Need.CHECKPOINT if reached >= marks[1] else Need.SNAPSHOT

    def _save_as_scheduled(self, need: Need) -> bool:
        if not need or (need is Need.SNAPSHOT and self._shop.saves.would_wait):
            return False
        self._commit(to_disk=need is Need.CHECKPOINT)
        self._plan_saves()
        self._watch("step")
        return True

    def _commit(self, to_disk: bool) -> None:
        shop, ctx = self._shop, self.ctx
        started = time.monotonic()
        self._settle()
        self._seconds += time.monotonic() - started
        self._watch("save")
        if not shop.saves.holds(ctx.step):
            self._take_snapshot()
            shop.audience.tell("on_commit", ctx.step)
            shop.inbox.deliver(events.Committed(ctx.attempt, ctx.step, self._seconds))
        if to_disk:
            shop.saves.wait()
            shop.saves.begin_write()

    def _take_snapshot(self) -> None:
        shop, ctx = self._shop, self.ctx
        self._bookmark = replace(
            self._bookmark,
            progress=Progress(ctx.step, self._seconds),
            position=restore.data_position(ctx),
            finished_within=(shop.job.num_steps or ctx.step) if self._finishing else None,
        )
        site = Site(ctx.mesh, ctx.devices)
        with jax.set_mesh(None):
            surveyed = snapshot.survey(self.state, self._bookmark, self._layout, site)
            shop.saves.take(surveyed)
        self._layout = surveyed.layout

    def _watch(self, limit: str) -> None:
        policy = self._shop.policy
        seconds = getattr(policy.timeouts, limit)
        self._shop.watchdog.watch(Watch(self.ctx.attempt, seconds, policy.cite(f"timeouts.{limit}")))
