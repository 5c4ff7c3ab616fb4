"""Runs the user's script in a process that has imported JAX already, as if Python had been started on it."""

import contextlib
import os
import runpy
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.agent import preload

NO_LIMIT = 2**31 // 1000
"""Seconds, for JAX's own timeouts. The policy's timeouts decide instead."""


@contextlib.contextmanager
def without_proxy() -> Iterator[None]:
    """Hides the proxy variables for a while. gRPC would ask the proxy even for JAX's own coordinator."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.lower().endswith("_proxy")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def new_main(attempt: int, rank: int, slice_index: int) -> types.ModuleType:
    """An empty `__main__` for the script, and the variables that tell it where it runs."""
    os.environ.update(ELASTIC_FSM_ATTEMPT=str(attempt), ELASTIC_FSM_RANK=str(rank), ELASTIC_FSM_SLICE=str(slice_index))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    return module


def execute(module: types.ModuleType, script: str, *arguments: str) -> None:
    """`module` is from `new_main`. If `script` is `-m`, the first argument names the module to run."""
    preload.apply_environment_at_first_import()
    if script == "-m":
        sys.argv = [script, *arguments[1:]]
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(arguments[0])  # type: ignore[attr-defined]  # what `python -m` itself calls
        return
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    module.__file__ = str(Path(script).absolute())
    exec(compile(Path(script).read_bytes(), module.__file__, "exec"), vars(module))
