"""The operations on folders that checkpoints need, for a mounted file system and for a bucket."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from typing import Any, BinaryIO

# What a file system answers if it cannot rename a directory. GCS FUSE says EMFILE.
_NO_RENAME = (errno.EMFILE, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV)


class MountedFileSystem:
    def names(self, folder: str) -> list[str]:
        """What a folder holds directly. One that does not exist holds nothing."""
        try:
            return [entry.name for entry in Path(folder).iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, folder: str) -> list[str]:
        """The relative paths of all the files below a folder."""
        return [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]

    def exists(self, path: str) -> bool:
        return Path(path).exists()

    def read(self, path: str, limit: int = -1) -> bytes:
        with self.open(path, "rb") as file:
            return file.read(limit)

    def open(self, path: str, mode: str) -> BinaryIO:
        if mode == "wb":
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).open(mode)  # type: ignore[return-value]

    def delete(self, path: str) -> None:
        """Deletes a file or a folder, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink()

    def delete_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            Path(folder).rmdir()

    def rename_folder(self, source: str, target: str) -> bool:
        """Returns False, with nothing changed, if folders cannot be renamed here."""
        Path(target).parent.mkdir(exist_ok=True)
        try:
            Path(source).rename(target)
        except OSError as error:
            if error.errno in _NO_RENAME:
                return False
            raise
        with contextlib.suppress(OSError):  # not every file system can sync a directory
            descriptor = os.open(Path(target).parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return True

    def transfer_file(self, source: str, target: str) -> None:
        """Makes `target` hold the file, in the cheapest way. `source` may or may not remain."""
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)


class Bucket:
    """Cloud Storage. Its methods are documented in `MountedFileSystem`."""

    def names(self, folder: str) -> list[str]:
        try:
            keys = [key.rstrip("/") for key in self._client().ls(folder)]
        except FileNotFoundError:
            return []
        return [key.rpartition("/")[2] for key in keys if f"gs://{key}" != folder]

    def files(self, folder: str) -> list[str]:
        return [f"gs://{key}".removeprefix(f"{folder}/") for key in self._client().find(folder) if key[-1] != "/"]

    def exists(self, path: str) -> bool:
        return bool(self._client().exists(path))

    def read(self, path: str, limit: int = -1) -> bytes:
        return bytes(self._client().cat_file(path, **({} if limit < 0 else {"start": 0, "end": limit})))

    def open(self, path: str, mode: str) -> BinaryIO:
        return self._client().open(path, mode)  # type: ignore[no-any-return]

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._client().rm(path, recursive=True)

    def delete_if_empty(self, folder: str) -> None:
        """A bucket has no empty folders."""

    def rename_folder(self, source: str, target: str) -> bool:
        return False

    def transfer_file(self, source: str, target: str) -> None:
        self._client().cp_file(source, target)  # the store does the copying

    def _client(self) -> Any:
        import fsspec

        client = fsspec.filesystem("gcs")
        client.invalidate_cache()  # it keeps listings for ever, and sees no other client's writes
        return client


def file_system_of(path: str) -> MountedFileSystem | Bucket:
    return Bucket() if path.startswith("gs://") else MountedFileSystem()


def mount_point(path: Path) -> str:
    """Where the file system that holds `path`, or would hold it, is mounted."""
    return str(next(folder for folder in (path, *path.parents) if os.path.ismount(folder)))


def copy_file(source: str, target: str) -> None:
    """Either may be in a bucket."""
    with file_system_of(source).open(source, "rb") as reader, file_system_of(target).open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)
