"""Records on disk which cells the healer has suspended, so that the next healer resumes them if this one is killed."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

VERSION = 1

logger = logging.getLogger("elastic_fsm")


def default_state_file(server: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser())
    return home / "elastic-fsm" / f"heal-{hashlib.sha256(server.encode()).hexdigest()[:16]}.json"


@contextlib.contextmanager
def lock_state_file(path: Path) -> Iterator[bool]:
    """Yields False if a running healer has the file. The cells in it are then that healer's to resume."""
    with contextlib.ExitStack() as stack:
        is_ours = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The state file itself is replaced at each write, so it cannot carry the lock.
            lock = stack.enter_context(Path(f"{path}.lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked child's copy would keep it locked
        except BlockingIOError:
            is_ours = False
        except OSError as error:
            logger.warning("cannot lock %s (%s); make sure that no other healer uses it", path, error)
        yield is_ours


def read_suspended(path: Path) -> list[Any]:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] == VERSION and all(isinstance(name, str | int) for name in record["suspended"]):
            return list(record["suspended"])
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is not a healer's state file of version {VERSION}; name another, or delete it")


def write_suspended(path: Path, names: Collection[Any]) -> None:
    """Replaces the file in one step, or deletes it if no cell is suspended. A failure is only logged."""
    try:
        if not names:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_text(json.dumps({"version": VERSION, "suspended": list(names)}))
        draft.replace(path)
    except (OSError, TypeError) as error:
        logger.warning("cannot write %s (%s); if this healer is killed, cells may stay suspended", path, error)
