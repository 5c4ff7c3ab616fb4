"""When the step loop saves, in such a way that all processes save at the same steps.

Step counts are the same everywhere, so a counted save needs no message. Clocks and free buffers are not, so a timed
save is agreed on, and so is the end of the time in which a snapshot is put off.
"""

from elastic_fsm.machine.schedule import Progress, next_save
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.rpc.sync_messages import SyncRequest
from elastic_fsm.training.snapshot_store import SnapshotStore


class SaveSchedule:
    def __init__(self, policy: Policy, snapshot_store: SnapshotStore, start: Progress, also_at: int | None) -> None:
        """`also_at` is a step at which to save whatever the policy's intervals say."""
        self._extra_step = also_at or 0
        self._policy = policy
        self._snapshot_store = snapshot_store
        self.plan_from(start)
        self._is_ready = True

    def plan_from(self, saved: Progress) -> None:
        """Call it after each snapshot."""
        store, rules = self._snapshot_store, self._policy.checkpoint
        self._saved_step = saved.step
        self._snapshot_step, self._snapshot_seconds = next_save(self._policy.snapshot.every, saved)
        step, seconds = next_save(rules.every, store.last_checkpoint)
        self._checkpoint_step = min(step, next_save(rules.keep_every, saved)[0]) if store.has_disk else NEVER
        self._checkpoint_seconds = seconds if store.has_disk else NEVER
        self._is_ready = store.is_small or self._snapshot_step == NEVER  # for a counted snapshot

    def next_step(self, step: int) -> float:
        """The first step after this one at which a counted save is due."""
        return min(
            (due for due in (self._snapshot_step, self._checkpoint_step, self._extra_step) if due > step), default=NEVER
        )

    def wanted(self, now: Progress) -> SyncRequest:
        """What this process's own clock and buffers call for."""
        if self._snapshot_store.would_wait() or now.step == self._saved_step:
            return SyncRequest.NOTHING
        if now.seconds >= self._checkpoint_seconds:
            return SyncRequest.CHECKPOINT
        if now.seconds >= self._snapshot_seconds:
            return SyncRequest.SNAPSHOT
        return SyncRequest.NOTHING if self._is_ready else SyncRequest.READY

    def decide(self, step: int, agreed: SyncRequest) -> SyncRequest:
        """What to do at this step: what was agreed, or a counted save if that is more."""
        self._is_ready |= agreed is SyncRequest.READY
        if step == self._saved_step:
            return agreed
        if step >= self._checkpoint_step:
            return SyncRequest.CHECKPOINT
        if step == self._extra_step:
            is_kept_on_disk = self._policy.snapshot.every.never and self._snapshot_store.has_disk
            return max(agreed, SyncRequest.CHECKPOINT if is_kept_on_disk else SyncRequest.SNAPSHOT)
        return max(agreed, SyncRequest.SNAPSHOT) if step >= self._snapshot_step and self._is_ready else agreed
