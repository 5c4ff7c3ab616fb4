"""What `run --listen`, `agent` and `notice` make of their flags and files, and what needs no second host."""

import contextlib
import json
import socket
import subprocess
import sys
import threading

import pytest
from commands import command
from supervision import ENVIRONMENT, TRAIN, Supervised, reserved_port, write_policy, write_script
from support import init_fn, journal, quick, step_fn, wait_until

from elastic_fsm import ElasticRuntimeError, Preempted, give_notice, run_with_policy
from elastic_fsm.cli.exported import has_this_job_completed
from elastic_fsm.cli.joining import TOKEN_VARIABLE, take_token
from elastic_fsm.export.exported_job import ExportedJob
from elastic_fsm.export.kubernetes_jobs import JOB_UID_VARIABLE
from elastic_fsm.machine.healing import HealStage, SliceStatus
from elastic_fsm.policy.quantities import NEVER
from elastic_fsm.runtime.hosts_file import HostRecord, KnownHosts, read_hosts, void_snapshots, write_hosts
from elastic_fsm.runtime.lock import lock_run_dir

RUN = ("run", "--policy", "pause_resume", "--slices", "1", "--run-dir", "run")
WITH_TOKEN = ENVIRONMENT | {TOKEN_VARIABLE: "a token"}


@pytest.fixture(autouse=True)
def _work_in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


def start_agent(port, *flags, environment=WITH_TOKEN):
    words = [sys.executable, "-m", "elastic_fsm", "agent", "--join", f"127.0.0.1:{port}", "--slice", "a", *flags]
    return subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    "words",
    [
        (*RUN, "--listen", "127.0.0.1:1", TRAIN),
        ("agent", "--join", "127.0.0.1:1", "--slice", "a"),
        ("notice", "--join", "127.0.0.1:1", "--slice", "a"),
    ],
)
def test_each_command_refuses_to_start_without_a_token(words):
    assert TOKEN_VARIABLE in command(*words, code=2).stderr


@pytest.mark.parametrize("saved", [b"secret", b"secret\n", b" secret\r\n\r\n", b"\xef\xbb\xbfsecret\n"])
def test_a_token_file_is_read_however_an_editor_saved_it(saved, tmp_path):
    (tmp_path / "token").write_bytes(saved)
    assert take_token(tmp_path / "token") == "secret"


@pytest.mark.parametrize(
    ("saved", "reason"),
    [(b"\n", "is empty"), (b"\xff\xfes", "not UTF-8"), (b"s\ns", "one line"), (b"s" * 5000, "4096")],
)
def test_a_file_that_holds_no_token_is_refused_with_the_reason(saved, reason, tmp_path):
    (tmp_path / "token").write_bytes(saved)
    assert reason in command("agent", "--join", "127.0.0.1:1", "--slice", "a", "--token-file", "token", code=2).stderr


@pytest.mark.parametrize("address", ["host", "7070", ":7070", "host:0", "host:70000", "http://host:1", "a..b:1"])
def test_a_malformed_address_is_refused(address):
    assert "--join" in command("agent", "--join", address, "--slice", "a", code=2).stderr


@pytest.mark.parametrize("packed", ['{"policy": ', "{}", "[]"])
def test_a_job_file_whose_policy_was_damaged_by_an_edit_is_refused(packed, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "a token")
    flags = "--exported=slurm", "--listen=127.0.0.1:1", "--policy", packed
    assert "export it again" in command(*RUN, *flags, TRAIN, code=2).stderr


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        words = [sys.executable, "-m", "elastic_fsm", *RUN, "--listen", address, TRAIN]
        done = subprocess.run(words, env=WITH_TOKEN, capture_output=True, text=True)
    assert (done.returncode, f"cannot listen on {address}" in done.stderr) == (1, True)


def test_an_agent_waits_a_bounded_time_for_a_supervisor(port):
    with start_agent(port, "--wait", "100ms") as agent:
        assert "giving up" in agent.communicate(timeout=60)[1]
    assert agent.returncode == 69


def test_an_agent_of_another_release_is_refused_and_both_ends_say_so(tmp_path, port):
    (tmp_path / "elastic_fsm-9.9.dist-info").mkdir()
    (tmp_path / "elastic_fsm-9.9.dist-info/METADATA").write_text("Name: elastic-fsm\nVersion: 9.9\n")
    (folder := tmp_path / "job").mkdir()
    with contextlib.chdir(folder):  # `python -m` would find the other release's metadata in the working directory
        job = Supervised(folder, "spot", ("--slices", 1, "--listen", f"127.0.0.1:{port}"), environment=WITH_TOKEN)
    with job, start_agent(port) as agent:
        assert "and this one has 9.9" in agent.communicate(timeout=60)[1]
        job.until(lambda: "the other end has elastic-fsm 9.9" in job.output)
    assert agent.returncode == 77


@pytest.mark.long
def test_a_held_lock_is_waited_for_and_an_error_before_the_run_is_classified(tmp_path, port):
    """D9"""
    flags = "--slices", 1, "--listen", f"127.0.0.1:{port}"
    faults = [[1, -1, 0, "find_a_service_unavailable"]]
    with lock_run_dir(tmp_path / "run"):
        job = Supervised(tmp_path, write_policy(tmp_path), flags, environment=WITH_TOKEN, steps=2, faults=faults)
        job.until(lambda: "waiting up to 3m for it" in job.output)
    with start_agent(port) as agent:
        job.ends_with(0)
    assert (agent.returncode, job.charges) == (0, 1)


def exported_run(folder, script, uid):
    """The supervisor's command in a Kubernetes job file, with one agent. Gives the exit codes of both."""
    environment = WITH_TOKEN | {JOB_UID_VARIABLE: uid}
    job = ExportedJob(quick(), 1, 1, str(folder / "run"), (str(write_script(folder, script)),))
    with reserved_port() as port, start_agent(port, "--job-run-dir", folder / "run") as agent:
        words = [sys.executable, *job.supervisor_arguments("kubernetes", f"127.0.0.1:{port}")]
        return subprocess.run(words, env=environment, timeout=120).returncode, agent.wait(60)


TRAINS = "import elastic_fsm; elastic_fsm.run_with_policy(lambda state, ctx: state, 'spot', num_steps=1)"


@pytest.mark.long
@pytest.mark.parametrize("script", ["raise SystemExit(143)", f"{TRAINS}; raise SystemExit(137)"])
def test_in_a_job_file_a_scripts_exit_code_cannot_pass_for_a_death(script, tmp_path):
    """D8"""
    assert exported_run(tmp_path, script, uid="first") == (1, 0)


@pytest.mark.long
def test_pods_that_come_after_the_run_is_complete_exit_0(tmp_path, monkeypatch, port):
    assert exported_run(tmp_path, TRAINS, uid="first") == (0, 0)
    with start_agent(port, "--job-run-dir", tmp_path / "run", "--wait", "10ms") as late:
        assert late.wait(60) == 0
    job, lines = ExportedJob(quick(), 1, 1, str(tmp_path / "run"), ("job.py",)), journal(tmp_path / "run")
    words = [sys.executable, *job.supervisor_arguments("kubernetes", "127.0.0.1:1")]
    subprocess.run(words, env=WITH_TOKEN | {JOB_UID_VARIABLE: "first"}, check=True, timeout=60)
    assert journal(tmp_path / "run") == lines
    monkeypatch.setenv(JOB_UID_VARIABLE, "applied again")
    assert not has_this_job_completed(tmp_path / "run")


def test_a_notice_from_another_thread_saves_a_run_in_one_process(tmp_path):
    """D11"""

    def step(state, ctx):
        if ctx.step == 3:
            (watcher := threading.Thread(target=give_notice)).start()
            watcher.join()
            wait_until(lambda: journal(tmp_path)[-1]["state"] == "DRAINING")
        return step_fn(state, ctx)

    with pytest.raises(Preempted):
        run_with_policy(step, quick(), init_fn=init_fn, run_dir=tmp_path, slices=2)
    assert journal(tmp_path)[-1]["budget"]["stored_step"] == 4
    assert not give_notice()


QUARANTINED = HostRecord(SliceStatus(HealStage.QUARANTINED, since=5.0, until=NEVER, failed_starts=3), suspect_until=9.0)
KNOWN = KnownHosts("lineage", {"a": 0}, {"host": QUARANTINED})


def test_the_list_of_hosts_is_plain_json_and_is_read_back(tmp_path):
    write_hosts(tmp_path, KNOWN)
    assert json.loads((tmp_path / "hosts.json").read_text(), parse_constant=pytest.fail)["version"] == 1
    assert read_hosts(tmp_path) == KNOWN


def test_voiding_the_snapshots_keeps_the_hosts_records(tmp_path):
    write_hosts(tmp_path, KNOWN)
    void_snapshots(tmp_path)
    known = read_hosts(tmp_path)
    assert (known.lineage != KNOWN.lineage, known.records) == (True, KNOWN.records)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 1}', '{"version": 1, "slices": {"a": 1e999}}', pytest.param("[" * 10**5, id="deep")]
)
def test_a_damaged_list_of_hosts_is_passed_over_with_a_warning(text, tmp_path, caplog):
    (tmp_path / "hosts.json").write_text(text)
    assert (read_hosts(tmp_path), "is damaged" in caplog.text) == (None, True)


def test_a_list_of_hosts_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "hosts.json").write_text('{"version": 2}')
    with pytest.raises(ElasticRuntimeError, match="upgrade elastic-fsm"):
        read_hosts(tmp_path)
