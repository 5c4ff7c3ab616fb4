"""SIGKILL of a worker to the first finished step on all ranks, on a Ray head and three nodes, beside tuned Ray Train.

Needs `ray[train]`. Run it under `tests/isolated.sh`, because Ray reaches outward.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import jobs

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
    job = jobs.Job(folder)
    job.start([sys.executable, "-c", RAY_TRAIN, address, jobs.TRANSFORMER, folder], TUNING | jobs.compile_cache(folder))
    return job


if subprocess.run([sys.executable, "-c", "import ray.train"], capture_output=True).returncode:
    sys.exit("install 'ray[train]'")
os.environ |= {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": TUNING["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"]}  # for the nodes too
nodes = Nodes("abc")
try:
    with tempfile.TemporaryDirectory() as name:
        options = {"settings": {"snapshot": {"every": "5s"}}, "flags": ["--ray", nodes.address]}
        with jobs.Supervised(Path(name, "ours"), jobs.TRANSFORMER, "ours", **options) as job:
            ours = job.recoveries()
        jobs.show_phases(job, ours)
        with ray_train(Path(name, "theirs"), nodes.address) as job:
            theirs = job.recoveries()
finally:
    nodes.close()
speedup = jobs.median_seconds(theirs) / jobs.median_seconds(ours)
line = f"recovery: {jobs.describe(ours)}, {speedup:.1f} x faster than Ray Train's {jobs.describe(theirs)} (target 3)"
common.report(line, speedup >= 3)
common.finish()
