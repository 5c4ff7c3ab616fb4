"""The cells that we have suspended, on disk, so that a healer that is killed does not leave them so."""

import hashlib
import json
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

VERSION = 1

logger = logging.getLogger("elastic_fsm")


def default_file(server: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser())
    return home / "elastic-fsm" / f"heal-{hashlib.sha256(server.encode()).hexdigest()[:16]}.json"


def read(path: Path) -> list[Any]:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] == VERSION and all(isinstance(name, str | int) for name in record["suspended"]):
            return list(record["suspended"])
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is not a healer's state file of version {VERSION}; name another, or delete it")


def write(path: Path, names: Collection[Any]) -> None:
    """There is a file only while something is owed."""
    try:
        if not names:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        draft.write_text(json.dumps({"version": VERSION, "suspended": list(names)}))
        draft.replace(path)
    except (OSError, TypeError) as error:
        logger.warning("cannot keep %s (%s); if this healer is killed, cells may stay suspended", path, error)
