"""Clears what a failed attempt leaves behind in JAX, so that the next attempt can run in the same process."""

import contextlib
import traceback

import jax

from elastic_fsm.policy.model import Cleanup
from elastic_fsm.training import jax_patches


def clean_up(options: Cleanup, error: BaseException | None) -> None:
    """Stops any profiler trace, drops references to old arrays, and clears what the policy's `cleanup` asks for."""
    with contextlib.suppress(Exception):  # it raises if there is no trace, or if the trace's devices are gone
        jax.profiler.stop_trace()
    _release_frames(error)
    jax_patches.forget_effect_tokens()
    if options.clear_caches:
        jax.clear_caches()
    if options.delete_live_arrays:
        for array in jax.live_arrays():
            array.delete()


def _release_frames(error: BaseException | None) -> None:
    """Clears the local variables in the error's traceback, which would keep arrays in device memory.

    The error itself is kept, because it may be reported later as the cause of a failure.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
