"""The step loop of one attempt: it calls `step_fn`, and saves when a save is due or commanded."""

import time
from dataclasses import replace
from typing import Any

import jax

from elastic_fsm.checkpoint import snapshot, tree_structure
from elastic_fsm.checkpoint.layout import ActiveMesh
from elastic_fsm.machine import events
from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.policy.quantities import NEVER, Interval, format_duration
from elastic_fsm.rpc.sync_messages import SyncRequest
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.watchdog import TimeLimit
from elastic_fsm.training import restore
from elastic_fsm.training.inflight import InflightLimiter
from elastic_fsm.training.job import Context
from elastic_fsm.training.metrics import LoggedValues
from elastic_fsm.training.run_context import RunContext


class Attempt:
    """One stretch of training on a fixed set of slices, from a restore until the next fault, resize or ending.

    It also implements `StepControls`, the methods behind `ctx.finish`, `ctx.allow` and `ctx.log`.
    """

    def __init__(self, run: RunContext, number: int, slices: tuple[int, ...], mesh: jax.sharding.Mesh) -> None:
        topology = run.topology
        self.ctx = Context(
            step=0,
            attempt=number,
            slices=slices,
            total_slices=topology.total,
            devices=topology.devices(slices),
            mesh=mesh,
            data=None,
            _controls=self,
        )
        self.state: Any = None
        self.limiter = InflightLimiter(None)
        self.logged_values = LoggedValues(run.listeners, number)
        self._run = run
        self._finished = False  # `ctx.finish()` was called, or the restored state is already complete
        self._has_special_limit = True  # for the first step, and for one that called `ctx.allow`
        self._checkpoint_interval = run.policy.checkpoint.every if run.snapshot_store.has_disk else Interval()

    def begin(self, start: restore.InitialState, data_end: int | None) -> None:
        """Adopts the restored or fresh state. Call it before `run` or `save`.

        `data_end` is the step in which an earlier attempt ran out of data, if one did.
        """
        self._data_end = NEVER if data_end is None else data_end
        self.state = start.state
        self._metadata = start.metadata  # of the newest snapshot
        self._layout = start.layout
        self.ctx.step = start.metadata.progress.step
        self._seconds = start.metadata.progress.seconds  # time spent stepping, which timed saves go by
        self._finished = start.metadata.is_complete(self._run.job.num_steps)
        self.limiter = InflightLimiter(self.state)

    @property
    def work_left(self) -> bool:
        return not self._finished

    def snapshot_initial_state(self) -> None:
        """Snapshots a state that is fresh from `init_fn`, so that a retry does not call `init_fn` again.

        A second call could return the same objects, which the steps have since changed or donated.
        """
        if self._run.snapshot_store.wants_start:
            self._take_snapshot()

    def release(self) -> None:
        """Frees the attempt's device memory at once, even if the user still holds `ctx`."""
        self.state = None
        self.ctx.data = None
        self.limiter = InflightLimiter(None)
        self.logged_values = LoggedValues(self._run.listeners, self.ctx.attempt)

    def finish(self) -> None:
        self._finished = True
        self._run.commands.interrupt.is_set = True

    def allow(self, seconds: float, granted_by: str = "ctx.allow") -> None:
        description = f"{granted_by} gave it {format_duration(seconds)}"
        self._run.watchdog.watch(TimeLimit(self.ctx.attempt, seconds, description))
        self._has_special_limit = True
        self._run.commands.interrupt.is_set = True  # so that the usual limit is back for the next step

    def log(self, values: dict[str, Any]) -> None:
        self.logged_values.add(self.ctx.step, values)

    def notice(self, index: int) -> None:
        self._run.event_queue.deliver(events.Noticed(frozenset({index})))

    def run(self) -> None:
        """Runs steps until the work is complete or another command is waiting.

        Steps run in short bursts. Commands, saves and errors are checked between bursts, which keeps that cost off
        each step.
        """
        run = self._run
        ctx = self.ctx
        commands = run.commands
        step_sync = run.step_sync
        start = ctx.step
        num_steps = NEVER if run.job.num_steps is None else run.job.num_steps
        last = min(num_steps, self._data_end)
        self._apply_timeout("first_step")
        self._plan_saves()
        with jax.set_mesh(ctx.mesh):
            while not self._finished and ctx.step < last:
                if commands.interrupt.is_set:
                    commands.interrupt.is_set = False
                    # A signal sets the flag before the machine has decided on it, so wait for that decision.
                    run.event_queue.deliver()
                # Clocks differ between processes, so they must agree on a timed save. Step counts do not differ.
                request = step_sync.agree(ctx.step, self._due(self._seconds, self._due_seconds))
                if request is SyncRequest.STOP:
                    return
                if self._save_as_scheduled(max(request, self._due(ctx.step, self._due_steps))):
                    continue
                first = ctx.step
                started = time.monotonic()
                next_check = min(first + self.limiter.stride, *self._due_steps, step_sync.horizon, last)
                self._step_until(int(max(first + 1, next_check)))
                self._after_steps(ctx.step - first)
                self._seconds += time.monotonic() - started
                if first == start:
                    run.event_queue.post(events.Stepped(ctx.attempt, ctx.step, self._seconds))
        if not self._finished and ctx.step < num_steps:
            self._stop_at_data_end()
        run.event_queue.deliver(events.Finished(ctx.attempt))

    def save(self, to_disk: bool) -> None:
        """Takes a snapshot. With `to_disk`, also writes a checkpoint and waits for it."""
        snapshot_store = self._run.snapshot_store
        if not snapshot_store.has_disk and (self._finished or self.ctx.step == self._run.job.num_steps):
            self._wait_for_devices()  # the result is the state itself; nothing would ever read a copy
        else:
            self._commit()
        self._run.watchdog.watch(None)  # from here on, the state machine times the save
        if to_disk:
            snapshot_store.write_and_wait(give_up=lambda: self._run.commands.pending)

    def _stop_at_data_end(self) -> None:
        """Without `num_steps`, the end of the data completes the run. With it, the run saves and fails."""
        if (num_steps := self._run.job.num_steps) is None:
            self._finished = True
            return
        self._commit()  # every ending writes the newest snapshot to disk
        raise ElasticRuntimeError(
            f"the data ran out after {self.ctx.step} of {num_steps} steps; repeat the data, or lower num_steps"
        )

    def _step_until(self, end: int) -> None:
        """Runs one burst: up to step `end`, or fewer steps if the interrupt flag is set. This is the hot loop."""
        step_fn = self._run.job.step_fn
        ctx = self.ctx
        interrupt = self._run.commands.interrupt
        state = self.state
        self.state = None  # a second reference would keep the old state in device memory
        had_state = state is not None
        for completed in range(ctx.step + 1, end + 1):
            state = step_fn(state, ctx)
            ctx.step = completed
            if interrupt.is_set:
                break
        if had_state and state is None:
            raise TypeError("step_fn returned None; it must return the new state")
        self.state = state

    def _after_steps(self, steps: int) -> None:
        """After a burst: lets the devices catch up, passes on logged values, and gives up an overdue write."""
        self.limiter.after_steps(self.state, steps)
        if self._has_special_limit:
            self._wait_for_devices()
            snapshot.require_saveable(*tree_structure.flatten(self.state)[:2])  # fail early, not at the first save
            self._has_special_limit = False
            self._apply_timeout("step")
        self.logged_values.deliver(wait=False)
        self._run.snapshot_store.check_deadline()

    def _wait_for_devices(self) -> None:
        """Waits until the devices have finished every step so far, and raises any error from those steps."""
        self.limiter.wait_for_marker()
        jax.block_until_ready([leaf for leaf in jax.tree.leaves(self.state) if isinstance(leaf, jax.Array)])
        self.logged_values.deliver(wait=True)

    def _plan_saves(self) -> None:
        """Works out at which step and at which time the next snapshot and the next checkpoint are due."""
        snapshot_due = next_save(self._run.policy.snapshot.every, self._metadata.progress)
        checkpoint_due = next_save(self._checkpoint_interval, self._run.snapshot_store.last_checkpoint)
        self._due_steps, self._due_seconds = zip(snapshot_due, checkpoint_due, strict=True)

    def _due(self, reached: float, due_at: tuple[float, ...]) -> SyncRequest:
        """Returns the save that is due at `reached` steps or seconds. `due_at` is (next snapshot, next checkpoint)."""
        if reached < min(due_at) or self.ctx.step == self._metadata.progress.step:
            return SyncRequest.NOTHING
        return SyncRequest.CHECKPOINT if reached >= due_at[1] else SyncRequest.SNAPSHOT

    def _save_as_scheduled(self, request: SyncRequest) -> bool:
        """Saves as requested, and returns whether it did. A snapshot that would wait for a write is put off."""
        if not request or (request is SyncRequest.SNAPSHOT and self._run.snapshot_store.would_wait):
            return False
        self._commit()
        if request is SyncRequest.CHECKPOINT:
            self._run.watchdog.watch(None)  # the wait for an earlier write has that write's own limit
            self._run.snapshot_store.write_as_scheduled()
        self._plan_saves()
        self._apply_timeout("step")
        return True

    def _commit(self) -> None:
        """Snapshots the current step and reports it as committed."""
        run = self._run
        ctx = self.ctx
        started = time.monotonic()
        self._wait_for_devices()
        self._seconds += time.monotonic() - started
        self._apply_timeout("save")
        if not run.snapshot_store.holds(ctx.step):
            self._take_snapshot()
            run.listeners.dispatch("on_commit", ctx.step)
            run.event_queue.deliver(events.Committed(ctx.attempt, ctx.step, self._seconds))

    def _take_snapshot(self) -> None:
        run = self._run
        ctx = self.ctx
        self._metadata = replace(
            self._metadata,
            progress=Progress(ctx.step, self._seconds),
            position=restore.data_position(ctx),
            finished_within=(run.job.num_steps or ctx.step) if self._finished else None,
        )
        active_mesh = ActiveMesh(ctx.mesh, ctx.devices)
        with jax.set_mesh(None):
            flattened = snapshot.flatten_state(self.state, self._metadata, self._layout, active_mesh)
            run.snapshot_store.take(flattened)
        self._layout = flattened.layout

    def _apply_timeout(self, key: str) -> None:
        """Restarts the watchdog's clock under the policy's `timeouts.<key>`."""
        policy = self._run.policy
        seconds = getattr(policy.timeouts, key)
        self._run.watchdog.watch(TimeLimit(self.ctx.attempt, seconds, policy.cite(f"timeouts.{key}")))
