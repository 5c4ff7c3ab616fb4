"""The bytes that a replacement host receives before its first step, and those that the supervisor's host ever does.

Each host is a network namespace on a bridge. Run it under `tests/isolated.sh`.
"""

import subprocess
from pathlib import Path

import common
import psutil
from state_jobs import JOB, MIB, SupervisedOnHosts, add_host, await_events, kill_host, records, scratch, write_policy

WORKERS, SHARE_MIB = 4, 128


def run(command):
    subprocess.run(command.split(), check=True)


def add_namespace(folder, number):
    name, address = f"h{number}", f"10.77.0.{number + 2}"
    run(f"ip netns add {name}")
    run(f"ip link add {name} master bridge up type veth peer name eth0 netns {name}")
    for words in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
        run(f"ip -n {name} {words}")
    add_host(folder, name, address, prefix=["ip", "netns", "exec", name])


if __name__ == "__main__":
    assert "ELASTIC_FSM_ISOLATED" in JOB["environment"], "it would change this machine's own network"
    Path("/run/netns").mkdir(exist_ok=True)
    run("mount -t tmpfs none /run/netns")
    run("ip link add bridge up type bridge")
    run("ip addr add 10.77.0.1/24 dev bridge")
    with scratch() as folder:
        for number in range(WORKERS):
            add_namespace(folder, number)
        policy = write_policy(folder, checkpoint={"every": "20 steps"})
        flags = ("--slices", WORKERS, "--address", "10.77.0.1")
        with SupervisedOnHosts(folder, policy, flags, **JOB, mib=WORKERS * SHARE_MIB, pause=0.1) as job:
            await_events(job, "stored")
            kill_host(folder, "h1")
            add_namespace(folder, WORKERS)
            await_events(job, "stepped")
            await_events(job, "stored")
            assert job.repeated_no_committed_step()
        [first] = [line for line in records(folder, "starts") if (line["attempt"], line["rank"]) == (2, 1)]
    shares = first["received"] / MIB / SHARE_MIB
    common.report(
        f"a replacement receives {shares:.3f} x its share of {SHARE_MIB} MiB (target 1.1)", 1 <= shares <= 1.1
    )
    part = psutil.net_io_counters(pernic=True)["bridge"].bytes_recv / MIB / (WORKERS * SHARE_MIB)
    common.report(f"in the whole run the supervisor's host receives {part:.3%} of the state (target 1%)", part < 0.01)
    common.finish()
