"""The `graph` command."""

import click

from elastic_fsm.lint.diagram import as_dot, as_mermaid
from elastic_fsm.policy.loader import load_policy

_FORMATS = {"mermaid": as_mermaid, "dot": as_dot}


@click.command()
@click.option("--format", "format_", type=click.Choice(list(_FORMATS)), default="mermaid", show_default=True)
@click.argument("policy")
def graph(format_: str, policy: str) -> None:
    """Draw a policy's table."""
    click.echo(_FORMATS[format_](load_policy(policy)), nl=False)
