"""The lock that stops two runs from using one run directory at the same time."""

import contextlib
import fcntl
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.runtime.errors import ElasticRuntimeError

FILE_NAME = "lock"
LOCK_WAIT_SECONDS = 180.0
"""For a launch that a scheduler may have started. NFSv4 keeps the lock of a host that has crashed for 90 s."""

_RETRY_SECONDS = 0.2
_RESCUE = ", an agent that is saving the last snapshot"

logger = logging.getLogger("elastic_fsm")

# A POSIX lock works over NFS, ends with its process, and is not inherited by a data loader's workers.
# But a process can take the same one twice, so the locks that this process holds are also listed here.
_held: set[Path] = set()
_held_guard = threading.Lock()


@contextlib.contextmanager
def lock_run_dir(run_dir: Path, wait: float = 0, is_rescue: bool = False) -> Iterator[None]:
    """Holds the run directory's lock for the length of the block, creating the directory if necessary.

    Raises `ElasticRuntimeError` if another run still holds the lock after `wait` seconds, or if the directory cannot
    be written. A holder that took it with `is_rescue` is always waited for, since it soon ends.
    """
    path = run_dir.resolve() / FILE_NAME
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
            _acquire(file, run_dir, wait)
        except OSError as error:
            logger.warning("cannot lock %s (%s); continuing, so make sure that no other run uses it", run_dir, error)
        with contextlib.suppress(OSError):  # a full disk is reported by the first save
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}{_RESCUE * is_rescue}\n".encode())
        yield


def _acquire(file: BinaryIO, run_dir: Path, wait: float) -> None:
    started = time.monotonic()
    for tries in itertools.count():
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        holder = os.pread(file.fileno(), 200, 0).decode(errors="replace").strip()
        wait = LOCK_WAIT_SECONDS if holder.endswith(_RESCUE) else wait
        if time.monotonic() >= started + wait:
            raise _in_use(run_dir, holder)
        if not tries:
            logger.warning("%s is locked (%s); waiting up to %s for it", run_dir, holder, format_duration(wait))
        time.sleep(_RETRY_SECONDS)


def is_locked(run_dir: Path) -> bool:
    """Whether a live run, in any process, holds this run directory's lock."""
    path = run_dir.resolve() / FILE_NAME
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
        return (run_dir / FILE_NAME).stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


def _in_use(run_dir: Path, holder: str) -> ElasticRuntimeError:
    return ElasticRuntimeError(
        f"{run_dir} is locked: it is in use by another run ({holder}); stop that run, or choose another run_dir"
    )
