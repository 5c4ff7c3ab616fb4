"""The `elastic-fsm` command. Each subcommand is one thin module, and imports the slow parts only when it runs."""

from typing import Any

import click

from elastic_fsm.cli import export_kubernetes  # noqa: F401  (adds its subcommands to `export`)
from elastic_fsm.cli.agent import agent, notice
from elastic_fsm.cli.checkpoints import checkpoints
from elastic_fsm.cli.classify import classify
from elastic_fsm.cli.ctl import ctl
from elastic_fsm.cli.demo import demo
from elastic_fsm.cli.export import export
from elastic_fsm.cli.generate import generate
from elastic_fsm.cli.graph import graph
from elastic_fsm.cli.heal import heal
from elastic_fsm.cli.lint import lint, replay
from elastic_fsm.cli.report import report
from elastic_fsm.cli.run import run
from elastic_fsm.cli.show import policies, show
from elastic_fsm.cli.simulate import simulate
from elastic_fsm.cli.status import status
from elastic_fsm.cli.tune import tune
from elastic_fsm.lint.formats import printable
from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.runtime.endings import exit_code
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.sim.trace import TraceError
from elastic_fsm.supervisor.errors import WorkerError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PolicyError as error:
            click.echo(str(error), err=True)
            ctx.exit(1)
        except TraceError as error:
            raise click.ClickException(printable(str(error))) from error
        except KeyboardInterrupt as error:
            ctx.exit(exit_code(error))
        except (ElasticRuntimeError, WorkerError) as error:
            if isinstance(cause := error.__cause__ or error, WorkerError):
                click.echo(cause.traceback, err=True, nl=False)
                if cause.exit_code is not None:
                    ctx.exit(cause.exit_code)
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[
        agent,
        checkpoints,
        classify,
        ctl,
        demo,
        export,
        generate,
        graph,
        heal,
        lint,
        notice,
        policies,
        replay,
        report,
        run,
        show,
        simulate,
        status,
        tune,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="elastic-fsm")
def main() -> None:
    """Keeps JAX training alive when slices fail, hang or are preempted."""
