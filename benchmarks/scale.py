"""The real supervisor's processor time with 100, 1,000 and 10,000 stand-in hosts, each with a shard of its own.

`scale.py 100 1000` takes only those sizes.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import finish, report
from stand_in_hosts import StandInHost

from elastic_fsm import load_policy
from elastic_fsm.agent.processes import free_port
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.runtime.limits import allow_many_open_files

ROUNDS, TOKEN = 3, "a token"
POLICY = "{version: 1, extends: pause_resume, slices: {lease: 60s}, retries: {backoff: {initial: 1ms, max: 1ms}}}"
COSTS = ("a quiet second", "a snapshot", "a lost host's replacement", "a new supervisor")


class Job:
    def __init__(self, folder, count):
        self.folder, self.address = folder, Address("127.0.0.1", free_port("127.0.0.1"))
        (folder / "policy.yaml").write_text(POLICY)
        self.policy = load_policy(folder / "policy.yaml")
        self.hosts = [StandInHost(index, self.policy) for index in range(count)]
        (folder / "journal.jsonl").touch()
        self._journal, self._rest = (folder / "journal.jsonl").open(), ""

    async def start_supervisor(self):
        """Gives the processor time that it had used before the first host joined."""
        flags = ["--policy", self.folder / "policy.yaml", "--run-dir", self.folder, "--slices", len(self.hosts)]
        words = [sys.executable, "-m", "elastic_fsm", "run", *flags, "--listen", self.address, __file__]
        environment = os.environ | {"ELASTIC_FSM_TOKEN": TOKEN}
        self.process = psutil.Popen(list(map(str, words)), env=environment, stderr=subprocess.DEVNULL)
        await self.until("polled")
        before = self.seconds()
        for host in self.hosts:
            host.join(self.address, TOKEN)
            await asyncio.sleep(0)
        return before

    def seconds(self):
        """Of all its threads. `cpu_times` counts only hundredths."""
        return time.clock_gettime((~self.process.pid << 3) | 2)

    async def until(self, event):
        while True:
            self._rest += self._journal.readline()
            if self._rest.endswith("\n"):
                line, self._rest = json.loads(self._rest), ""
                if line["event"] == event:
                    return line
            else:
                assert self.process.poll() is None
                await asyncio.sleep(0.002)

    async def commit(self):
        self.hosts[0].ask_for_snapshot()
        return (await self.until("committed"))["input"]["step"]

    async def recover(self, step):
        assert (await self.until("resumed"))["input"]["step"] == step, "the snapshot was lost"
        await self.until("stepped")


async def one_round(job, samples):
    before, started = job.seconds(), time.monotonic()
    await asyncio.sleep(job.policy.slices.lease / 10)  # in which each host is pinged once
    samples["a quiet second"].append((job.seconds() - before) / (time.monotonic() - started))
    before, step = job.seconds(), await job.commit()
    samples["a snapshot"].append(job.seconds() - before)

    await asyncio.sleep(1)
    before, lost_at = job.seconds(), time.time()
    job.hosts[1].link.close()
    samples["decision"].append((await job.until("slice_down"))["time"] - lost_at)
    job.hosts[1] = StandInHost(1, job.policy)
    job.hosts[1].join(job.address, TOKEN)
    await job.recover(step)
    samples["a lost host's replacement"].append(job.seconds() - before)

    step = await job.commit()
    job.process.kill()
    job.process.wait()
    before = await job.start_supervisor()
    await job.recover(step)
    samples["a new supervisor"].append(job.seconds() - before)
    await job.commit()


async def measure(count):
    samples = {name: [] for name in (*COSTS, "decision")}
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), count)
        try:
            await job.start_supervisor()
            await job.until("stepped")
            for _ in range(ROUNDS):
                await one_round(job, samples)
            samples["memory"] = [job.process.memory_info().rss]
        finally:
            job.process.kill()
            for host in job.hosts:
                host.link.close()
    return {name: statistics.median(values) for name, values in samples.items()}


allow_many_open_files()
sizes = list(map(int, sys.argv[1:])) or [100, 1000, 10_000]
results = {count: asyncio.run(measure(count)) for count in sizes}
for name in COSTS:
    each = ", ".join(f"{results[count][name] * 1e3:.0f} ms for {count}" for count in sizes)
    growth = results[sizes[1]][name] / results[sizes[0]][name] * sizes[0] / sizes[1]
    report(f"{name}: {each}; a host costs {growth:.2f} x as much at {sizes[1]} (target 1.33)", growth < 1.33)
decisions = ", ".join(f"{results[count]['decision'] * 1e3:.1f} ms for {count}" for count in sizes)
report(f"a host's loss to the decision: {decisions} (target 100 ms)", results[sizes[1]]["decision"] < 0.1)
print("     memory:", ", ".join(f"{results[count]['memory'] / 2**20:.0f} MiB for {count}" for count in sizes))
finish()
