"""Lets another thread trace a function as the calling thread would."""

import contextvars
import copy
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from elastic_fsm.training import jax_patches

_Result = TypeVar("_Result")

_searched: dict[str, tuple[int, list[str]]] = {}  # for each module, the number of its globals, and the names found


def in_this_context(work: Callable[[], _Result]) -> Callable[[], _Result]:
    """Returns `work` for a new thread, where it first takes on what this thread's `with` blocks have set by now.

    That is the mesh and JAX's other settings, context variables, and every module's `threading.local`, in which
    libraries keep such things as Flax's axis rules.
    """
    found = {id(each): each for each in find_thread_locals()}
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


def find_thread_locals() -> list[Any]:
    """Those in the globals of every module. It searches a module again only if that has grown."""
    kinds, found = (threading.local, jax_patches.setting_class()), []
    for name, module in sys.modules.copy().items():
        namespace = vars(module) if type(module) is type(sys) else {}
        size, names = _searched.get(name, (0, []))
        if size != len(namespace):
            names = [key for key, each in list(namespace.items()) if issubclass(type(each), kinds)]
            _searched[name] = len(namespace), names
        found += [each for key in names if issubclass(type(each := namespace.get(key)), kinds)]
    return found


def _copy_of(attributes: dict[str, object]) -> dict[str, object]:
    """Both threads will push to and pop from the stacks among them."""
    return {name: copy.copy(each) if isinstance(each, list | dict | set) else each for name, each in attributes.items()}
