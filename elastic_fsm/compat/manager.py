"""A drop-in for `pathwaysutils.elastic.manager`: retries a training function after slices are lost."""

import functools
import inspect
import logging
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import Any, TypeAlias, TypeVar, cast

import jax

from elastic_fsm.api import local_folder
from elastic_fsm.compat import elastic
from elastic_fsm.compat.call import AttemptCallbacks, FunctionCall, ScaleUpSignalError
from elastic_fsm.compat.monitor import InactiveSliceMonitor
from elastic_fsm.compat.supervised_call import SupervisedCall, attempt_devices
from elastic_fsm.compat.tables import as_pathways_error, may_be_a_loss, retry_table
from elastic_fsm.lint.linter import require_sound
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.policy.model import Cleanup, Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.supervisor_client import SupervisorClient
from elastic_fsm.training.cleanup import clean_up
from elastic_fsm.training.job import require_count
from elastic_fsm.training.probe import DeviceProbe, UserProbe, known_slices
from elastic_fsm.training.topology import group_devices

__all__ = ["ElasticRetryLimit", "ElasticRuntimeError", "Manager", "RetryPolicy", "ScaleUpSignalError"]

RetryPolicy: TypeAlias = Callable[[int, Exception], bool]

_F = TypeVar("_F", bound=Callable[..., Any])
_Callback: TypeAlias = Callable[..., Any] | None

_LAZY_FUNCTION_TESTS = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_slices_lock = threading.RLock()  # a manager's sets of slices are also written by its monitor thread
_logger = logging.getLogger("elastic_fsm")


class ElasticRetryLimit:
    """A `retry_policy` that allows this many attempts in all."""

    def __init__(self, max_attempts: int):
        if max_attempts <= 0:
            raise ValueError("max_attempts must be positive.")
        self.max_attempts = max_attempts

    def __call__(self, attempt: int, error: Exception) -> bool:
        return attempt < self.max_attempts


class Manager:
    """Calls a function again after a slice is lost, or to grow. The function has its own loop and checkpoints.

    Under `elastic-fsm run`, the supervisor's policy and slices hold, and each retry runs the script again.

    Args:
        devices: By default, all of JAX's.
        slices: Splits the devices evenly into this many slices, for a laptop. By default, `slice_index` groups them.
        probe: Returns the ids of the healthy slices. By default, each slice must run a tiny computation.
        deep_clean: After each failed attempt, clear JAX's caches and delete every live array.
    """

    def __init__(
        self,
        devices: Sequence[Any] | None = None,
        *,
        slices: int | None = None,
        probe: Callable[[], Iterable[int]] | None = None,
        deep_clean: bool = False,
    ) -> None:
        found = list(jax.devices() if devices is None else devices)
        self._supervisor = supervisor = SupervisorClient.current
        self.slice_to_devices = attempt_devices(supervisor, found) if supervisor else group_devices(found, slices)
        self.all_slice_indices = frozenset(self.slice_to_devices)
        self.available_inactive_slices = frozenset[int]()
        self._user_probe = probe
        self._deep_clean = deep_clean
        self._monitor: InactiveSliceMonitor | None = None
        self._calls: list[FunctionCall] = []  # the decorated calls that are running; they may be nested
        self.active_slice_indices = self._healthy_among(self.all_slice_indices)

    @property
    def active_slice_indices(self) -> frozenset[int]:
        return self._active

    @active_slice_indices.setter
    def active_slice_indices(self, value: Set[int]) -> None:
        with _slices_lock:
            self._active = frozenset(value)
            self.inactive_slice_indices = self.all_slice_indices - self._active
            self.available_inactive_slices = frozenset(self.available_inactive_slices) - self._active

    @functools.cached_property
    def total_slice_count(self) -> int:
        return len(self.slice_to_devices)

    @property
    def active_slice_count(self) -> int:
        return len(self.active_slice_indices)

    @property
    def active_devices(self) -> list[Any]:
        return [device for index in sorted(self.active_slice_indices) for device in self.slice_to_devices[index]]

    @property
    def default_device(self) -> Any:
        if not self.active_slice_indices:
            raise ValueError("No active slices")
        if self._supervisor:  # a process can use no other's device by itself
            return jax.local_devices()[0]
        return self.slice_to_devices[min(self.active_slice_indices)][0]

    def scale_by_active_slices(self, x: int | float) -> int | float:
        """Returns `x * active / total` slices. An int stays an int, and raises `ValueError` if it does not divide."""
        active = self.active_slice_count
        total = self.total_slice_count
        if isinstance(x, float):
            return x * active / total
        if not isinstance(x, int):
            raise ValueError(f"Unsupported type: {type(x)}; pass an int or a float")
        if x * active % total:
            raise ValueError(f"Cannot scale {x} by {active} of {total} slices: that leaves a remainder")
        return x * active // total

    def start_monitoring(self, poll_interval: float | int = 10) -> None:
        """Keeps `available_inactive_slices` up to date, until `close`."""
        self._monitor = self._monitor or InactiveSliceMonitor(self._check_inactive_slices, poll_interval)

    def close(self) -> None:
        """Stops the monitoring of inactive slices."""
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.close()

    def elastic_retry(
        self,
        max_retries: int | None = None,
        minimum_slice_count: int | None = None,
        poll_interval: float | int = 10,
        timeout: float | None = None,
        pre_callback: _Callback = None,
        on_elastic_event_callback: _Callback = None,
        retry_policy: RetryPolicy | None = None,
    ) -> Callable[[_F], _F]:
        """Each attempt waits for slices, calls `pre_callback`, and runs the function under `jax.default_device`.

        Args:
            max_retries: Attempts in all, so 1 means no retry.
            minimum_slice_count: How many healthy slices an attempt needs. By default, all.
            poll_interval: Seconds between two probes.
            timeout: Seconds that each wait may take before `TimeoutError`.
            pre_callback: Called before each attempt.
            on_elastic_event_callback: Called after a loss or a `ScaleUpSignalError`, before the retry is decided.
            retry_policy: Given the attempt, from 1, and its error, says whether to retry. In place of `max_retries`.
        """
        if max_retries is not None and retry_policy is not None:
            raise ValueError("Cannot specify both max_retries and retry_policy.")
        if max_retries is not None and max_retries <= 0:
            raise ValueError("max_retries must be positive.")
        total = self.total_slice_count
        attempts = max_retries if retry_policy is None else NEVER
        min_slices = total if minimum_slice_count is None else minimum_slice_count

        def begin(slices: tuple[int, ...]) -> None:
            self._begin_attempt(slices)
            if pre_callback is not None:
                pre_callback()

        def probe(busy: Collection[int]) -> frozenset[int]:
            # During an attempt its slices count as healthy, and the monitor thread checks the others.
            return frozenset(busy) or self._healthy_among(self.all_slice_indices)

        def retry(run: Callable[[], Any]) -> Any:
            if self._supervisor:
                return SupervisedCall.run(self._supervisor, run, pre_callback)
            policy = retry_table(min_slices, total, poll_interval, timeout, attempts)

            def after_event(attempt: int, error: Exception) -> bool:
                self._clean_up(policy, error)
                _call_despite_losses(on_elastic_event_callback)
                return retry_policy is None or bool(retry_policy(attempt, error))

            self.start_monitoring(poll_interval)
            try:
                call = FunctionCall(policy, total, AttemptCallbacks(probe, begin, run, after_event, may_be_a_loss))
                return self._track_call(call, lambda: call.run(as_pathways_error))
            finally:
                self.close()

        return self._decorator(retry)

    def pause_resume(
        self,
        max_retries: int,
        poll_interval: float | int = 10,
        timeout: float | None = None,
        pre_callback: _Callback = None,
        on_elastic_event_callback: _Callback = None,
    ) -> Callable[[_F], _F]:
        """Deprecated: `elastic_retry` that waits for all slices."""
        warnings.warn("`pause_resume` is deprecated; use `elastic_retry`", DeprecationWarning, stacklevel=2)
        return self.elastic_retry(max_retries, None, poll_interval, timeout, pre_callback, on_elastic_event_callback)

    def replica_resize(
        self,
        max_resizes: int,
        poll_interval: float = 10,
        pre_callback: _Callback = None,
        on_elastic_event_callback: _Callback = None,
    ) -> Callable[[_F], _F]:
        """Deprecated: `elastic_retry` that goes on with as few as one slice."""
        warnings.warn("`replica_resize` is deprecated; use `elastic_retry`", DeprecationWarning, stacklevel=2)
        return self.elastic_retry(max_resizes, 1, poll_interval, None, pre_callback, on_elastic_event_callback)

    def with_policy(self, policy: PolicySource, run_dir: str | os.PathLike[str] | None = None) -> Callable[[_F], _F]:
        """A decorator that recovers as the policy says, and raises what `run_with_policy` would when the run fails.

        With `run_dir`, it keeps a journal there.
        """
        if callable(policy):
            raise TypeError('name a policy, as in @manager.with_policy("pause_resume")')
        loaded = self._supervisor.policy if self._supervisor else require_sound(load_policy(policy))
        run_path = None if run_dir is None else local_folder(run_dir)
        loaded.sizes(self.total_slice_count)  # raises now if the policy allows no size for this many slices

        seconds = loaded.slices.probe_timeout
        slices = self.slice_to_devices
        probe = UserProbe(self._user_probe, slices, seconds) if self._user_probe else DeviceProbe(slices, seconds)

        def after_event(attempt: int, error: BaseException | None) -> bool:
            self._clean_up(loaded, error)
            return True

        def retry(run: Callable[[], Any]) -> Any:
            if self._supervisor:
                return SupervisedCall.run(self._supervisor, run)
            call = FunctionCall(
                loaded, self.total_slice_count, AttemptCallbacks(probe, self._begin_attempt, run, after_event)
            )
            return self._track_call(call, lambda: call.run_in(run_path))

        def decorate(function: _F) -> _F:
            if any(is_lazy(function) for is_lazy in _LAZY_FUNCTION_TESTS):
                raise TypeError(
                    "with_policy cannot protect a generator or coroutine: it is lazy, so it returns at once"
                )
            return self._decorator(retry)(function)

        return decorate

    def report_progress(self, step: int) -> None:
        """Reports that your checkpoint of `step` steps is complete. A new highest step resets the count of retries."""
        require_count("step", step, minimum=0)
        for call in self._running_calls():
            call.report_progress(int(step))

    def should_stop(self) -> bool:
        """Whether to save and return now, because of a preemption notice or in order to grow.

        Once this has returned True, returning from the function means "stopped", not "finished".
        """
        return any([call.should_stop() for call in self._running_calls()])  # noqa: C419 (each must record the question)

    def _running_calls(self) -> Sequence[FunctionCall | SupervisedCall]:
        return [SupervisedCall.current] if SupervisedCall.current else self._calls.copy()

    def _decorator(self, retry: Callable[[Callable[[], Any]], Any]) -> Callable[[_F], _F]:
        """A decorator that hands `retry` one attempt of the function, to call as often as it needs."""

        def decorate(function: _F) -> _F:
            @functools.wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                def run() -> Any:
                    with jax.default_device(self.default_device):
                        return function(*args, **kwargs)

                return retry(run)

            return cast(_F, wrapper)

        return decorate

    def _track_call(self, call: FunctionCall, run: Callable[[], Any]) -> Any:
        """Calls `run`, and meanwhile routes `report_progress` and `should_stop` to `call`."""
        self._calls.append(call)
        try:
            return run()
        finally:
            self._calls.remove(call)

    def _begin_attempt(self, slices: tuple[int, ...]) -> None:
        with _slices_lock:
            self.active_slice_indices = frozenset(slices)
            self.available_inactive_slices = frozenset()

    def _clean_up(self, policy: Policy, error: BaseException | None) -> None:
        clean_up(Cleanup(clear_caches=True, delete_live_arrays=True) if self._deep_clean else policy.cleanup, error)
        self.available_inactive_slices = frozenset()

    def _healthy_among(self, candidates: frozenset[int]) -> frozenset[int]:
        if not candidates:
            return candidates
        if self._supervisor:
            return candidates.intersection(self._supervisor.attempt.slices)
        if self._user_probe:
            return known_slices(self._user_probe(), self.all_slice_indices) & candidates
        return frozenset(elastic.get_active_slice_indices({i: self.slice_to_devices[i] for i in sorted(candidates)}))

    def _check_inactive_slices(self) -> None:
        found = self._healthy_among(self.inactive_slice_indices)
        with _slices_lock:  # an attempt may have taken them meanwhile
            self.available_inactive_slices = found - self._active


def _call_despite_losses(callback: _Callback) -> None:
    """Calls the event callback. If it touches the slice that was just lost, that error is not a second loss."""
    try:
        if callback is not None:
            callback()
    except Exception as error:
        if not elastic.is_error_due_to_slice_down(error, log_traceback=False):
            raise
        _logger.warning("on_elastic_event_callback failed on the lost slice (%s); recovery goes on", summarize(error))
