"""Sends a hook's events to people, through Apprise.

Apprise runs in a child process whose output is discarded. It and the libraries beneath it log URLs and tokens, and
no logging set-up of the user's can show those from there. A process can also be ended when a service hangs.
"""

import importlib.util
import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.runtime import apprise_process
from elastic_fsm.runtime.hook_calls import LIMIT_SECONDS, HookFailed, hook_environment

MAX_MESSAGE_LENGTH = 800  # Discord refuses a message of 2,000 characters, and escaping can double the length

_TYPES = {Outcome.COMPLETED: "success", Outcome.FAILED: "failure"}
# Chat services act on @everyone, <!channel> and the like even in plain text.
_MENTION = re.compile(r"@(?=\S)|<(?=[!#])")
_ZERO_WIDTH_SPACE = "\u200b"


def check_urls(urls: Sequence[str]) -> None:
    """Raises `ValueError` unless Apprise can parse them all. Nothing is sent."""
    if urls and importlib.util.find_spec("apprise") is None:
        raise ValueError("notifications need Apprise; install this package's `notify` extra")
    for number, url in enumerate(urls, 1):
        code = _run_apprise({"url": url})
        if code == apprise_process.BAD_URL:
            raise ValueError(
                f"Apprise cannot parse notify URL {number}, which is not shown as it may hold a secret; "
                "`apprise --details` lists the forms that it takes"
            )
        if code:
            raise ValueError(f"Apprise could not check notify URL {number}; see whether `apprise --version` works")


def send(url: str, event: Mapping[str, Any]) -> None:
    # Apprise does not escape a title for every service, so it has only words of ours.
    title = f"elastic-fsm: {event.get('outcome', event['event'])} at step {event['step']}"
    body = _shortened(event["message"]) + (f"\nRun directory: {event['run_dir']}" if event["run_dir"] else "")
    kind = _TYPES.get(event.get("outcome", ""), "warning")
    if code := _run_apprise({"url": url, "title": title, "body": _as_plain_text(body), "type": kind}):
        raise HookFailed(
            "the service refused it, or could not be reached"
            if code == apprise_process.NOT_SENT
            else "Apprise crashed, or ran out of time"
        )


def _run_apprise(request: dict[str, str]) -> int:
    """The URL goes in on standard input, where `ps` does not show it."""
    return subprocess.run(
        [sys.executable, "-P", apprise_process.__file__, str(LIMIT_SECONDS)],  # -P: our folder stays off its path
        input=json.dumps(request).encode(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=hook_environment(),
        start_new_session=True,
    ).returncode


def _shortened(message: str) -> str:
    """Keeps the end too, which says what the run does next."""
    half = MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= MAX_MESSAGE_LENGTH else f"{message[:half]} ... {message[-half:]}"


def _as_plain_text(text: str) -> str:
    printable = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
    return _MENTION.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", printable)
