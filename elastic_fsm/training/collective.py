"""Exchanges small values between the processes of a job that another launcher started, before its first step."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from elastic_fsm.runtime.error_to_event import summarize
from elastic_fsm.runtime.errors import ElasticRuntimeError


def gather(value: Any) -> list[Any]:
    """Each process's JSON value, in every process."""
    data = json.dumps(value).encode()
    with jax.set_mesh(None):
        longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
        padded = data.ljust(max(1024, 1 << longest.bit_length()))  # few lengths, so few compilations
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def from_leader(work: Callable[[], Any]) -> Any:
    """Process 0 does the work. All get its JSON result, or all raise."""
    if jax.process_index():
        result, failure = gather(None)[0]
        if failure:
            raise ElasticRuntimeError(f"process 0 cannot go on: {failure}")
        return result
    try:
        result = work()
    except ElasticRuntimeError as error:
        gather([None, summarize(error)])
        raise
    return gather([result, None])[0][0]
