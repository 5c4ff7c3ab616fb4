"""Tells commands, functions and people of a run's incidents and of its ending."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elastic_fsm.runtime.driver import Driver

Hook = str | Callable[[Mapping[str, Any]], object]
"""A shell command, or a function."""


@dataclass(frozen=True)
class Hooks:
    on_event: tuple[Hook, ...] = ()
    notify: tuple[str, ...] = field(default=(), repr=False)  # Apprise's URLs, which hold secrets

    @classmethod
    def of(cls, on_event: Hook | Iterable[Hook], notify: str | Iterable[str]) -> "Hooks":
        """Takes one of each, or several."""
        hooks = (on_event,) if isinstance(on_event, str) or callable(on_event) else tuple(on_event)
        return cls(hooks, (notify,) if isinstance(notify, str) else tuple(notify))


@contextlib.contextmanager
def calling_hooks(hooks: Hooks, driver: Driver, run_dir: Path | None) -> Iterator[None]:
    yield
