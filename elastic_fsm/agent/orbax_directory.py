"""Finds the newest finalised checkpoint in a directory that Orbax's `CheckpointManager` writes."""

import json
import re
from pathlib import Path

from elastic_fsm.checkpoint.file_systems import Bucket, file_system_of
from elastic_fsm.checkpoint.orbax_layout import COMMIT_MARKER, STEP_METADATA

# As in `7`, `000007` or `checkpoint_7`. One that is yet to be renamed ends in `.orbax-checkpoint-tmp`, or has it.
_STEP_NAME = re.compile(r"(?!.*\.orbax-checkpoint-tmp)(?:.+_)?([0-9]+)")


def newest_step(directory: str) -> int | None:
    """None if there is no checkpoint, or no such directory yet."""
    matches = filter(None, map(_STEP_NAME.fullmatch, file_system_of(directory).names(directory)))
    newest_first = sorted(((int(match[1]), match[0]) for match in matches), reverse=True)
    return next((step for step, name in newest_first if _is_finalised(f"{directory}/{name}")), None)


def _is_finalised(folder: str) -> bool:
    files = file_system_of(folder)
    if files.exists(f"{folder}/{COMMIT_MARKER}"):
        return True
    if isinstance(files, Bucket):
        return False
    # Either an older Orbax has renamed it and left no marker, or it is being written in place, as in a bucket.
    try:
        return bool(json.loads(files.read(f"{folder}/{STEP_METADATA}"))["commit_timestamp_nsecs"])
    except (FileNotFoundError, NotADirectoryError):
        return Path(folder).is_dir()
    except (LookupError, TypeError, ValueError):
        return False
