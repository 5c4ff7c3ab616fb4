"""The two kinds of storage for checkpoints: a file system and a bucket.

Both have the same methods. In both, a checkpoint appears and disappears atomically, even if the process dies.
"""

import contextlib
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from elastic_fsm.checkpoint.disk_format import MANIFEST, Folder

UNFINISHED = "elastic-fsm-unfinished"
DAMAGED = "elastic-fsm-damaged"

# These files tell us and plain Orbax that a checkpoint is complete. They are copied last and deleted first.
_COMMIT_MARKERS = (MANIFEST, "commit_success.txt")


class FileStorage:
    """Checkpoints on a mounted file system, where a rename publishes or removes one atomically."""

    write_lock = contextlib.nullcontext()

    def __init__(self, root: Path, staging: Path, damaged: Path) -> None:
        self.root = root
        self.damaged = damaged
        self._staging = staging
        shutil.rmtree(staging, ignore_errors=True)

    def check(self) -> None:
        """Raises if the root cannot be written."""
        self.root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.root).close()

    def names(self) -> list[str]:
        """Lists the names in the root. Those of checkpoints are step numbers."""
        return [entry.name for entry in self.root.glob("*")]

    @contextlib.contextmanager
    def staging_dir(self) -> Iterator[Folder]:
        """Yields a new path at which to write a checkpoint, and deletes whatever is still there afterwards."""
        folder = self._staging / uuid.uuid4().hex
        try:
            yield folder / "step"
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._staging.rmdir()

    def move(self, source: Folder, target: Folder, cancelled: threading.Event) -> bool:
        """Moves a checkpoint, and returns True. A rename is too quick to be cancelled."""
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
        return True

    def discard(self, folder: Folder) -> None:
        """Deletes a checkpoint."""
        # Move it away first, so that a crash during the deletion leaves no partial checkpoint in the root.
        with self.staging_dir() as staging_dir:
            staging_dir.parent.mkdir(parents=True)
            folder.rename(staging_dir)


class BucketStorage:
    """Checkpoints in an object store, which has no rename. A checkpoint counts only while its manifest exists.

    While a checkpoint is being copied or deleted, an empty object with its name, called a claim, exists in the
    staging directory. A directory with a claim and no manifest is our own interrupted work, and may be deleted.
    Without the claim it is a damaged checkpoint or someone else's data, and is kept.
    """

    def __init__(self, url: str) -> None:
        self.root = epath.Path(url)
        self.damaged = self.root / DAMAGED
        self._staging = self.root / UNFINISHED
        # Without this, a cancelled write's last request could land in the middle of the next write.
        self.write_lock = threading.RLock()
        self._staged_names: set[str] = set()

    def check(self) -> None:
        """Deletes the leftovers of earlier runs. Raises if the bucket cannot be written."""
        self._remove_leftovers()
        with self._claim("check"):
            pass

    def names(self) -> list[str]:
        """Lists the names in the root, except for checkpoints whose copy or deletion was interrupted."""
        interrupted = self._interrupted(self._list(self._staging))
        return [name for name in self._list(self.root) if name not in interrupted]

    @contextlib.contextmanager
    def staging_dir(self) -> Iterator[Folder]:
        self._remove_leftovers()
        folder = self._staging / f"draft-{uuid.uuid4().hex}"
        self._staged_names.add(folder.name)
        try:
            yield folder
        finally:
            self._staged_names.remove(folder.name)
            with contextlib.suppress(Exception):  # `_remove_leftovers` will delete it later
                self._delete(folder)

    def move(self, source: Folder, target: Folder, cancelled: threading.Event) -> bool:
        """Moves a checkpoint, and returns False if that was cancelled.

        The object store does the copying, so no data passes through this process.
        """
        with self._claim(target.name):
            keys = [f"gs://{key}" for key in self._client().find(str(source)) if not key.endswith("/")]
            for key in sorted(keys, key=lambda key: [key == f"{source}/{marker}" for marker in _COMMIT_MARKERS]):
                if cancelled.is_set():
                    self._delete(target)
                    return False
                self._client().cp_file(key, key.replace(str(source), str(target), 1))
        if source.parent == self.root:  # a staged checkpoint is deleted by `staging_dir`
            self.discard(source)
        return True

    def discard(self, folder: Folder) -> None:
        with self._claim(folder.name):
            for name in _COMMIT_MARKERS:
                self._delete(folder / name)
            self._delete(folder)

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[None]:
        """Holds a claim on this name for the length of the block. After an error it stays, to mark the leftovers."""
        with self.write_lock:
            self._client().pipe_file(str(self._staging / name), b"")
            yield
            self._delete(self._staging / name)

    def _interrupted(self, claims: list[str]) -> list[str]:
        """Returns those of the claimed steps that have no manifest."""
        return [name for name in claims if name.isdecimal() and not (self.root / name / MANIFEST).exists()]

    def _remove_leftovers(self) -> None:
        """Deletes interrupted checkpoints, their claims, and staged checkpoints that no write is using."""
        with self.write_lock:
            leftovers = [name for name in self._list(self._staging) if name not in self._staged_names]
            for name in self._interrupted(leftovers):
                self._delete(self.root / name)
            for name in leftovers:
                self._delete(self._staging / name)

    def _list(self, folder: Folder) -> list[str]:
        try:
            keys = [key.rstrip("/") for key in self._client().ls(str(folder))]
        except FileNotFoundError:
            return []
        return [key.rpartition("/")[2] for key in keys if f"gs://{key}" != str(folder)]

    def _delete(self, path: Folder) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._client().rm(str(path), recursive=True)

    def _client(self) -> Any:
        # This is the client that Orbax uses. It caches listings for ever, and does not see TensorStore's writes.
        client = fsspec_backend.fs(self.root)
        client.invalidate_cache()
        return client


def open_storage(run_dir: Path, location: str | None) -> FileStorage | BucketStorage:
    """Returns the storage at `location`, a path or a `gs://` URL. By default it is in the run directory."""
    if location is None:
        return FileStorage(run_dir / "checkpoints", run_dir / "unfinished", run_dir / "damaged")
    if location.startswith("gs://"):
        return BucketStorage(location)
    # A rename cannot cross file systems, so the staging and damaged directories are inside the location.
    return FileStorage(Path(location), Path(location, UNFINISHED), Path(location, DAMAGED))
