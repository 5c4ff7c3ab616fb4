"""Every use of JAX's private names, and every patch to JAX.

Each function falls back to a harmless default if JAX has moved the name, and a test then fails to tell us.
"""

import functools
import importlib
import socket
import threading
from types import FunctionType, SimpleNamespace
from typing import Any

import jax


def find(module: str, name: str) -> Any:
    """Returns the module's attribute, or None if this version of JAX lacks the module or the attribute."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def forget_effect_tokens() -> None:
    """Drops JAX's effect tokens, which would make a later `jax.effects_barrier()` raise a failed attempt's error."""
    if tokens := find("jax._src.dispatch", "runtime_tokens"):
        tokens.clear()


def coordinator_host() -> str:
    """Returns the host of JAX's coordinator, which is process 0. Falls back to this host's name."""
    address = getattr(find("jax._src.distributed", "global_state"), "coordinator_address", None)
    return address.rpartition(":")[0].strip("[]") if address else socket.gethostname()


def cache_compilations_of_every_process(only_on_cpu: bool = False) -> bool:
    """Lets every CPU process write to the persistent compile cache. Returns whether JAX could be patched.

    JAX lets only process 0 write. On CPU the other processes have different cache keys, so without this patch they
    compile again after every restart. With `only_on_cpu`, a program for an accelerator is not written at all.
    """
    write = find("jax._src.compiler", "_cache_write")
    obtain = find("jax._src.compiler", "compile_or_get_cached")
    if not (obtain and isinstance(write, FunctionType) and "distributed" in write.__code__.co_names):
        return False
    as_process_0 = {"distributed": SimpleNamespace(global_state=SimpleNamespace(process_id=0))}
    write_anyway = FunctionType(write.__code__, write.__globals__ | as_process_0, argdefs=write.__defaults__)
    latest = threading.local()

    def write_on_cpu(key: str, seconds: float, name: str, backend: Any, executable: Any, *callbacks: Any) -> None:
        if backend.platform != "cpu":
            if not only_on_cpu:
                write(key, seconds, name, backend, executable, *callbacks)
            return
        long_enough = max(seconds, jax.config.values["jax_persistent_cache_min_compile_time_secs"])
        write_anyway(key, long_enough, name, backend, executable, *callbacks)
        latest.was_written = not any(callbacks)

    def obtain_from_cache(*arguments: Any, **options: Any) -> Any:
        # In JAX 0.12, a CPU rank that has just compiled deadlocks with one that loaded from the cache.
        # So a rank that has compiled and cached a program loads it back, like the others.
        latest.was_written = False
        executable = obtain(*arguments, **options)
        return obtain(*arguments, **options) if latest.was_written else executable

    write.__globals__.update(_cache_write=write_on_cpu, compile_or_get_cached=obtain_from_cache)
    return True


def bind_gloo_to(host: str) -> bool:
    """Makes CPU collectives listen on this address. Returns whether JAX could be patched.

    Without the patch, gloo uses the address that the host's name resolves to.
    """
    library = find("jax._src.xla_bridge", "_jax")
    if not hasattr(library, "make_gloo_tcp_collectives"):
        return False
    library.make_gloo_tcp_collectives = functools.partial(library.make_gloo_tcp_collectives, hostname=host)
    return True
