"""Throws seeded faults at the production supervisor: `simulate_supervisor.py [FAULTS] [FIRST_SEED]`.

A violation names its seed, and `simulate_supervisor.py 1 SEED` repeats it exactly.
"""

import itertools
import sys
import time

from simulation.history import Violation, run_history


def simulate(faults, first_seed=0):
    """Gives the number of faults, of histories, and of virtual seconds."""
    injected = seconds = 0
    for count, seed in enumerate(itertools.count(first_seed), start=1):
        world = run_history(seed)
        injected += world.faults
        seconds += world.loop.now
        if injected >= faults:
            return injected, count, seconds
    raise AssertionError


if __name__ == "__main__":
    started = time.monotonic()
    try:
        injected, histories, seconds = simulate(*map(int, sys.argv[1:] or [10_000]))
    except Violation as violation:
        sys.exit(str(violation))
    print(
        f"{injected} faults in {histories} histories ({seconds / 3600:.0f} virtual hours), "
        f"with no violation, in {time.monotonic() - started:.0f} s"
    )
