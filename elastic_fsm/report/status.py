"""Finds where a run stands, from its status file, its lock and the end of its journal.

The status file has the most to say, but it outlives its writer. So it is believed only if that is known to be alive.
"""

import contextlib
import os
import socket
import time
from dataclasses import replace
from pathlib import Path

from elastic_fsm.machine import events
from elastic_fsm.machine.state import NO_NUMERICS, NO_SPEED
from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.policy.loader import policy_from_data
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.report.journal_tail import read_tail
from elastic_fsm.runtime import journal, lock, status_file
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.status_facts import RecentHistory, excluded_slices, is_news, retries_left
from elastic_fsm.runtime.status_file import (
    CRASHED,
    RUNNING,
    STARTING,
    UNRESPONSIVE,
    Health,
    RetriesLeft,
    RunStatus,
    SliceRow,
    read_status_file,
)

_STALE_AFTER_REFRESHES = 10
_REFRESHES_AWAITED = 2
_POLL_SECONDS = 0.02
_MOST_SLICES = 1_000_000  # a larger count is damage
_OUTLIVES_A_LAUNCH = (Health.DRAINED, Health.QUARANTINED, Health.EVICTED)


def read_status(run_dir: Path) -> RunStatus:
    """Raises `ElasticRuntimeError` if no run has begun there, and `OSError` if its journal cannot be read."""
    has_holder = lock.is_locked(run_dir)  # asked first, so that a run which ends meanwhile is not called crashed
    tail = read_tail(run_dir / journal.FILE_NAME)
    if not (tail or has_holder):
        raise ElasticRuntimeError(f"{run_dir} has no journal to read; name the run_dir of a run that has started")
    recorded = _from_journal(tail)
    locked_at = _modified_at(run_dir / lock.FILE_NAME)  # each holder writes its name there
    is_holders_file = _modified_at(run_dir / status_file.FILE_NAME) >= locked_at
    published = read_status_file(run_dir)
    if published:
        published = _with_checkpoint_time(published, recorded)

    if has_holder and not (published and is_holders_file):
        if recorded.journal_time < locked_at:  # all that is recorded is of an earlier launch
            return replace(_without_workers(recorded), state=State.WAITING_FOR_SLICES, outcome=STARTING)
        return recorded
    if published and published.live and is_holders_file:
        news_time = max((entry.input.time for entry in tail if is_news(entry.line)), default=0.0)
        if confirmed := _confirm(run_dir, published, has_holder, news_time):
            confirmed = _with_checkpoint_time(confirmed, recorded)
            return confirmed if confirmed.live else _ended(confirmed)
        if has_holder and lock.is_locked(run_dir):
            return replace(_without_workers(_newer_of(published, recorded)), outcome=UNRESPONSIVE)
    elif published and not published.live and published.journal_time >= recorded.journal_time:
        return _ended(published)
    return _ended(_newer_of(published, recorded))


def _confirm(run_dir: Path, published: RunStatus, has_holder: bool, news_time: float) -> RunStatus | None:
    """The status, if its writer is alive and has heard the journal's last news. In doubt, awaits the next write."""
    is_recent = time.time() - published.updated_at < _STALE_AFTER_REFRESHES * published.refresh_seconds
    if has_holder and is_recent and published.journal_time >= news_time:
        return published
    # Some file systems have no locks, or do not show them to other hosts. And the hosts' clocks may differ.
    if not has_holder and not (is_recent and _may_be_alive(published)):
        return None
    deadline = time.monotonic() + _REFRESHES_AWAITED * published.refresh_seconds
    while time.monotonic() < deadline:
        newer = read_status_file(run_dir)
        if newer and newer.updated_at != published.updated_at and newer.journal_time >= news_time:
            return newer
        time.sleep(_POLL_SECONDS * published.refresh_seconds)
    return None


def _may_be_alive(published: RunStatus) -> bool:
    if published.host == socket.gethostname() and published.pid:
        try:
            os.getpgid(published.pid)
        except (OverflowError, ProcessLookupError):
            return False
    return True


def _modified_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _newer_of(published: RunStatus | None, recorded: RunStatus) -> RunStatus:
    if published is None:
        return recorded
    if published.journal_time == recorded.journal_time:
        return published
    return replace(recorded, num_steps=published.num_steps, host=published.host, pid=published.pid)


def _with_checkpoint_time(published: RunStatus, recorded: RunStatus) -> RunStatus:
    """A launch does not know when an earlier one wrote its checkpoint."""
    own, journaled = published.checkpoint, recorded.checkpoint
    is_missing = own and journaled and own.time is None and own.step == journaled.step
    return replace(published, checkpoint=journaled) if is_missing else published


def _without_workers(status: RunStatus, health: Health = Health.UNKNOWN) -> RunStatus:
    slices = tuple(
        SliceRow(row.slice, row.health if row.health in _OUTLIVES_A_LAUNCH else health, row.name)
        for row in status.slices
    )
    return replace(status, active_slices=(), slices=slices, workers=())


def _ended(status: RunStatus) -> RunStatus:
    outcome = CRASHED if status.outcome == RUNNING else status.outcome
    return replace(_without_workers(status, Health.STOPPED), outcome=outcome, live=False, host=None, pid=None)


def _from_journal(tail: list[journal.Entry]) -> RunStatus:
    """As of the last line, as if the run were live."""
    if not tail:
        return RunStatus(State.WAITING_FOR_SLICES, 0, STARTING, live=True, updated_at=time.time(), journal_time=0.0)
    history, last = RecentHistory(), tail[-1]
    total_slices = 0
    for entry in tail:
        history.add(entry.line)
        if isinstance(entry.input, events.Started):
            total_slices = min(entry.input.total_slices, _MOST_SLICES)
    paused, drained = (last.control.paused, last.control.drained) if last.control else (False, ())
    health = {
        **dict.fromkeys(range(total_slices), Health.UNKNOWN),
        **excluded_slices(last.numerics or NO_NUMERICS, last.speed or NO_SPEED, drained, time.time()),
        **dict.fromkeys(last.slices, Health.ACTIVE),
    }
    return RunStatus(
        state=last.state,
        step=last.step,
        outcome=last.outcome or RUNNING,
        live=True,
        updated_at=history.time,
        journal_time=history.time,
        attempt=last.budget.attempt,
        step_seconds=history.step_seconds,
        snapshot=history.snapshot,
        checkpoint=history.checkpoint(last.budget.stored_step),
        retries_left=_retries_left(tail),
        paused=paused,
        drained=drained,
        message=history.message,
        active_slices=last.slices,
        slices=tuple(SliceRow(index, health[index]) for index in sorted(health)),
    )


def _retries_left(tail: list[journal.Entry]) -> RetriesLeft | None:
    policies = [entry.line["policy"] for entry in tail if "policy" in entry.line]
    with contextlib.suppress(LookupError, PolicyError, TypeError):
        limits = policy_from_data({"retries": policies[-1]["retries"]}, journal.FILE_NAME).retries
        return retries_left(limits, tail[-1].budget)
    return None
