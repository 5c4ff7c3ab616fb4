"""A cluster's nodes, and which of them make up a slice."""

import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from elastic_fsm.policy.findings import suggest
from elastic_fsm.rpc.helper_messages import JoinSpec
from elastic_fsm.runtime.errors import ElasticRuntimeError

SLICE_LABEL = "elastic-fsm/slice"
TPU_SLICE_LABEL, TPU_WORKER_LABEL = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
ACCELERATORS = ("GPU", "TPU")

_CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class Host:
    id: str
    ip: str
    labels: Mapping[str, str]
    resources: Mapping[str, float]
    is_head: bool = False
    is_draining: bool = False  # the cluster is about to take it away

    @property
    def place(self) -> int:
        """Orders the nodes of a TPU slice."""
        return int(text) if (text := self.labels.get(TPU_WORKER_LABEL, "")).isdecimal() else 0

    def __str__(self) -> str:
        return f"node {self.id[:8]} at {self.ip}"


class NodeProvider(Protocol):
    """A cluster manager, such as Ray, that lists its nodes and can start our agent on one. Each method may block."""

    own_address: str
    """The address at which the nodes reach this host."""

    def hosts(self) -> Sequence[Host]:
        """The nodes that it believes to be alive."""

    def start_agent(self, host: Host, spec: JoinSpec, timeout: float) -> Callable[[], None]:
        """Returns a function that gives the node back."""


def require_listening_head(address: str) -> None:
    """Checks the address of a Ray head. Ray itself would try a wrong one for many minutes."""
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


def choose_label(hosts: Iterable[Host]) -> str | None:
    """The label that names each node's slice, if the nodes have one that we know."""
    keys = {key for host in hosts for key in host.labels}
    return next((key for key in (SLICE_LABEL, TPU_SLICE_LABEL) if key in keys), None)


def group_hosts(hosts: Sequence[Host], label: str | None) -> dict[str, list[Host]]:
    """By slice name, in the order in which to use them. With no label, each node that can compute is a slice."""
    if label is None:
        kinds = ACCELERATORS if any(host.resources.get(kind) for host in hosts for kind in ACCELERATORS) else ("CPU",)
        able = [host for host in hosts if any(host.resources.get(kind) for kind in kinds)]
        return {host.id[:8]: [host] for host in sorted(able, key=lambda host: (host.is_head, host.ip, host.id))}
    groups: dict[str, list[Host]] = {}
    for host in sorted(hosts, key=lambda host: (_naturally(host.labels.get(label, "")), host.place, host.ip, host.id)):
        if label in host.labels:
            groups.setdefault(host.labels[label], []).append(host)
    return groups


def explain_grouping(hosts: Sequence[Host], label: str | None, width: int | None) -> str:
    """Says how nodes make up slices, for someone who expected more of them."""
    if label is None:
        return "each is a node"
    unlabelled = sum(label not in host.labels and not host.is_head for host in hosts)
    if not any(label in host.labels for host in hosts):
        keys = sorted({key for host in hosts for key in host.labels})
        return f"no node has the label {label}" + (f"; {suggest(label, keys)}" if keys else "")
    rule = f"each is {width} node{'s' * (width != 1)} with one value of {label}"
    return f"{rule}, and nodes without that label are not used: {unlabelled}" if unlabelled else rule


def _naturally(text: str) -> tuple[int, str]:
    """A sort key that puts "10" after "9"."""
    return len(text), text
