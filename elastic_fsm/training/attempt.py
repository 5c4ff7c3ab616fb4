"""One attempt, once its state is in place: stepping, and saving when a save is due or ordered."""

import time
from dataclasses import replace
from typing import Any

import jax

from elastic_fsm.checkpoint import snapshot, tree_structure
from elastic_fsm.checkpoint.layout import ActiveMesh
from elastic_fsm.machine import events
from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.policy.quantities import NEVER, Interval, format_duration
from elastic_fsm.runtime.step_sync import SyncRequest
from elastic_fsm.runtime.watchdog import TimeLimit
from elastic_fsm.training import restore
from elastic_fsm.training.inflight import InflightLimiter
from elastic_fsm.training.job import Context
from elastic_fsm.training.metrics import LoggedValues
from elastic_fsm.training.run_context import RunContext


class Attempt:
    def __init__(self, run: RunContext, number: int, slices: tuple[int, ...], mesh: jax.sharding.Mesh) -> None:
        topology = run.topology
        self.ctx = Context(0, number, slices, topology.total, topology.devices(slices), mesh, None, self)
        self.state: Any = None
        self.limiter = InflightLimiter(None)
        self.logged_values = LoggedValues(run.listeners, number)
        self._run = run
        self._finishing = False
        self._unusual_step = True  # under a limit of its own, as the first is
        self._checkpoint_interval = run.policy.checkpoint.every if run.snapshot_store.has_disk else Interval()

    def begin(self, start: restore.InitialState) -> None:
        self.state, self._metadata, self._layout = start.state, start.metadata, start.layout
        self.ctx.step, self._seconds = start.metadata.progress.step, start.metadata.progress.seconds
        self._finishing = start.metadata.is_complete(self._run.job.num_steps)
        self.limiter = InflightLimiter(self.state)

    @property
    def work_left(self) -> bool:
        return not self._finishing

    def keep_start(self) -> None:
        """`init_fn` may hand out objects that steps then change or donate, so it is not asked twice."""
        if self._run.snapshot_store.wants_start:
            self._take_snapshot()

    def release(self) -> None:
        """Lets go of the devices' memory at once, even if the user has kept `ctx`."""
        self.state = self.ctx.data = None
        self.limiter, self.logged_values = InflightLimiter(None), LoggedValues(self._run.listeners, self.ctx.attempt)

    def finish(self) -> None:
        self._finishing = self._run.commands.interrupt.is_set = True

    def allow(self, seconds: float, giver: str = "ctx.allow") -> None:
        self._run.watchdog.watch(TimeLimit(self.ctx.attempt, seconds, f"{giver} gave it {format_duration(seconds)}"))
        self._unusual_step = self._run.commands.interrupt.is_set = True

    def log(self, values: dict[str, Any]) -> None:
        self.logged_values.add(self.ctx.step, values)

    def notice(self, index: int) -> None:
        self._run.event_queue.deliver(events.Noticed(frozenset({index})))

    def run(self) -> None:
        """Steps until the work is done or there is another order."""
        run, ctx, commands, step_sync = self._run, self.ctx, self._run.commands, self._run.step_sync
        start, last = ctx.step, NEVER if run.job.num_steps is None else run.job.num_steps
        self._watch("first_step")
        self._plan_saves()
        with jax.set_mesh(ctx.mesh):
            while not self._finishing and ctx.step < last:
                if commands.interrupt.is_set:
                    commands.interrupt.is_set = False
                    run.event_queue.deliver()  # a signal rings before the machine has heard of it
                need = step_sync.agree(ctx.step, self._due(self._seconds, self._due_seconds))
                if need is SyncRequest.STOP:
                    return
                if self._save_as_scheduled(max(need, self._due(ctx.step, self._due_steps))):
                    continue
                first, started = ctx.step, time.monotonic()
                self._step_until(
                    int(max(first + 1, min(first + self.limiter.stride, *self._due_steps, step_sync.horizon, last)))
                )
                self._keep_pace(ctx.step - first)
                self._seconds += time.monotonic() - started
                if first == start:
                    run.event_queue.post(events.Stepped(ctx.attempt, ctx.step, self._seconds))
        run.event_queue.deliver(events.Finished(ctx.attempt))

    def save(self, to_disk: bool) -> None:
        """Returns once the save is whole."""
        snapshot_store = self._run.snapshot_store
        if not snapshot_store.has_disk and (self._finishing or self.ctx.step == self._run.job.num_steps):
            self._settle()  # the result is the state itself; nothing would ever read a copy
        else:
            self._commit(to_disk)
        if to_disk:
            snapshot_store.wait()
        self._run.watchdog.watch(None)

    def _step_until(self, end: int) -> None:
        step_fn, ctx, interrupt = self._run.job.step_fn, self.ctx, self._run.commands.interrupt
        state, self.state = self.state, None
        had_state = state is not None
        for completed in range(ctx.step + 1, end + 1):
            state = step_fn(state, ctx)
            ctx.step = completed
            if interrupt.is_set:
                break
        if had_state and state is None:
            raise TypeError("step_fn returned None; it must return the new state")
        self.state = state

    def _keep_pace(self, steps: int) -> None:
        self.limiter.after_steps(self.state, steps)
        if self._unusual_step:
            self._settle()
            snapshot.require_saveable(*tree_structure.flatten(self.state)[:2])  # now, and not at the first save
            self._unusual_step = False
            self._watch("step")
        self.logged_values.deliver(wait=False)
        self._run.snapshot_store.check()

    def _settle(self) -> None:
        """Waits for all the work of the steps so far, and raises any error in it."""
        self.limiter.wait_for_marker()
        jax.block_until_ready([leaf for leaf in jax.tree.leaves(self.state) if isinstance(leaf, jax.Array)])
        self.logged_values.deliver(wait=True)

    def _plan_saves(self) -> None:
        snapshot_due = next_save(self._run.policy.snapshot.every, self._metadata.progress)
        checkpoint_due = next_save(self._checkpoint_interval, self._run.snapshot_store.last_checkpoint)
        self._due_steps, self._due_seconds = zip(snapshot_due, checkpoint_due, strict=True)

    def _due(self, reached: float, marks: tuple[float, ...]) -> SyncRequest:
        """What a count of steps or seconds calls for. Counts agree between processes, and clocks do not."""
        if reached < min(marks) or self.ctx.step == self._metadata.progress.step:
            return SyncRequest.NOTHING
        return SyncRequest.CHECKPOINT if reached >= marks[1] else SyncRequest.SNAPSHOT

    def _save_as_scheduled(self, need: SyncRequest) -> bool:
        if not need or (need is SyncRequest.SNAPSHOT and self._run.snapshot_store.would_wait):
            return False
        self._commit(to_disk=need is SyncRequest.CHECKPOINT)
        self._plan_saves()
        self._watch("step")
        return True

    def _commit(self, to_disk: bool) -> None:
        run, ctx = self._run, self.ctx
        started = time.monotonic()
        self._settle()
        self._seconds += time.monotonic() - started
        self._watch("save")
        if not run.snapshot_store.holds(ctx.step):
            self._take_snapshot()
            run.listeners.dispatch("on_commit", ctx.step)
            run.event_queue.deliver(events.Committed(ctx.attempt, ctx.step, self._seconds))
        if to_disk:
            run.snapshot_store.wait()
            run.snapshot_store.begin_write()

    def _take_snapshot(self) -> None:
        run, ctx = self._run, self.ctx
        self._metadata = replace(
            self._metadata,
            progress=Progress(ctx.step, self._seconds),
            position=restore.data_position(ctx),
            finished_within=(run.job.num_steps or ctx.step) if self._finishing else None,
        )
        active_mesh = ActiveMesh(ctx.mesh, ctx.devices)
        with jax.set_mesh(None):
            flattened = snapshot.flatten_state(self.state, self._metadata, self._layout, active_mesh)
            run.snapshot_store.take(flattened)
        self._layout = flattened.layout

    def _watch(self, limit: str) -> None:
        policy = self._run.policy
        seconds = getattr(policy.timeouts, limit)
        self._run.watchdog.watch(TimeLimit(self.ctx.attempt, seconds, policy.cite(f"timeouts.{limit}")))
