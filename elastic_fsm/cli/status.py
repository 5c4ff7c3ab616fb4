import click


@click.command()
def status() -> None:
    """Show where a run stands."""
