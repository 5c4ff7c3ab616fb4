"""Plain agents on hosts with networks and process tables of their own, and a state that is sharded across them."""

import json
import signal
import socket
import subprocess

import psutil
import pytest
from commands import command, command_json
from joined_job import PORT, JoinedJob, workers_on
from namespaces import process_of
from supervision import Supervised, records, result_of, write_policy
from support import wait_until

from elastic_fsm.rpc.acceptor import MAX_HANDSHAKES

pytestmark = pytest.mark.cluster

STEPS = 30
QUICK = {"slices": {"lease": "4s", "poll_interval": "1s"}, "checkpoint": {"every": "never"}}


def stall_at(*steps):
    """Each attempt in turn stalls in the step that is given for it, so that a test knows what has been committed."""
    return [[attempt, step, 0, "sleep_in_the_step"] for attempt, step in enumerate(steps, start=1)]


def joined(folder, slices=3, *flags, policy="pause_resume", changes=(), **options):
    return JoinedJob(folder, write_policy(folder, policy, **QUICK | dict(changes)), slices, *flags, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    Supervised(folder, "pause_resume", steps=STEPS).ends_with(0)
    return result_of(folder)


def assert_recovers_from_memory(job, unbroken, restored):
    job.ends_with(0)
    assert result_of(job.folder) == unbroken
    assert job.restored_steps() == restored
    assert [line["step"] for line in job.journal if line["event"] == "stored"] == [STEPS]
    assert job.charges == len(restored) - 1
    command("report", job.run_dir, "--verify")


def test_a_killed_host_is_replaced(tmp_path, unbroken):
    with joined(tmp_path, faults=stall_at(12)).start("a", "b", "c") as job:
        job.await_step(12)
        job.hosts["a"].kill()
        job.start_agent("a.2")
        assert_recovers_from_memory(job, unbroken, [0, 10])


def test_a_host_that_is_cut_off_for_longer_than_the_lease_returns(tmp_path, unbroken):
    with joined(tmp_path, faults=stall_at(12)).start("a", "b", "c") as job:
        job.await_step(12)
        [worker] = workers_on(job.hosts["b"])
        job.hosts["b"].cut_off()
        job.until(lambda: "retry" in job.rows)
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        job.hosts["b"].reconnect()
        assert_recovers_from_memory(job, unbroken, [0, 10])


def test_a_host_that_returns_after_a_reload_keeps_its_fork_servers(tmp_path):
    with joined(tmp_path, 2, steps=None, pause=0.05).start("a", "b") as job:
        job.await_commit()
        write_policy(tmp_path, **QUICK, timeouts={"wait": "2h"})
        assert job.command("ctl", job.run_dir, "reload").returncode == 0
        job.await_commit()
        fork_servers = process_of(job.agents["b"]).children()
        job.hosts["b"].cut_off()
        job.until(lambda: "retry" in job.rows)
        job.hosts["b"].reconnect()
        job.until(lambda: len(job.restored_steps()) == 2)
        assert process_of(job.agents["b"]).children() == fork_servers


def test_a_killed_supervisor_is_replaced(tmp_path, unbroken):
    with joined(tmp_path, faults=stall_at(12)).start("a", "b", "c") as job:
        job.await_step(12)
        job.kill_supervisor()
        wait_until(lambda: not any(map(workers_on, job.hosts.values())))
        job.start_supervisor()
        assert_recovers_from_memory(job, unbroken, [0, 10])


def test_the_supervisor_and_one_host_are_killed_together(tmp_path, unbroken):
    """Each process has values of its own, so the new supervisor must also know whose header is whose."""
    with joined(tmp_path, faults=stall_at(12), own_position=True).start("a", "b", "c") as job:
        job.await_step(12)
        job.kill_supervisor()
        job.hosts["b"].kill()
        job.start("b.2")
        assert_recovers_from_memory(job, unbroken, [0, 10])


def test_a_host_that_needs_no_peer_takes_no_step_once_it_has_been_given_up(tmp_path):
    """With one worker and no snapshot due, nothing but its agent would stop it."""
    changes = {"snapshot": {"every": "1h"}}
    with joined(tmp_path, 1, changes=changes, steps=None, pause=0.05).start("a.1") as job:
        job.await_step(3)
        job.start_agent("a.2")
        job.hosts["a.1"].cut_off()
        job.until(lambda: len(job.attempts()) == 2)
        job.hosts["a.1"].reconnect()
        job.until(lambda: "a.1 has an agent again" in job.output)
        (tmp_path / "finish").touch()
        job.ends_with(0)
    [given_up] = [line["time"] for line in job.journal if line["event"] == "slice_down"]
    assert max(line["time"] for line in records(tmp_path, "steps") if line["attempt"] == 1) < given_up


def test_a_supervisor_that_is_paused_for_longer_than_the_lease_loses_nothing(tmp_path):
    with joined(tmp_path, 2, steps=None, pause=0.05).start("a", "b") as job:
        job.await_commit()
        job.head.freeze()
        wait_until(lambda: all("the supervisor is silent" in job.agent_log(name) for name in "ab"))
        job.head.thaw()
        (tmp_path / "finish").touch()
        job.ends_with(0)
    assert job.restored_steps() == [0]


@pytest.mark.parametrize("sees_run_dir", [True, False])
def test_with_no_new_supervisor_the_agents_save_what_was_committed(tmp_path, unbroken, sees_run_dir):
    (tmp_path / "run").mkdir()
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path / "run"]
    location = "--checkpoint-dir", tmp_path / "saved"
    changes = {"timeouts": {"wait": "30s"}}
    with joined(tmp_path, 3, *location, changes=changes, faults=stall_at(12)).start() as job:
        job.until(lambda: job.journal)
        for name in "abc":
            job.start_agent(name, "--wait", "3s", prefix=() if sees_run_dir else hidden)
        job.await_step(12)
        job.head.kill()
        job.hosts["a"].kill()  # the first rescuer
        assert [job.agents[name].wait(120) for name in "bc"] == [69, 69]
        assert "the agents have saved the snapshot of step 10" in job.agent_log("b")
    assert [each["step"] for each in command_json("checkpoints", "list", tmp_path / "run")] == [10]
    assert command_json("report", job.run_dir)["stored_step"] == 10
    Supervised(tmp_path, "pause_resume", ("--slices", 3, *location), steps=STEPS).ends_with(0)
    assert (job.restored_steps(), result_of(tmp_path)) == ([0, 10], unbroken)
    assert [line["input"]["step"] for line in job.journal if line["event"] == "stored"] == [10, STEPS]


@pytest.mark.parametrize("mistake", ["run directory", "port"])
def test_a_mistyped_restart_of_the_supervisor_loses_no_committed_step(tmp_path, mistake):
    with joined(tmp_path, 2, changes={"timeouts": {"wait": "1h"}}, faults=stall_at(7)).start() as job:
        job.until(lambda: job.journal)
        for name in "ab":
            job.start_agent(name, "--wait", "8s" if mistake == "port" else "1h")
        job.await_step(7)
        job.kill_supervisor()
        job.start_supervisor(*(("--listen", "0.0.0.0:1") if mistake == "port" else ("--run-dir", tmp_path / "typo")))
        job.until((job.run_dir / "checkpoints/5").exists)
        job.until(lambda: ("no agent has joined" if mistake == "port" else "starting attempt 1") in job.output)


def test_a_spare_on_which_the_script_cannot_start_is_named_and_left_out(tmp_path):
    changes = {"slices": QUICK["slices"] | {"max": 2}, "healing": {"quarantine": {"after": 1}}}
    options = {"steps": None, "pause": 0.05, "faults": [[0, -1, 2, "raise_a_bug"]]}
    with joined(tmp_path, 3, policy="replica_resize", changes=changes, **options).start("a", "b", "c") as job:
        job.until(lambda: job.has_committed(1))
        job.hosts["b"].kill()
        job.until(lambda: job.has_committed(3))
    assert [line["slices"] for line in job.journal if line.get("row") == "start"] == [[0, 1], [0, 2], [0]]
    assert "my own bug; its host is c" in job.output


def test_an_agent_that_the_other_hosts_could_not_reach_is_sent_away(tmp_path):
    with joined(tmp_path, 2).start() as job:
        job.start_agent("a", "--address", "127.0.0.1")
        job.until(lambda: "a has joined" in job.output)
        job.start_agent("b")
        assert job.agents["a"].wait(120) == 77
        assert "refused a: other hosts cannot reach its loopback address" in job.output


def test_a_host_that_is_cut_off_for_good_writes_nothing_while_the_run_has_a_supervisor(tmp_path):
    with joined(tmp_path, 1, faults=stall_at(7)).start() as job:
        job.until(lambda: job.journal)
        job.start_agent("a", "--wait", "3s")
        job.await_step(7)
        job.hosts["a"].cut_off()
        assert job.agents["a"].wait(120) == 69
        assert "the run still has a supervisor" in job.agent_log("a")
        assert not (job.run_dir / "checkpoints").exists()


def test_a_rewind_makes_what_the_agents_hold_void(tmp_path):
    with joined(tmp_path, 2, changes={"checkpoint": {"every": "10 steps"}}, faults=stall_at(17)).start("a", "b") as job:
        job.await_step(17)
        job.until(lambda: job.journal[-1]["budget"]["stored_step"] == 10)
        job.kill_supervisor()
        command("checkpoints", "rewind", job.run_dir, 10)
        job.start_supervisor()
        job.ends_with(0)
    assert job.restored_steps() == [0, 10]


def test_sigterm_to_an_agent_is_a_notice_and_the_agent_leaves(tmp_path):
    with joined(tmp_path, 2, "--workers-per-slice", 1, steps=None, pause=0.05).start("a", "b") as job:
        job.await_commit()
        job.signal_agent("b", signal.SIGTERM)
        assert job.agents.pop("b").wait(120) == 143
        job.start_agent("b")
        job.until(lambda: job.has_committed(2))
        (tmp_path / "finish").touch()
        job.ends_with(0)
    assert (job.charges, job.rows.count("heed-notice")) == (0, 1)
    assert [step for _, steps in job.attempts() for step in steps] == list(range(result_of(tmp_path)["step"]))


@pytest.mark.parametrize("route", ["the shell", "Python"])
def test_a_host_that_outlives_its_notice_stays_out_for_the_grace_period(tmp_path, route):
    """D2 and D11"""
    changes, faults = {"preemption": {"grace": "8s"}}, [[1, 3, 1, "give_notice"]] * (route == "Python")
    with joined(tmp_path, 2, changes=changes, steps=None, pause=0.05, faults=faults).start("a", "b") as job:
        job.await_step(3)
        if route == "the shell":
            assert "did you mean 'b'" in job.command("notice", "--join", job.address, "--slice", "bb").stderr
            assert job.command("notice", "--join", job.address, "--slice", "b").returncode == 0
        job.until(lambda: len(job.restored_steps()) == 2)
        (tmp_path / "finish").touch()
        job.ends_with(0)
    [noticed] = [line["time"] for line in job.journal if line["event"] == "notice"]
    assert [line["time"] for line in job.journal if line.get("row") == "start"][1] > noticed + 7.5
    assert job.charges == 0


def test_strangers_are_refused_with_the_reason_and_cost_the_job_nothing(tmp_path):
    with joined(tmp_path, 2, steps=None, pause=0.05).start("a") as job:
        job.until(lambda: job.journal)
        wrong = job.command("agent", "--join", job.address, "--slice", "b", ELASTIC_FSM_TOKEN="another")
        assert (wrong.returncode, "the other end has another token" in wrong.stderr) == (77, True)
        with socket.create_connection((job.head.address, PORT)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            job.until(lambda: "does not speak elastic-fsm's protocol" in job.output)
        idle = [socket.create_connection((job.head.address, PORT)) for _ in range(MAX_HANDSHAKES + 20)]
        job.start_agent("b")
        job.await_commit()
        processes = [process for host in job.network.hosts for process in host.processes()]
        assert not any(job.token in " ".join(process.cmdline()) for process in processes if process.is_running())
        assert not any(job.token in str(worker.environ()) for worker in workers_on(job.hosts["a"]))
        (tmp_path / "finish").touch()
        job.ends_with(0)
        for connection in idle:
            connection.close()
    assert job.restored_steps() == [0] and "the other end has another token" in job.output
    assert subprocess.run(["grep", "-r", job.token, tmp_path]).returncode == 1


def test_a_bug_ends_every_agent_and_a_spare_too(tmp_path):
    faults = [[1, 2, 0, "await_a_spare"], [1, 2, 0, "raise_a_bug"]]
    with joined(tmp_path, 1, faults=faults).start("a") as job:
        job.until(lambda: "start" in job.rows)
        job.start_agent("b")
        job.ends_with(1)
    assert "the run has failed" in job.agent_log("b")


def test_a_new_supervisor_keeps_a_quarantined_host_out(tmp_path):
    changes = {"healing": {"quarantine": {"after": 1, "duration": "1h"}}}
    options = {"steps": None, "pause": 0.05, "faults": [[1, -1, 1, "SIGKILL"]]}
    with joined(tmp_path, 2, policy="replica_resize", changes=changes, **options).start("a", "b") as job:
        job.until(lambda: job.has_committed(2))
        assert json.loads((job.run_dir / "hosts.json").read_text())["hosts"]["b"]["stage"] == "quarantined"
        job.kill_supervisor()
        job.start_supervisor()
        job.until(lambda: job.has_committed(3))
        job.hosts["b"].kill()
        job.start_agent("b.2")
        job.until(lambda: job.has_committed(4))
    assert [slices for slices, _ in job.attempts()] == [[0], [0], [0, 1]]


def test_the_variables_of_a_multislice_job_are_right_for_each_attempt(tmp_path):
    """D5"""
    with joined(tmp_path, 2, policy="replica_resize", steps=None, pause=0.05, report_setup=True).start() as job:
        for name in "ab":
            job.start_agent(name, MEGASCALE_NUM_SLICES="7", MEGASCALE_SLICE_ID="5")
        job.until(lambda: job.has_committed(1))
        job.hosts["a"].kill()
        job.until(lambda: job.has_committed(2))
    common = {"COORDINATOR_ADDRESS": job.hosts["a"].address, "NUM_SLICES": "2", "PORT": "8081"}
    seen = sorted((line["attempt"], line["rank"], line["megascale"]) for line in records(tmp_path, "setup"))
    assert seen == [(1, 0, common | {"SLICE_ID": "0"}), (1, 1, common | {"SLICE_ID": "1"}), (2, 0, {})]


def test_the_workers_share_one_compile_cache_or_none_does(tmp_path):
    """D4"""
    (tmp_path / "run").mkdir()
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path / "run"]
    with joined(tmp_path, 2, steps=None, pause=0.05, report_setup=True) as job:
        del job.environment["JAX_COMPILATION_CACHE_DIR"]
        job.start("a", "b").until(lambda: job.has_committed(1))
        job.hosts["b"].kill()
        job.start_agent("b.2", prefix=hidden)
        job.until(lambda: job.has_committed(2))
    shared = str(job.run_dir / "compile-cache")
    seen = sorted((line["attempt"], line["cache"] == shared, line["caches_gpu"]) for line in records(tmp_path, "setup"))
    assert seen == [(1, True, True)] * 2 + [(2, False, False)] * 2
