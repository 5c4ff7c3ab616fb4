"""How much memory this host can still give to snapshots."""

import contextlib
from pathlib import Path


def free_memory(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The available bytes, within the limits of this process's cgroup and those above it. None except on Linux."""
    try:
        free = _fields(proc / "meminfo")["MemAvailable:"] * 1024
        own = Path((proc / "self/cgroup").read_text().rpartition("::/")[2].strip())
    except (OSError, KeyError):
        return None
    for group in (cgroups / path for path in (own, *own.parents)):
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            used = _fields(group / "memory.stat")
            free = min(free, int((group / "memory.max").read_text()) - used["anon"] - used["shmem"])
    return free


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
