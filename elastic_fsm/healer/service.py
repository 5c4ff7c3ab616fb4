"""`start_healer`: puts a healer together, for the `heal` command and for use inside a training job."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_fsm.healer import exit_hooks
from elastic_fsm.healer.exemptions import Exemptions
from elastic_fsm.healer.state_file import default_state_file, lock_state_file, read_suspended, write_suspended
from elastic_fsm.healer.threaded import Healer
from elastic_fsm.machine.healing import STOPPED, ObservedHealth
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.policy.model import Policy

logger = logging.getLogger("elastic_fsm")


@dataclass
class _FunctionBackend:
    """A `SliceBackend` made of three functions, each the user's own or the cell API's."""

    health: Callable[[], Mapping[Any, ObservedHealth]]
    suspend: Callable[[Any], Any]
    resume: Callable[[Any], Any]


class RunningHealer:
    """What `start_healer` returns. It stops at the end of a `with` block, and when the process exits."""

    def __init__(
        self, policy: Policy, backend: _FunctionBackend, exemptions: Exemptions, state_file: Path | None, noun: str
    ) -> None:
        self._pid = os.getpid()
        self._resources = contextlib.ExitStack()
        with contextlib.ExitStack() as stack:
            if state_file and not stack.enter_context(lock_state_file(state_file)):
                logger.warning(
                    "another healer is using %s; this one goes on without a state file, and the two may heal the same"
                    " cell at once, so stop one of them",
                    state_file,
                )
                state_file = None
            self._healer = Healer(
                policy,
                backend,
                noun=noun,
                found_suspended=read_suspended(state_file) if state_file else (),
                record_suspended=functools.partial(write_suspended, state_file) if state_file else lambda names: None,
                read_exemptions=exemptions.read,
            )
            exit_hooks.register(self.stop)  # before it can suspend a cell
            stack.callback(exit_hooks.unregister, self.stop)
            stack.enter_context(self._healer)
            self._resources = stack.pop_all()

    def __enter__(self) -> "RunningHealer":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> frozenset[Any]:
        """Resumes the cells that it has suspended, within `timeouts.drain`. Returns those that may still be so."""
        try:
            if os.getpid() != self._pid:  # a forked child has this object, but none of its threads
                return frozenset()
            self._resources.close()
            return self._healer.stop()
        finally:
            exit_hooks.unregister(self.stop)


def start_healer(
    policy: PolicySource = "heal_cells",
    *,
    cells_url: str | None = None,
    list_cells: Callable[[], Mapping[Any, bool | None]] | None = None,
    suspend: Callable[[Any], object] | None = None,
    resume: Callable[[Any], object] | None = None,
    dry_run: bool = False,
    state_file: str | os.PathLike[str] | None = None,
    exempt: Collection[Hashable] = (),
    exempt_file: str | os.PathLike[str] | None = None,
) -> RunningHealer:
    """Heals sick cells from background threads, as the policy's `healing` section says.

    The cell API reports a crashed cell as suspended, so every suspended cell is healed unless it is exempt.

    Args:
        policy: A path, the name of a bundled policy, or a `Policy`.
        cells_url: The cell API's server. Without it, all three functions are needed.
        list_cells: Maps each cell's name to True (healthy), False (sick) or None (unknown, or suspended on purpose).
        suspend: Suspends the named cell, or raises.
        resume: Resumes the named cell, or raises.
        dry_run: Only log what would be done.
        state_file: Records which cells are suspended, for the next healer. With `cells_url`, there is one by default.
        exempt: The names of cells to leave alone. It is read at each poll, so you can pass a set and change it later.
        exempt_file: A file of more such names, one a line. It too is read at each poll.
    """
    loaded = load_policy(policy)
    exemptions = Exemptions(exempt, None if exempt_file is None else Path(exempt_file))
    state_path = None if state_file is None else Path(state_file)
    health: Callable[[], Mapping[Any, ObservedHealth]] | None = list_cells
    if callable(list_cells):
        health = functools.partial(_list_and_check, list_cells)
    if cells_url is not None:
        from elastic_fsm.healer.cell_api import CellApi  # aiohttp is slow to import

        api = CellApi(cells_url, loaded)
        health = health or api.health
        suspend = suspend or api.suspend
        resume = resume or api.resume
        state_path = state_path or default_state_file(str(api))
    if not (callable(health) and callable(suspend) and callable(resume)):
        raise TypeError("start_healer needs cells_url, or the three functions list_cells, suspend and resume")
    backend = _FunctionBackend(health, suspend, resume)
    if dry_run:
        return RunningHealer(loaded, _only_logging(backend), exemptions, state_file=None, noun="(dry run) cell")
    return RunningHealer(loaded, backend, exemptions, state_file=state_path, noun="cell")


def _list_and_check(list_cells: Callable[[], Mapping[Any, Any]]) -> dict[Hashable, ObservedHealth]:
    """Calls the user's function, whose answer may hold NumPy's booleans, or be no mapping at all."""
    cells = list_cells()
    if not isinstance(cells, Mapping) or not all(
        health is None or health in (True, False) for health in cells.values()
    ):
        raise TypeError("list_cells must map each name to True, False or None")
    return {name: None if health is None else bool(health) for name, health in cells.items()}


def _only_logging(backend: _FunctionBackend) -> _FunctionBackend:
    """The backend for a dry run."""

    def health() -> dict[Hashable, ObservedHealth]:
        # No resume is really sent, so a cell that stays stopped must not pass for a lost resume.
        return {name: False if seen == STOPPED else seen for name, seen in backend.health().items()}

    return _FunctionBackend(
        health=health,
        suspend=functools.partial(logger.warning, "dry run: would suspend cell %r"),
        resume=functools.partial(logger.warning, "dry run: would resume cell %r"),
    )
