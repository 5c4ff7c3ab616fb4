"""Chooses what the fork server imports ahead, and makes a worker behave as if it had imported JAX itself."""

import builtins
import os
import sys
from typing import Any

import jax

FORK_SAFE = frozenset(
    {"chex", "einops", "equinox", "flax", "haiku", "jax", "jaxlib", "numpy", "optax", "orbax", "scipy"}
)
"""Libraries that start no thread and no backend when they are imported."""

_AT_FORK = dict(os.environ)
_USERS_OF_JAX = FORK_SAFE - {"einops", "numpy", "scipy"}


def apply_environment_at_first_import() -> None:
    """Scripts set `JAX_*` variables just before they import JAX. It has read them already, so we apply them then."""
    real_import = builtins.__import__

    def watch(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] in _USERS_OF_JAX and builtins.__import__ is watch:
            builtins.__import__ = real_import
            _apply_environment()
        return real_import(name, *arguments, **options)

    builtins.__import__ = watch


def _apply_environment() -> None:
    flags = jax.config.values
    for name, text in _changed().items():
        if name.isupper() and name.lower() in flags:
            jax.config.update(name.lower(), _parse(text, flags[name.lower()]))


def _parse(text: str, current: object) -> object:
    if isinstance(current, bool):
        return text.lower() in ("y", "yes", "t", "true", "on", "1")
    if isinstance(current, int | float):
        return float(text) if "." in text or isinstance(current, float) else int(text)
    return text


def _changed() -> dict[str, str]:
    """The variables that were set after the fork."""
    return {name: text for name, text in os.environ.items() if _AT_FORK.get(name) != text}


def worth_importing() -> dict[str, str]:
    """The modules that later workers may start with, by name, with their files."""
    configured = {name.partition("_")[0].lower() for name in _changed()}  # such as by FLAX_* variables
    roots = FORK_SAFE - (configured - {"jax"})
    files = {
        name: vars(module).get("__file__")
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] in roots and module
    }
    return {name: file for name, file in files.items() if file}
