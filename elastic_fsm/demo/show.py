"""Runs the demo and tells what happens."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console

from elastic_fsm import testing
from elastic_fsm.api import run_with_policy
from elastic_fsm.demo import model
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.listeners import Listener, Transition

SLICES, DEVICES_PER_SLICE, STEPS = 4, 2, 80

_COLOURS = {"RUNNING": "green", "DRAINING": "yellow", "FAILED": "red"}


class _History(Listener):
    def __init__(self) -> None:
        self.steps: list[Mapping[str, Any]] = []

    def on_log(self, step: int, attempt: int, values: Mapping[str, Any]) -> None:
        self.steps.append(values)

    def on_rollback(self, step: int) -> None:
        del self.steps[step:]

    @property
    def sizes(self) -> list[int]:
        return [size for size, _ in itertools.groupby(values["slices"] for values in self.steps)]


class _Commentary(Listener):
    def __init__(self, console: Console) -> None:
        self._console = console

    def on_transition(self, transition: Transition) -> None:
        line = f"  step {transition.step:>2}  {transition.source} -> {transition.to}: {transition.message}"
        self._console.print(line, style=_COLOURS.get(transition.to, "cyan"))


def run_demo(policy: Policy, run_dir: Path | None) -> bool:
    """Whether the broken run came out as it should."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", SLICES * DEVICES_PER_SLICE)
    logging.getLogger("elastic_fsm").disabled = True  # the commentary tells it instead
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    policy = override(policy, {"snapshot": {"every": "10 steps"}}, origin="the demo")
    job: dict[str, Any] = {"init_fn": model.init_fn, "data": model.Batches, "num_steps": STEPS, "slices": SLICES}

    console.print(
        f"Training a {model.LAYERS}-layer transformer on {len(model.corpus()) // 1000} kB of Python's own sources: "
        f"{STEPS} steps on {SLICES} slices of {DEVICES_PER_SLICE} CPU devices.\nFirst, unbroken, for reference."
    )
    reference, history = _History(), _History()
    unbroken = run_with_policy(model.step_fn, policy, listeners=[reference], **job)

    console.print(
        f"\nNow under {policy.file}, with a snapshot every 10 steps and shorter waits.\n"
        "The faults are injected: a slice loss at step 14, a hang at 43, a preemption notice at 52, SIGTERM at 73.",
        style="bold",
    )
    can_shrink = policy.sizes(SLICES)[0] < SLICES
    faults = (
        testing.Loss(14, slice=2, down_for="15 steps" if can_shrink else "1s"),
        testing.Hang(43),
        testing.Notice(52, slice=1, down_for="8 steps" if can_shrink else "1s"),
        testing.Sigterm(73),
    )
    listeners = [history, _Commentary(console)]
    broken = testing.run_with_faults(model.step_fn, policy, faults, run_dir=run_dir, listeners=listeners, **job)

    first, last = history.steps[0]["loss"], history.steps[-1]["loss"]
    console.print(f"\nLoss: {first:.4f} -> {last:.4f} (unbroken: {reference.steps[-1]['loss']:.4f})")
    if history.sizes == reference.sizes:
        passed = _bits(broken.state) == _bits(unbroken.state)
        verdict = f"Weights, optimizer and PRNG key are {'' if passed else 'NOT '}bit-identical to the unbroken run."
    else:
        passed = last < first
        console.print(f"Slices: {' -> '.join(map(str, history.sizes))}")
        verdict = f"The loss {'fell' if passed else 'did NOT fall'}. Fewer slices sum in another order, so bits differ."
    console.print(verdict, style="bold green" if passed else "bold red")
    return passed


def _bits(state: model.State) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state | {"key": jax.random.key_data(state["key"])})]
