"""The `agent` and `notice` commands, which talk to the port of `run --listen`."""

import asyncio
import socket
from pathlib import Path

import click

from elastic_fsm.cli.common import DURATION, log_to_stderr
from elastic_fsm.cli.exported import worker_pod_exit_code
from elastic_fsm.cli.hooks import take_hook_variables
from elastic_fsm.cli.joining import ADDRESS, NAME, take_token, token_file_option
from elastic_fsm.rpc.agent_messages import Shutdown
from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.helper_messages import JoinSpec
from elastic_fsm.rpc.join_messages import GiveNotice
from elastic_fsm.runtime.logs import logging_in_background

_join_option = click.option("--join", required=True, type=ADDRESS, help="Where the supervisor listens.")


@click.command()
@_join_option
@click.option("--slice", "slice_name", required=True, type=NAME, help="Hosts that give the same name form a slice.")
@click.option(
    "--place", type=click.IntRange(0, 2**31), default=0, help="Orders the hosts of a slice.  [default: by name]"
)
@click.option("--name", type=NAME, help="For the log and the quarantine record.  [default: the host's and the slice's]")
@click.option("--address", metavar="IP", help="Where the other hosts reach this one.  [default: its route to --join]")
@click.option("--wait", type=DURATION, help="For a supervisor.  [default: 10m for the first, then as its policy says]")
@token_file_option
@click.option("--job-run-dir", type=click.Path(path_type=Path), hidden=True)  # in a Kubernetes job file
@click.pass_context
def agent(
    ctx: click.Context,
    join: Address,
    slice_name: str,
    place: int,
    name: str | None,
    address: str | None,
    wait: float | None,
    token_file: Path | None,
    job_run_dir: Path | None,
) -> None:
    """Offer this host to a supervisor that was started with `run --listen`, until its run ends."""
    token = take_token(token_file)
    take_hook_variables()  # they may hold secrets, and are for the supervisor
    from elastic_fsm.agent.joining import JoiningAgent
    from elastic_fsm.agent.processes import free_port

    if address:
        try:
            free_port(address)
        except (OSError, UnicodeError) as error:
            raise click.BadParameter(f"this host cannot listen there: {error}", param_hint="--address") from None
    name = name or f"{socket.gethostname()} ({slice_name})"
    spec = JoinSpec(join, token, slice_name, name, place, address, wait, outlasts_launches=job_run_dir is not None)

    async def serve() -> Shutdown:
        return await JoiningAgent(spec).run()

    log_to_stderr()
    with logging_in_background():
        ending = asyncio.run(serve())
    ctx.exit(worker_pod_exit_code(ending, job_run_dir) if job_run_dir else ending.exit_code)


@click.command()
@_join_option
@click.option("--slice", "slice_name", required=True, type=NAME, help="The name that its agents gave.")
@token_file_option
def notice(join: Address, slice_name: str, token_file: Path | None) -> None:
    """Tell a supervisor that a slice is about to be taken away. The job saves, and stops using it."""
    token = take_token(token_file)
    from elastic_fsm.agent import dialing

    try:
        refusal = dialing.ask(join, token, GiveNotice(slice_name)).refusal
    except OSError as error:
        raise click.ClickException(f"cannot reach a supervisor at {join}: {error}") from None
    if refusal:
        raise click.ClickException(refusal)
    click.echo(f"the supervisor has the notice for {slice_name}")
