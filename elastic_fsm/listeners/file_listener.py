"""What the listeners that write files share: who writes, which values, and when steps are taken back."""

import abc
import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from elastic_fsm.runtime.listeners import Listener

Values = dict[str, int | float | str]

logger = logging.getLogger("elastic_fsm")


class FileListener(Listener, abc.ABC):
    """Every process constructs it, so it touches no file until it is called, and then only in process 0."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"{type(self).__name__} needs a path on a mounted file system, not {os.fspath(path)!r}")
        self._path = Path(path).expanduser().absolute()
        self._open_files = contextlib.ExitStack()
        self._file: BinaryIO | None = None
        self._newest: tuple[int, int] | None = None  # the step and the attempt of the last values written
        self._warnings: set[str] = set()
        weakref.finalize(self, self._open_files.close)

    def on_log(self, step: int, attempt: int, values: Mapping[str, Any]) -> None:
        if not self._is_writer:
            return
        newest, self._newest = self._newest, None  # if this write fails, the next one mends the file first
        # No rollback is announced to a new run that finds an old file.
        if newest is None or attempt != newest[1] or step < newest[0]:
            self._go_back(step)
        self._write(step, attempt, dict(self._flatten(values)), is_same_step=newest == (step, attempt))
        self._newest = step, attempt

    def on_rollback(self, step: int) -> None:
        if self._is_writer:
            self._newest = None
            self._go_back(step)

    def on_checkpoint(self, step: int, path: str) -> None:
        if self._file:
            os.fsync(self._file.fileno())  # these steps never run again, so their values must outlive this host

    @abc.abstractmethod
    def _go_back(self, step: int) -> None:
        """Takes back what any process wrote for the steps from `step` on, and opens a file to go on in."""

    @abc.abstractmethod
    def _write(self, step: int, attempt: int, values: Values, is_same_step: bool) -> None:
        """Must flush, since a worker may be killed at any time. `is_same_step` if the step has logged before."""

    @functools.cached_property
    def _is_writer(self) -> bool:
        import jax  # asked late: it starts JAX's backend, which the script may not have set up at first

        return jax.process_index() == 0

    def _open(self, path: Path, mode: str) -> BinaryIO:
        self._file = None
        with contextlib.suppress(OSError):  # it may hold the rest of a write that has failed already
            self._open_files.close()
        path.parent.mkdir(parents=True, exist_ok=True)
        file: BinaryIO = self._open_files.enter_context(path.open(mode))  # type: ignore[assignment]
        self._file = file
        return file

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s %s", type(self).__name__, message)

    def _flatten(self, values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, int | float | str]]:
        for key, value in values.items():
            name = f"{prefix}{key}"
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if isinstance(value, Mapping):
                yield from self._flatten(value, f"{name}/")
            elif isinstance(value, int | float | str):
                yield name, value
            elif value is not None:
                self._warn_once(f"leaves out {name!r}, which is neither one number nor text")
