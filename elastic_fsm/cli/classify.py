"""The `classify` command."""

import sys

import click

from elastic_fsm.cli.common import echo_lines
from elastic_fsm.lint.repeated_error import forecast
from elastic_fsm.machine.classification import classify_pasted
from elastic_fsm.policy.bundled import DEFAULT_POLICY
from elastic_fsm.policy.loader import load_policy

MAX_BYTES = 1_000_000


@click.command()
@click.option("--policy", default=DEFAULT_POLICY, show_default=True, help="A policy file, or a bundled name.")
@click.argument("message", nargs=-1)
def classify(policy: str, message: tuple[str, ...]) -> None:
    """Say what kind an error is, and what a policy would do. Paste its message or traceback, or pipe it in."""
    loaded = load_policy(policy)
    text = " ".join(message)
    if text in ("", "-"):
        text = sys.stdin.buffer.read(MAX_BYTES).decode(errors="replace")
    if not text.strip():
        raise click.UsageError("give an error message, as an argument or on standard input")
    verdict = classify_pasted(text, loaded.errors)
    echo_lines([f"{verdict.kind}, by the rule {verdict.rule}", *forecast(loaded, verdict.kind)])
