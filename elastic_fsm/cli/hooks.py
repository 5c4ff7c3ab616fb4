"""The flags that name whom to tell of a run's incidents."""

from collections.abc import Callable

import click

from elastic_fsm.runtime.hooks import Hooks


def hook_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the arguments `on_event` and `notify`."""
    command = click.option("--notify", metavar="URL", multiple=True)(command)
    return click.option("--on-event", metavar="COMMAND", multiple=True)(command)


def read_hooks(on_event: tuple[str, ...], notify: tuple[str, ...]) -> Hooks:
    return Hooks(on_event, notify)
