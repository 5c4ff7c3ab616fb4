"""A run's checkpoints: publishing each one atomically, deleting old ones, and restoring the newest good one."""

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
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError

logger = logging.getLogger("elastic_fsm")


class CheckpointStore:
    """The checkpoints in a run directory, or in `location` if that is given.

    `stored_step` is the step of the newest checkpoint that the journal records. It lets a restore tell a new run from
    one whose checkpoints have been deleted.
    """

    def __init__(self, run_dir: Path, policy: Policy, stored_step: int, location: str | None = None) -> None:
        self._storage = open_storage(run_dir, location)
        self._location = location
        self._policy = policy
        self._stored_step = stored_step

    def write(self, snapshot: SerializedSnapshot, cancelled: threading.Event) -> None:
        """Writes and publishes a checkpoint, then deletes those beyond `checkpoint.keep`.

        Nothing is published once `cancelled` is set. Each write is staged in a directory of its own, so a cancelled
        write that is still running cannot corrupt a later write of the same step.
        """
        step = snapshot.metadata.progress.step
        with self._storage.staging_dir() as staged:
            disk_format.write(snapshot, staged)
            with self._storage.write_lock:
                if cancelled.is_set() or not self._publish(staged, self.folder(step), cancelled):
                    return
            self._stored_step = step
            folders = self._newest_first()
            keep = self._policy.checkpoint.keep
            if len(folders) > keep:
                for old in [folder for folder in folders if (folder / MANIFEST).exists()][int(keep) :]:
                    self._storage.discard(old)

    def folder(self, step: int) -> Folder:
        return self._storage.root / str(step)

    def read(self, step: int) -> SerializedSnapshot:
        return disk_format.read(self.folder(step))

    def is_complete(self, num_steps: int | None) -> bool:
        """Whether the newest checkpoint is of a run that has nothing left to do."""
        try:
            return disk_format.read_metadata(self._newest_first()[0]).is_complete(num_steps)
        except Exception:  # the restore will say what is wrong
            return False

    def restore(self) -> SerializedSnapshot | None:
        """Returns the newest readable checkpoint, or None if the run has never had one.

        Damaged checkpoints that are newer than it are set aside. If the run had checkpoints and none can be read,
        raises `ElasticRuntimeError` and moves nothing.
        """
        self._check_location()
        folders = self._newest_first()
        if not folders and not self._stored_step:
            return None
        errors: dict[Folder, Exception] = {}
        for folder in folders:
            try:
                serialized = disk_format.read(folder)
            except Exception as error:
                # A passing storage error must not get a good checkpoint set aside. The policy decides on a retry.
                if self._is_inconclusive(error):
                    raise
                errors[folder] = error
            else:
                self._fall_back(errors, serialized.metadata.progress.step)
                return serialized
        raise self._unreadable(errors) from next(iter(errors.values()), None)

    def _publish(self, staged: Folder, final: Folder, cancelled: threading.Event) -> bool:
        """Moves a staged checkpoint to its final name, in place of what is there. Returns False if cancelled."""
        if final.exists():
            if not (final / MANIFEST).exists():
                moved = self._set_aside(final)
                logger.warning("%s has no manifest, and a new checkpoint needs its name; moved it to %s", final, moved)
            elif self._location and (final / MANIFEST).read_bytes() == (staged / MANIFEST).read_bytes():
                # An earlier try published this same checkpoint, and failed only in cleaning up.
                # It may be the only checkpoint left, so it must not be deleted and written again.
                return True
            else:
                self._storage.discard(final)
        return self._storage.move(staged, final, cancelled)

    def _check_location(self) -> None:
        """Checks that the location can be written, so that a wrong one fails now and not at the first checkpoint."""
        try:
            if self._location:
                self._storage.check()
        except Exception as error:
            if self._is_inconclusive(error):
                raise
            raise ElasticRuntimeError(f"cannot keep checkpoints in {self._location}: {summarize(error)}") from error

    def _is_inconclusive(self, error: Exception) -> bool:
        """Whether this error could also happen with good storage and a good checkpoint."""
        kind = classify(error, self._policy.errors).kind
        return isinstance(error, ElasticRuntimeError) or kind in (ErrorKind.TRANSIENT, ErrorKind.OUT_OF_MEMORY)

    def _set_aside(self, folder: Folder) -> Folder:
        """Moves a directory to where damaged checkpoints are kept, and returns its new path."""
        moved = self._storage.damaged / f"{folder.name}-{uuid.uuid4().hex[:8]}"
        self._storage.move(folder, moved, threading.Event())
        return moved

    def _fall_back(self, errors: dict[Folder, Exception], restored_step: int) -> None:
        """Warns of each newer checkpoint that was missing or unreadable, and sets the unreadable ones aside."""
        if not errors and restored_step < self._stored_step:
            logger.warning("the checkpoint of step %d is gone; restoring step %d", self._stored_step, restored_step)
        for folder, error in errors.items():
            moved = self._set_aside(folder)
            logger.warning(
                "the checkpoint of step %s is damaged (%s); falling back to step %d, and keeping it in %s",
                *(folder.name, summarize(error), restored_step, moved),
            )

    def _unreadable(self, errors: dict[Folder, Exception]) -> ElasticRuntimeError:
        reasons = [f"step {folder.name}: {summarize(error)}" for folder, error in errors.items()]
        detail = "\n  ".join(reasons or [f"the journal records one at step {self._stored_step}, which is gone"])
        others = "run_dir and checkpoint_dir" if self._location else "run_dir"
        return ElasticRuntimeError(
            f"this run has saved progress, but no checkpoint in {self._storage.root} can be read:\n  {detail}\n"
            f"Put a good one back, or choose another {others} to start from step 0."
        )

    def _newest_first(self) -> list[Folder]:
        names = sorted(filter(str.isdecimal, self._storage.names()), key=int, reverse=True)
        return [self._storage.root / name for name in names]
