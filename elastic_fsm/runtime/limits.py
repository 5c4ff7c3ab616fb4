"""Raises this process's resource limits."""

import contextlib
import resource


def allow_many_open_files() -> None:
    """Each worker and each host costs a few, and a shell's usual limit is 1,024. Child processes inherit this."""
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
