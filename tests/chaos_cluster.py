"""The cluster that `chaos_hosts.py` strikes. It also plays the scheduler, which starts again whatever has exited."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

from joined_job import JoinedJob
from supervision import ENVIRONMENT, write_policy

HOSTS = "abcd"  # each is the slice of its index
SIZE = len(HOSTS) - 1  # the other slice is a spare
LEASE = 1.5
SCRIPT = Path(__file__).parent / "jobs/tiny.py"
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1", "OPENBLAS_NUM_THREADS": "1"}
JOB_ENVIRONMENT = ENVIRONMENT | ONE_DEVICE
POLICY = {
    "slices": {"min": SIZE, "max": SIZE, "lease": f"{LEASE}s", "poll_interval": "1s"},
    "snapshot": {"every": "50ms"},
    "checkpoint": {"every": "40 steps"},
    "retries": {"max": "never", "backoff": {"initial": "10ms", "max": "50ms"}},
    "timeouts": {"step": f"{1.5 * LEASE}s", "first_step": "20s", "resume": "30s", "save": "20s", "drain": "20s"},
    "healing": {"backoff": {"initial": "10ms", "max": "50ms"}, "quarantine": {"duration": "100ms"}},
    "preemption": {"grace": "2s"},
    "numerics": {"watch": ["loss"], "spike": {"deviations": "never"}},
}
STRUCK = (-signal.SIGKILL, 128 + signal.SIGKILL, 143, -signal.SIGTERM)  # the last, before a handler is in place


class ChaoticJob(JoinedJob):
    def __init__(self, folder):
        policy = write_policy(folder, **POLICY)
        super().__init__(folder, policy, len(HOSTS), script=SCRIPT, steps=None, pause=0.02)
        self.environment |= ONE_DEVICE
        self.lasting = {}  # the faults that are under way, by their victim: when each ends, and how
        self.losses = []  # the times at which a host's memory went, or went out of reach
        self._lines, self._bytes_read = [], 0

    @property
    def journal(self):
        """Reads only what is new, since it grows to many megabytes."""
        if (path := self.run_dir / "journal.jsonl").exists():
            with path.open("rb") as file:
                file.seek(self._bytes_read)
                *lines, _ = file.read().split(b"\n")
            self._bytes_read += sum(len(line) + 1 for line in lines)
            self._lines += map(json.loads, lines)
        return self._lines

    def start_agent(self, name):
        super().start_agent(name, "--slice", HOSTS.index(name))

    def active_hosts(self):
        return [self.hosts[HOSTS[index]] for index in self.journal[-1]["slices"]]

    def has_every_host(self):
        slices = json.loads((self.run_dir / "status.json").read_text())["slices"]
        return all(each["hosts"] and each["health"] != "noticed" for each in slices)

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not (result := condition()):
            assert time.monotonic() < deadline, f"waited in vain; the supervisor's last output:\n{self.output[-5000:]}"
            self._tend()
            time.sleep(0.01)
        return result

    def await_line(self, since, matches):
        """The first journal line from the index `since` on that matches."""
        return self.until(lambda: next(filter(matches, self.journal[since:]), None))

    def last_for(self, victim, seconds, undo):
        self.lasting[victim] = time.monotonic() + seconds, undo

    def succeeds(self, *words):
        """Runs `elastic-fsm`, as `command` does, but goes on tending the hosts meanwhile."""
        command = [sys.executable, "-m", "elastic_fsm", *map(str, words)]
        process = subprocess.Popen(command, env=self.environment, stdout=subprocess.DEVNULL)
        try:
            self.until(lambda: process.poll() is not None)
        finally:
            process.kill()
        return process.wait() == 0

    def ctl(self, *words):
        return self.succeeds("ctl", self.run_dir, *words)

    def _tend(self):
        for victim, (due, undo) in list(self.lasting.items()):
            if time.monotonic() > due:
                del self.lasting[victim]
                undo()
        if (code := self.supervisor.process.poll()) is not None:
            assert code in STRUCK, f"the supervisor exited with {code}:\n{self.output[-5000:]}"
            self.start_supervisor()
        for name, agent in self.agents.items():
            if (code := agent.poll()) is not None:
                assert code in STRUCK, f"the agent of {name} exited with {code}:\n{self.agent_log(name)[-5000:]}"
                self.losses.append(time.time())
                self.start_agent(name)
