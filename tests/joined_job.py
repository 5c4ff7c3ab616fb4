"""`elastic-fsm run --listen` with its agents, each on a host of `namespaces.py`, the supervisor too."""

import contextlib
import os
import secrets
import subprocess
import sys

from namespaces import Network, process_of
from supervision import ENVIRONMENT, Supervised, records
from support import wait_until

PORT = 7070


class JoinedJob:
    """Has the attributes of the newest supervisor's `Supervised`, too."""

    def __init__(self, folder, policy, slices, *flags, **options):
        self.folder, self.network = folder, Network()
        self.head = self.network.add_host("head")
        self.address = f"{self.head.address}:{PORT}"
        self.token = secrets.token_hex(16)
        self.environment = ENVIRONMENT | {"ELASTIC_FSM_TOKEN": self.token, "TMPDIR": str(folder)}
        self.hosts, self.agents = {}, {}
        self._launch = policy, ("--slices", slices, "--listen", f"0.0.0.0:{PORT}", *flags), options

    def __getattr__(self, name):
        return getattr(self.supervisor, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.network.__exit__()
        for process in [*self.agents.values(), *([self.supervisor.process] if "supervisor" in vars(self) else [])]:
            process.kill()
            process.wait()

    def start(self, *hosts):
        """`a.1` is a host of the slice `a`."""
        for name in hosts:
            self.start_agent(name)
        self.start_supervisor()
        return self

    def start_supervisor(self, *more_flags):
        """A later flag overrides an earlier one."""
        policy, flags, options = self._launch
        flags += more_flags
        self.supervisor = Supervised(
            self.folder, policy, flags, environment=self.environment, prefix=self.head.prefix, **options
        )

    def start_agent(self, name, *flags, prefix=(), **variables):
        """On a new host, unless the one of that name is still up."""
        if name not in self.hosts or not self.hosts[name].is_up:
            self.hosts[name] = self.network.add_host(name)
        words = ["agent", "--join", self.address, "--slice", name.partition(".")[0], "--name", name, *flags]
        with (self.folder / f"agent-{name}.log").open("a") as log:
            self.agents[name] = self.hosts[name].start(
                *prefix, sys.executable, "-m", "elastic_fsm", *words, env=self.environment | variables, stderr=log
            )

    def kill_supervisor(self):
        process_of(self.supervisor.process).kill()
        self.supervisor.process.wait()

    def signal_agent(self, name, number):
        process_of(self.agents[name]).send_signal(number)

    def agent_log(self, name):
        return (self.folder / f"agent-{name}.log").read_text()

    def command(self, *words, **variables):
        """Runs `elastic-fsm` from outside the hosts."""
        words = [sys.executable, "-m", "elastic_fsm", *words]
        return subprocess.run(words, env=self.environment | variables, capture_output=True, text=True, timeout=120)

    def await_commit(self):
        known = len(self.journal)
        self.until(lambda: any(line["event"] == "committed" for line in self.journal[known:]))

    def await_step(self, step):
        self.until(lambda: any(line["step"] == step for line in records(self.folder, "steps")))

    def restored_steps(self):
        return [line["input"]["step"] for line in self.journal if line["event"] == "resumed"]

    def ends_with(self, code):
        """Every agent that is still there exits as the supervisor does, and leaves no process behind."""
        living = [name for name, agent in self.agents.items() if agent.poll() in (None, code)]
        assert self.supervisor.process.wait(240) == code, self.output
        assert {name: self.agents[name].wait(60) for name in living} == dict.fromkeys(living, code)
        wait_until(lambda: not any(host.processes() for host in self.network.hosts))


def workers_on(host):
    """The children of its fork server for workers."""
    found = []
    for process in host.processes():
        with contextlib.suppress(Exception):
            if process.cmdline()[-1] == "elastic_fsm.agent.worker" and os.getsid(process.pid) != process.pid:
                found.append(process)
    return found
