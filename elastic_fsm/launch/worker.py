"""A worker's life: join the `jax.distributed` job, then run the user's script from its top."""

import os
import signal
import socket
import threading
import time
import types
from collections.abc import Mapping
from typing import Any

import jax

from elastic_fsm.launch import warmth
from elastic_fsm.launch.processes import family, heartbeat_seconds
from elastic_fsm.launch.script import NO_LIMIT, execute, new_main
from elastic_fsm.policy.model import Policy
from elastic_fsm.runtime import signals
from elastic_fsm.runtime.channel import Channel
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.faults import describe_fault
from elastic_fsm.runtime.supervisor_client import Assignment, SupervisorClient
from elastic_fsm.training import (
    jax_patches,
    supervised,  # noqa: F401 (imported once, before the fork)
)


def main(channel: Channel, policy: Policy, task: Mapping[str, Any]) -> None:
    assignment = Assignment(
        task["attempt"], task["rank"], [*map(int, task["slice_of_rank"].split())], task["total_slices"]
    )
    uplink = SupervisorClient.current = SupervisorClient(channel, policy, assignment, warmth.worth_importing)
    module = new_main(assignment.attempt, assignment.rank, assignment.slice_of_rank[assignment.rank])
    os.register_at_fork(after_in_child=channel.connection.close)  # its closing tells of this process's death
    with signals.report_signals(policy.preemption.signals, uplink.report_notice):
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        threading.Thread(target=_beat, args=(uplink, module), name="elastic-fsm heartbeat", daemon=True).start()
        try:
            _join(assignment, task)
            execute(module, *task["command"])
            if not uplink.joined:
                raise ElasticRuntimeError(f"{task['command'][0]} ended without calling run_with_policy")
        except BaseException as error:
            if uplink.completed:
                raise
            if not uplink.ended:
                uplink.post(describe_fault(policy, error, assignment.attempt), error)
        if not uplink.completed:
            uplink.leave()


def _beat(uplink: SupervisorClient, script: types.ModuleType) -> None:
    """Holds on to `script`: at exit, Python closes a module's files only if the module itself is still alive."""
    while True:
        uplink.send("beat")
        time.sleep(heartbeat_seconds(uplink.policy, len(uplink.assignment.slice_of_rank)))


def _join(assignment: Assignment, task: Mapping[str, Any]) -> None:
    os.environ.update(task.get("variables", {}))
    _configure(task)
    host, port = task["coordinator"]
    if assignment.rank:
        _await_coordinator(host, port)
    jax.distributed.initialize(
        address := f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        num_processes=len(assignment.slice_of_rank),
        process_id=assignment.rank,
        local_device_ids=task.get("gpus") or None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=NO_LIMIT,
        heartbeat_timeout_seconds=NO_LIMIT,
        shutdown_timeout_seconds=NO_LIMIT,
    )
    jax.distributed.initialize = lambda *args, **options: None  # the script's own call


def _configure(task: Mapping[str, Any]) -> None:
    update: Any = jax.config.update
    update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    jax_patches.bind_gloo_to(task["host"])
    jax_patches.cache_compilations_of_every_process()
    if not jax.config.values["jax_compilation_cache_dir"]:
        update("jax_compilation_cache_dir", task["cache"])
        update("jax_persistent_cache_min_compile_time_secs", 0)
    if count := task["cpu_devices"]:
        update("jax_num_cpu_devices", count)
        # A script that splits one process's CPU into all its slices must run here unchanged.
        jax.config.update = lambda name, val: update(name, count if name == "jax_num_cpu_devices" else val)  # type: ignore[method-assign]


def _await_coordinator(host: str, port: int) -> None:
    """gRPC would wait a whole second after one refused connection."""
    while True:
        with socket.socket(family(host)) as attempt:
            if attempt.connect_ex((host, port)) == 0 and attempt.getsockname() != attempt.getpeername():
                return
        time.sleep(0.002)
