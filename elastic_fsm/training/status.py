"""Publishes the status of a run that has no supervisor. Its one worker is this process."""

import collections
import contextlib
import os
import socket
from pathlib import Path

from elastic_fsm.machine.state import MachineState
from elastic_fsm.policy.vocabulary import State
from elastic_fsm.runtime.command_loop import CommandLoop
from elastic_fsm.runtime.driver import Driver
from elastic_fsm.runtime.status_file import Health, RunStatus, WorkerRow
from elastic_fsm.runtime.status_publisher import publishing
from elastic_fsm.runtime.step_timer import StepTimer


def publishing_status(
    run_dir: Path, driver: Driver, loop: CommandLoop, num_steps: int | None
) -> contextlib.AbstractContextManager[None]:
    timers = collections.defaultdict[int, StepTimer](StepTimer)  # by attempt

    def add_this_process(status: RunStatus, state: MachineState) -> None:
        status.step = loop.step
        status.num_steps = num_steps
        step_seconds = None
        if state.phase is State.RUNNING:
            timer = timers[status.attempt]
            timer.observe(status.step, status.updated_at)
            step_seconds = status.step_seconds = timer.step_seconds or status.step_seconds
        else:
            timers.clear()
        for index in status.active_slices:
            status.slices[index].step_seconds = step_seconds
        health = Health.STARTING if state.phase is State.RESUMING else Health.ACTIVE if state.live else Health.STOPPED
        first_slice = min(state.active, default=0)
        status.workers = (
            WorkerRow(0, first_slice, socket.gethostname(), os.getpid(), health, status.step, step_seconds),
        )

    return publishing(run_dir, driver, add_this_process)
