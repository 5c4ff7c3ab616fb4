"""Real faults at random moments: `chaos.py [FAULTS] [SEED]`. The seed fixes what is done, but not its timing."""

import collections
import contextlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
from supervision import Supervised, result_of, write_policy

FAULTS = {"SIGKILL": 50, "SIGTERM": 20, "SIGSTOP": 8, "two kills": 8, "any process": 6, "supervisor": 8}
POLICY = {
    "snapshot": {"every": "50ms"},
    "checkpoint": {"every": "7 steps"},
    "retries": {"max": "never", "backoff": {"initial": "10ms", "max": "50ms"}},
    "timeouts": {"step": "3s", "first_step": "10s", "resume": "15s", "save": "10s", "drain": "10s"},
    "healing": {"backoff": {"initial": "10ms", "max": "50ms"}, "quarantine": {"duration": "100ms"}},
}


def workers(job):
    """Those that are starting up too."""
    with contextlib.suppress(psutil.Error):
        zygotes = psutil.Process(job.process.pid).children()
        return [child for zygote in zygotes for child in zygote.children() if child.status() != psutil.STATUS_ZOMBIE]
    return []


def strike(job, fault, chance):
    """Whether it hit."""
    victims = workers(job) if fault != "any process" else [p for p in job.processes() if p.pid != job.process.pid]
    number = signal.Signals[fault] if fault.startswith("SIG") else signal.SIGKILL
    hit = False
    for victim in chance.sample(victims, min(len(victims), 1 + (fault == "two kills"))):
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(number)
            hit = True
    return hit


def shared_memory():
    return {path for path in Path("/dev/shm").glob("*") if "elastic" in path.name}


def run_chaos(folder, count, seed):
    """Gives how many faults struck in each state."""
    chance, struck, before = random.Random(seed), collections.Counter(), shared_memory()
    (broken := folder / "broken").mkdir()
    policy = write_policy(broken, **POLICY)
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(Supervised(broken, policy, steps=None, pause=0.02))
        for number in range(count):
            [fault] = chance.choices(list(FAULTS), list(FAULTS.values()))
            state, delay = chance.choice(["RESUMING", "RUNNING", "RUNNING", "saving"]), chance.random()
            await_moment(job, state, delay)
            phase = job.journal[-1]["state"] if job.journal else "WAITING_FOR_SLICES"
            if fault == "supervisor":
                job.process.send_signal(ending := chance.choice([signal.SIGKILL, signal.SIGTERM]))
                job.ends_with(143 if ending == signal.SIGTERM else -ending)
                job = stack.enter_context(Supervised(broken, policy, steps=None, pause=0.02))
                starts = sum("policy" in line for line in job.journal)
                job.until(lambda job=job, starts=starts: sum("policy" in line for line in job.journal) > starts)
            else:
                job.until(lambda job=job, fault=fault: strike(job, fault, random.Random(chance.random())))
            struck[phase] += 1
            print(f"{number + 1:4} {fault} in {phase}", flush=True)
        await_commit(job)
        await_commit(job)
        (broken / "finish").touch()
        job.ends_with(0)  # which also demands that no process is left
    assert shared_memory() == before
    result = result_of(broken)
    (unbroken := folder / "unbroken").mkdir()
    Supervised(unbroken, "pause_resume", steps=result["step"]).ends_with(0)
    assert result == result_of(unbroken)
    assert result["seen"] == [1]
    return struck, result["step"]


def await_commit(job):
    known = len(job.journal)
    job.until(lambda: any(line["event"] == "committed" for line in job.journal[known:]))


def await_moment(job, state, delay):
    """Start-up and recovery are where the last fault has left the job; the rest come after its next commit."""
    if state == "RESUMING":
        time.sleep(delay / 3)
        return
    await_commit(job)
    if state == "saving":
        job.until(lambda: (job.run_dir / "unfinished").exists())
    else:
        time.sleep(delay / 5)


if __name__ == "__main__":
    count, seed = [*map(int, sys.argv[1:]), *[200, 0][len(sys.argv) - 1 :]]
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"{count} faults with seed {seed}, in {folder}")
    struck, steps = run_chaos(folder, count, seed)
    print(f"{dict(struck)}: bit-identical after {steps} steps, with no process or shared memory left")
