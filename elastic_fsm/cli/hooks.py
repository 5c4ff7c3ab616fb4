"""The flags that name whom to tell of a run's incidents."""

import os
from collections.abc import Callable

import click

from elastic_fsm.runtime.hook_calls import NOTIFY_VARIABLE
from elastic_fsm.runtime.hooks import Hooks

ON_EVENT_VARIABLE = "ELASTIC_FSM_ON_EVENT"

_on_event_option = click.option(
    "--on-event",
    metavar="COMMAND",
    multiple=True,
    help="Run this shell command for each incident and for the ending, with a JSON object on its standard input. "
    f"Repeatable. ${ON_EVENT_VARIABLE} adds one.",
)
_notify_option = click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    help="Send each incident and the ending to this Apprise URL: Slack, mail and more. Repeatable. "
    f"${NOTIFY_VARIABLE} adds more, separated by spaces, and keeps them out of job files and `ps`.",
)


def hook_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the arguments `on_event` and `notify`."""
    return _on_event_option(_notify_option(command))


def take_hook_variables() -> tuple[list[str], list[str]]:
    """Returns the environment's commands and URLs, and removes them from it, so that no worker inherits a secret."""
    command = os.environ.pop(ON_EVENT_VARIABLE, "")
    return [command] if command.strip() else [], os.environ.pop(NOTIFY_VARIABLE, "").split()


def read_hooks(on_event: tuple[str, ...], notify: tuple[str, ...]) -> Hooks:
    """The flags' hooks, then the environment's. One that is named twice is told once."""
    commands, urls = take_hook_variables()
    try:
        return Hooks.of(dict.fromkeys([*on_event, *commands]), dict.fromkeys([*notify, *urls]))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
