"""Every use of a private JAX name. Each has a public fallback, and a test that fails when the name moves."""

import importlib
from typing import Any


def find(module: str, name: str) -> Any:
    """None if it has moved."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def forget_effect_tokens() -> None:
    """A token keeps its computation's error for `jax.effects_barrier()`. The fallback is to leave it there."""
    if tokens := find("jax._src.dispatch", "runtime_tokens"):
        tokens.clear()
