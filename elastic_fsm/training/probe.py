"""Health probes, which find out which slices are healthy. No probe waits past its timeout."""

import functools
import logging
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elastic_fsm.runtime.background import in_background

MAX_STUCK_PROBES = 4

logger = logging.getLogger("elastic_fsm")

_increment = jax.jit(lambda values: values + 1)
_unanswered: weakref.WeakValueDictionary[tuple[int, ...], Future[Any]] = weakref.WeakValueDictionary()


class DeviceProbe:
    """The default probe. It runs a tiny computation on every idle slice, all at the same time."""

    def __init__(self, slices: Mapping[int, Sequence[Any]], timeout: float) -> None:
        self._slices = slices
        self._timeout = timeout

    def __call__(self, busy: Collection[int]) -> frozenset[int]:
        """Returns the healthy slices.

        Busy slices count as healthy without a check. It would queue behind their step, and the watchdog covers them.
        """
        checks = {index: begin_check(devices) for index, devices in self._slices.items() if index not in busy}
        return frozenset(busy) | passed(checks, self._timeout)


def begin_check(devices: Sequence[Any]) -> Future[Any]:
    """Starts a check of these devices on a background thread.

    If their last check has not returned, that one is returned instead, so that hung devices hold one thread at most.
    """
    key = tuple(map(id, devices))
    if (check := _unanswered.get(key)) is None or check.done():
        check = _unanswered[key] = in_background(functools.partial(_check, list(devices)))
    return check


def passed(checks: Mapping[int, Future[Any]], timeout: float) -> frozenset[int]:
    """Waits up to `timeout` seconds, and returns the slices whose checks have succeeded."""
    done, _ = wait(checks.values(), timeout)
    for index, check in checks.items():
        if check not in done or check.exception():
            logger.debug("slice %d failed its probe: %s", index, check.exception() if check in done else "timeout")
    return frozenset(index for index, check in checks.items() if check in done and not check.exception())


def _check(devices: list[Any]) -> None:
    sharding = NamedSharding(Mesh(np.array(devices), ("device",)), PartitionSpec("device"))
    values = np.arange(len(devices), dtype=np.int32)
    # Wait explicitly: this is the call in which pathwaysutils' DeviceLossSimulator raises for a lost device.
    result = jax.block_until_ready(_increment(jax.device_put(values, sharding)))
    if not np.array_equal(result, values + 1):
        raise ArithmeticError("the slice computed a wrong sum")


class UserProbe:
    """Calls the user's `probe=` function with a timeout. Raises what that function raises, or `TimeoutError`."""

    def __init__(self, probe: Callable[[], Iterable[int]], known: Collection[int], timeout: float) -> None:
        self._probe = probe
        self._known = frozenset(known)
        self._timeout = timeout
        self._calls: list[Future[Any]] = []

    def __call__(self, busy: Collection[int]) -> frozenset[int]:
        self._calls = [call for call in self._calls if not call.done()]
        if len(self._calls) >= MAX_STUCK_PROBES:
            raise TimeoutError(f"{len(self._calls)} earlier calls of the probe have not returned")
        started = time.monotonic()
        call = in_background(self._ask)
        self._calls.append(call)
        if not wait([call], self._timeout).done:
            raise TimeoutError(f"the probe gave no answer in {time.monotonic() - started:.3g}s")
        healthy: frozenset[int] = call.result()
        return healthy

    def _ask(self) -> frozenset[int]:
        return known_slices(self._probe(), self._known)


def known_slices(answer: Any, known: frozenset[int]) -> frozenset[int]:
    """Returns the answer of the user's probe as a set. Raises `ValueError` unless it lists ids from `known`."""
    if isinstance(answer, Mapping) or not isinstance(answer, Iterable):
        raise ValueError(f"the probe returned {answer!r}; it must return only the healthy slices' ids, in a list")
    answer = list(answer)
    if not known.issuperset(answer) or any(isinstance(index, bool | np.bool_) for index in answer):
        raise ValueError(f"the probe returned {answer}; it must return slice ids from {sorted(known)}")
    return frozenset(map(int, answer))
