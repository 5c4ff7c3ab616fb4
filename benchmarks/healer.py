"""Heals 100 of 1,000 cells, which are real processes behind a real server: in parallel, and one at a time."""

import sys
import tempfile
import time
from pathlib import Path

from common import finish, policy, report

from elastic_fsm import start_healer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cell_server import CellServer

SPEEDUP = 20  # the bundled waits are divided by this
WAIT = f"{10 / SPEEDUP}s"


def heal_all(server, **healing):
    """Crashes every tenth cell, and returns the seconds until all of them run again."""
    sick = list(server.cells.values())[::10]
    for cell in sick:
        cell.crash()
    server.patches.clear()
    sped_up = policy(
        "heal_cells", slices={"poll_interval": WAIT}, healing={"resume_delay": WAIT, "cooldown": WAIT} | healing
    )
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as directory,
        start_healer(sped_up, cells_url=server.url, state_file=f"{directory}/state"),
    ):
        while not all(cell.is_alive for cell in sick):
            time.sleep(0.01)
        seconds = time.perf_counter() - started
    assert server.touched() == {cell.name for cell in sick} and len(server.patches) == 2 * len(sick)
    return seconds


with CellServer([f"cell-{index}" for index in range(1000)]) as cells:
    in_series = heal_all(cells, parallel=1)
    print(f"     one at a time: {in_series:.1f} s")
    for name, changes, target in ("16 at a time, as bundled", {}, 10), ("all at once", {"parallel": "all"}, 30):
        seconds = heal_all(cells, **changes)
        report(
            f"{name}: {seconds:.1f} s, {in_series / seconds:.0f} x faster (target {target} x)",
            in_series / seconds > target,
        )
finish()
