"""A run's checkpoints: publishing one whole, retention, and finding the newest that can be read."""

import logging
import threading
import uuid
from pathlib import Path

from elastic_fsm.checkpoint import disk_format
from elastic_fsm.checkpoint.disk_format import MANIFEST, Folder
from elastic_fsm.checkpoint.serialization import SerializedSnapshot
from elastic_fsm.checkpoint.storage import open_storage
from elastic_fsm.machine.classification import classify
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import ErrorKind
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.faults import summarize

logger = logging.getLogger("elastic_fsm")


class CheckpointStore:
    def __init__(self, run_dir: Path, policy: Policy, stored_step: int, location: str | None = None) -> None:
        """`stored_step` is the newest checkpoint that the journal knows of. `checkpoint_location` gives `location`."""
        self._storage = open_storage(run_dir, location)
        self._location = location
        self._policy = policy
        self._stored_step = stored_step

    def write(self, snapshot: SerializedSnapshot, cancelled: threading.Event) -> None:
        """Each write has a draft of its own, so one that was given up cannot spoil the next of the same step."""
        step = snapshot.metadata.progress.step
        with self._storage.staging_dir() as staged:
            disk_format.write(snapshot, staged)
            with self._storage.turn:
                if cancelled.is_set() or not self._publish(staged, self.folder(step), cancelled):
                    return
            self._stored_step = step
            folders, keep = self._newest_first(), self._policy.checkpoint.keep
            if len(folders) > keep:
                for old in [folder for folder in folders if (folder / MANIFEST).exists()][int(keep) :]:
                    self._storage.discard(old)

    def folder(self, step: int) -> Folder:
        return self._storage.root / str(step)

    def read(self, step: int) -> SerializedSnapshot:
        return disk_format.read(self.folder(step))

    def is_complete(self, num_steps: int | None) -> bool:
        try:
            return disk_format.read_metadata(self._newest_first()[0]).is_complete(num_steps)
        except Exception:  # the restore will say what is wrong
            return False

    def restore(self) -> SerializedSnapshot | None:
        """The newest whole checkpoint, or None if there has never been one."""
        self._check_location()
        folders = self._newest_first()
        if not folders and not self._stored_step:
            return None
        faults: dict[Folder, Exception] = {}
        for folder in folders:
            try:
                serialized = disk_format.read(folder)
            except Exception as error:
                # Storage that is only unwell must not cost a good checkpoint: the policy decides on that.
                if self._is_no_verdict(error):
                    raise
                faults[folder] = error
            else:
                self._fall_back(faults, serialized.metadata.progress.step)
                return serialized
        raise self._unreadable(faults) from next(iter(faults.values()), None)

    def _publish(self, staged: Folder, final: Folder, cancelled: threading.Event) -> bool:
        if final.exists():
            if not (final / MANIFEST).exists():
                moved = self._set_aside(final)
                logger.warning("%s was in the way and is not a checkpoint of ours; keeping it in %s", final, moved)
            elif self._location and (final / MANIFEST).read_bytes() == (staged / MANIFEST).read_bytes():
                return True  # an earlier try failed only in tidying up, and this may be the only one left
            else:
                self._storage.discard(final)
        return self._storage.move(staged, final, cancelled)

    def _check_location(self) -> None:
        """Else the first checkpoint would be the first to find out."""
        try:
            if self._location:
                self._storage.check()
        except Exception as error:
            if self._is_no_verdict(error):
                raise
            raise ElasticRuntimeError(f"cannot keep checkpoints in {self._location}: {summarize(error)}") from error

    def _is_no_verdict(self, error: Exception) -> bool:
        """Whether the error leaves open if the storage, or what it holds, is sound."""
        kind = classify(error, self._policy.errors).kind
        return isinstance(error, ElasticRuntimeError) or kind in (ErrorKind.TRANSIENT, ErrorKind.OUT_OF_MEMORY)

    def _set_aside(self, folder: Folder) -> Folder:
        moved = self._storage.damaged / f"{folder.name}-{uuid.uuid4().hex[:8]}"
        self._storage.move(folder, moved, threading.Event())
        return moved

    def _fall_back(self, faults: dict[Folder, Exception], restored_step: int) -> None:
        if not faults and restored_step < self._stored_step:
            logger.warning("the checkpoint of step %d is gone; going back to %d", self._stored_step, restored_step)
        for folder, error in faults.items():
            moved = self._set_aside(folder)
            logger.warning(
                "the checkpoint of step %s is damaged (%s); falling back to step %d, and keeping it in %s",
                *(folder.name, summarize(error), restored_step, moved),
            )

    def _unreadable(self, faults: dict[Folder, Exception]) -> ElasticRuntimeError:
        reasons = [f"step {folder.name}: {summarize(error)}" for folder, error in faults.items()]
        detail = "\n  ".join(reasons or [f"the journal records one at step {self._stored_step}, which is gone"])
        others = "run_dir and checkpoint_dir" if self._location else "run_dir"
        return ElasticRuntimeError(
            f"this run has saved progress, but no checkpoint in {self._storage.root} can be read:\n  {detail}\n"
            f"Put a good one back, or choose another {others} to start from step 0."
        )

    def _newest_first(self) -> list[Folder]:
        names = sorted(filter(str.isdecimal, self._storage.names()), key=int, reverse=True)
        return [self._storage.root / name for name in names]
