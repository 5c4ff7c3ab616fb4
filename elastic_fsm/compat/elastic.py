"""A drop-in for `pathwaysutils.elastic.elastic`: health checks of slices, and waiting for them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax

from elastic_fsm.compat.call import AttemptCallbacks, FunctionCall
from elastic_fsm.compat.tables import as_pathways_error, may_be_a_loss, retry_table
from elastic_fsm.machine.classification import classify
from elastic_fsm.policy.vocabulary import ErrorKind
from elastic_fsm.training import probe
from elastic_fsm.training.topology import group_devices

__all__ = [
    "DefaultSliceHealthChecker",
    "SliceHealthChecker",
    "get_active_slice_indices",
    "get_slice_to_devices",
    "is_error_due_to_slice_down",
    "wait_for_slices",
]

_PROBE_SECONDS = 30.0

_logger = logging.getLogger("elastic_fsm")


class SliceHealthChecker(ABC):
    """The base of health checks. Starting and waiting are separate, so that all slices are checked at once."""

    def __init__(self, slice_to_devices: Mapping[int, Sequence[Any]]):
        self.slice_to_devices = slice_to_devices

    @abstractmethod
    def dispatch(self) -> None:
        """Starts the checks."""

    @abstractmethod
    def validate(self) -> Set[int]:
        """Waits for the checks, and returns the healthy slices."""


class DefaultSliceHealthChecker(SliceHealthChecker):
    """Runs a tiny computation on each slice. A slice on which it fails, or takes over 30 s, is not healthy."""

    def dispatch(self) -> None:
        self.results = {index: probe.begin_check(devices) for index, devices in self.slice_to_devices.items()}

    def validate(self) -> Set[int]:
        return probe.passed(self.results, _PROBE_SECONDS)


def get_slice_to_devices(devices: Sequence[Any]) -> Mapping[int, Sequence[Any]]:
    """Groups devices by their slice index. Those that have none, as on CPU, are slice 0."""
    return group_devices(list(devices), None)


def get_active_slice_indices(
    slice_to_devices: Mapping[int, Sequence[Any]] | None = None, checker: SliceHealthChecker | None = None
) -> Set[int]:
    """Checks once which slices are healthy."""
    if checker is None:
        checker = DefaultSliceHealthChecker(_given_or_all_slices(slice_to_devices))
    checker.dispatch()
    return checker.validate()


def wait_for_slices(
    slice_count: int | None = None,
    poll_interval: float | int = 10,
    timeout: float | int | None = None,
    slice_to_devices: Mapping[int, Sequence[Any]] | None = None,
    checker: SliceHealthChecker | None = None,
) -> Set[int]:
    """Waits until `slice_count` slices (by default all) are healthy, and returns them. Raises `TimeoutError`."""
    slices = _given_or_all_slices(slice_to_devices)
    total = max(len(slices), len(getattr(checker, "slice_to_devices", ())))
    policy = retry_table(len(slices) if slice_count is None else slice_count, total, poll_interval, timeout)
    found: list[int] = []
    # The wait is a run with nothing to do: its one attempt begins when there are enough slices, and records them.
    callbacks = AttemptCallbacks(
        probe=lambda busy: frozenset(busy or get_active_slice_indices(slices, checker)),
        begin=found.extend,
    )
    FunctionCall(policy, total, callbacks).run(as_pathways_error)
    return frozenset(found)


def is_error_due_to_slice_down(error: Exception, log_traceback: bool = True) -> bool:
    """Whether the error means a lost slice, by `elastic_fsm.classify`, or by its status where that cannot tell."""
    kind = classify(error).kind
    unsure = kind in (ErrorKind.UNKNOWN, ErrorKind.TRANSIENT)
    lost = may_be_a_loss(error) if unsure else kind in (ErrorKind.SLICE_DOWN, ErrorKind.PREEMPTED)
    if log_traceback and not lost:
        _logger.debug("this %s error is not a lost slice", kind, exc_info=error)
    return lost


def _given_or_all_slices(slice_to_devices: Mapping[int, Sequence[Any]] | None) -> Mapping[int, Sequence[Any]]:
    return get_slice_to_devices(jax.devices()) if slice_to_devices is None else slice_to_devices
