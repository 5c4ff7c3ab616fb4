"""Runs the user's script in a process that has imported JAX already, as if Python had been started on it."""

import os
import sys
import types
from pathlib import Path

from elastic_fsm.launch import warmth

NO_LIMIT = 2**31 // 1000
"""Seconds, for JAX's own timeouts: the policy's decide."""


def new_main(attempt: int, rank: int, slice_index: int) -> types.ModuleType:
    os.environ.update(ELASTIC_FSM_ATTEMPT=str(attempt), ELASTIC_FSM_RANK=str(rank), ELASTIC_FSM_SLICE=str(slice_index))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    return module


def execute(module: types.ModuleType, script: str, *arguments: str) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    warmth.apply_environment_at_first_import()
    module.__file__ = str(Path(script).absolute())
    exec(compile(Path(script).read_bytes(), module.__file__, "exec"), vars(module))
