"""Starts a real Kubernetes control plane on loopback, with no kubelet. It must run under `isolated.sh`."""

import contextlib
import http.client
import itertools
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import threading
import time
from pathlib import Path

PATH = f"{Path(__file__).parents[1] / '.venv-kubernetes/bin'}:{os.environ['PATH']}"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "openssl")
MISSING = [name for name in PROGRAMS if not shutil.which(name, path=PATH)]

CONTROLLER_FLAGS = [
    "--controllers=job,garbagecollector,endpointslice,nodelifecycle,taint-eviction-controller",
    "--node-monitor-period=500ms",
    "--node-monitor-grace-period=1h",  # no node here sends heartbeats
]

_API_GROUPS = {"jobs": "apis/batch/v1", "endpointslices": "apis/discovery.k8s.io/v1"}
_namespaces = itertools.count()


class ApiError(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status = status


class ControlPlane:
    def __init__(self, directory):
        self.directory = directory
        self.environment = os.environ | {"PATH": PATH, "KUBECONFIG": str(directory / "kubeconfig")}
        self._token = secrets.token_hex()
        self._daemons = []
        self._lock = threading.Lock()  # the kubelet's thread shares the connection

    def start(self):
        directory = self.directory
        etcd_port, peer_port, api_port = _free_ports(3)
        etcd = f"http://127.0.0.1:{etcd_port}"
        key, certificate = directory / "key.pem", directory / "certificate.pem"
        words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        self.run("openssl", *words.split(), "-keyout", key, "-out", certificate)
        (directory / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{api_port}", "certificate-authority": str(certificate)}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
        self._start_daemon(
            "etcd",
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        )
        self._start_daemon(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={api_port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={directory}/tokens.csv",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",  # it waits for a controller that is not started here
        )
        context = ssl.create_default_context(cafile=certificate)
        self._connection = http.client.HTTPSConnection("127.0.0.1", api_port, context=context, timeout=60)
        self.wait_until(self._is_ready)
        flags = [f"--kubeconfig={directory}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self._start_daemon("kube-controller-manager", *flags, *CONTROLLER_FLAGS)
        self._start_daemon("kube-scheduler", *flags)

    def stop(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def run(self, *words, stdin=None):
        """Runs a command and returns its output. If it fails, the `ApiError` has its exit code and its message."""
        done = subprocess.run([*map(str, words)], env=self.environment, input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise ApiError(done.returncode, done.stderr)
        return done.stdout

    def request(self, method, path, body=None):
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        with self._lock:
            self._connection.request(method, path, body and json.dumps(body), headers)
            response = self._connection.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise ApiError(response.status, text)
        return json.loads(text) if text.startswith("{") else text

    def wait_until(self, condition):
        """Polls less often than `support.wait_until`, because each check is a request."""
        deadline = time.monotonic() + 120
        while not (result := condition()):
            for daemon in self._daemons:
                assert daemon.poll() is None, (self.directory / f"{daemon.args[0]}.log").read_text()[-3000:]
            assert time.monotonic() < deadline, "the condition never came to hold"
            time.sleep(0.1)
        return result

    def _start_daemon(self, *words):
        with (self.directory / f"{words[0]}.log").open("w") as log:
            self._daemons.append(subprocess.Popen(words, env=self.environment, stdout=log, stderr=log))

    def _is_ready(self):
        try:
            return self.request("GET", "/readyz")
        except (OSError, ApiError):
            self._connection.close()
            return False


class Namespace:
    """One test's part of the cluster: a namespace, and the nodes that the test adds."""

    def __init__(self, plane):
        self.plane = plane
        self.name = f"test{next(_namespaces)}"
        self.wait_until = plane.wait_until
        plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.kubectl("config", "set-context", "--current", f"--namespace={self.name}")

    def kubectl(self, *words, stdin=None):
        return self.plane.run("kubectl", *words, stdin=stdin)

    def apply(self, manifest, *flags):
        """Applies YAML text. A warning, such as one about a field that is ignored, is an error too."""
        return self.kubectl("apply", "--warnings-as-errors", "--filename=-", *flags, stdin=manifest)

    def request(self, method, path, body=None):
        """`path` starts with a kind of object, as in `pods/NAME/status`."""
        group = _API_GROUPS.get(path.partition("/")[0], "api/v1")
        return self.plane.request(method, f"/{group}/namespaces/{self.name}/{path}", body)

    def list(self, kind):
        return self.request("GET", kind)["items"]

    def pods_of(self, job):
        """Returns the pods that a Job has created, oldest first."""
        pods = [pod for pod in self.list("pods") if pod["metadata"]["labels"]["batch.kubernetes.io/job-name"] == job]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def job_conditions(self, job):
        conditions = self.request("GET", f"jobs/{job}")["status"].get("conditions", [])
        return {each["type"] for each in conditions if each["status"] == "True"}

    def add_node(self, name, *, labels=None, taints=(), resources=None):
        """Adds a node that has room for one pod, unless `resources` says otherwise."""
        room = {"pods": 1, "cpu": 64, "memory": "512Gi"} | (resources or {})
        node = {
            "metadata": {"name": f"{self.name}-{name}", "labels": labels},
            "spec": {"taints": taints},
            "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.plane.request("POST", "/api/v1/nodes", node)

    def add_claim(self, name, directory):
        """Adds a PersistentVolumeClaim that is already bound, without which the scheduler places no pod."""
        size = {"storage": "1Gi"}
        modes = {"accessModes": ["ReadWriteMany"]}
        volume = {"metadata": {"name": self.name}, "spec": modes | {"capacity": size, "hostPath": {"path": directory}}}
        claim = {
            "metadata": {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": modes | {"resources": {"requests": size}, "volumeName": self.name},
        }
        self.plane.request("POST", "/api/v1/persistentvolumes", volume)
        self.request("POST", "persistentvolumeclaims", claim)

    def directory_of_claim(self, name):
        volume = self.request("GET", f"persistentvolumeclaims/{name}")["spec"]["volumeName"]
        return Path(self.plane.request("GET", f"/api/v1/persistentvolumes/{volume}")["spec"]["hostPath"]["path"])

    def clear(self):
        # The Job controller may yet create a pod. Without its claim, that cannot take a node from a later test.
        self.request("DELETE", "persistentvolumeclaims")
        self.request("DELETE", "jobs", {"propagationPolicy": "Background"})
        self.request("DELETE", "pods", {"gracePeriodSeconds": 0})
        self.plane.request("DELETE", "/api/v1/nodes")


@contextlib.contextmanager
def control_plane(directory):
    plane = ControlPlane(directory)
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
