"""Plays the kubelet of every node, and the cluster's DNS. Each pod is a host from `namespaces.py`."""

import base64
import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from kubernetes_cluster import ApiError
from namespaces import process_of
from supervision import ENVIRONMENT

IMAGE_ENVIRONMENT = ENVIRONMENT | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def expand(text, variables):
    """Expands `$(NAME)` and `$$` as Kubernetes does. An unknown name stays as it is."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def container_command(pod, read_secret):
    """Returns the command of a pod's first container, and the variables that the pod sets for it."""
    container = pod["spec"]["containers"][0]
    variables = {}
    for variable in container["env"]:
        match variable.get("valueFrom"):
            case None:
                value = expand(variable.get("value", ""), variables)
            case {"secretKeyRef": {"name": secret, "key": key}}:
                value = read_secret(secret, key)
            case {"fieldRef": {"fieldPath": path}}:
                section, field, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.*)'\])?", path).groups()
                value = pod[section][field][key] if key else pod[section][field]
        variables[variable["name"]] = value
    return [expand(word, variables) for word in container["command"] + container["args"]], variables


def report_end(namespace, pod, exit_codes, reason="Error"):
    """Reports that a pod's containers have ended. `exit_codes` is by the container's name."""
    states = {
        name: {"terminated": {"exitCode": code, "reason": reason if code else "Completed", "finishedAt": _now()}}
        for name, code in exit_codes.items()
    }
    _report(namespace, pod, "Failed" if any(exit_codes.values()) else "Succeeded", states)


def _report(namespace, pod, phase, states, **more):
    is_running = phase == "Running"
    status = {
        "phase": phase,
        "conditions": [{"type": "Ready", "status": str(is_running), "lastTransitionTime": _now()}],
        "containerStatuses": [{"name": name, "state": state, "ready": is_running} for name, state in states.items()],
    }
    namespace.request("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status | more})


def _now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class RunningPod:
    def __init__(self, pod, host, directory):
        self.pod = pod
        self.name = pod["metadata"]["name"]
        self.job = pod["metadata"]["labels"]["batch.kubernetes.io/job-name"]
        self.node = pod["spec"]["nodeName"]
        self.host = host
        self.log = directory / f"{self.name}.log"
        self.exit_code = None
        self.is_reachable = True
        self._hosts_file = directory / f"{self.name}.hosts"
        self._kill_at = None

    def start(self, words, variables, directory_of_claim):
        spec = self.pod["spec"]
        self._hosts_file.touch()
        self.set_dns_records([])
        self._mount("--bind", self._hosts_file, "/etc/hosts")
        self._mount("--types=tmpfs", "--options=size=64m", "shm", "/dev/shm")
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in spec["containers"][0]["volumeMounts"]:
            match volumes[mount["name"]]:
                case {"persistentVolumeClaim": {"claimName": claim}}:
                    (source := directory_of_claim(claim) / mount["subPath"]).mkdir(parents=True, exist_ok=True)
                    self._mount("--bind", source, mount["mountPath"])
                case {"emptyDir": {"medium": "Memory"}}:
                    self._mount("--types=tmpfs", "memory", mount["mountPath"])
        with self.log.open("w") as log:
            self._container = self.host.start(*words, env=IMAGE_ENVIRONMENT | variables, stdout=log, stderr=log)

    def set_dns_records(self, records):
        lines = ["127.0.0.1 localhost", f"{self.host.address} {self.host.name}", *records]
        with self._hosts_file.open("r+") as file:  # in place, because it is mounted, and never empty for a reader
            file.write("\n".join(lines).ljust(4000) + "\n")

    def terminate(self, grace_seconds):
        """Sends SIGTERM at the first call, and SIGKILL at a call after the grace period."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace_seconds
            with contextlib.suppress(psutil.NoSuchProcess):
                process_of(self._container).terminate()
        elif time.monotonic() > self._kill_at:
            self.host.kill()

    def kill(self):
        """Kills every process at once, as the kernel does when a container is out of memory."""
        for process in [process_of(self._container), *self.host.processes()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def poll(self):
        """Returns the container's exit code as a runtime reports it, or None while it runs."""
        code = self._container.poll()
        return 128 - code if code and code < 0 else code

    def _mount(self, *words):
        subprocess.run([*self.host.prefix, "mount", *words], check=True)


class Kubelet:
    """Runs each pod that the scheduler has placed, in a thread."""

    def __init__(self, namespace, network, directory):
        self.pods = []  # all that it has started, in order
        self._namespace = namespace
        self._network = network
        self._directory = directory
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stopping.set()
        self._thread.join()
        for pod in self.pods:  # pytest shows it if the test has failed
            print(f"--- {pod.name} on {pod.node}, exit code {pod.exit_code}\n{pod.log.read_text()}")

    def pods_of(self, job):
        return [pod for pod in self.pods if pod.job == job]

    def until(self, condition):
        def holds():
            assert self._thread.is_alive()
            return condition()

        return self._namespace.wait_until(holds)

    def lose_node(self, pod):
        """Cuts a pod's node off for good. The pod runs on, and its end is never reported."""
        pod.is_reachable = False
        pod.host.cut_off()
        status = {"conditions": [{"type": "Ready", "status": "Unknown"}]}  # as after 50 s without a heartbeat
        self._namespace.plane.request("PATCH", f"/api/v1/nodes/{pod.node}/status", {"status": status})

    def _run(self):
        while not self._stopping.wait(0.2):
            started = {pod.name: pod for pod in self.pods}
            for pod in self._namespace.list("pods"):
                if running := started.get(pod["metadata"]["name"]):
                    self._sync(running, pod["metadata"].get("deletionGracePeriodSeconds"))
                elif "nodeName" in pod["spec"]:
                    self._start(pod)
            self._publish_dns_records()

    def _start(self, pod):
        running = RunningPod(pod, self._network.add_host(pod["spec"]["hostname"]), self._directory)
        running.start(*container_command(pod, self._read_secret), self._namespace.directory_of_claim)
        self.pods.append(running)
        states = {pod["spec"]["containers"][0]["name"]: {"running": {"startedAt": _now()}}}
        address = running.host.address
        _report(self._namespace, pod, "Running", states, podIP=address, podIPs=[{"ip": address}])

    def _sync(self, running, grace_seconds):
        """`grace_seconds` is None until the pod is deleted."""
        if not running.is_reachable:
            return
        try:
            if running.exit_code is not None:
                if grace_seconds:
                    self._namespace.request("DELETE", f"pods/{running.name}", {"gracePeriodSeconds": 0})
            elif (code := running.poll()) is not None:
                running.host.kill()
                running.exit_code = code
                report_end(self._namespace, running.pod, {running.pod["spec"]["containers"][0]["name"]: code})
            elif grace_seconds is not None:
                running.terminate(grace_seconds)
        except ApiError as error:
            if error.status != 404:  # the pod may have gone since it was listed
                raise

    def _read_secret(self, name, key):
        return base64.b64decode(self._namespace.request("GET", f"secrets/{name}")["data"][key]).decode()

    def _publish_dns_records(self):
        """Names each ready endpoint of a headless Service HOSTNAME.SERVICE, as the cluster's DNS does."""
        records = [
            f"{endpoint['addresses'][0]} {endpoint['hostname']}.{labels['kubernetes.io/service-name']}"
            for endpoints in self._namespace.list("endpointslices")
            if "service.kubernetes.io/headless" in (labels := endpoints["metadata"]["labels"])
            for endpoint in endpoints["endpoints"] or ()
            if endpoint["conditions"]["ready"] and "hostname" in endpoint
        ]
        for pod in self.pods:
            pod.set_dns_records(records)
