"""The bytes that a replacement host receives before its first step, and those that the supervisor's host ever does.

Each host is a network namespace on a bridge. Run it under `tests/isolated.sh`.
"""

import subprocess

import common
from state_jobs import JOB, MIB, JoinedJob, await_events, records, scratch, write_policy

HOSTS, SHARE_MIB = "abcd", 128


def bytes_received(host):
    table = subprocess.run([*host.prefix, "cat", "/proc/net/dev"], check=True, capture_output=True, text=True).stdout
    return int(table.partition("eth0:")[2].split()[0])


if __name__ == "__main__":
    with scratch() as folder:
        policy = write_policy(folder, checkpoint={"every": "20 steps"})
        options = {"script": JOB["script"], "mib": len(HOSTS) * SHARE_MIB, "pause": 0.1}
        with JoinedJob(folder, policy, len(HOSTS), "--devices-per-slice", 1, **options).start(*HOSTS) as job:
            await_events(job, "stored")
            job.hosts["b"].kill()
            job.start_agent("b.2")
            await_events(job, "stepped")
            await_events(job, "stored")
            assert job.repeated_no_committed_step()
            part = bytes_received(job.head) / MIB / (len(HOSTS) * SHARE_MIB)
        [first] = [line for line in records(folder, "starts") if (line["attempt"], line["rank"]) == (2, 1)]
    shares = first["received"] / MIB / SHARE_MIB
    common.report(
        f"a replacement receives {shares:.3f} x its share of {SHARE_MIB} MiB (target 1.1)", 1 <= shares <= 1.1
    )
    common.report(f"in the whole run the supervisor's host receives {part:.3%} of the state (target 1%)", part < 0.01)
    common.finish()
