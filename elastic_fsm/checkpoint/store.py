"""A run's checkpoints: finding the newest good one, publishing a new one, and deleting those that have expired."""

import errno
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

from elastic_fsm.checkpoint import array_store, checkpoint_files, manifest, retention
from elastic_fsm.checkpoint.description import Description
from elastic_fsm.checkpoint.file_systems import Bucket, mount_point
from elastic_fsm.checkpoint.manifest import MANIFEST, Summary
from elastic_fsm.checkpoint.orbax_layout import ITEM
from elastic_fsm.checkpoint.storage import TOKEN_PREFIX, Storage
from elastic_fsm.machine.classification import classify
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import ErrorKind
from elastic_fsm.rpc import storage_messages as wire
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.lock import lock_inode

_LONGEST_PATH = 200  # of a leaf, in a summary, which must stay short


def is_inconclusive(policy: Policy, error: Exception) -> bool:
    """Whether this error could also happen with good storage and a good checkpoint, so that it shows no damage."""
    kind = classify(error, policy.errors).kind
    return isinstance(error, ElasticRuntimeError) or kind in (ErrorKind.TRANSIENT, ErrorKind.OUT_OF_MEMORY)


class CheckpointStore:
    def __init__(self, spec: wire.StorageSpec, policy: Policy) -> None:
        self._spec = spec
        self._policy = policy
        self._storage = Storage(spec.run_dir, spec.location)

    def newest_description(self) -> Description | None:
        """A quick look that changes nothing. Returns None if anything is wrong, which a restore will then report."""
        try:
            folder = self._storage.folder(self._storage.steps()[0])
            return manifest.decode(self._storage.files.read(f"{folder}/{MANIFEST}"), folder)
        except Exception:
            return None

    def find(self, task: wire.FindCheckpoint) -> wire.CheckpointFound:
        """Finds the newest checkpoint whose manifest is good. Whether its arrays are shows when they are read.

        If the run had checkpoints and none is left, raises `ElasticRuntimeError`.
        """
        storage = self._storage
        self._check_location(task)
        steps = storage.steps()
        damaged = dict(task.damaged)
        source = None
        for step in (step for step in steps if str(step) not in task.damaged):
            folder = storage.folder(step)
            try:
                manifest.decode(data := storage.files.read(f"{folder}/{MANIFEST}"), folder)
            except Exception as error:
                # A passing storage error must not get a good checkpoint set aside. The policy decides on a retry.
                if is_inconclusive(self._policy, error):
                    raise
                damaged[str(step)] = summarize(error)
            else:
                self._require_own(task.run, step, summary := manifest.decode_summary(data))
                if summary and summary.new_nan and self._policy.numerics.watch:
                    damaged[str(step)] = f"NaN has appeared in {summary.new_nan}"
                    continue
                source = wire.CheckpointSource(step, folder, zlib.crc32(data), proxy=None)
                break
        if source is None and (steps or task.stored_step):
            raise self._unreadable(damaged, task.stored_step)
        storage.remove_leftovers()
        is_behind = source is not None and source.step < task.stored_step
        was_rewound = is_behind and self._was_rewound(task.stored_step)
        return wire.CheckpointFound(source, damaged, len(steps), self._free_bytes(), was_rewound)

    def set_aside_damaged(self, task: wire.SetAsideDamaged) -> wire.TaskDone:
        self._require_same_place()
        warnings = [
            f"the checkpoint of step {step} is damaged ({reason}); falling back to step {task.restored_step}, "
            f"and keeping it in {self._storage.set_aside(int(step), self._storage.damaged)}"
            for step, reason in task.damaged.items()
        ]
        return wire.TaskDone(tuple(warnings))

    def set_aside_newer(self, task: wire.SetAsideNewer) -> wire.NewerSetAside:
        storage = self._storage
        self._require_same_place()
        self._own_summaries(task.run)
        paths = tuple(storage.set_aside(step, storage.rewound) for step in storage.steps() if step > task.step)
        # If the journal's checkpoint is simply not here, the location may be wrong, and the restore must say so.
        is_missing = task.stored_step not in (0, *storage.steps()) and not self._was_rewound(task.stored_step)
        return wire.NewerSetAside(paths, task.stored_step if is_missing else max(storage.steps(), default=0))

    def begin(self, task: wire.BeginCheckpoint) -> wire.Draft:
        """Makes a folder for the hosts to write into."""
        storage = self._storage
        self._require_same_place()
        summaries = self._own_summaries(task.run)
        storage.remove_leftovers()
        if task.step in summaries and summaries[task.step].snapshot == task.snapshot:
            # It may be the only checkpoint left, so it must not be deleted and written again.
            return wire.Draft(storage.folder(task.step), token="", is_published=True)
        if storage.files.exists(storage.folder(task.step)):
            storage.set_aside(task.step, storage.damaged)
        draft = wire.Draft(storage.new_draft(task.step), f"{TOKEN_PREFIX}{secrets.token_hex(8)}")
        storage.touch(f"{draft.folder}/{draft.token}")
        return draft

    def publish(
        self, task: wire.PublishCheckpoint, described: Description, cancelled: threading.Event
    ) -> wire.CheckpointPublished:
        """Nothing is published once `cancelled` is set."""
        storage, step = self._storage, task.begun.step
        self._require_same_place()
        summaries = self._own_summaries(task.begun.run)
        if not task.draft.is_published:
            previous = max((earlier for earlier in summaries if earlier < step), default=0)
            summaries[step] = Summary(
                run=task.begun.run.started,
                snapshot=task.begun.snapshot,
                permanent=retention.is_permanent(self._policy.checkpoint, step, previous),
                scores=dict(task.notes.scores),
                new_nan=task.notes.new_nan[:_LONGEST_PATH],
            )
            self._require_draft(task.draft, cancelled)
            self._delete_abandoned_stores(task)
            data = checkpoint_files.complete(task.draft.folder, described, task.stores, summaries[step])
            self._require_draft(task.draft, cancelled)
            storage.files.delete(f"{task.draft.folder}/{task.draft.token}")
            array_store.write_files(task.draft.folder, {MANIFEST: data})
            storage.publish(task.draft.folder, step)
        for expired in retention.expired_steps(self._policy.checkpoint, summaries, task.notes.good_step):
            if expired < step:
                storage.discard(expired)
        return wire.CheckpointPublished(storage.folder(step), retention.newest_good_step(summaries))

    def discard_draft(self, task: wire.DiscardDraft) -> wire.TaskDone:
        self._storage.discard_draft(task.draft.folder)
        return wire.TaskDone()

    def _was_rewound(self, step: int) -> bool:
        return any(name.startswith(f"{step}-") for name in self._storage.files.names(self._storage.rewound))

    def _require_draft(self, draft: wire.Draft, cancelled: threading.Event) -> None:
        if not self._storage.files.exists(f"{draft.folder}/{draft.token}") or cancelled.is_set():
            raise OSError(errno.ESTALE, f"{draft.folder} was given up or deleted while it was being written")

    def _delete_abandoned_stores(self, task: wire.PublishCheckpoint) -> None:
        """They are what hosts that were lost had written so far."""
        item = f"{task.draft.folder}/{ITEM}"
        for name in set(self._storage.files.names(item)).difference(task.stores):
            self._storage.files.delete(f"{item}/{name}")

    def _own_summaries(self, run: wire.RunIdentity) -> dict[int, Summary]:
        """Those of the checkpoints that have good ones, by step. Raises if any is another run's."""
        summaries = {step: found for step in self._storage.steps() if (found := self._storage.summary(step))}
        for step, summary in summaries.items():
            self._require_own(run, step, summary)
        return summaries

    def _require_own(self, run: wire.RunIdentity, step: int, summary: Summary | None) -> None:
        if summary is None or summary.run is None or summary.run == run.started:
            return
        if run.inherited_step is not None and step > run.inherited_step:
            launched = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(summary.run))
            raise ElasticRuntimeError(
                f"{self._storage.folder(step)} was written by another run, first launched at {launched}; "
                "give each run a checkpoint_dir of its own, or continue that run from a new run_dir"
            )

    def _check_location(self, task: wire.FindCheckpoint) -> None:
        """Checks that the location can be written, so that a wrong one fails now and not at the first checkpoint."""
        location = self._spec.location
        is_new = not task.stored_step and task.run.inherited_step is None
        try:
            self._require_none_passed_over(task, is_new)
            if location and is_new and self._spec.mount_point:
                Path(location).mkdir(parents=True, exist_ok=True)
            self._require_same_place()
            if location:
                self._storage.check()
        except Exception as error:
            if is_inconclusive(self._policy, error):
                raise
            raise ElasticRuntimeError(f"cannot keep checkpoints in {location}: {summarize(error)}") from error

    def _require_none_passed_over(self, task: wire.FindCheckpoint, is_new: bool) -> None:
        """Raises if a forgotten or wrong `checkpoint_dir` would leave the run's checkpoints unused."""
        storage = self._storage
        if task.stored_step and task.last_location not in (None, storage.root) and not storage.steps():
            raise ElasticRuntimeError(
                f"this run has saved progress, but there is no checkpoint in {storage.root}; "
                f"it last ran with the checkpoint_dir {task.last_location}"
            )
        default = Storage(self._spec.run_dir, None)
        if self._spec.location and task.last_location is None and (own := default.steps()):
            steps = storage.steps()
            if not steps or (is_new and steps[0] != own[0]):
                raise ElasticRuntimeError(
                    f"the checkpoint_dir {storage.root} lacks this run's checkpoint, {default.folder(own[0])}; leave "
                    "checkpoint_dir out, or put the checkpoint there (fork and import do, with --checkpoint-dir)"
                )

    def _require_same_place(self) -> None:
        """Stops a path from being made again on the disk under a mount, or from leading into another run.

        The error is a transient one, since the volume may be mounted again or the directory moved back.
        """
        spec = self._spec
        if spec.lock_inode is not None and lock_inode(Path(spec.run_dir)) != spec.lock_inode:
            raise OSError(errno.ESTALE, f"the run directory {spec.run_dir} has been moved, deleted or unmounted")
        if spec.location and spec.mount_point:
            location = Path(spec.location)
            if not location.is_dir() or len(mount_point(location)) < len(spec.mount_point):
                raise OSError(errno.ESTALE, f"the checkpoint_dir {location} has been moved, deleted or unmounted")

    def _free_bytes(self) -> int | None:
        if isinstance(self._storage.files, Bucket):
            return None
        return shutil.disk_usage(self._spec.location or self._spec.run_dir).free

    def _unreadable(self, damaged: Mapping[str, str], stored_step: int) -> ElasticRuntimeError:
        reasons = [f"step {step}: {damaged[step]}" for step in sorted(damaged, key=int, reverse=True)]
        detail = "\n  ".join(reasons or [f"the journal records one at step {stored_step}, which is gone"])
        others = "run_dir and checkpoint_dir" if self._spec.location else "run_dir"
        return ElasticRuntimeError(
            f"this run has saved progress, but no checkpoint in {self._storage.root} can be read:\n  {detail}\n"
            f"Put a good one back, or choose another {others} to start from step 0."
        )
