"""The folder that holds a run's checkpoints. Each appears and disappears whole, even if the process dies.

Where a folder can be renamed, one rename does that. Elsewhere a checkpoint counts only while its manifest exists, and
an empty file with its name, called a claim, is in the staging folder for as long as it is being changed. A folder with
a claim and no manifest is our own interrupted work, and may be deleted. Without the claim it is a damaged checkpoint
or someone else's data, and is kept.
"""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.checkpoint import manifest
from elastic_fsm.checkpoint.file_systems import Bucket, file_system_of, mount_point
from elastic_fsm.checkpoint.manifest import MANIFEST, Summary
from elastic_fsm.checkpoint.orbax_layout import COMMIT_MARKER
from elastic_fsm.rpc.storage_messages import StorageSpec
from elastic_fsm.runtime.lock import lock_inode

TOKEN_PREFIX = "draft-"
"""Begins the name of an empty file that is in a draft from its start until it is published."""

# These files tell plain Orbax and us that a checkpoint is complete. They are moved last and deleted first.
_COMMIT_MARKERS = (COMMIT_MARKER, MANIFEST)


def storage_spec(run_dir: Path, location: str | None) -> StorageSpec:
    """Describes a launch's storage as it is now. Call it with the run directory locked."""
    is_mounted = location is not None and not isinstance(file_system_of(location), Bucket)
    mounted_at = mount_point(Path(location)) if location and is_mounted else None
    return StorageSpec(str(run_dir), location, lock_inode(run_dir), mounted_at)


class Storage:
    def __init__(self, run_dir: str, location: str | None) -> None:
        """`location` is a path or a `gs://` URL. By default the checkpoints are in the run directory."""
        self.root = location or f"{run_dir}/checkpoints"
        self.files = file_system_of(self.root)
        # A rename cannot cross file systems, so a location has these folders inside it.
        prefix = f"{location}/elastic-fsm-" if location else f"{run_dir}/"
        self.damaged = f"{prefix}damaged"
        self.rewound = f"{prefix}rewound"
        self._staging = f"{prefix}unfinished"

    def folder(self, step: int) -> str:
        return f"{self.root}/{step}"

    def steps(self) -> list[int]:
        """The numbered folders, newest first, except for those whose writing or deletion was interrupted."""
        interrupted = self._interrupted(self.files.names(self._staging))
        names = (name for name in self.files.names(self.root) if name not in interrupted)
        return sorted((int(name) for name in names if name.isdecimal() and name == str(int(name))), reverse=True)

    def summary(self, step: int) -> Summary | None:
        """Returns None if the folder has no manifest, or a damaged one."""
        try:
            return manifest.decode_summary(self.files.read(f"{self.folder(step)}/{MANIFEST}", manifest.SUMMARY_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def check(self) -> None:
        """Raises if the location cannot be written."""
        with self._claim("check"):
            pass

    def new_draft(self, step: int) -> str:
        """Returns the folder to write a checkpoint into. In a bucket that is its final place."""
        if isinstance(self.files, Bucket):
            self.touch(f"{self._staging}/{step}")
            return self.folder(step)
        return f"{self._staging}/draft-{uuid.uuid4().hex}"

    def publish(self, draft: str, step: int) -> None:
        """Makes a draft that has its manifest the checkpoint of this step."""
        if draft == self.folder(step):
            self.files.delete(f"{self._staging}/{step}")
        else:
            self._move(draft, self.folder(step), str(step))
        self.files.delete_if_empty(self._staging)

    def discard_draft(self, draft: str) -> None:
        """A draft in its final place is left to `remove_leftovers`, since another write may have begun there."""
        if draft.startswith(self._staging):
            self._delete_staged(draft)

    def set_aside(self, step: int, destination: str) -> str:
        """Moves a numbered folder into `damaged` or `rewound`, and returns its new path."""
        moved = f"{destination}/{step}-{uuid.uuid4().hex[:8]}"
        self._move(self.folder(step), moved, str(step))
        return moved

    def discard(self, step: int) -> None:
        moved = f"{self._staging}/old-{uuid.uuid4().hex}"
        if self.files.rename_folder(self.folder(step), moved):
            self.files.delete(moved)
            self.files.delete_if_empty(self._staging)
        else:
            with self._claim(str(step)):
                self._delete_manifest_first(self.folder(step))

    def remove_leftovers(self) -> None:
        """Deletes drafts, and checkpoints whose writing or deletion was interrupted."""
        leftovers = self.files.names(self._staging)
        for name in self._interrupted(leftovers):
            self.files.delete(f"{self.root}/{name}")
        for name in leftovers:
            self._delete_staged(f"{self._staging}/{name}")

    def touch(self, path: str) -> None:
        self.files.open(path, "wb").close()

    def _move(self, source: str, target: str, name: str) -> None:
        if self.files.rename_folder(source, target):
            return
        with self._claim(name):
            for path in sorted(
                self.files.files(source), key=lambda path: [path == last for last in _COMMIT_MARKERS][::-1]
            ):
                self.files.transfer_file(f"{source}/{path}", f"{target}/{path}")
            self._delete_manifest_first(source)

    def _delete_manifest_first(self, folder: str) -> None:
        for name in reversed(_COMMIT_MARKERS):
            self.files.delete(f"{folder}/{name}")
        self.files.delete(folder)

    def _delete_staged(self, path: str) -> None:
        # A draft's token goes first, so that a write that is still running there cannot publish what is left.
        for name in self.files.names(path):
            if name.startswith(TOKEN_PREFIX):
                self.files.delete(f"{path}/{name}")
        self.files.delete(path)
        self.files.delete_if_empty(self._staging)

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[None]:
        """Holds a claim on this name for the length of the block. After an error it stays, to mark the leftovers."""
        self.touch(f"{self._staging}/{name}")
        yield
        self.files.delete(f"{self._staging}/{name}")
        self.files.delete_if_empty(self._staging)

    def _interrupted(self, claims: list[str]) -> list[str]:
        """Returns those of the claimed steps that have no manifest."""
        return [name for name in claims if name.isdecimal() and not self.files.exists(f"{self.root}/{name}/{MANIFEST}")]
