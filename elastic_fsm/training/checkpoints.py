"""The run folder's checkpoints: publishing one whole, retention, and finding the newest that can be read."""

import contextlib
import logging
import shutil
import threading
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from elastic_fsm.machine.classification import classify
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import ErrorKind
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.faults import summarize
from elastic_fsm.training import checkpoint_format, structure
from elastic_fsm.training.checkpoint_format import Stored
from elastic_fsm.training.snapshot import Leaf, Snapshot
from elastic_fsm.training.structure import StructureError, Template

MAX_DIFFERENCES_NAMED = 10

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

    def write(self, snapshot: Snapshot, given_up: threading.Event) -> None:
        """A checkpoint appears by one rename, so none is ever seen half written."""
        draft, final = self._scratch(), self._root / str(snapshot.step)
        try:
            checkpoint_format.write(snapshot, draft)
            if given_up.is_set():
                return
            self._root.mkdir(exist_ok=True)
            if final.exists():
                self._discard(final)
            draft.rename(final)
            self._stored_step = snapshot.step
            ours = [folder for folder in self._newest_first() if (folder / checkpoint_format.MANIFEST).exists()]
            for old in ours[int(min(len(ours), self._policy.checkpoint.keep)) :]:
                self._discard(old)
        finally:
            shutil.rmtree(draft.parent, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._staging.rmdir()

    def is_complete(self, num_steps: int | None) -> bool:
        try:
            return checkpoint_format.read_bookmark(self._newest_first()[0]).is_complete(num_steps)
        except Exception:  # the restore will say what is wrong
            return False

    def restore(self, learn_template: Callable[[], Template | None]) -> Snapshot | None:
        """The newest whole checkpoint, or None if there has never been one."""
        folders = self._newest_first()
        if not folders and not self._stored_step:
            return None
        template = learn_template() if folders else None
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
                snapshot = _fit(stored, template, folder)
                self._set_aside(faults, snapshot.step)
                return snapshot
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


def _fit(stored: Stored, template: Template | None, folder: Path) -> Snapshot:
    saved = {leaf.path: leaf.description for leaf in stored.leaves}
    problems = template.differences(saved, stored.bookmark.first_signature) if template else []
    if not problems:
        try:
            return _reassemble(stored, template)
        except StructureError as error:
            problems = [str(error)]
    if (more := len(problems) - MAX_DIFFERENCES_NAMED) > 0:
        problems[MAX_DIFFERENCES_NAMED:] = [f"and {more} more"]
    detail = "\n  ".join(problems)
    raise ElasticRuntimeError(
        f"the checkpoint {folder} does not fit the state that init_fn gives:\n  {detail}\n"
        "Bring back the model that wrote it, or choose another run_dir to start from step 0."
    )


def _reassemble(stored: Stored, template: Template | None) -> Snapshot:
    slots = [None if leaf.value is None else leaf for leaf in stored.leaves]
    tree = structure.rebuild(stored.outline, slots, template and template.tree, strict=template is not None)
    # Without init_fn a class comes back as a dict, which changes its leaves' paths.
    paths, found, treedef = structure.flatten(tree)
    leaves, placements = [], {}
    for path, leaf in zip(paths, found, strict=True):
        is_saved = isinstance(leaf, Leaf)
        leaves.append(replace(leaf, path=path) if is_saved else Leaf(path, leaf, structure.describe_leaf(leaf)))
        if is_saved and leaf.path in stored.layout.placements:
            placements[path] = stored.layout.placements[leaf.path]
    return Snapshot(stored.bookmark, replace(stored.layout, placements=placements), treedef, leaves)
