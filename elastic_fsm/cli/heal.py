"""`elastic-fsm heal`: runs the cell healer until it is told to stop."""

import queue
import signal
from pathlib import Path

import click

from elastic_fsm.cli.common import log_to_stderr
from elastic_fsm.healer.service import start_healer
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.runtime.signals import handlers, hang_up, report_signals

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.option("--policy", default="heal_cells", show_default=True, help="A policy file, or a bundled name.")
@click.option("--cells-url", required=True, metavar="URL", help="The cell API's server, such as http://127.0.0.1:8080.")
@click.option("--dry-run", is_flag=True, help="Only log what would be done.")
@click.option("--state-file", type=_FILE, help="Where to record the cells that are suspended, for the next healer.")
@click.option("--exempt", multiple=True, metavar="CELL", help="Never suspend or resume this cell. May be repeated.")
@click.option("--exempt-file", type=_FILE, help="More exempt cells, one a line. It is read again at each poll.")
def heal(
    policy: str,
    cells_url: str,
    dry_run: bool,
    state_file: Path | None,
    exempt: tuple[str, ...],
    exempt_file: Path | None,
) -> None:
    """Restart the sick cells of a cell API, until SIGTERM or Ctrl-C. Exits 1 if a heal leaves one suspended.

    The API reports a crashed cell as suspended, so exempt a cell before you suspend it yourself.
    """
    loaded = load_policy(policy)
    stop_signals: queue.SimpleQueue[str] = queue.SimpleQueue()
    log_to_stderr()
    with report_signals(("SIGTERM", "SIGINT", *hang_up()), stop_signals.put):
        try:
            healer = start_healer(
                loaded,
                cells_url=cells_url,
                dry_run=dry_run,
                state_file=state_file,
                exempt=exempt,
                exempt_file=exempt_file,
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        stop_signals.get()
        with handlers({signal.SIGINT: signal.default_int_handler}):  # a second Ctrl-C exits at once
            if healer.stop():
                raise SystemExit(1)
