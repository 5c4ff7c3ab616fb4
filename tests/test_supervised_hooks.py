"""A command and a webhook hear from the real supervisor, when no worker is left to tell them."""

import pytest
from supervision import ENVIRONMENT, Supervised, records, write_policy, write_script
from support import wait_until
from webhook import SECRET, webhook

pytestmark = pytest.mark.long

SCRIPT = """
    import os, signal, threading
    from elastic_fsm import run_with_policy

    print(os.environ, flush=True)

    def step(state, ctx):
        if (ctx.attempt, ctx.step) == (1, 2):
            {fault}

    run_with_policy(step, "pause_resume", num_steps=4)
"""


def hear(folder, fault, code, **changes):
    """Returns what the command heard, having checked that the webhook heard the same."""
    with webhook() as server:
        job = Supervised(
            folder,
            write_policy(folder, **changes),
            flags=("--slices", "1", "--on-event", f"cat >> {folder}/heard.jsonl; env"),
            script=write_script(folder, SCRIPT.format(fault=fault)),
            environment=ENVIRONMENT | {"ELASTIC_FSM_NOTIFY": server.url},
        ).ends_with(code)
        heard = records(folder, "heard")
        wait_until(lambda: len(server.posts) == len(heard))
    assert {post["message"] for post in server.posts} == {
        f"{each['message']}\nRun directory: {job.run_dir}" for each in heard
    }
    assert not [file for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    return heard


def test_a_bug(tmp_path):
    [ending] = hear(tmp_path, "raise ZeroDivisionError('my own bug')", code=1)
    assert (ending["event"], ending["outcome"]) == ("fatal", "failed")
    assert "my own bug" in ending["message"]


def test_a_death_with_no_retries_left(tmp_path):
    [ending] = hear(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)", code=1, retries={"max": 0})
    assert ending["outcome"] == "failed"
    assert "SIGKILL" in ending["message"] and "retries.max" in ending["message"]


def test_a_hang(tmp_path):
    heard = hear(tmp_path, "threading.Event().wait()", code=0, timeouts={"step": "1s"})
    assert [(each["event"], each.get("outcome")) for each in heard] == [("hang", None), ("finished", "completed")]
