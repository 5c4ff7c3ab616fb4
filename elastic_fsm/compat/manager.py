"""Stands in for `pathwaysutils.elastic.manager`."""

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
from elastic_fsm.compat.monitor import Monitor
from elastic_fsm.compat.tables import as_pathways_error, may_be_a_loss, retry_table
from elastic_fsm.lint.linter import require_sound
from elastic_fsm.policy.loader import PolicySource, load_policy
from elastic_fsm.policy.model import Cleanup, Policy
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.faults import summarize
from elastic_fsm.training.cleanup import clean_up
from elastic_fsm.training.job import require_count
from elastic_fsm.training.probe import DeviceProbe, UserProbe, known_slices
from elastic_fsm.training.topology import group_devices

__all__ = ["ElasticRetryLimit", "ElasticRuntimeError", "Manager", "RetryPolicy", "ScaleUpSignalError"]

RetryPolicy: TypeAlias = Callable[[int, Exception], bool]

_F = TypeVar("_F", bound=Callable[..., Any])
_Callback: TypeAlias = Callable[..., Any] | None

_LAZY = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_changing = threading.RLock()  # against the monitors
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
    """Runs a function again after each elastic event. The function keeps its own loop and checkpoints.

    Args:
        devices: By default, all of JAX's.
        slices: Splits the devices evenly into this many slices, for a laptop. By default they go by their slice index.
        probe: Gives the ids of the healthy slices. By default, each is given a tiny computation.
        deep_clean: After each event, clear JAX's caches and delete every live array.
    """

    def __init__(
        self,
        devices: Sequence[Any] | None = None,
        *,
        slices: int | None = None,
        probe: Callable[[], Iterable[int]] | None = None,
        deep_clean: bool = False,
    ) -> None:
        self.slice_to_devices = group_devices(list(jax.devices() if devices is None else devices), slices)
        self.all_slice_indices = frozenset(self.slice_to_devices)
        self.available_inactive_slices = frozenset[int]()
        self._own_probe, self._deep_clean = probe, deep_clean
        self._monitor: Monitor | None = None
        self._calls: list[FunctionCall] = []  # under way; they may be nested
        self.active_slice_indices = self._healthy(self.all_slice_indices)

    @property
    def active_slice_indices(self) -> frozenset[int]:
        return self._active

    @active_slice_indices.setter
    def active_slice_indices(self, value: Set[int]) -> None:
        with _changing:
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
        return self.slice_to_devices[min(self.active_slice_indices)][0]

    def scale_by_active_slices(self, x: int | float) -> int | float:
        """`x * active / total`. An int stays an int, and raises if that is inexact."""
        active, total = self.active_slice_count, self.total_slice_count
        if isinstance(x, float):
            return x * active / total
        if not isinstance(x, int):
            raise ValueError(f"Unsupported type: {type(x)}; pass an int or a float")
        if x * active % total:
            raise ValueError(f"Cannot scale {x} by {active} of {total} slices: that leaves a remainder")
        return x * active // total

    def start_monitoring(self, poll_interval: float | int = 10) -> None:
        """Keeps `available_inactive_slices` up to date, until `close`."""
        self._monitor = self._monitor or Monitor(self._look_for_slices, poll_interval)

    def close(self) -> None:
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
            minimum_slice_count: By default, all.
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
        total, attempts = self.total_slice_count, max_retries if retry_policy is None else NEVER
        fewest = total if minimum_slice_count is None else minimum_slice_count

        def begin(slices: tuple[int, ...]) -> None:
            self._begin(slices)
            if pre_callback is not None:
                pre_callback()

        def probe(busy: Collection[int]) -> frozenset[int]:
            return frozenset(busy) or self._healthy(self.all_slice_indices)  # the monitor has the rest meanwhile

        def retry(run: Callable[[], Any]) -> Any:
            policy = retry_table(fewest, total, poll_interval, timeout, attempts)

            def after_event(attempt: int, error: Exception) -> bool:
                self._clean_up(policy, error)
                _call_despite_losses(on_elastic_event_callback)
                return retry_policy is None or bool(retry_policy(attempt, error))

            self.start_monitoring(poll_interval)
            try:
                call = FunctionCall(policy, total, AttemptCallbacks(probe, begin, run, after_event, may_be_a_loss))
                return self._during(call, lambda: call.run(as_pathways_error))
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
        """`elastic_retry` on all slices."""
        warnings.warn("`pause_resume` is deprecated; use `elastic_retry`", DeprecationWarning, stacklevel=2)
        return self.elastic_retry(max_retries, None, poll_interval, timeout, pre_callback, on_elastic_event_callback)

    def replica_resize(
        self,
        max_resizes: int,
        poll_interval: float = 10,
        pre_callback: _Callback = None,
        on_elastic_event_callback: _Callback = None,
    ) -> Callable[[_F], _F]:
        """`elastic_retry` on at least one slice."""
        warnings.warn("`replica_resize` is deprecated; use `elastic_retry`", DeprecationWarning, stacklevel=2)
        return self.elastic_retry(max_resizes, 1, poll_interval, None, pre_callback, on_elastic_event_callback)

    def with_policy(self, policy: PolicySource, run_dir: str | os.PathLike[str] | None = None) -> Callable[[_F], _F]:
        """Recovers as a policy says, and keeps a journal in `run_dir`. Ends as `run_with_policy` does."""
        if callable(policy):
            raise TypeError('name a policy, as in @manager.with_policy("pause_resume")')
        loaded, folder = require_sound(load_policy(policy)), None if run_dir is None else local_folder(run_dir)
        loaded.sizes(self.total_slice_count)

        seconds, slices = loaded.slices.probe_timeout, self.slice_to_devices
        probe = UserProbe(self._own_probe, slices, seconds) if self._own_probe else DeviceProbe(slices, seconds)

        def after_event(attempt: int, error: BaseException | None) -> bool:
            self._clean_up(loaded, error)
            return True

        def retry(run: Callable[[], Any]) -> Any:
            call = FunctionCall(loaded, self.total_slice_count, AttemptCallbacks(probe, self._begin, run, after_event))
            return self._during(call, lambda: call.run_in(folder))

        def decorate(function: _F) -> _F:
            if any(is_lazy(function) for is_lazy in _LAZY):
                raise TypeError("with_policy needs a function that does its work before it returns, not a lazy one")
            return self._decorator(retry)(function)

        return decorate

    def report_progress(self, step: int) -> None:
        """Says that your checkpoint of `step` steps is whole. A step beyond the best so far refills the retries."""
        require_count("step", step, minimum=0)
        for call in self._calls.copy():
            call.report_progress(int(step))

    def should_stop(self) -> bool:
        """Whether to save and return now, for a notice or to grow. After True, a return does not count as the end."""
        return any([call.should_stop() for call in self._calls])  # noqa: C419 (each must know that it was asked)

    def _decorator(self, retry: Callable[[Callable[[], Any]], Any]) -> Callable[[_F], _F]:
        def decorate(function: _F) -> _F:
            @functools.wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                def run() -> Any:
                    with jax.default_device(self.default_device):
                        return function(*args, **kwargs)

                return retry(run)

            return cast(_F, wrapper)

        return decorate

    def _during(self, call: FunctionCall, run: Callable[[], Any]) -> Any:
        self._calls.append(call)
        try:
            return run()
        finally:
            self._calls.remove(call)

    def _begin(self, slices: tuple[int, ...]) -> None:
        with _changing:
            self.active_slice_indices, self.available_inactive_slices = frozenset(slices), frozenset()

    def _clean_up(self, policy: Policy, error: BaseException | None) -> None:
        clean_up(Cleanup(True, True) if self._deep_clean else policy.cleanup, error)
        self.available_inactive_slices = frozenset()

    def _healthy(self, among: frozenset[int]) -> frozenset[int]:
        if not among:
            return among
        if self._own_probe:
            return known_slices(self._own_probe(), self.all_slice_indices) & among
        return frozenset(elastic.get_active_slice_indices({i: self.slice_to_devices[i] for i in sorted(among)}))

    def _look_for_slices(self) -> None:
        found = self._healthy(self.inactive_slice_indices)
        with _changing:  # an attempt may have taken them meanwhile
            self.available_inactive_slices = found - self._active


def _call_despite_losses(callback: _Callback) -> None:
    """The callback may well touch the slice that has just gone. That is the same event, and no new one."""
    try:
        if callback is not None:
            callback()
    except Exception as error:
        if not elastic.is_error_due_to_slice_down(error, log_traceback=False):
            raise
        _logger.warning("on_elastic_event_callback met the lost slice too: %s", summarize(error))
