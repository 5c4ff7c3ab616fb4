"""The lock that stops two runs from using one run directory at the same time."""

import contextlib
import fcntl
import logging
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.runtime.errors import ElasticRuntimeError

logger = logging.getLogger("elastic_fsm")

# A POSIX lock works over NFS, ends with its process, and is not inherited by a data loader's workers.
# But a process can take the same one twice, so the locks that this process holds are also listed here.
_held: set[Path] = set()
_held_guard = threading.Lock()


@contextlib.contextmanager
def lock_run_dir(run_dir: Path) -> Iterator[None]:
    """Holds the run directory's lock for the length of the block, creating the directory if necessary.

    Raises `ElasticRuntimeError` if another run holds the lock, or if the directory cannot be written.
    """
    path = run_dir.resolve() / "lock"
    with contextlib.ExitStack() as stack:
        with _held_guard:
            if path in _held:
                raise _in_use(run_dir, "this process")
            _held.add(path)
            stack.callback(_held.discard, path)
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
        except OSError as error:
            raise ElasticRuntimeError(f"cannot use {run_dir} as the run directory: {error}") from error
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            file.seek(0)
            raise _in_use(run_dir, file.read(200).decode(errors="replace").strip()) from None
        except OSError as error:
            logger.warning("cannot lock %s (%s); continuing, so make sure that no other run uses it", run_dir, error)
        with contextlib.suppress(OSError):  # a full disk is reported by the first save
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def is_locked(run_dir: Path) -> bool:
    """Whether a live run, in any process, holds this run directory's lock."""
    path = run_dir.resolve() / "lock"
    with _held_guard:
        if path in _held:  # opening and closing the file here would release this process's lock
            return True
        try:
            with path.open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.filename is None and isinstance(error, BlockingIOError | PermissionError)
    return False


def lock_inode(run_dir: Path) -> int | None:
    """Tells this run directory from another at the same path. No other file can get the number of one that is open."""
    try:
        return (run_dir / "lock").stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


def _in_use(run_dir: Path, holder: str) -> ElasticRuntimeError:
    return ElasticRuntimeError(
        f"{run_dir} is locked: it is in use by another run ({holder}); stop that run, or choose another run_dir"
    )
