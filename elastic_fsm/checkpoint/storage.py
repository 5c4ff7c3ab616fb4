"""The two kinds of place that hold step folders. In both, a folder appears whole and goes at once."""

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

_SEALS = (MANIFEST, "commit_success.txt")  # they say "whole", to us and to plain Orbax: last in, first out


class FileStorage:
    """A mounted file system, where one rename does it."""

    turn = contextlib.nullcontext()

    def __init__(self, root: Path, staging: Path, damaged: Path) -> None:
        self.root, self.damaged, self._staging = root, damaged, staging
        shutil.rmtree(staging, ignore_errors=True)

    def check(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.root).close()

    def names(self) -> list[str]:
        return [entry.name for entry in self.root.glob("*")]

    @contextlib.contextmanager
    def staging_dir(self) -> Iterator[Folder]:
        folder = self._staging / uuid.uuid4().hex
        try:
            yield folder / "step"
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._staging.rmdir()

    def move(self, source: Folder, target: Folder, cancelled: threading.Event) -> bool:
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
        return True

    def discard(self, folder: Folder) -> None:
        # Moved first, so that a death in the middle leaves no damaged checkpoint behind.
        with self.staging_dir() as staging_dir:
            staging_dir.parent.mkdir(parents=True)
            folder.rename(staging_dir)


class BucketStorage:
    """An object store, where a folder comes and goes one object at a time, and only its manifest makes it count.

    Meanwhile an empty object in the staging folder, a claim, has its name. That tells what we left half done
    from a checkpoint that has lost its manifest, and from a folder that is someone else's.
    """

    def __init__(self, url: str) -> None:
        self.root = epath.Path(url)
        self.damaged, self._staging = self.root / DAMAGED, self.root / UNFINISHED
        self.turn = threading.RLock()  # the last request of a write that was given up must not land in the next
        self._staged_names: set[str] = set()

    def check(self) -> None:
        self._sweep()
        with self._claim("check"):
            pass

    def names(self) -> list[str]:
        cut_off = self._cut_off(self._list(self._staging))
        return [name for name in self._list(self.root) if name not in cut_off]

    @contextlib.contextmanager
    def staging_dir(self) -> Iterator[Folder]:
        self._sweep()
        folder = self._staging / f"draft-{uuid.uuid4().hex}"
        self._staged_names.add(folder.name)
        try:
            yield folder
        finally:
            self._staged_names.remove(folder.name)
            with contextlib.suppress(Exception):  # the next sweep will have it
                self._erase(folder)

    def move(self, source: Folder, target: Folder, cancelled: threading.Event) -> bool:
        """False if it was given up. The store does the copying, so no data passes through this process."""
        with self._claim(target.name):
            keys = [f"gs://{key}" for key in self._client().find(str(source)) if not key.endswith("/")]
            for key in sorted(keys, key=lambda key: [key == f"{source}/{seal}" for seal in _SEALS]):
                if cancelled.is_set():
                    self._erase(target)
                    return False
                self._client().cp_file(key, key.replace(str(source), str(target), 1))
        if source.parent == self.root:  # a draft goes with its scratch
            self.discard(source)
        return True

    def discard(self, folder: Folder) -> None:
        with self._claim(folder.name):
            for name in _SEALS:
                self._erase(folder / name)
            self._erase(folder)

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[None]:
        """After an error the claim stays, for a sweep to find."""
        with self.turn:
            self._client().pipe_file(str(self._staging / name), b"")
            yield
            self._erase(self._staging / name)

    def _cut_off(self, claims: list[str]) -> list[str]:
        return [name for name in claims if name.isdecimal() and not (self.root / name / MANIFEST).exists()]

    def _sweep(self) -> None:
        with self.turn:
            left = [name for name in self._list(self._staging) if name not in self._staged_names]
            for name in self._cut_off(left):
                self._erase(self.root / name)
            for name in left:
                self._erase(self._staging / name)

    def _list(self, folder: Folder) -> list[str]:
        try:
            keys = [key.rstrip("/") for key in self._client().ls(str(folder))]
        except FileNotFoundError:
            return []
        return [key.rpartition("/")[2] for key in keys if f"gs://{key}" != str(folder)]

    def _erase(self, path: Folder) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._client().rm(str(path), recursive=True)

    def _client(self) -> Any:
        # The one that Orbax uses. It keeps listings for ever, and TensorStore writes behind its back.
        client = fsspec_backend.fs(self.root)
        client.invalidate_cache()
        return client


def open_storage(run_dir: Path, location: str | None) -> FileStorage | BucketStorage:
    if location is None:
        return FileStorage(run_dir / "checkpoints", run_dir / "unfinished", run_dir / "damaged")
    if location.startswith("gs://"):
        return BucketStorage(location)
    # A rename cannot leave its file system, so all three are in the location.
    return FileStorage(Path(location), Path(location, UNFINISHED), Path(location, DAMAGED))
