"""Keeps two runs out of one folder."""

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
# But it does not exclude its own process, so this does.
_held: set[Path] = set()
_held_guard = threading.Lock()


@contextlib.contextmanager
def lock_run_dir(folder: Path) -> Iterator[None]:
    """Creates the folder if need be. Raises `ElasticRuntimeError` if another run holds it."""
    path = folder.resolve() / "lock"
    with contextlib.ExitStack() as stack:
        with _held_guard:
            if path in _held:
                raise _in_use(folder, "this process")
            _held.add(path)
            stack.callback(_held.discard, path)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
        except OSError as error:
            raise ElasticRuntimeError(f"cannot use {folder} as the run folder: {error}") from error
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            file.seek(0)
            raise _in_use(folder, file.read(200).decode(errors="replace").strip()) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s); make sure that no other run uses it", folder, error)
        with contextlib.suppress(OSError):  # a full disk is reported by the first save
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def is_locked(folder: Path) -> bool:
    """Whether a run holds the folder now."""
    path = folder.resolve() / "lock"
    with _held_guard:
        if path in _held:  # closing the file here would let go of the lock
            return True
        try:
            with path.open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.filename is None and isinstance(error, BlockingIOError | PermissionError)
    return False


def _in_use(folder: Path, holder: str) -> ElasticRuntimeError:
    return ElasticRuntimeError(
        f"{folder} is locked: it is in use by another run ({holder}); stop that run, or choose another run_dir"
    )
