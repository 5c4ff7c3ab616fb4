"""SIGKILL of a worker to the first finished step on all ranks, on a Ray head and three nodes, beside tuned Ray Train.

Needs `ray[train]`. Run it under `tests/isolated.sh`, because Ray reaches outward.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import recovery

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ray_nodes import Nodes

TUNING = {"JAX_ENABLE_PREEMPTION_SERVICE": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}
RAY_TRAIN = """
import os, runpy, socket, sys
import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, collective, get_context
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

address, job, folder = sys.argv[1:]

def train():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = collective.broadcast_from_rank_zero(server.getsockname()[1] - 1)
    os.environ.update(RANK=str(get_context().get_world_rank()), WORLD_SIZE="3", MASTER_PORT=str(port))
    sys.argv = [job, folder, "orbax"]
    runpy.run_path(job)

ray.init(address, runtime_env={"env_vars": {name: os.environ[name] for name in os.environ if name.startswith("JAX_")}})
options = RunConfig(storage_path=folder, failure_config=FailureConfig(max_failures=-1))
DataParallelTrainer(train, scaling_config=ScalingConfig(num_workers=3), run_config=options).fit()
"""


def ray_train(folder, address):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return recovery.Job(folder, [([sys.executable, "-c", RAY_TRAIN, address, recovery.JOB, folder], TUNING | cache)])


if subprocess.run([sys.executable, "-c", "import ray.train"], capture_output=True).returncode:
    sys.exit("install 'ray[train]'")
os.environ |= {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": TUNING["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"]}  # for the nodes too
nodes = Nodes("abc")
try:
    with tempfile.TemporaryDirectory() as name:
        (policy := Path(name, "policy.yaml")).write_text("version: 1\nsnapshot: {every: 5s}\n")
        job = recovery.supervised(Path(name, "ours"), policy, "--ray", nodes.address)
        spans = recovery.recoveries(job, recovery.newest_commit)
        ours, our_text = recovery.describe(spans)
        recovery.show_phases(job, spans)
        peer = ray_train(Path(name, "theirs"), nodes.address)
        theirs, their_text = recovery.describe(recovery.recoveries(peer, recovery.newest_checkpoint))
finally:
    nodes.close()
common.report(
    f"recovery: {our_text}, {theirs / ours:.1f} x faster than Ray Train's {their_text} (target 3)", theirs / ours >= 3
)
common.finish()
