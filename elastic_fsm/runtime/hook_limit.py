"""Keeps a crash loop from flooding the hooks. The counts are in the run directory, so they outlive the process."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path

from elastic_fsm.runtime.hook_events import HookEvent

FILE_NAME = "hooks.json"
VERSION = 1
MAX_AN_HOUR = 10

_HOUR = 3600.0

logger = logging.getLogger("elastic_fsm")


class HookLimit:
    """Counts each kind of incident by itself, so that a loop of crashes cannot hide a NaN.

    An ending counts only against endings that are the same in every word, as when a scheduler restarts a doomed job.
    """

    def __init__(self, run_dir: Path | None, in_background: Callable[[Callable[[], object]], None]) -> None:
        """`in_background` is given each write of the file, and must not block."""
        self._file = run_dir / FILE_NAME if run_dir else None
        self._in_background = in_background
        self._told: list[tuple[str, float]] = []  # the kind and the time of each event of the last hour
        self._left_out = 0
        if self._file:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # better a flood than silence
                saved = json.loads(self._file.read_bytes())
                self._told = [(str(kind), float(time)) for kind, time in saved["told"]]
                self._left_out = int(saved["left_out"])

    def admit(self, event: HookEvent, now: float) -> HookEvent | None:
        """Returns the event with the number that were left out before it, or None if it is left out itself."""
        kind = json.dumps(event) if "outcome" in event else event["event"]
        self._told = [(each, time) for each, time in self._told if abs(now - time) < _HOUR]
        count = sum(each == kind for each, _ in self._told)
        admitted = None
        if count < MAX_AN_HOUR:
            message = event["message"]
            if self._left_out:
                message += f" (earlier events left out by the rate limit: {self._left_out})"
            if count == MAX_AN_HOUR - 1:
                message += f" (at most {MAX_AN_HOUR} like this are told in an hour, so more may be left out)"
            admitted = event | {"message": message, "left_out": self._left_out}
            self._told.append((kind, now))
        elif "outcome" in event:
            logger.warning("the hooks are not told of this ending, as they have heard it %d times in an hour", count)
        self._left_out = 0 if admitted else self._left_out + 1
        if self._file:
            text = json.dumps({"version": VERSION, "told": self._told, "left_out": self._left_out})
            self._in_background(functools.partial(_replace, self._file, text))
        return admitted


def _replace(file: Path, text: str) -> None:
    draft = file.with_suffix(".tmp")
    draft.write_text(text)
    draft.replace(file)
