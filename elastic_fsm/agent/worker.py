"""A worker process: joins the `jax.distributed` job, then runs the user's script from its top."""

import os
import signal
import socket
import subprocess
import threading
import time
import types
from collections.abc import Sequence
from multiprocessing import util
from pathlib import Path
from typing import Any

import jax

from elastic_fsm.agent import preload
from elastic_fsm.agent.script import NO_LIMIT, execute, new_main, without_proxy
from elastic_fsm.agent.unchanged_script import UnchangedScript
from elastic_fsm.agent.usage_check import reporting_if_unused
from elastic_fsm.policy.model import Policy
from elastic_fsm.rpc.channel import Channel
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.handshake import address_family
from elastic_fsm.rpc.process_messages import ScriptFailed, ScriptStarted, WorkerSpec
from elastic_fsm.runtime import endings, signals
from elastic_fsm.runtime.error_to_event import describe_fault
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.supervisor_client import HOW_TO_JOIN, SupervisorClient, flush_open_files
from elastic_fsm.training import jax_patches, supervised  # noqa: F401 (so that it is imported before the fork)
from elastic_fsm.training.programs import function, thread_context  # noqa: F401 (likewise)

_MEGASCALE_PORT = "8081"

os.register_at_fork(before=thread_context.find_thread_locals)  # so that no worker has to search JAX's modules


def main(channel: Channel, policy: Policy, spec: WorkerSpec) -> None:
    attempt = spec.attempt
    supervisor = SupervisorClient(channel, policy, spec, preload.worth_importing)
    SupervisorClient.current = supervisor
    module = new_main(attempt.number, spec.rank, attempt.slice_of(spec.rank))
    os.register_at_fork(after_in_child=channel.connection.close)  # its closing must mean this process's death
    _detach_resource_tracker()
    with signals.report_signals(policy.preemption.signals, supervisor.on_signal):
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        # The thread also holds `module`: at exit, Python closes a module's files only if the module is still alive.
        heartbeat = lambda _module: supervisor.send_heartbeats()  # noqa: E731
        threading.Thread(target=heartbeat, args=(module,), name="elastic-fsm heartbeat", daemon=True).start()
        try:
            if attempt.working_dir and Path(attempt.working_dir).is_dir():
                os.chdir(attempt.working_dir)
            _join(spec)
            if attempt.progress_from:
                UnchangedScript(supervisor, attempt.progress_from).run(module)
                return
            _run_script(supervisor, module)
        except BaseException as error:
            if supervisor.has_completed:
                _report_failure_after_run(supervisor, error)
                raise
            if not supervisor.has_ended:
                supervisor.post(describe_fault(policy, error, attempt.number), error)
        if not supervisor.has_completed:
            supervisor.wait_to_be_killed()


def _run_script(supervisor: SupervisorClient, module: types.ModuleType) -> None:
    command = supervisor.attempt.command
    supervisor.report(ScriptStarted())
    with reporting_if_unused(supervisor, module):
        execute(module, *command)
    if not supervisor.has_joined:
        name = command[1] if command[0] == "-m" else command[0]
        raise ElasticRuntimeError(f"{name} ended without calling run_with_policy or its like: {HOW_TO_JOIN}")


def _report_failure_after_run(supervisor: SupervisorClient, error: BaseException) -> None:
    """This process may never get to exit: JAX waits for its peers, which may be waiting for it in a collective."""
    if not (isinstance(error, SystemExit) and not error.code):
        flush_open_files()
        supervisor.report(ScriptFailed(endings.exit_code(error)))


def _detach_resource_tracker() -> None:
    """Starts `multiprocessing`'s resource tracker, if the script ever needs it, outside this process group.

    It then survives the kill of the group, and deletes what data loaders such as Grain's had in /dev/shm.
    """
    spawn = util.spawnv_passfds
    trackers: list[subprocess.Popen[bytes]] = []

    def spawn_detached(path: Any, args: Sequence[Any], passfds: Sequence[int]) -> int:
        if "multiprocessing.resource_tracker" not in os.fsdecode(args[-1]):
            return spawn(path, args, passfds)
        quiet = subprocess.DEVNULL  # it would warn of "leaked" objects, and write to a pipe that is closed by then
        trackers.append(subprocess.Popen(args, pass_fds=passfds, stdout=quiet, stderr=quiet, start_new_session=True))
        return trackers[-1].pid

    util.spawnv_passfds = spawn_detached  # type: ignore[assignment, unused-ignore]


def _join(spec: WorkerSpec) -> None:
    _describe_slices(spec)
    _configure_jax(spec)
    host, port = spec.attempt.coordinator_host, spec.attempt.coordinator_port
    address = str(Address(host, port))
    if spec.rank:
        _wait_for_coordinator(host, port)
    with without_proxy():
        jax.distributed.initialize(
            address,
            num_processes=spec.attempt.workers,
            process_id=spec.rank,
            local_device_ids=list(spec.gpus) or None,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            initialization_timeout=NO_LIMIT,
            heartbeat_timeout_seconds=NO_LIMIT,
            shutdown_timeout_seconds=NO_LIMIT,
        )
    jax.distributed.initialize = lambda *args, **options: None  # the script's own call has nothing left to do


def _describe_slices(spec: WorkerSpec) -> None:
    """Sets the variables that join TPU slices into one job. Any that are left from another size would hang it."""
    attempt = spec.attempt
    if len(attempt.slices) == 1:
        for name in [name for name in os.environ if name.startswith("MEGASCALE_")]:
            del os.environ[name]
        return
    os.environ.update(
        MEGASCALE_COORDINATOR_ADDRESS=attempt.coordinator_host,
        MEGASCALE_NUM_SLICES=str(len(attempt.slices)),
        MEGASCALE_SLICE_ID=str(spec.rank // attempt.workers_per_slice),
        MEGASCALE_PORT=_MEGASCALE_PORT,
    )


def _choose_compile_cache(spec: WorkerSpec) -> None:
    """On accelerators, all ranks must find a program in the cache or none, so there only a shared cache is filled."""
    has_own, shared = bool(jax.config.values["jax_compilation_cache_dir"]), spec.attempt.compile_cache
    is_patched = jax_patches.cache_compilations_of_every_process(only_on_cpu=not (has_own or shared))
    cache = shared or (spec.private_compile_cache if is_patched else None)
    # JAX would make a missing folder, and with it a run directory that has been deleted or unmounted.
    if cache and not has_own and Path(cache).is_dir():
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if not shared:  # XLA would keep its autotuning results there
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _configure_jax(spec: WorkerSpec) -> None:
    update: Any = jax.config.update
    # It takes SIGTERM from us. A script that knows nothing of us may rely on it, and `SigtermRelay` takes it back.
    update("jax_enable_preemption_service", bool(spec.attempt.progress_from))
    jax_patches.bind_gloo_to(spec.host)
    _choose_compile_cache(spec)
    if count := spec.attempt.cpu_devices:
        update("jax_num_cpu_devices", count)
        # A script that splits one process's CPU into all its slices must run here unchanged.
        jax.config.update = lambda name, val: update(name, count if name == "jax_num_cpu_devices" else val)  # type: ignore[method-assign]


def _wait_for_coordinator(host: str, port: int) -> None:
    """gRPC would wait a whole second after one refused connection."""
    while True:
        with socket.socket(address_family(host)) as probe:
            # A connection to a free local port can land on its own socket.
            if probe.connect_ex((host, port)) == 0 and probe.getsockname() != probe.getpeername():
                return
        time.sleep(0.002)
