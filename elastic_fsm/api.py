"""The public functions. JAX is imported only when a run starts."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from elastic_fsm.lint.linter import require_sound
from elastic_fsm.machine import classification
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime.hooks import Hook, Hooks
from elastic_fsm.runtime.listeners import Listener, ListenerDispatcher
from elastic_fsm.runtime.supervisor_client import SupervisorClient
from elastic_fsm.training.attached import AttachedJob, attached
from elastic_fsm.training.job import Context, Result, TrainingJob, require_count

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from elastic_fsm.training.training_commands import Worker

# Storage clients read the excluded characters as patterns or queries, and would then act on other objects.
_BUCKET_URL = re.compile(r"gs://[a-z0-9][a-z0-9._-]+(/(?!\.\.?(/|$))[^/*?\[\]#;\s]+)*")


@dataclass(frozen=True)
class Overrides:
    """An exported job file's settings, which replace the arguments that the script gives to `run_with_policy`."""

    current: ClassVar[Overrides | None] = None

    policy: Policy
    run_dir: Path
    checkpoint_dir: str | None
    slices: int
    listener: Listener


def run_with_policy(
    step_fn: Callable[[Any, Context], Any],
    policy: PolicySource,
    *,
    init_fn: Callable[[Context], Any] | None = None,
    num_steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    data: Callable[[Context], Any] | None = None,
    slices: int | None = None,
    probe: Callable[[], Iterable[int]] | None = None,
    mesh: Callable[[Any], Mesh] | None = None,
    shardings: Callable[[Mesh, Any], Any] | None = None,
    on_attempt: Callable[[Context], object] | None = None,
    listeners: Iterable[Listener] = (),
    metrics: int | str | None = None,
    allow_new_leaves: bool = False,
    on_event: Hook | Iterable[Hook] = (),
    notify: str | Iterable[str] = (),
) -> Result:
    """Calls `state = step_fn(state, ctx)` until the work is complete, recovering as the policy says.

    Under `elastic-fsm run`, the supervisor's policy, directories, slices and metrics take the place of these.
    In an exported job, so do the job file's policy, directories and slices.

    Args:
        step_fn: One step. It may donate `state`.
        policy: A path, the name of a bundled policy, or a `Policy`.
        init_fn: Gives a fresh state on `ctx.mesh`. Its values are used only if there is nothing to restore.
        num_steps: The total, over all restarts. Without it, the run goes on until `ctx.finish()`.
        run_dir: Holds the journal and the checkpoints. Calling again with the same directory continues the run.
        checkpoint_dir: A directory or a `gs://` URL to hold the checkpoints instead. Needs `run_dir`.
        data: Gives an iterator with `get_state` and `set_state`, offered as `ctx.data`, for each attempt.
        slices: Splits the devices evenly into this many slices. By default they go by their slice index.
        probe: Gives the ids of the healthy slices. By default, each is given a tiny computation.
        mesh: Builds the mesh from an array of devices with a row for each active slice.
        shardings: Given a mesh and the state's shapes, says where restored leaves go.
        on_attempt: Runs before each attempt's first step; rebuild here whatever holds devices.
        listeners: Receive logged values, commits, rollbacks and transitions.
        metrics: Serves Prometheus metrics on this port of loopback, or on "HOST:PORT". Needs `run_dir`.
        allow_new_leaves: Leaves that `init_fn` gives and the saved state lacks keep their values from `init_fn`.
        on_event: Functions, or shell commands, that are told of each incident and of the ending.
        notify: Apprise URLs, to which the same is sent.

    Raises:
        PolicyError: The policy cannot be used. No step has run.
        ElasticRuntimeError: Retries or a timeout are used up, or saved progress cannot be restored.
        Preempted: A signal told the run to stop. Call again to continue it.
        Exception: Your own bug, or running out of memory, is raised unchanged.
    """
    job = TrainingJob(
        step_fn=step_fn,
        init_fn=init_fn,
        num_steps=num_steps,
        data=data,
        probe=probe,
        mesh=mesh,
        shardings=shardings,
        on_attempt=on_attempt,
        allow_new_leaves=allow_new_leaves,
    )
    with contextlib.ExitStack() as stack:
        worker, finish = _start(
            stack, job, policy, run_dir, checkpoint_dir, slices, listeners, metrics, on_event, notify
        )
        result = worker.serve()
        finish()
        return result


@contextlib.contextmanager
def attach(
    policy: PolicySource,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    listeners: Iterable[Listener] = (),
    metrics: int | str | None = None,
    allow_new_leaves: bool = False,
    on_event: Hook | Iterable[Hook] = (),
    notify: str | Iterable[str] = (),
) -> Iterator[AttachedJob]:
    """Gives a training loop that you own what `run_with_policy` has. The arguments and the errors are the same.

        with elastic_fsm.attach("pause_resume", run_dir="runs/a") as job:
            state = job.restore(fresh_state)
            while job.step < 1000:
                state, loss = train(state, batch(job.data_step))
                job.advance(state, loss=loss)

    Leaving the block normally completes the run. Under `elastic-fsm run`, each recovery runs the script again.
    Alone, a fault that calls for one exits with `exit_codes.restart`, and the next launch goes on.
    """
    from elastic_fsm.training.attached_worker import AttachedWorker

    job = TrainingJob(step_fn=lambda state, ctx: state, allow_new_leaves=allow_new_leaves, is_attached=True)
    with contextlib.ExitStack() as stack:
        worker, finish = _start(stack, job, policy, run_dir, checkpoint_dir, None, listeners, metrics, on_event, notify)
        assert isinstance(worker, AttachedWorker)
        with attached(worker) as attached_job:
            yield attached_job
        finish()
        if attached_job._exit:
            raise attached_job._exit


def _start(
    stack: contextlib.ExitStack,
    job: TrainingJob,
    policy: PolicySource,
    run_dir: str | os.PathLike[str] | None,
    checkpoint_dir: str | os.PathLike[str] | None,
    slices: int | None,
    listeners: Iterable[Listener],
    metrics: int | str | None,
    on_event: Hook | Iterable[Hook],
    notify: str | Iterable[str],
) -> tuple[Worker, Callable[[], None]]:
    """Starts the run in whichever way this process was launched. The function raises its ending, once it has closed."""
    if SupervisorClient.current:
        from elastic_fsm.training.supervised import SupervisedRun

        if checkpoint_dir is not None and SupervisorClient.current.rank == 0:
            logging.getLogger("elastic_fsm").warning("ignoring the script's checkpoint_dir; use --checkpoint-dir")
        if (on_event or notify) and SupervisorClient.current.rank == 0:
            logging.getLogger("elastic_fsm").warning("ignoring the script's hooks; use --on-event and --notify")
        supervised = SupervisedRun(job, ListenerDispatcher(listeners), SupervisorClient.current)
        return supervised.start(stack), supervised.finish
    directory: Path | None
    if given := Overrides.current:
        loaded = given.policy
        directory = given.run_dir
        slices = given.slices
        checkpoint_dir = given.checkpoint_dir or checkpoint_dir
        listeners = [given.listener, *(listeners if isinstance(listeners, Iterable) else [listeners])]
    else:
        loaded = require_sound(load_policy(policy))
        directory = None if run_dir is None else local_folder(run_dir)
    if checkpoint_dir is not None and directory is None:
        raise ValueError("checkpoint_dir needs run_dir, which holds the journal")
    location = None if checkpoint_dir is None else checkpoint_location(checkpoint_dir)
    import jax

    from elastic_fsm.report.metrics import serve_metrics
    from elastic_fsm.training.external_launcher import LaunchedRun
    from elastic_fsm.training.single_process import SingleProcessRun

    run_class = SingleProcessRun if jax.process_count() == 1 else LaunchedRun
    stack.enter_context(serve_metrics(directory, metrics if jax.process_index() == 0 else None))
    run = run_class(job, loaded, slices, ListenerDispatcher(listeners))
    run.waits_for_lock = given is not None
    run.hooks = Hooks.of(on_event, notify)
    return run.start(stack, directory, location), run.finish


def jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, with the same arguments. Under a supervisor, the compiled program outlives the worker.

    After a recovery, the steps then run it at once, while `fun` is traced again behind them. If it has changed, the
    run goes back and compiles it, so nothing that the old program computed is ever logged or saved.
    """
    import jax

    if fun is None:
        return functools.partial(jit, **options)
    if SupervisorClient.current is None:
        return jax.jit(fun, **options)
    from elastic_fsm.training.programs.function import KeptFunction

    return KeptFunction(fun, options)


def load_checkpoint(path: str | os.PathLike[str], step: int | None = None, like: Any = None) -> Any:
    """Returns the state in a checkpoint. It takes no lock and changes nothing, so the run may be live.

    Args:
        path: A run directory, a `checkpoint_dir`, or one checkpoint's own directory.
        step: Which checkpoint; by default, the newest.
        like: A state, or its shapes and shardings, or a part of either. The result has its classes and placement, and
            nothing else is read. Without it, the result is plain containers of NumPy arrays.

    Raises:
        ElasticRuntimeError: There is no such checkpoint, it is damaged, or it does not fit `like`.
    """
    from elastic_fsm.checkpoint import loading

    if step is not None:
        require_count("step", step, minimum=0)
    return loading.load(checkpoint_location(path), step, like)


def classify(error: BaseException, policy: PolicySource | None = None) -> classification.Classification:
    """Returns what kind of failure `error` is, and which rule says so. The policy's own rules are tried first."""
    return classification.classify(error, () if policy is None else load_policy(policy).errors)


def local_folder(run_dir: str | os.PathLike[str]) -> Path:
    """Returns the absolute path of a directory. Raises `ValueError` for a URL or an empty name."""
    if not os.fspath(run_dir) or "://" in os.fspath(run_dir):
        raise ValueError(f"run_dir must be a directory on a mounted file system, not {os.fspath(run_dir)!r}")
    return Path(run_dir).expanduser().resolve()


def checkpoint_location(text: str | os.PathLike[str]) -> str:
    """Checks a `checkpoint_dir`, and returns it as an absolute path or as a URL with no final slash.

    Raises `ValueError` if it is malformed. No server is contacted.
    """
    location = os.fspath(text)
    if location and "://" not in location and not location.startswith("gs:"):  # pathlib makes "gs:/" of "gs://"
        return str(local_folder(location))
    url = bucket_url(location)
    if importlib.util.find_spec("gcsfs") is None:
        raise ValueError(f"checkpoints in {url} need gcsfs; install this package's `gcs` extra")
    return url


def bucket_url(text: str) -> str:
    """Returns a `gs://` URL without its final slash. Raises `ValueError` if it is malformed."""
    if not _BUCKET_URL.fullmatch(url := text.rstrip("/")):
        raise ValueError(f"write a URL as gs://BUCKET/FOLDER, with no space or any of *?[]#; and not as {text!r}")
    return url
