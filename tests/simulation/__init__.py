"""The production supervisor against fake hosts and a virtual clock. `python tests/simulate_supervisor.py` runs it."""
