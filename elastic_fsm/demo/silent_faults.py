"""The demo's step, with faults after which the job keeps stepping: a NaN, a bad batch, a corrupt slice, a slow one."""

import os
import time

import jax.numpy as jnp

from elastic_fsm.demo import constants, model
from elastic_fsm.training.job import Context

_DIVERGING_RATE = 1e4
_SLOW_SECONDS = 0.4


def step_fn(state: model.State, ctx: Context, slows_down: bool) -> model.State:
    rate = _DIVERGING_RATE if ctx.data_step == constants.BAD_BATCH_AT else 1.0
    is_corrupt = constants.CORRUPT_SLICE in ctx.slices and ctx.step >= constants.CORRUPT_FROM
    if is_corrupt or (ctx.attempt, ctx.step) == (1, constants.PASSING_NAN_AT):
        rate = jnp.nan
    if slows_down and ctx.step >= constants.SLOW_FROM and os.environ["ELASTIC_FSM_SLICE"] == str(constants.SLOW_SLICE):
        time.sleep(_SLOW_SECONDS)
    return model.step_fn(state, ctx, rate)
