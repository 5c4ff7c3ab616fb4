"""Heals 100 of 1,000 cells, which are real processes behind a real server: in parallel, and one at a time."""

import sys
import tempfile
import time
from pathlib import Path

from common import finish, policy, report

from elastic_fsm import start_healer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cell_server import CellServer

HASTE = 20  # the bundled waits, divided by this
WAIT = f"{10 / HASTE}s"


def heal_all(server, **healing):
    sick = list(server.cells.values())[::10]
    for cell in sick:
        cell.kill()
    server.patches.clear()
    hurried = policy(
        "heal_cells", slices={"poll_interval": WAIT}, healing={"resume_delay": WAIT, "cooldown": WAIT} | healing
    )
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        start_healer(hurried, cells_url=server.url, state_file=f"{folder}/state"),
    ):
        while not all(cell.is_alive for cell in sick):
            time.sleep(0.01)
        seconds = time.perf_counter() - started
    assert server.touched() == {cell.name for cell in sick} and len(server.patches) == 2 * len(sick)
    return seconds


with CellServer([f"cell-{index}" for index in range(1000)]) as cells:
    alone = heal_all(cells, parallel=1)
    print(f"     one at a time: {alone:.1f} s")
    for name, changes, target in ("16 at a time, as bundled", {}, 10), ("all at once", {"parallel": "all"}, 30):
        seconds = heal_all(cells, **changes)
        report(f"{name}: {seconds:.1f} s, {alone / seconds:.0f} x faster (target {target} x)", alone / seconds > target)
finish()
