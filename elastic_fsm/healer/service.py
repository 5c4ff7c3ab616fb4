"""Puts a healer together, for the command and for a training job."""

import atexit
import functools
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_fsm.healer import state_file as debts
from elastic_fsm.healer.threaded import Healer
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.policy.model import Policy

logger = logging.getLogger("elastic_fsm")


@dataclass
class _Functions:
    health: Callable[[], Mapping[Any, bool | None]]
    suspend: Callable[[Any], Any]
    resume: Callable[[Any], Any]


class RunningHealer:
    """What `start_healer` returns. It stops at the end of a `with` block, and when the process exits."""

    def __init__(self, policy: Policy, patients: _Functions, state_file: Path | None, noun: str) -> None:
        owed = debts.read(state_file) if state_file else []
        on_owed = functools.partial(debts.write, state_file) if state_file else lambda names: None
        self._healer = Healer(
            policy, patients, noun=noun, externally_managed=True, needs_resume=owed, on_owed=on_owed
        ).__enter__()
        self._pid = os.getpid()
        atexit.register(self.stop)

    def __enter__(self) -> "RunningHealer":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> frozenset[Any]:
        """Resumes what it has suspended, within `timeouts.drain`. Gives the cells that may still be suspended."""
        atexit.unregister(self.stop)
        return self._healer.stop() if os.getpid() == self._pid else frozenset()


def start_healer(
    policy: PolicySource = "heal_cells",
    *,
    cells_url: str | None = None,
    list_cells: Callable[[], Mapping[Any, bool | None]] | None = None,
    suspend: Callable[[Any], object] | None = None,
    resume: Callable[[Any], object] | None = None,
    dry_run: bool = False,
    state_file: str | os.PathLike[str] | None = None,
) -> RunningHealer:
    """Heals sick cells from background threads, as the policy's `healing` section says.

    Args:
        policy: A path, the name of a bundled policy, or a `Policy`.
        cells_url: The cell API's server. Without it, all three functions are needed.
        list_cells: Gives each cell's name and True, False, or None if it is suspended or its health is unknown.
        suspend: Given a name, suspends that cell, or raises.
        resume: Likewise.
        dry_run: Only log what would be done.
        state_file: Records which cells are suspended, for the next healer. With `cells_url`, there is one by default.
    """
    loaded, file = load_policy(policy), None if state_file is None else Path(state_file)
    if cells_url is not None:
        from elastic_fsm.healer.cell_api import CellApi  # aiohttp is slow to import

        api = CellApi(cells_url, loaded)
        list_cells, suspend, resume = list_cells or api.health, suspend or api.suspend, resume or api.resume
        file = file or debts.default_file(str(api))
    if not (callable(list_cells) and callable(suspend) and callable(resume)):
        raise TypeError("start_healer needs cells_url, or the three functions list_cells, suspend and resume")
    if dry_run:
        suspend = functools.partial(logger.warning, "dry run: would suspend cell %r")
        resume = functools.partial(logger.warning, "dry run: would resume cell %r")
        return RunningHealer(loaded, _Functions(list_cells, suspend, resume), None, "(dry run) cell")
    return RunningHealer(loaded, _Functions(list_cells, suspend, resume), file, "cell")
