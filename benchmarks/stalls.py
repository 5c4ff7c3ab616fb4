"""How long the steps wait for a snapshot, with checkpoints and recoveries among them, beside the same workers' memcpy.

A stall runs from one step's return to the next one's call. Each figure is that of the slowest worker.
"""

import collections
import statistics

import common
import psutil
from state_jobs import JOB, Supervised, await_events, records, scratch, write_policy

WORKERS, SHARE_MIB, KILLS = 4, 256, 3


def slowest(lines):
    by_step = collections.defaultdict(float)
    for line in lines:
        by_step[line["attempt"], line["step"]] = max(by_step[line["attempt"], line["step"]], line["seconds"])
    return by_step


if __name__ == "__main__":
    with scratch() as folder:
        policy = write_policy(folder, snapshot={"every": "1s"}, checkpoint={"every": "5s"})
        options = JOB | {"mib": WORKERS * SHARE_MIB, "pause": 0.1, "memcpy_every": 7}
        with Supervised(folder, policy, ("--slices", WORKERS), **options) as job:
            for _ in range(KILLS):
                await_events(job, "committed", 15)
                psutil.Process(records(folder, "starts")[-1]["pid"]).kill()
            await_events(job, "committed", 15)
        commits = [
            (line["input"]["attempt"], line["input"]["step"]) for line in job.journal if line["event"] == "committed"
        ]
        gaps, copies = slowest(records(folder, "stalls")), slowest(records(folder, "memcpy"))
        checkpoints = sum(line["event"] == "stored" for line in job.journal)
    stalls = [gaps[commit] for commit in commits if commit in gaps]
    median, p95 = (statistics.quantiles(stalls, n=20)[place] * 1e3 for place in (9, 18))
    memcpy, memcpy_p95 = (statistics.quantiles(copies.values(), n=20)[place] * 1e3 for place in (9, 18))
    print(
        f"{len(stalls)} snapshots, {checkpoints} checkpoints, {KILLS} recoveries; the median stall is {median:.0f} ms"
    )
    print(f"{len(copies)} memcpys: median {memcpy:.0f} ms, 95th percentile {memcpy_p95:.0f} ms")
    common.report(
        f"95th percentile: {p95:.0f} ms, {p95 / memcpy:.2f} x the median memcpy (target 1.5)", p95 <= 1.5 * memcpy
    )
    common.finish()
