"""Every use of a private JAX name. Each has a public fallback, and a test that fails when the name moves."""

import functools
import importlib
import socket
from types import FunctionType, SimpleNamespace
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


def coordinator_host() -> str:
    """Where the other processes reach process 0. The fallback is this host's name."""
    address = getattr(find("jax._src.distributed", "global_state"), "coordinator_address", None)
    return address.rpartition(":")[0].strip("[]") if address else socket.gethostname()


def cache_compilations_of_every_process() -> bool:
    """JAX lets only process 0 write the compile cache, and on CPU the others' keys differ. That is the fallback."""
    write = find("jax._src.compiler", "_cache_write")
    if not (isinstance(write, FunctionType) and "distributed" in write.__code__.co_names):
        return False
    as_process_0 = {"distributed": SimpleNamespace(global_state=SimpleNamespace(process_id=0))}
    write_anyway = FunctionType(write.__code__, write.__globals__ | as_process_0, argdefs=write.__defaults__)

    def write_on_cpu(key: str, seconds: float, name: str, backend: Any, *rest: Any) -> None:
        (write_anyway if backend.platform == "cpu" else write)(key, seconds, name, backend, *rest)

    write.__globals__["_cache_write"] = write_on_cpu
    return True


def keep_gloo_on_loopback() -> bool:
    """The fallback is gloo's own choice: the address that the host's name resolves to."""
    library = find("jax._src.xla_bridge", "_jax")
    if not hasattr(library, "make_gloo_tcp_collectives"):
        return False
    library.make_gloo_tcp_collectives = functools.partial(library.make_gloo_tcp_collectives, hostname="127.0.0.1")
    return True
