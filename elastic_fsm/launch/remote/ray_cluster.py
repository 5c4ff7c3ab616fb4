"""Ray lists the nodes, carries the script's folder to them, and keeps an actor on each that starts our agent."""

import contextlib
import functools
import glob
import logging
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elastic_fsm.launch.remote.agent import start_agent
from elastic_fsm.launch.remote.hosts import Host
from elastic_fsm.launch.remote.project import NEVER_SENT, Project
from elastic_fsm.runtime.errors import ElasticRuntimeError

_CONNECT_SECONDS = 10.0


class _Keeper:
    """It stays idle, because Ray ends an idle actor when its node's raylet dies. The agent then follows."""

    def start(self, order: Mapping[str, Any]) -> Sequence[Any]:
        self._agent, address = start_agent(order)
        return address


@contextlib.contextmanager
def connect(address: str, project: Project) -> Iterator["RayCluster"]:
    """Call it on the main thread, before any signal handler is installed: Ray installs its own."""
    _require_listening(address)
    unsent = [*NEVER_SENT, *(f"/{glob.escape(str(path))}" for path in project.unsent)]
    environment = {"working_dir": str(project.folder), "excludes": unsent}
    try:
        ray.init(address, runtime_env=environment, log_to_driver=False, logging_level=logging.ERROR)
    except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
        reason = _gist(error).partition(", or use the 'excludes' option")[0]  # which our users do not have
        raise ElasticRuntimeError(f"cannot take {project.folder} to the Ray cluster at {address}: {reason}") from None
    try:
        yield RayCluster()
    finally:
        ray.shutdown()


class RayCluster:
    def __init__(self) -> None:
        self.home: str = ray.util.get_node_ip_address()
        self._keeper = ray.remote(_Keeper)

    def hosts(self) -> list[Host]:
        try:
            nodes = [node for node in ray.nodes() if node["Alive"]]
        except ray.exceptions.RayError as error:
            raise ConnectionError(_gist(error)) from None
        return [
            Host(
                n["NodeID"],
                n["NodeManagerAddress"],
                n["Labels"],
                n["Resources"],
                "node:__internal_head__" in n["Resources"],
            )
            for n in nodes
        ]

    def place(self, host: Host, order: Mapping[str, Any], patience: float) -> tuple[Sequence[Any], Callable[[], None]]:
        actor = self._keeper.options(
            num_cpus=0,
            num_gpus=host.resources.get("GPU", 0),  # the node's accelerators are the job's alone
            resources={"TPU": host.resources["TPU"]} if "TPU" in host.resources else {},
            scheduling_strategy=NodeAffinitySchedulingStrategy(host.id, soft=False),
        ).remote()
        let_go = functools.partial(ray.kill, actor)
        try:
            return ray.get(actor.start.remote(order), timeout=patience), let_go
        except ray.exceptions.GetTimeoutError:
            let_go()
            raise TimeoutError("it did not start an actor within slices.probe_timeout; is it busy?") from None
        except ray.exceptions.RayError as error:
            let_go()
            raise ElasticRuntimeError(_gist(error)) from None


def _require_listening(address: str) -> None:
    """Ray itself would try for many minutes."""
    if "://" in address:
        raise ElasticRuntimeError("run this on a node of the cluster, with the head's HOST:PORT or `auto`, not a URL")
    host, _, port = address.rpartition(":")
    if address == "auto":
        return
    if not (host and port.isdecimal() and int(port) < 65536):
        raise ElasticRuntimeError(f"--ray takes the head's HOST:PORT, or `auto`, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ElasticRuntimeError(f"no Ray head answers at {address}: {error}") from None


def _gist(error: BaseException) -> str:
    """Ray's errors hold whole tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:500]
