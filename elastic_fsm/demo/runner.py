"""Trains the demo's model twice, once with injected faults, and compares the two runs."""

import contextlib
import io
import itertools
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from elastic_fsm.cluster.local import LocalCluster
from elastic_fsm.demo import constants
from elastic_fsm.demo.constants import DEVICES_PER_SLICE, FAULTS, SLICES, STEPS
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.supervisor.job import JobSpec
from elastic_fsm.supervisor.main import supervise

_MEANINGS = {"SIGKILL": "a slice loss", "SIGSTOP": "a hang", "SIGTERM": "a preemption notice"}
_COLOURS = {"-> RUNNING": "green", "-> DRAINING": "yellow", "-> FAILED": "red"}


@dataclass(frozen=True)
class _TrainingResult:
    losses: list[float]
    sizes: list[int]
    digest: bytes


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        self._console.print(f"  {line}", style=next((_COLOURS[words] for words in _COLOURS if words in line), "cyan"))


def run_demo(policy: Policy, run_dir: Path | None) -> bool:
    """Returns whether the run with faults has recovered."""
    console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
    changes = {
        "snapshot": {"every": "5 steps"},
        "timeouts": {"step": "3s"},
        "slices": {"stable_for": "0s", "poll_interval": "1s"},
        "healing": {"resume_delay": "1s"},
    }
    show = _show_silent_faults if "loss" in policy.numerics.watch else _show_signals
    with tempfile.TemporaryDirectory() as scratch:
        passed, verdict = show(console, override(policy, changes, origin="the demo"), Path(scratch), run_dir)
    console.print(verdict, style="bold green" if passed else "bold red")
    return passed


def _introduction(steps: int) -> str:
    return (
        f"Training a small transformer on Python's own sources: {steps} steps in {SLICES} processes, "
        f"each a slice of {DEVICES_PER_SLICE} CPU devices."
    )


def _show_signals(console: Console, policy: Policy, scratch: Path, run_dir: Path | None) -> tuple[bool, str]:
    """It passes if the run ends bit-identical to an unbroken one or, if it has resized, still learns."""
    faults = ", ".join(f"{name} to slice {index} at step {step} ({_MEANINGS[name]})" for step, index, name in FAULTS)
    console.print(f"{_introduction(STEPS)}\nFirst, unbroken, for reference.")
    unbroken = _train(policy, scratch / "unbroken", None, STEPS, "none")
    console.print(
        f"\nNow under {policy.position.label}, with a snapshot every 5 steps, a 3s step limit and a 1s heal.\n"
        f"The faults are injected, as real signals to real processes: {faults}.",
        style="bold",
    )
    with _logs_to_console(console):
        broken = _train(policy, scratch / "broken", run_dir, STEPS, "signals")
    first, last = broken.losses[0], broken.losses[-1]
    console.print(f"\nLoss: {first:.4f} -> {last:.4f} (unbroken: {unbroken.losses[-1]:.4f})")
    if broken.sizes == unbroken.sizes:
        passed = broken.digest == unbroken.digest
        return (
            passed,
            f"Weights, optimizer and PRNG key are {'' if passed else 'NOT '}bit-identical to the unbroken run.",
        )
    passed = last < first
    console.print(f"Slices: {' -> '.join(map(str, broken.sizes))}")
    return (
        passed,
        f"The loss {'fell' if passed else 'did NOT fall'}. Fewer slices sum in another order, so bits differ.",
    )


def _show_silent_faults(console: Console, policy: Policy, scratch: Path, run_dir: Path | None) -> tuple[bool, str]:
    """It passes if no step that is kept has a loss above the first, and the last is below it."""
    console.print(
        f"{_introduction(constants.SILENT_STEPS)}\nThe faults are injected, and none of them stops a process: "
        f"a passing NaN at step {constants.PASSING_NAN_AT}, "
        f"a batch that makes the model diverge at step {constants.BAD_BATCH_AT}, "
        f"slice {constants.CORRUPT_SLICE} corrupting results from step {constants.CORRUPT_FROM}, "
        f"and slice {constants.SLOW_SLICE} slow from step {constants.SLOW_FROM}.\n"
        f"First, {STEPS} steps with nothing watched, for reference."
    )
    unwatching = override(policy, {"numerics": {"watch": []}}, origin="the demo")
    with _logs_to_console(console, logging.ERROR):
        unwatched = _train(unwatching, scratch / "unwatched", None, STEPS, "bad-numbers")
    console.print(f"\nNow under {policy.position.label}, with a snapshot every 5 steps.", style="bold")
    with _logs_to_console(console, logging.WARNING):
        watched = _train(policy, scratch / "watched", run_dir, constants.SILENT_STEPS, "bad-numbers-and-slow")
    first, last = watched.losses[0], watched.losses[-1]
    console.print(f"\nLoss: {first:.4f} -> {last:.4f} (unwatched: {unwatched.losses[-1]:.4f})")
    console.print(f"Slices: {' -> '.join(map(str, watched.sizes))}")
    passed = last < first and all(loss <= first for loss in watched.losses)
    return passed, f"The run has {'' if passed else 'NOT '}recovered: {'no' if passed else 'a'} bad step was kept."


def _train(policy: Policy, directory: Path, run_dir: Path | None, steps: int, faults: str) -> _TrainingResult:
    """Runs `script.py` under a supervisor, and reads the results that it leaves in `directory`."""
    directory.mkdir()
    command = (str(Path(__file__).with_name("script.py")), str(directory), str(steps), faults)
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(directory.parent / "cache"),  # shared by the two runs
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    job = JobSpec(command, run_dir or directory / "run", SLICES, 1, DEVICES_PER_SLICE, os.environ | environment)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):  # the workers' output is kept in logs/
        supervise(job, policy, LocalCluster(job, policy))
    logged = [json.loads((directory / f"step-{step}.json").read_text()) for step in range(steps)]
    sizes = [size for size, _ in itertools.groupby(values["slices"] for values in logged)]
    return _TrainingResult([values["loss"] for values in logged], sizes, (directory / "digest").read_bytes())


@contextlib.contextmanager
def _logs_to_console(console: Console, level: int = logging.INFO) -> Iterator[None]:
    logger = logging.getLogger("elastic_fsm")
    logger.setLevel(level)
    logger.addHandler(handler := _ConsoleHandler(console))
    try:
        yield
    finally:
        logger.removeHandler(handler)
