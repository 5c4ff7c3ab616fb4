"""The run folder's checkpoints: publishing one whole, retention, and finding the newest that can be read."""

import contextlib
import logging
import shutil
import threading
import uuid
from pathlib import Path

from elastic_fsm.machine.classification import classify
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import ErrorKind
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.faults import summarize
from elastic_fsm.training import checkpoint_format
from elastic_fsm.training.stored import Stored

logger = logging.getLogger("elastic_fsm")


class Checkpoints:
    def __init__(self, run_dir: Path, policy: Policy, stored_step: int) -> None:
        """`stored_step` is the newest checkpoint that the journal knows of."""
        self._root = run_dir / "checkpoints"
        self._staging = run_dir / "unfinished"
        self._damaged = run_dir / "damaged"
        self._policy = policy
        self._stored_step = stored_step
        shutil.rmtree(self._staging, ignore_errors=True)

    def write(self, snapshot: Stored, given_up: threading.Event) -> None:
        """A checkpoint appears by one rename, so none is ever seen half written."""
        step = snapshot.bookmark.progress.step
        draft, final = self._scratch(), self.folder(step)
        try:
            checkpoint_format.write(snapshot, draft)
            if given_up.is_set():
                return
            self._root.mkdir(exist_ok=True)
            if final.exists():
                self._discard(final)
            draft.rename(final)
            self._stored_step = step
            ours = [folder for folder in self._newest_first() if (folder / checkpoint_format.MANIFEST).exists()]
            for old in ours[int(min(len(ours), self._policy.checkpoint.keep)) :]:
                self._discard(old)
        finally:
            shutil.rmtree(draft.parent, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._staging.rmdir()

    def folder(self, step: int) -> Path:
        return self._root / str(step)

    def read(self, step: int) -> Stored:
        return checkpoint_format.read(self.folder(step))

    def is_complete(self, num_steps: int | None) -> bool:
        try:
            return checkpoint_format.read_bookmark(self._newest_first()[0]).is_complete(num_steps)
        except Exception:  # the restore will say what is wrong
            return False

    def restore(self) -> Stored | None:
        """The newest whole checkpoint, or None if there has never been one."""
        folders = self._newest_first()
        if not folders and not self._stored_step:
            return None
        faults: dict[Path, Exception] = {}
        for folder in folders:
            try:
                stored = checkpoint_format.read(folder)
            except Exception as error:
                # Storage that is only unwell must not cost a good checkpoint: the policy decides on that.
                kind = classify(error, self._policy.errors).kind
                if isinstance(error, ElasticRuntimeError) or kind in (ErrorKind.TRANSIENT, ErrorKind.OUT_OF_MEMORY):
                    raise
                faults[folder] = error
            else:
                self._set_aside(faults, stored.bookmark.progress.step)
                return stored
        raise self._unreadable(faults) from next(iter(faults.values()), None)

    def _set_aside(self, faults: dict[Path, Exception], restored_step: int) -> None:
        if not faults and restored_step < self._stored_step:
            logger.warning("the checkpoint of step %d is gone; going back to %d", self._stored_step, restored_step)
        for folder, error in faults.items():
            self._damaged.mkdir(exist_ok=True)
            moved = folder.rename(self._damaged / f"{folder.name}-{uuid.uuid4().hex[:8]}")
            logger.warning(
                "the checkpoint of step %s is damaged (%s); falling back to step %d, and keeping it in %s",
                *(folder.name, summarize(error), restored_step, moved),
            )

    def _unreadable(self, faults: dict[Path, Exception]) -> ElasticRuntimeError:
        reasons = [f"step {folder.name}: {summarize(error)}" for folder, error in faults.items()]
        detail = "\n  ".join(reasons or [f"the journal records one at step {self._stored_step}, which is gone"])
        return ElasticRuntimeError(
            f"this run has saved progress, but no checkpoint in {self._root} can be read:\n  {detail}\n"
            "Put a good one back, or choose another run_dir to start from step 0."
        )

    def _newest_first(self) -> list[Path]:
        folders = [folder for folder in self._root.glob("*") if folder.name.isdecimal()]
        return sorted(folders, key=lambda folder: -int(folder.name))

    def _scratch(self) -> Path:
        return self._staging / uuid.uuid4().hex / "step"

    def _discard(self, folder: Path) -> None:
        # Moved first, so that a death in the middle leaves no damaged checkpoint behind.
        scratch = self._scratch()
        scratch.parent.mkdir(parents=True)
        folder.rename(scratch)
        shutil.rmtree(scratch.parent, ignore_errors=True)
