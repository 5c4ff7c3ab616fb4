"""The supervisor's own processor time with 10, 100 and 1,000 stand-in workers, and how soon it decides on a death.

`scale.py sharded` gives each worker a shard of its own, whose place every other must be told at a restore.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import finish, policy, report

SIZES, KILLS = (10, 100, 1000), 3


def supervise(folder, count, layout):
    from elastic_fsm.cluster.local import LocalCluster
    from elastic_fsm.supervisor import main
    from elastic_fsm.supervisor.job import JobSpec

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    settings = policy(snapshot={"every": "4s"}, checkpoint={"every": "never"}, healing={"relapse_window": "0s"})
    job = JobSpec((folder, layout), Path(folder), int(count), environment=environment)
    main.supervise(job, settings, LocalCluster(job, settings, worker_module="stand_in"))


class Watched:
    def __init__(self, folder, count, layout):
        self.process = psutil.Popen([sys.executable, __file__, folder, str(count), layout], stderr=subprocess.DEVNULL)
        (path := Path(folder, "journal.jsonl")).touch()
        self._journal, self._rest = path.open(), ""

    def seconds(self):
        """Of all its threads. `cpu_times` counts only hundredths."""
        return time.clock_gettime((~self.process.pid << 3) | 2)

    def until(self, event):
        while True:
            self._rest += self._journal.readline()
            if self._rest.endswith("\n"):
                line, self._rest = json.loads(self._rest), ""
                if line["event"] == event:
                    return line
            else:
                assert self.process.poll() is None
                time.sleep(0.002)

    def cost_until(self, event):
        before = self.seconds()
        self.until(event)
        return self.seconds() - before


def measure(count, layout):
    samples = {"a quiet second": [], "a snapshot cycle": [], "a recovery": [], "decision": []}
    with tempfile.TemporaryDirectory() as folder:
        job = Watched(folder, count, layout)
        try:
            job.until("stepped")
            for _ in range(KILLS):
                time.sleep(1)
                before, started = job.seconds(), time.monotonic()
                time.sleep(2)
                samples["a quiet second"].append((job.seconds() - before) / (time.monotonic() - started))
                job.until("committed")
                samples["a snapshot cycle"].append(job.cost_until("committed"))
                time.sleep(1)
                killed, before = time.time(), job.seconds()
                os.kill(int(Path(folder, "victim").read_text()), signal.SIGKILL)
                samples["decision"].append(job.until("slice_down")["time"] - killed)
                job.until("stepped")
                samples["a recovery"].append(job.seconds() - before)
        finally:
            job.process.kill()
    return {name: statistics.median(values) for name, values in samples.items()}


if len(sys.argv) == 4:
    supervise(*sys.argv[1:])
results = {count: measure(count, (sys.argv[1:] or ["replicated"])[0]) for count in SIZES}
for name in "a quiet second", "a snapshot cycle", "a recovery":
    costs = [results[count][name] for count in SIZES]
    each = ", ".join(f"{cost * 1e3:.0f} ms for {count}" for cost, count in zip(costs, SIZES, strict=True))
    report(
        f"{name}: {each}; {costs[2] / costs[1]:.1f} x for the last 10 x (target 10, within a third)",
        costs[2] < 13.3 * costs[1],
    )
decisions = ", ".join(f"{results[count]['decision'] * 1e3:.1f} ms for {count}" for count in SIZES)
report(f"SIGKILL to the decision: {decisions} (target 100 ms)", results[SIZES[-1]]["decision"] < 0.1)
finish()
