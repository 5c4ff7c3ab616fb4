"""Keeps JAX training alive when slices fail, hang or are preempted, as a YAML policy says."""

from typing import TYPE_CHECKING, Any

from elastic_fsm.api import attach, classify, jit, load_checkpoint, run_with_policy
from elastic_fsm.healer.service import start_healer
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.vocabulary import ErrorKind
from elastic_fsm.runtime.errors import ElasticRuntimeError, Preempted
from elastic_fsm.runtime.listeners import Listener
from elastic_fsm.runtime.signals import give_notice
from elastic_fsm.training.job import Context, Result

if TYPE_CHECKING:
    from elastic_fsm.compat.manager import Manager

__all__ = [
    "Context",
    "ElasticRuntimeError",
    "ErrorKind",
    "Listener",
    "Manager",
    "Policy",
    "PolicyError",
    "Preempted",
    "Result",
    "Transition",
    "attach",
    "classify",
    "give_notice",
    "jit",
    "load_checkpoint",
    "load_policy",
    "run_with_policy",
    "start_healer",
]


def __getattr__(name: str) -> Any:
    if name != "Manager":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from elastic_fsm.compat.manager import Manager  # it imports JAX

    return Manager
