"""The run's side of `elastic-fsm ctl`: turns each request into an event, and answers once it has been carried out.

It decides nothing. It works on a thread of its own, since the run directory may block, and linting takes a second.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elastic_fsm.control import files
from elastic_fsm.control.files import ControlAnswer, ControlRequest
from elastic_fsm.control.progress import RequestProgress
from elastic_fsm.lint.linter import lint
from elastic_fsm.machine import events
from elastic_fsm.policy import reload
from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import Trigger
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.driver import Driver

POLL_SECONDS = 0.2
MAX_OPEN_REQUESTS = 100
_LAST_ANSWERS_SECONDS = 2.0

logger = logging.getLogger("elastic_fsm")


@dataclass(frozen=True)
class ControlTarget:
    """What differs between the ways to run. Each function is called on the server's thread."""

    post: Callable[[events.Event], None]
    obstacle: Callable[[Trigger], str | None] = lambda kind: None  # why this run cannot do that, if it cannot
    slice_names: Callable[[], Mapping[str, int]] = dict
    has_freed_devices: Callable[[], bool] = lambda: True  # the workers of the attempts that are over have gone
    total_slices: int = field(kw_only=True)


class _RefusedError(Exception):
    """The request does not get as far as the machine."""


@contextlib.contextmanager
def serving_requests(run_dir: Path, driver: Driver, target: ControlTarget) -> Iterator[None]:
    server = _ControlServer(run_dir, driver, target)
    driver.observers.append(server.on_line)
    thread = threading.Thread(target=server.run, name="elastic-fsm ctl", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.is_closing.set()
        thread.join(_LAST_ANSWERS_SECONDS)


class _ControlServer:
    def __init__(self, run_dir: Path, driver: Driver, target: ControlTarget) -> None:
        self.is_closing = threading.Event()
        self._run_dir = run_dir
        self._driver = driver
        self._target = target
        self._open: dict[str, RequestProgress] = {}
        self._newest_save = 0

    def on_line(self, line: journal.Line) -> None:
        if line["input"]["type"] in ("committed", "resumed"):
            self._newest_save = line["input"]["step"]
        for progress in list(self._open.values()):
            progress.on_line(line, self._newest_save)

    def run(self) -> None:
        with contextlib.suppress(OSError):
            self._drop_old_requests()
        while not self.is_closing.wait(POLL_SECONDS / 4 if self._open else POLL_SECONDS):
            with contextlib.suppress(OSError):  # the run directory's troubles are reported by the journal
                self._answer_finished(has_ended=False)
                if self._driver.state.total_slices:  # the machine has started
                    self._take_requests()
        with contextlib.suppress(OSError):
            self._answer_finished(has_ended=True)

    def _drop_old_requests(self) -> None:
        """Whoever made them meant an earlier launch, and may have given up long ago."""
        for name in files.waiting_names(self._run_dir):
            self._answer(name, ControlAnswer(False, "the run was being launched again; ask once more"))
            self._path(name, "request").unlink(missing_ok=True)

    def _take_requests(self) -> None:
        for name in files.waiting_names(self._run_dir):
            self._path(name, "request").rename(self._path(name, "taken"))
            try:
                event, remarks = self._event_for(name)
            except _RefusedError as error:
                logger.warning("refused a request from `elastic-fsm ctl`: %s", error)
                self._answer(name, ControlAnswer(False, str(error)))
            else:
                self._open[name] = RequestProgress(event, self._driver, remarks)
                self._target.post(event)

    def _answer_finished(self, has_ended: bool) -> None:
        for name, progress in list(self._open.items()):
            if answer := progress.answer(self._target.has_freed_devices(), has_ended):
                del self._open[name]
                self._answer(name, answer)

    def _answer(self, name: str, answer: ControlAnswer) -> None:
        if self._path(name, "taken").exists() or self._path(name, "request").exists():  # else the asker has left
            files.write(self._path(name, "answer"), answer)
            self._path(name, "taken").unlink(missing_ok=True)

    def _path(self, name: str, stage: str) -> Path:
        return files.path_of(self._run_dir, name, stage)

    def _event_for(self, name: str) -> tuple[events.Requested, list[str]]:
        """The event, and lines to show with the answer."""
        try:
            request = files.read(self._path(name, "taken"), ControlRequest)
            kind = Trigger(f"ctl_{request.command}")
        except (OSError, ValueError) as error:
            raise _RefusedError(f"the request cannot be read ({str(error)[:200]})") from None
        if len(self._open) >= MAX_OPEN_REQUESTS and kind is not Trigger.CTL_STOP:
            raise _RefusedError(f"{MAX_OPEN_REQUESTS} earlier requests are still being carried out")
        if obstacle := self._target.obstacle(kind):
            raise _RefusedError(obstacle)
        if kind is Trigger.CTL_RELOAD:
            return self._offer_policy(request.argument or self._driver.policy.file, name)
        index = self._find_slice(request.argument) if kind in (Trigger.CTL_DRAIN, Trigger.CTL_UNDRAIN) else None
        return events.Requested(kind, index, name=name), []

    def _find_slice(self, text: str) -> int:
        """A name that agents have given wins over a number."""
        names, total = self._target.slice_names(), self._target.total_slices
        numbers = {str(index): index for index in (*range(total), *self._driver.state.control.drained)}
        if (index := {**numbers, **names}.get(text)) is None:
            named = f", or one of {', '.join(sorted(names)[:20])}" if names else ""
            raise _RefusedError(f"there is no slice {text[:100]!r}; write a number from 0 to {total - 1}{named}")
        return index

    def _offer_policy(self, source: str, name: str) -> tuple[events.Requested, list[str]]:
        if any(progress.request.kind is Trigger.CTL_RELOAD for progress in self._open.values()):
            raise _RefusedError("an earlier reload is still being carried out")
        policy, warnings = _sound_policy(source, self._target.total_slices)
        changed = reload.changes(self._driver.policy, policy)
        if fixed := [change for setting, change in changed.items() if setting.startswith(reload.FIXED_AT_LAUNCH)]:
            raise _RefusedError(f"only a new launch can change {'; '.join(fixed)}")
        self._driver.offered_policy = policy
        event = events.Requested(Trigger.CTL_RELOAD, needs_new_attempt=reload.needs_new_attempt(changed), name=name)
        return event, [*warnings, *(changed.values() or ["nothing has changed"])]


def _sound_policy(source: str, total_slices: int) -> tuple[Policy, list[str]]:
    """With the linter's warnings."""
    try:
        policy = load_policy(source)
        policy.sizes(total_slices)
        findings = lint(policy)
        if errors := [finding for finding in findings if finding.is_error]:
            raise PolicyError(errors)
    except PolicyError as error:
        raise _RefusedError(f"the run keeps its policy, since the new one has errors:\n{str(error)[:20_000]}") from None
    return policy, [f"warning: {finding}" for finding in findings[:20]]
