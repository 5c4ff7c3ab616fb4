"""The `policies` and `show` commands."""

import json
import math
from collections.abc import Iterator
from typing import Any

import click
import yaml

from elastic_fsm.cli.common import echo_lines
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import load_policy, policy_to_data
from elastic_fsm.policy.model import Policy


@click.command()
def policies() -> None:
    """List the bundled policies."""
    for name, path in bundled_policies().items():
        summary = path.read_text().splitlines()[1].removeprefix("# ")  # the first line is for editors
        click.echo(f"{name:<16}{summary}")


@click.command()
@click.argument("policy")
def show(policy: str) -> None:
    """Print a policy fully resolved, with where each value came from."""
    loaded = load_policy(policy)
    echo_lines(_lines(loaded, policy_to_data(loaded), ()))


def _lines(policy: Policy, data: dict[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    """`data` as lines of YAML, each with a comment that says where its value was set."""
    for key, value in data.items():
        head, setting = f"{'  ' * len(path)}{key}:", policy.settings.get(".".join((*path, key)))
        if isinstance(value, dict):
            yield head
            yield from _lines(policy, value, (*path, key))
        elif setting or not isinstance(value, list) or not value:
            yield f"{head} {_inline(value)}".ljust(30) + (f"  # {setting.position}" if setting else "")
        else:
            yield head
            for entry, original in zip(value, getattr(policy, key), strict=True):
                yield f"  - {_inline(entry)}  # {original.position}"


def _inline(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf).strip()[1:-1]
    return json.dumps(value) if "\n" in text else text.replace("'on':", "on:")
