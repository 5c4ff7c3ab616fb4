"""Every use of a private JAX name. Each has a public fallback, and a test that fails when the name moves."""

import functools
import importlib
import socket
import threading
from types import FunctionType, SimpleNamespace
from typing import Any

import jax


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
    write, obtain = find("jax._src.compiler", "_cache_write"), find("jax._src.compiler", "compile_or_get_cached")
    if not (obtain and isinstance(write, FunctionType) and "distributed" in write.__code__.co_names):
        return False
    as_process_0 = {"distributed": SimpleNamespace(global_state=SimpleNamespace(process_id=0))}
    write_anyway = FunctionType(write.__code__, write.__globals__ | as_process_0, argdefs=write.__defaults__)
    latest = threading.local()

    def write_on_cpu(key: str, seconds: float, name: str, backend: Any, executable: Any, *callbacks: Any) -> None:
        if backend.platform != "cpu":
            write(key, seconds, name, backend, executable, *callbacks)
            return
        long_enough = max(seconds, jax.config.values["jax_persistent_cache_min_compile_time_secs"])
        write_anyway(key, long_enough, name, backend, executable, *callbacks)
        latest.was_written = not any(callbacks)

    def obtain_from_cache(*arguments: Any, **options: Any) -> Any:
        # In JAX 0.12, a CPU rank that has just compiled deadlocks with one that loaded from the cache. So all load.
        latest.was_written = False
        executable = obtain(*arguments, **options)
        return obtain(*arguments, **options) if latest.was_written else executable

    write.__globals__.update(_cache_write=write_on_cpu, compile_or_get_cached=obtain_from_cache)
    return True


def bind_gloo_to(host: str) -> bool:
    """The fallback is gloo's own choice: the address that the host's name resolves to."""
    library = find("jax._src.xla_bridge", "_jax")
    if not hasattr(library, "make_gloo_tcp_collectives"):
        return False
    library.make_gloo_tcp_collectives = functools.partial(library.make_gloo_tcp_collectives, hostname=host)
    return True
