"""`export slurm`, checked against a fake Slurm. `test_slurm.py` submits the scripts to a real one."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import pytest
from commands import command
from fake_schedulers import fake_slurm_job, run_batch_script, write_command

from elastic_fsm import load_policy
from elastic_fsm.cluster import slurm
from elastic_fsm.policy.serialization import unpack_policy

# Arguments that a shell, Slurm, Kubernetes or YAML would change if they were not quoted.
AWKWARD_ARGUMENTS = [
    *("a b", "it's", '"', "\\", "$(touch oops)", "`touch oops`", "$HOME", "$(ELASTIC_FSM_JOB)", "$$", "$$(A)", "%j"),
    *("", "*", "{a}", "--", "--help", "--policy", "a\n#SBATCH --hold\r\n", "\x1b[0m", "é\u2028😀"),
    *("y", "no", "null", "~", "1e3", "010", "12:00:00", "2026-01-01", "a: b", "#", "- a", "&a", "---"),
]
CUSTOM_EXIT_CODES = {"exit_codes": {"preempted": 75, "restart": 76}}
FOREVER = "exec tail -f /dev/null"

# Stands in for Python. It records each start of the supervisor or an agent, and runs the test's shell code for it.
# There `$start` counts the starts from 1, and `await FILE N` waits for a file to have N lines.
FAKE_PYTHON = r"""
await() { until (($(cat "$1" 2>/dev/null | wc -l) >= $2)); do /bin/sleep 0.01; done; }
role=$4
[[ $role == run ]] && printf '%s\0' "$@" >supervisor-words
echo "$ELASTIC_FSM_TOKEN" >>tokens
echo "${*:5}" | head -n 1 >>$role
start=$(wc -l <$role)
[[ $role == run ]] && eval "$FAKE_SUPERVISOR" || eval "$FAKE_AGENT"
"""


@pytest.fixture(autouse=True)
def _work_in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _fake_python(monkeypatch):
    monkeypatch.setattr(sys, "executable", str(write_command("a python's $path", FAKE_PYTHON)))
    write_command("sleep", 'echo "$1" >>~/sleeps')


def export(policy="pause_resume", *words, slices=2, run_dir="run", code=0):
    """Runs `elastic-fsm export slurm`. `policy` is a bundled name, or a dict of changes to `pause_resume`."""
    if isinstance(policy, dict):
        Path("policy.yaml").write_text(json.dumps({"version": 1, "extends": "pause_resume"} | policy))
        policy = "policy.yaml"
    flags = ["--policy", policy, "--slices", slices, "--run-dir", run_dir]
    return command("export", "slurm", *flags, *(words or ["train.py"]), code=code)


def run_job(exported, supervisor="exit 0", agent=FOREVER, **variables):
    """Runs the script with this shell code for its processes. Returns its exit code, and whether it requeued."""
    return run_batch_script(exported.stdout, FAKE_SUPERVISOR=supervisor, FAKE_AGENT=agent, **variables)


def lines(name):
    return Path(name).read_text().splitlines()


# The file


def test_the_notes_are_in_the_header_and_on_standard_error():
    result = export({"timeouts": {"drain": "never", "wait": "1m"}, "preemption": {"signals": "SIGUSR1"}}, "a\nb.py")
    top = " ".join(re.match(r"(#.*\n)+", result.stdout)[0].replace("#", "").split())
    for said in ("checkpoint_dir in the script", "SIGTERM is added", "never", "a b.py", "SlurmdTimeout"):
        assert said in top
        assert said in result.stderr
    assert "job file format 2" in top


def test_there_is_no_note_about_a_setting_that_the_job_does_not_use():
    assert not re.search(
        "checkpoint_dir|never|SlurmdTimeout|SIGTERM is", export("spot", "--checkpoint-dir", "a", "b.py").stderr
    )


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ({"slices": {"min": 3}}, "slices.min is above"),
        ({"transitions": [{"name": "complete", "remove": True}]}, "policy.yaml:"),
        ({"exit_codes": {"restart": 1}}, "from a bug"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(policy, reason):
    result = export(policy, code=1)
    assert (result.stdout, reason in result.stderr) == ("", True)


def test_more_than_ten_thousand_hosts_are_refused():
    assert "--nodes=10000" in export("spot", "--workers-per-slice", "100", "a.py", slices=100).stdout
    assert "10,100 hosts" in export("spot", "--workers-per-slice", "101", "a.py", slices=100, code=2).stderr


def test_a_run_directory_in_a_bucket_is_refused():
    assert "--run-dir" in export(run_dir="gs://a/b", code=2).stderr


def test_an_image_is_accepted_with_a_note_that_it_is_not_used():
    assert "--image" in export("spot", "--image", "a:1", "train.py").stderr


def test_the_packed_policy_has_a_line_for_each_section():
    assert re.search('^ +"retries": {"max": 2,', export({"retries": {"max": 2}}).stdout, re.MULTILINE)


def test_the_directives_agree_with_the_policy():
    def directives(*arguments):
        return set(re.findall("^#SBATCH --(.*)", export(*arguments).stdout, re.MULTILINE))

    wanted = {"nodes=6", "ntasks=6", "time=12:00:00", "signal=B:TERM@30", "no-kill", "requeue"}
    assert wanted < directives("batch_job", "--workers-per-slice", "3", "train.py")
    policy = {"preemption": {"signals": "SIGUSR1", "grace": "2m"}, "timeouts": {"job": "1m"}}
    assert {"signal=B:USR1@120", "time=0:06:00"} < directives(policy)
    assert not [line for line in directives("spot") if line.startswith("time")]
    assert "nodes=2" in directives({"slices": {"min": 1, "max": 1}})  # one is a spare


@pytest.mark.usefixtures("_fake_python")
class TestTheSupervisor:
    def test_it_gets_the_policy_and_the_users_text_unchanged(self):
        script = ["-%x\n.py", *AWKWARD_ARGUMENTS, "\udcff", ":", "--listen="]
        run_dir = "-a %j\n'$(touch oops)'"
        exported = export("spot", "--", *script, run_dir=run_dir)
        assert "\r" not in exported.stdout
        assert run_job(exported) == (0, False)
        words = os.fsdecode(Path("supervisor-words").read_bytes()).split("\0")[:-1]
        flags = dict(word.split("=", 1) for word in words[4 : words.index("--")])
        assert (words[words.index("--") + 1 :], flags["--run-dir"]) == (script, str(Path.cwd() / run_dir))
        assert unpack_policy(json.loads(flags["--policy"])) == load_policy("spot")
        assert not Path("oops").exists()

    @pytest.mark.parametrize(("policy", "code"), [*[("spot", c) for c in (0, 1, 2, 3, 130)], (CUSTOM_EXIT_CODES, 42)])
    def test_its_verdict_ends_the_job(self, policy, code):
        assert run_job(export(policy), f"exit {code}") == (code, False)
        assert len(lines("run")) == 1

    @pytest.mark.parametrize(
        ("policy", "death"),
        [
            ("spot", "exit 42"),
            ("spot", "kill -KILL $$"),
            (CUSTOM_EXIT_CODES, "exit 76"),
            (CUSTOM_EXIT_CODES, "kill $$"),
        ],
    )
    def test_it_is_started_again_inside_the_allocation(self, policy, death):
        assert run_job(export(policy), f"((start == 3)) && exit 0; {death}") == (0, False)
        assert len(lines("run")) == 3

    @pytest.mark.parametrize(("policy", "code"), [("spot", 143), (CUSTOM_EXIT_CODES, 75)])
    def test_the_job_is_requeued_when_it_is_preempted(self, policy, code):
        assert run_job(export(policy), f"exit {code}") == (code, True)

    def test_a_cancelled_job_is_not_requeued(self):
        assert run_job(export(), "exit 143", FAKE_JOB_STATE="COMPLETING") == (143, False)

    def test_a_job_that_has_been_requeued_meanwhile_is_left_alone(self):
        assert run_job(export(), "exit 143", SLURM_RESTART_COUNT="1", FAKE_RESTARTS="2") == (143, False)
        assert run_job(export(), "exit 143", SLURM_RESTART_COUNT="2", FAKE_RESTARTS="2") == (143, True)

    def test_the_requeue_waits_for_a_controller_that_does_not_answer(self):
        assert run_job(export(), "touch silence-{1,2}; exit 143") == (143, True)

    @pytest.mark.parametrize("name", ["TERM", "USR1"])
    def test_it_alone_is_passed_the_warning_and_is_waited_for(self, name):
        supervisor = f"trap 'echo >>saved; exit 143' TERM; await agent 2; kill -{name} $PPID; await never 1"
        agent = "trap 'touch agent-was-signalled' TERM; await never 1"
        assert run_job(export({"preemption": {"signals": "SIGUSR1"}}), supervisor, agent) == (143, True)
        assert (Path("saved").exists(), Path("agent-was-signalled").exists()) == (True, False)

    def test_the_job_is_requeued_if_it_is_killed_after_the_warning(self):
        assert run_job(export(), "trap 'kill -KILL $$' TERM; kill $PPID; await never 1") == (143, True)
        assert len(lines("run")) == 1

    def test_it_does_not_listen_on_a_loopback_address_that_its_nodes_name_has(self):
        write_command("getent", "echo 127.0.1.1 STREAM a")
        write_command("hostname", "echo 10.0.0.5 172.17.0.1")
        run_job(export(), SLURM_JOB_NODELIST="a,b", FAKE_NODE_ADDRESS="a")
        assert "--listen=10.0.0.5:" in lines("run")[0]


@pytest.mark.usefixtures("_fake_python")
class TestTheAgents:
    def places(self, nodes):
        """Runs a job of two slices of two hosts on these nodes, and returns the flags of its agents."""
        exported = export("spot", "--workers-per-slice", "2", "train.py")
        write_command("getent", "exit 2")
        assert run_job(exported, "await agent 4; exit 0", SLURM_JOB_NODELIST=nodes) == (0, False)
        listen = re.search(r"--listen=(\S+)", lines("run")[0])[1]
        return sorted(line.removeprefix(f"--join={listen} ") for line in lines("agent"))

    def test_the_nodes_fill_the_slices_in_order(self):
        wanted = [(0, 0, "a"), (0, 1, "b"), (1, 0, "c"), (1, 1, "d")]
        assert self.places("a,b,c,d") == ["--slice={} --place={} --name={}".format(*each) for each in wanted]
        assert sorted(re.findall(r"--nodelist=(\S+)", Path("srun-flags").read_text())) == [*"abcd"]

    def test_those_that_share_a_node_have_names_of_their_own(self):
        assert [line.rpartition("=")[2] for line in self.places("a")] == ["a.0", "a.1", "a.2", "a.3"]

    def test_each_job_has_a_new_token_that_is_in_no_command_line(self):
        for count in (2, 4):
            run_job(export(), f"await agent {count}; exit 0")
        first, second = dict.fromkeys(lines("tokens"))
        assert (len(first), len(second)) == (64, 64)
        assert not any(first in Path(name).read_text() for name in ("supervisor-words", "agent", "srun-flags"))

    @pytest.mark.parametrize("code", [0, 1, 70, 77, 137])
    def test_one_that_dies_is_started_again_ever_more_slowly_and_never_ends_the_job(self, code):
        agent = f"((start == 4)) && {FOREVER}; exit {code}"
        assert run_job(export(slices=1), "await agent 4; exit 0", agent) == (0, False)
        assert lines("sleeps") == ["2", "4", "8"]

    def test_one_that_left_on_a_notice_is_started_again_only_after_the_grace_period(self):
        agent = f"((start == 2)) && {FOREVER}; exit 143"
        assert run_job(export(slices=1), "await agent 2; exit 0", agent) == (0, False)
        assert lines("sleeps") == ["30"]

    def test_one_whose_node_has_left_the_allocation_is_not_started_again(self):
        children = 'grep -lsw "^PPid:.$PPID" /proc/[0-9]*/status | wc -l'  # of the batch shell
        supervisor = f"until (($({children}) == 1)); do /bin/sleep 0.01; done; exit 0"
        assert run_job(export(slices=1), supervisor, "exit 1", FAKE_NODES_LEFT="b") == (0, False)
        assert len(lines("agent")) == 1

    def test_one_that_is_cut_off_from_a_living_supervisor_does_not_requeue_the_job(self):
        agent = f"((start == 2)) && {FOREVER}; exit 69"
        assert run_job(export(slices=1), "await agent 2; exit 0", agent) == (0, False)


# What the supervisor asks Slurm


def reason_to_end(monkeypatch, policy, is_short=True, **variables):
    """Returns why a job of three slices, on the nodes a to f, must end. It is None if three checks find no reason."""
    for name, value in fake_slurm_job(SLURM_JOB_NODELIST="a,b,c,d,e,f", **variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(slurm, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(slurm, "_QUERY_SECONDS", 0)
    answers = [is_short] * 3
    try:
        return asyncio.run(slurm.wait_until_allocation_ends(load_policy(policy), 3, 2, answers.pop))
    except IndexError:
        assert not answers
        return None


@pytest.mark.parametrize(
    ("policy", "nodes_left", "reason"),
    [
        ("pause_resume", "a,b,c,d,e,f", None),
        ("pause_resume", "a,b,c,d,e", "the allocation still has the nodes of 2 of its 3 slices, and the job needs 3"),
        ("replica_resize", "a,c,d", None),
        ("replica_resize", "a,d,e", "the allocation still has the nodes of 0 of its 3 slices, and the job needs 1"),
    ],
)
def test_the_allocation_ends_when_too_few_whole_slices_are_left(monkeypatch, policy, nodes_left, reason):
    assert reason_to_end(monkeypatch, policy, FAKE_NODES_LEFT=nodes_left) == reason


def test_a_preemption_is_found_though_the_controller_does_not_answer_at_first(monkeypatch):
    Path("silence-1").touch()
    assert reason_to_end(monkeypatch, "spot", FAKE_PREEMPT_TIME="2026-01-01T00:00:00") == "Slurm is preempting the job"


def test_slurm_is_not_asked_while_the_job_has_enough_slices(monkeypatch):
    Path("silence-1").touch()
    assert reason_to_end(monkeypatch, "pause_resume", is_short=False, FAKE_NODES_LEFT="a") is None
    assert Path("silence-1").exists()
