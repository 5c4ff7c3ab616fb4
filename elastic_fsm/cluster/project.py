"""The folder that goes to the nodes, and the script's command as it is run in their copies."""

import fnmatch
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from elastic_fsm.runtime import journal
from elastic_fsm.runtime.errors import ElasticRuntimeError

NEVER_SENT = (".git", ".venv*", "__pycache__")

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class Project:
    folder: Path
    command: tuple[str, ...]
    unsent: Sequence[Path]  # relative to the folder


def find_project(command: Sequence[str], folder: Path | None, outputs: Sequence[Path]) -> Project:
    """The folder is by default the script's or, for a module, the current one.

    `outputs` are not sent, and nor is the directory of an earlier run.
    """
    if command[0] == "-m":
        folder = (folder or Path.cwd()).resolve()
        program, arguments = command[:2], command[2:]
    else:
        script = Path(command[0]).resolve()
        folder = folder.resolve() if folder else script.parent
        if folder not in script.parents:
            raise ElasticRuntimeError(f"the script {script} must be inside --working-dir {folder}")
        program, arguments = [str(script.relative_to(folder))], command[1:]
    for path in _paths_left_behind(arguments, folder):
        logger.warning(
            "%r is here, but the workers run in a copy of %s; give --working-dir, or a path that all nodes share",
            path,
            folder,
        )
    unsent = [path.relative_to(folder) for path in (*outputs, *_run_dirs(folder)) if folder in path.parents]
    return Project(folder, (*program, *arguments), unsent)


def _paths_left_behind(arguments: Sequence[str], folder: Path) -> Iterator[str]:
    """The script's arguments that name a file here, and would name none in a node's copy of `folder`."""
    for word in arguments:
        path = word.partition("=")[2] if word.startswith("-") else word
        there = os.path.normpath(folder / path)
        is_sent = Path(there).is_relative_to(folder) and os.path.lexists(there)
        if os.path.lexists(path) and not Path(path).is_absolute() and not is_sent:
            yield path


def _run_dirs(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        if journal.FILE_NAME in files and Path(parent) != folder:
            folders.clear()
            yield Path(parent)
        folders[:] = [name for name in folders if not any(fnmatch.fnmatch(name, each) for each in NEVER_SENT)]
