"""The asking side of `elastic-fsm ctl`."""

import contextlib
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from elastic_fsm.control import files
from elastic_fsm.control.files import ControlAnswer, ControlRequest
from elastic_fsm.policy.quantities import format_duration
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.lock import is_locked

TAKE_SECONDS = 90.0
"""How long a run has to take a request. NFS may hide a new file from another host for a minute."""
TAKE_SECONDS_UNLOCKED = 3.0
"""The same if nothing holds the lock. The run has then probably ended, but some file systems have no locks."""

_POLL_SECONDS = 0.05


def ask(run_dir: Path, request: ControlRequest) -> ControlAnswer:
    """Waits until the request is carried out or refused. One that the run has not taken by then is withdrawn."""
    if not (run_dir / journal.FILE_NAME).exists():
        return ControlAnswer(False, f"{run_dir} is not a run directory: it has no {journal.FILE_NAME}")
    name = f"{time.time_ns()}-{secrets.token_hex(4)}"
    asked, taken, answered = (files.path_of(run_dir, name, stage) for stage in ("request", "taken", "answer"))
    was_locked = is_locked(run_dir)

    def has_died() -> bool:
        return was_locked and not is_locked(run_dir)

    try:
        files.write(asked, request)
    except OSError as error:
        return ControlAnswer(False, f"only those who may write to {run_dir} may control its run: {error.strerror}")
    try:
        seconds = TAKE_SECONDS if was_locked else TAKE_SECONDS_UNLOCKED
        deadline = time.monotonic() + seconds
        _wait(run_dir, lambda: not asked.exists() or has_died() or time.monotonic() > deadline)
        if _withdraw(asked):
            holder = f"what holds {run_dir} has not answered in {format_duration(seconds)}"
            return ControlAnswer(False, holder if is_locked(run_dir) else f"no run is live in {run_dir}")
        _wait(run_dir, lambda: answered.exists() or has_died() or not taken.exists())
        return files.read(answered, ControlAnswer)
    except (OSError, ValueError):
        return ControlAnswer(False, "the run ended before it had answered; `elastic-fsm status` shows how far it got")
    finally:
        for path in (asked, taken, answered):
            _withdraw(path)


def _wait(run_dir: Path, is_over: Callable[[], bool]) -> None:
    while not is_over():
        time.sleep(_POLL_SECONDS)
        files.waiting_names(run_dir)  # listing a directory makes NFS look at it again


def _withdraw(path: Path) -> bool:
    with contextlib.suppress(OSError):
        path.unlink()
        return True
    return False
