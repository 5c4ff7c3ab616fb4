"""Ray lists the nodes, carries the script's folder to them, and keeps an actor on each that starts our agent."""

import contextlib
import functools
import glob
import json
import logging
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elastic_fsm.cluster.agents import spawn_agent
from elastic_fsm.cluster.hosts import Host, require_listening_head
from elastic_fsm.cluster.project import NEVER_SENT, Project
from elastic_fsm.rpc import codec
from elastic_fsm.rpc.helper_messages import JoinSpec
from elastic_fsm.runtime.errors import ElasticRuntimeError


class _AgentActor:
    """The agent's parent. It stays idle, since Ray ends an idle actor when its raylet dies, and the agent follows."""

    def start(self, encoded_spec: bytes) -> None:
        self._process, self._channel = spawn_agent()
        self._channel.connection.sendall(encoded_spec)


def submitted_folder() -> Path | None:
    """Under `ray job submit --working-dir`, this node's copy of that folder, which Ray gives every node by itself."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if not job.get("runtime_env", {}).get("working_dir"):
        return None
    here = Path.cwd()
    return next((folder for folder in here.parents if folder.parent.name == "working_dir_files"), here)


@contextlib.contextmanager
def connect(address: str, project: Project) -> Iterator["RayNodes"]:
    """Call it on the main thread, before any signal handler is installed: Ray installs its own."""
    require_listening_head(address)
    unsent = [*NEVER_SENT, *(f"/{glob.escape(str(path))}" for path in project.unsent)]
    environment = None if submitted_folder() else {"working_dir": str(project.folder), "excludes": unsent}
    try:
        ray.init(address, runtime_env=environment, log_to_driver=False, logging_level=logging.ERROR)
    except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
        reason = _last_line(error).partition(", or use the 'excludes' option")[0]  # which our users do not have
        raise ElasticRuntimeError(f"cannot take {project.folder} to the Ray cluster at {address}: {reason}") from None
    try:
        yield RayNodes()
    finally:
        ray.shutdown()


class RayNodes:
    """The `NodeProvider` of the Ray cluster that this process is connected to."""

    def __init__(self) -> None:
        self.own_address: str = ray.util.get_node_ip_address()
        self._actor_class = ray.remote(_AgentActor)

    def hosts(self) -> list[Host]:
        try:
            nodes = [node for node in ray.nodes() if node["Alive"]]
            draining = _draining_nodes()
        except (ray.exceptions.RayError, RuntimeError) as error:
            raise ConnectionError(_last_line(error)) from None
        return [
            Host(
                id=node["NodeID"],
                ip=node["NodeManagerAddress"],
                labels=node["Labels"],
                resources=node["Resources"],
                is_head="node:__internal_head__" in node["Resources"],
                is_draining=node["NodeID"] in draining,
            )
            for node in nodes
        ]

    def start_agent(self, host: Host, spec: JoinSpec, timeout: float) -> Callable[[], None]:
        actor = self._actor_class.options(
            num_cpus=0,
            num_gpus=host.resources.get("GPU", 0),  # the node's accelerators are the job's alone
            resources={"TPU": host.resources["TPU"]} if "TPU" in host.resources else {},
            scheduling_strategy=NodeAffinitySchedulingStrategy(host.id, soft=False),
        ).remote()
        release = functools.partial(ray.kill, actor)
        try:
            ray.get(actor.start.remote(codec.encode(spec)[0]), timeout=timeout)
            return release
        except ray.exceptions.GetTimeoutError:
            release()
            raise TimeoutError("it did not start an actor within slices.probe_timeout; is it busy?") from None
        except ray.exceptions.RayError as error:
            release()
            raise ElasticRuntimeError(_last_line(error)) from None


def _draining_nodes() -> Collection[str]:
    """Their ids. Ray has no public call for this; Ray Train uses the same private one."""
    ask = getattr(ray._private.state.state, "get_draining_nodes", dict)
    return set(ask())


def _last_line(error: BaseException) -> str:
    """The last line of the error, since Ray's hold whole tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:500]
