"""The step loop of one attempt: it calls `step_fn`, and saves when a save is due or commanded."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import jax

from elastic_fsm.checkpoint import snapshot, tree_structure
from elastic_fsm.checkpoint.layout import ActiveMesh
from elastic_fsm.checkpoint.replica_checksums import ReplicaChecksums
from elastic_fsm.machine import events, timing
from elastic_fsm.machine.actions import StepPlan
from elastic_fsm.machine.schedule import Progress
from elastic_fsm.machine.skips import total_steps
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.rpc.sync_messages import SyncRequest
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training import restore
from elastic_fsm.training.data_skips import DataSkips
from elastic_fsm.training.inflight import InflightLimiter
from elastic_fsm.training.job import Context
from elastic_fsm.training.metrics import LoggedValues
from elastic_fsm.training.numerics_watch import NumericsWatch
from elastic_fsm.training.run_context import RunContext
from elastic_fsm.training.save_schedule import SaveSchedule
from elastic_fsm.training.snapshot_store import SnapshotNotes
from elastic_fsm.training.speed_checks import SpeedChecks
from elastic_fsm.training.time_limits import TimeLimits


class Attempt:
    """One stretch of training on a fixed set of slices, from a restore until the next fault, resize or ending.

    It also implements `StepControls`, the methods behind `ctx.finish`, `ctx.log` and the like.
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
            run_dir=run.run_dir,
        )
        self.state: Any = None
        self.limiter = InflightLimiter(None)
        self.logged_values = LoggedValues(run.listeners, number, run.policy, run.program_checks)
        self._run = run
        self._finished = False  # `ctx.finish()` was called, or the restored state is already complete
        self._rejected: tuple[int, str] | None = None  # the step that called `ctx.reject`, and its reason
        self._limits = TimeLimits(run, number)
        self._checksums = ReplicaChecksums({device: index for index in slices for device in topology.slices[index]})

    def begin(self, start: restore.InitialState, plan: StepPlan) -> None:
        """Adopts the restored or fresh state. Call it before `run` or `save`."""
        self._plan = plan
        self._is_trial = plan.trial_end is not None
        self.state = start.state
        self._metadata = start.metadata  # of the newest snapshot
        self._layout = start.layout
        self.ctx.step = start.metadata.progress.step
        self._seconds = start.metadata.progress.seconds  # time spent stepping, which timed saves go by
        self._finished = not self._run.job.is_attached and start.metadata.is_complete(self._run.job.num_steps)
        self.limiter = InflightLimiter(self.state)
        self._schedule = SaveSchedule(self._run.policy, self._run.snapshot_store, start.metadata.progress, plan.save_at)
        self._limits.begin(self.ctx.step, start.metadata.longest_step, plan.hung_at)
        self._speed = SpeedChecks(self._run, self.ctx)
        self.ctx._steps_skipped = start.metadata.steps_skipped
        self._skips = DataSkips(self.ctx, plan.skips)
        self._watch = NumericsWatch(self._run, self.ctx, self._skips, start.metadata.readings)
        self.logged_values.on_values = self._watch.on_values
        if plan.good_step is not None and plan.good_step < self.ctx.step:
            self._watch.await_readings_after(self.ctx.step)

    @property
    def work_left(self) -> bool:
        return not self._finished

    def prepare_snapshots(self) -> None:
        """Readies the snapshot store for this state. Call it once the data is open."""
        run = self._run
        if self._finished or (run.job.is_attached and self.state is None):
            return
        steps_left = None if run.job.num_steps is None else int(run.job.num_steps) - self.ctx.step
        with jax.set_mesh(None):
            flattened = self._flatten()
            run.snapshot_store.prepare(flattened, steps_left)
            if self._metadata.nan_at_start is None:
                self._metadata = replace(self._metadata, nan_at_start=run.snapshot_store.leaves_with_nan(flattened))
        # A second call of `init_fn` could return the same objects, which the steps have since changed or donated.
        if run.retries_in_process and not (run.snapshot_store.has_saved or run.policy.snapshot.every.never):
            self._take_snapshot()
            if run.snapshot_store.is_small:
                run.snapshot_store.wait_for_commit()

    def release(self) -> None:
        """Frees the attempt's device memory at once, even if the user still holds `ctx`."""
        self.state = None
        self.ctx.data = None
        self.limiter = InflightLimiter(None)
        self.logged_values.clear()

    def finish(self) -> None:
        self._finished = True
        self._run.commands.interrupt.is_set = True

    def allow(self, seconds: float, granted_by: str = "ctx.allow") -> None:
        self._limits.grant(seconds, granted_by)
        self._run.commands.interrupt.is_set = True  # so that the usual limit is back for the next step

    def log(self, values: dict[str, Any]) -> None:
        self.logged_values.add(self.ctx.step, values)

    def checkpoint(self) -> None:
        if not self._run.snapshot_store.has_disk:
            raise ValueError("ctx.checkpoint needs a run_dir to write to")
        self._run.step_sync.ask_for_checkpoint(self.ctx.step + 1)
        self._run.commands.interrupt.is_set = True

    def reject(self, reason: str) -> None:
        self._rejected = self._rejected or (self.ctx.step, reason)
        self._run.commands.interrupt.is_set = True

    def slow_down_probe(self, index: int, factor: float) -> None:
        self._speed.injected_slowdowns[index] = factor

    def notice(self, index: int) -> None:
        self._run.event_queue.deliver(events.Noticed(frozenset({index})))

    def run(self) -> None:
        """Runs steps until the work is complete or another command is waiting."""
        with jax.set_mesh(self.ctx.mesh), contextlib.closing(self.bursts()) as bursts:
            for end in bursts:
                self.step_until(end)

    def bursts(self) -> Generator[int, None, None]:
        """Yields, again and again, a step up to which the caller must run, unless the interrupt flag is set first.

        Commands, saves and errors are checked between these short bursts, which keeps that cost off each step.
        """
        run = self._run
        ctx = self.ctx
        commands = run.commands
        step_sync = run.step_sync
        start = ctx.step
        num_steps = NEVER if run.job.num_steps is None else run.job.num_steps
        last = min([num_steps, *(end for end in (self._plan.data_end, self._plan.trial_end) if end is not None)])
        self._limits.apply_step_limit()
        while not self._finished and ctx.step < last:
            if commands.interrupt.is_set:
                commands.interrupt.is_set = False
                # A signal sets the flag before the machine has decided on it, so wait for that decision.
                run.event_queue.deliver()
            can_save = not (self._is_trial or run.program_checks.are_pending)
            wanted = self._schedule.wanted(Progress(ctx.step, self._seconds)) if can_save else SyncRequest.NOTHING
            if (request := step_sync.agree(ctx.step, wanted)) is SyncRequest.STOP:
                return
            if not self._is_trial and (request := self._schedule.decide(ctx.step, request)):
                self._save_as_scheduled(request)
                continue
            if ctx.step >= self._skips.next_step:
                self._limits.apply("first_step")
                self._skips.skip()
                self._limits.apply_step_limit()
            first = ctx.step
            due = min(self._schedule.next_step(first), self._skips.next_step, step_sync.horizon, last)
            yield from self._burst(int(max(first + 1, min(first + self.limiter.stride, due))))
            if first == start < ctx.step:
                run.event_queue.post(events.Stepped(ctx.attempt, ctx.step, self._seconds))
            if first < ctx.step:
                run.program_checks.after_steps()
        self._wait_for_program_checks()
        if self._is_trial:
            self._snapshot()  # the coordinator checks it, and ends the trial
            return
        if not self._finished and ctx.step < num_steps:
            self._stop_at_data_end()
        run.event_queue.deliver(events.Finished(ctx.attempt))

    def save(self, to_disk: bool) -> None:
        """Takes a snapshot, except in a trial. With `to_disk`, also writes a checkpoint and waits for it."""
        snapshot_store = self._run.snapshot_store
        if self._is_trial:
            self._run.watchdog.watch(None)
            return
        if self._is_complete and not (snapshot_store.has_disk or self._checks_snapshots):
            self._wait_for_devices()  # the result is the state itself; nothing would ever read a copy
        else:
            self._snapshot()
            self._wait_for_commit()
        self._run.watchdog.watch(None)  # from here on, the state machine times the save
        if to_disk:
            snapshot_store.write_and_wait(give_up=lambda: self._run.commands.pending)

    @property
    def _is_complete(self) -> bool:
        return self._finished or self.ctx.step == self._run.job.num_steps

    @property
    def _checks_snapshots(self) -> bool:
        rules = self._run.policy.numerics
        return bool(rules.watch) or rules.compare_replicas

    def _stop_at_data_end(self) -> None:
        """Without `num_steps`, the end of the data completes the run. With it, the run saves and fails."""
        if (num_steps := self._run.job.num_steps) is None:
            self._finished = True
            return
        self._snapshot()  # every ending writes the newest snapshot to disk
        self._wait_for_commit()
        skipped = f", with {count} steps' worth skipped" if (count := total_steps(self._plan.skips)) else ""
        raise ElasticRuntimeError(
            f"the data ran out after {self.ctx.step} of {num_steps} steps{skipped}; repeat the data, or lower num_steps"
        )

    def step_until(self, end: int) -> None:
        """Steps up to step `end`, or fewer steps if the interrupt flag is set. This is the hot loop."""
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

    def _burst(self, end: int) -> Generator[int, None, None]:
        """Has the caller step up to `end` at most. Then lets the devices catch up, and checks what was logged."""
        first, started, is_timed = self.ctx.step, time.monotonic(), self._speed.is_timing
        if is_timed:
            with self._speed.host_timer.measuring():
                yield first + 1
        else:
            yield end
        if self.ctx.step == first:  # a loop that the user owns has ended
            return
        self.limiter.after_steps(self.state, self.ctx.step - first)
        if self._rejected or self._limits.tightens_at(self.ctx.step):
            self._wait_for_devices()
            snapshot.require_saveable(*tree_structure.flatten(self.state)[:2])  # fail early, not at the first save
        if self._rejected:
            self._wait_for_program_checks()
            raise self._watch.rejection(*self._rejected)
        self.logged_values.deliver(wait=False)
        seconds = time.monotonic() - started
        self._seconds += seconds
        self._limits.after_burst(first, self.ctx.step, seconds)
        if self._is_trial or self._run.program_checks.are_pending:  # a trace slows the steps down
            return
        self._watch.report_good_saves()
        if not is_timed:
            self._speed.after_burst(self.ctx.step - first, seconds)
        elif self._speed.after_timed_step(seconds):
            self._wait_for_devices()
            self._speed.report(on_progress=self._limits.apply_step_limit)
            self._seconds += time.monotonic() - started - seconds  # or the report would take the probe for a save

    def _wait_for_devices(self) -> None:
        """Waits until the devices have finished every step so far, and raises any error from those steps."""
        self.limiter.wait_for_marker()
        jax.block_until_ready([leaf for leaf in jax.tree.leaves(self.state) if isinstance(leaf, jax.Array)])
        self.logged_values.deliver(wait=True)

    def _wait_for_program_checks(self) -> None:
        if self._run.program_checks.are_pending:
            self._limits.apply("first_step")
            self._run.program_checks.wait()

    def _save_as_scheduled(self, request: SyncRequest) -> None:
        if request >= SyncRequest.SNAPSHOT:
            self._snapshot(is_checkpoint=request is SyncRequest.CHECKPOINT)
            if self._run.snapshot_store.is_small:
                self._wait_for_commit()
            self._schedule.plan_from(self._metadata.progress)
            self._limits.apply_step_limit()

    def _snapshot(self, is_checkpoint: bool = False) -> None:
        """Snapshots the current step, unless it is saved already."""
        snapshot_store = self._run.snapshot_store
        self._wait_for_program_checks()
        started = time.monotonic()
        self._wait_for_devices()
        self._seconds += time.monotonic() - started
        is_new = not snapshot_store.holds(self.ctx.step)
        if is_new and not snapshot_store.has_room():
            self._limits.apply("save", times=timing.SAVES_WAITED_FOR, waits_for_peers=True)
            snapshot_store.wait_for_room()
        self._limits.apply("save")
        if is_checkpoint:
            snapshot_store.ask_for_checkpoint(Progress(self.ctx.step, self._seconds))
        if not self._is_trial:
            if is_new:
                self._watch.await_readings_after(self.ctx.step)
            self._watch.report_good_saves(is_last=self._is_complete)
        if is_new:
            self._take_snapshot()

    def _wait_for_commit(self) -> None:
        self._limits.apply("save", waits_for_peers=True)
        self._run.snapshot_store.wait_for_commit()

    def _take_snapshot(self) -> None:
        run = self._run
        self._metadata = replace(
            self._metadata,
            progress=Progress(self.ctx.step, self._seconds),
            position=restore.data_position(self.ctx),
            finished_within=(run.job.num_steps or self.ctx.step)
            if self._finished and not run.job.is_attached
            else None,
            steps_skipped=self.ctx._steps_skipped,
            readings=self._watch.to_json(),
            longest_step=self._limits.longest_step,
        )
        with jax.set_mesh(None):
            flattened = self._flatten()
            checksums = self._checksums.of(flattened) if run.policy.numerics.compare_replicas else ()
            notes = SnapshotNotes(self.logged_values.scores, checksums, self._watch.on_save(self.ctx.step))
            run.snapshot_store.take(flattened, notes)

    def _flatten(self) -> snapshot.StateSnapshot:
        active_mesh = ActiveMesh(self.ctx.mesh, self.ctx.devices)
        flattened = snapshot.flatten_state(self.state, self._metadata, self._layout, active_mesh)
        self._layout = flattened.layout
        return flattened
