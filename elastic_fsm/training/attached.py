"""What `elastic_fsm.attach` yields: the calls by which a loop that the user owns takes part in a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.training.job import Context

if TYPE_CHECKING:
    from elastic_fsm.training.attached_worker import AttachedWorker

_State = TypeVar("_State")


class _RunClosed(BaseException):
    """Takes the user's code out of the `with` block. It is no `Exception`, so an `except Exception` lets it pass."""


class AttachedJob:
    """Call `restore` once, and then `advance` after each step.

    After `restore` it also has `allow`, `checkpoint`, `reject`, `scale`, `data`, `attempt`, `slices`, `total_slices`,
    `devices` and `run_dir`, which are those of `Context`.
    """

    def __init__(self, worker: AttachedWorker) -> None:
        self._worker = worker
        self._ctx: Context | None = None
        self._exit: SystemExit | None = None  # a `sys.exit(0)` in the block, held back until the run is complete

    def restore(self, state: _State, *, data: Any = None) -> _State:
        """Returns the newest saved state, placed like `state`. If nothing is saved, returns `state` itself.

        Args:
            state: A fresh state, or its shapes and shardings as `jax.ShapeDtypeStruct`s.
            data: An iterator with `get_state` and `set_state`. It is set to the position that was saved.
        """
        if self._ctx:
            raise ElasticRuntimeError("call job.restore only once, before the loop")
        self._worker.begin(state, data)
        self._follow_worker()
        restored: _State | None = self._worker.attempt.state
        return state if restored is None else restored

    @property
    def step(self) -> int:
        """The number of steps completed."""
        return self._context.step

    @property
    def data_step(self) -> int:
        """`step`, plus the steps' worth of data skipped so far. Choose a batch by this."""
        return self._context.data_step

    def advance(self, state: Any, /, **values: Any) -> None:
        """Counts a step that has returned `state`, logs `values` as `ctx.log` does, and saves if that is due.

        If the run must leave, this raises, and the `with` block ends as `run_with_policy` would.
        """
        ctx = self._context
        if self._worker.is_closed:
            raise _RunClosed("the run has ended, so job.advance cannot count another step")
        if state is None:
            raise TypeError("job.advance needs the state that the step has returned, and not None")
        if values:
            ctx.log(**values)
        self._worker.after_step(state)
        self._follow_worker()

    def __getattr__(self, name: str) -> Any:
        if name not in _FROM_CONTEXT:
            raise AttributeError(f"an attached job has no attribute {name!r}")
        return getattr(self._context, name)

    @property
    def _context(self) -> Context:
        if self._ctx is None:
            raise ElasticRuntimeError("call job.restore(state) first")
        return self._ctx

    def _follow_worker(self) -> None:
        """After a pause, the worker is in a new attempt."""
        if self._worker.is_closed:
            raise _RunClosed
        self._ctx = self._worker.attempt.ctx


_FROM_CONTEXT = {
    "allow",
    "checkpoint",
    "reject",
    "scale",
    "data",
    "attempt",
    "slices",
    "total_slices",
    "devices",
    "run_dir",
}


@contextlib.contextmanager
def attached(worker: AttachedWorker) -> Iterator[AttachedJob]:
    """Returns once the run has closed, however the block was left. The caller then raises the run's ending."""
    job = AttachedJob(worker)
    try:
        try:
            yield job
        except SystemExit as error:
            if error.code or job._ctx is None:
                raise
            job._exit = error
        if job._ctx is None:
            raise ElasticRuntimeError("the block of `attach` has ended without calling job.restore")
        worker.finish()
    except _RunClosed:
        pass
    except BaseException as error:
        if not worker.is_closed:
            worker.fail(error)
    finally:
        worker.leave()
