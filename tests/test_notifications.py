"""`--notify`, against a webhook on loopback."""

import os
import sys

import pytest
from commands import command
from supervision import TRAIN
from webhook import SECRET, webhook

from elastic_fsm.cli.hooks import read_hooks
from elastic_fsm.runtime import notifications
from elastic_fsm.runtime.hook_calls import HookFailed
from elastic_fsm.runtime.hooks import Hooks

MARKUP = "<b>bold</b> [link](http://127.0.0.1/) <!channel> <@U1> @everyone \udc80"


def ending(message):
    return {"event": "fatal", "step": 3, "message": message, "outcome": "failed", "run_dir": "/runs/a"}


def test_a_long_message_keeps_its_start_and_its_end():
    with webhook() as server:
        notifications.send(server.url, ending(f"my bug {'x' * 10_000} stopping"))
    [post] = server.posts
    assert (post["title"], post["type"]) == ("elastic-fsm: failed at step 3", "failure")
    assert post["message"].startswith("my bug") and post["message"].endswith("stopping\nRun directory: /runs/a")
    assert len(post["message"]) < 1000


@pytest.mark.parametrize(
    ("url", "key", "escaped"),
    [
        ("json://{}?format=html", "message", "&lt;b&gt;bold"),
        ("json://{}?format=markdown", "message", r"\[link\]"),
        ("mmost://{}/token", "text", r"\[link\]"),
    ],
)
def test_error_text_stays_text(url, key, escaped):
    with webhook() as server:
        notifications.send(url.format(server.address), ending(MARKUP))
    text = server.posts[0][key]
    assert escaped in text
    assert not any(mention in text for mention in ("<!channel", "@U1", "@everyone"))


def test_a_refused_notification_shows_its_url_in_no_log_at_any_level(caplog, capfd):
    caplog.set_level(1)
    with webhook(status=500) as server, pytest.raises(HookFailed, match="refused") as raised:
        notifications.send(server.url, ending("my bug"))
    assert server.posts
    assert SECRET not in f"{raised.value} {caplog.text} {capfd.readouterr()}"


def run_command(tmp_path, *flags):
    words = ["--policy", "pause_resume", "--slices", 1, "--run-dir", tmp_path / "run", *flags, TRAIN]
    output = command("run", *words, code=2).output
    assert not (tmp_path / "run").exists()
    return output


def test_a_bad_url_is_a_usage_error_that_does_not_show_it(tmp_path):
    output = run_command(tmp_path, "--notify", f"no-such-service://{SECRET}")
    assert "cannot parse notify URL 1" in output
    assert SECRET not in output


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "`notify` extra" in run_command(tmp_path, "--notify", "json://127.0.0.1:1")
    with pytest.raises(ValueError, match="`notify` extra"):
        Hooks.of((), "json://127.0.0.1:1")


def test_the_variables_add_to_the_flags_and_leave_the_environment(monkeypatch):
    first, second = "json://127.0.0.1:1", f"json://127.0.0.1:2/{SECRET}"
    monkeypatch.setenv("ELASTIC_FSM_ON_EVENT", "cat >> my events")
    monkeypatch.setenv("ELASTIC_FSM_NOTIFY", f"{first}\n{second} ")
    hooks = read_hooks(("true",), (first,))
    assert hooks == Hooks(("true", "cat >> my events"), (first, second))
    assert not {"ELASTIC_FSM_ON_EVENT", "ELASTIC_FSM_NOTIFY"} & os.environ.keys()
    assert SECRET not in repr(hooks)
