"""Helpers for the tests that run real training jobs: a small job, a policy with short waits, and a listener."""

import functools
import json
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from elastic_fsm import Listener, load_policy
from elastic_fsm.policy.loader import override

EVERYWHERE = PartitionSpec(("slice", "device"))
NO_WAITS = {
    "slices": {"poll_interval": "10ms"},
    "retries": {"backoff": {"initial": "1ms", "max": "5ms"}},
    "preemption": {"grace": "50ms"},
}


@functools.cache
def _without_waits(name):
    return override(load_policy(name), NO_WAITS, "no_waits.yaml")


def quick(name="pause_resume", **changes):
    """Returns a bundled policy with short polls and backoffs, and with these sections overridden."""
    return override(_without_waits(name), changes, "test.yaml")


def lost_slice():
    """Returns the error that JAX raises when a slice is lost."""
    return jax.errors.JaxRuntimeError("DATA_LOSS: a slice is gone")


def init_fn(ctx):
    weights = np.arange(48, dtype=np.float32)
    return {"weights": jax.device_put(weights, NamedSharding(ctx.mesh, EVERYWHERE)), "key": jax.random.key(0)}


@functools.partial(jax.jit, donate_argnums=0)
def _update(state, step):
    key, noise = jax.random.split(state["key"])
    return {"weights": jnp.sin(state["weights"] + step) + jax.random.uniform(noise, (48,)), "key": key}


def step_fn(state, ctx):
    """Donates its state, and gives another result if any step is skipped, repeated or reordered."""
    return _update(state, ctx.step)


def bits(state):
    """Returns each leaf's raw bytes, for comparing two states exactly."""

    def raw(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return [raw(leaf) for leaf in jax.tree.leaves(state)]


def journal(run_dir):
    """Returns the run's journal lines, without a last line that is still being written."""
    text = (run_dir / "journal.jsonl").read_text()
    return [json.loads(line) for line in text.split("\n")[:-1]]


def delete_at_once(folder):
    """A live run keeps writing its status, which could make a deletion in place fail halfway."""
    shutil.rmtree(folder.rename(folder.with_name("deleted")), ignore_errors=True)


def rows_taken(run_dir):
    """Returns the names of the policy table's rows that the run has taken, in order."""
    return [line["row"] for line in journal(run_dir) if "row" in line]


def wait_until(condition, seconds=120):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.005)
    return result


class Recorder(Listener):
    """A listener that records every call. `logs` has all logged values, and `kept` only those not rolled back."""

    def __init__(self):
        self.kept = []
        self.logs = []
        self.commits = []
        self.rollbacks = []
        self.transitions = []

    def on_log(self, step, attempt, values):
        self.logs.append((step, attempt, values))
        self.kept.append((step, values))

    def on_commit(self, step):
        self.commits.append(step)

    def on_rollback(self, step):
        self.rollbacks.append(step)
        self.kept = [entry for entry in self.kept if entry[0] < step]

    def on_transition(self, transition):
        self.transitions.append(transition)

    @property
    def events(self):
        return [transition.event for transition in self.transitions]
