"""Lets another thread trace a function as the calling thread would."""

import contextvars
import copy
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from elastic_fsm.training import jax_patches

_Result = TypeVar("_Result")


def in_this_context(work: Callable[[], _Result]) -> Callable[[], _Result]:
    """Returns `work` for a new thread, where it first takes on what this thread's `with` blocks have set by now.

    That is the mesh and JAX's other settings, context variables, and every module's `threading.local`, in which
    libraries keep such things as Flax's axis rules.
    """
    kinds = (threading.local, jax_patches.setting_class())
    namespaces = [vars(module) for module in sys.modules.copy().values() if type(module) is type(sys)]
    found = {id(each): each for names in namespaces for each in list(names.values()) if issubclass(type(each), kinds)}
    attributes = [(each, _copy_of(vars(each))) for each in found.values() if isinstance(each, threading.local)]
    settings = [(each, each.get_local()) for each in found.values() if not isinstance(each, threading.local)]
    variables = contextvars.copy_context()

    def run() -> _Result:
        for local, values in attributes:
            vars(local).update(values)
        for setting, value in settings:
            setting.set_local(value)
        return variables.run(work)

    return run


def _copy_of(attributes: dict[str, object]) -> dict[str, object]:
    """Both threads will push to and pop from the stacks among them."""
    return {name: copy.copy(each) if isinstance(each, list | dict | set) else each for name, each in attributes.items()}
