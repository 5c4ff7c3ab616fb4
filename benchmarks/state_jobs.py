"""What the benchmarks of large states share: they run the tests' job, on the tests' hosts."""

import contextlib
import sys
import tempfile
from pathlib import Path

import common  # noqa: F401 (it must come before JAX)

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from joined_job import JoinedJob
from local_hosts import add_host, kill_host
from supervision import ENVIRONMENT, TRAIN, Supervised, SupervisedOnHosts, records, write_policy

__all__ = [
    "JOB",
    "MIB",
    "JoinedJob",
    "Supervised",
    "SupervisedOnHosts",
    "add_host",
    "kill_host",
    "records",
    "write_policy",
]

MIB = 2**20
JOB = {"script": TRAIN.with_name("large_state.py"), "environment": ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "1"}}


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def await_events(job, name, count=1):
    """Waits for that many more of them."""

    def seen():
        return sum(line["input"]["type"] == name for line in job.journal)

    known = seen()
    job.until(lambda: seen() >= known + count)
