"""The compile cache in the run directory, which the workers share."""

import contextlib
import shutil

from elastic_fsm.supervisor.job import JobSpec


def prepare_compile_cache(job: JobSpec, has_accelerators: bool) -> None:
    """Call it before a launch's first attempt. Workers that find no such directory go without a cache."""
    if not has_accelerators:  # in JAX 0.12, CPU ranks can deadlock on entries from two versions of a script
        shutil.rmtree(job.compile_cache, ignore_errors=True)
    with contextlib.suppress(OSError):
        job.compile_cache.mkdir(mode=0o700, exist_ok=True)  # it holds code that the workers run
