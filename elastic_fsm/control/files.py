"""How `elastic-fsm ctl` reaches a live run: through small files in the run directory, which is all that they share.

Whoever may write there may ask. The asker writes `ctl-NAME.request`. The run takes it by renaming it to
`ctl-NAME.taken`, and puts `ctl-NAME.answer` in its place. The asker deletes that.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from elastic_fsm.runtime.typed_json import from_json, to_json

VERSION = 1
MAX_BYTES = 2**16

_Message = TypeVar("_Message", "ControlRequest", "ControlAnswer")


@dataclass(frozen=True)
class ControlRequest:
    command: str
    argument: str = ""  # a slice's number or name, or a policy


@dataclass(frozen=True)
class ControlAnswer:
    is_done: bool
    message: str


def path_of(run_dir: Path, name: str, stage: str) -> Path:
    return run_dir / f"ctl-{name}.{stage}"


def waiting_names(run_dir: Path) -> list[str]:
    """Of the requests that the run has not taken. A name begins with its time, so the oldest comes first."""
    return sorted(path.stem.removeprefix("ctl-") for path in run_dir.glob("ctl-*.request"))


def write(path: Path, message: ControlRequest | ControlAnswer) -> None:
    """No reader sees a part of it."""
    draft = path.with_name(f"{path.name}.new")
    with draft.open("x") as file:
        draft.chmod(0o644)  # the other side may be another user
        json.dump({"version": VERSION, **to_json(message)}, file)
    draft.replace(path)


def read(path: Path, kind: type[_Message]) -> _Message:
    """Raises `OSError`, or `ValueError` if it is not what `write` writes."""
    if not path.is_file():  # reading a pipe would block
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        text = file.read(MAX_BYTES)
    try:
        fields: Mapping[str, Any] = json.loads(text)
        if fields["version"] != VERSION:
            raise ValueError("it is from another release of elastic-fsm")
        message: _Message = from_json(kind, {key: value for key, value in fields.items() if key != "version"})
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(repr(error)) from None
    return message
