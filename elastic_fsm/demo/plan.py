"""What the demo and its script both know."""

SLICES, DEVICES_PER_SLICE, STEPS = 4, 2, 40

FAULTS = ((8, 0, "SIGKILL"), (17, 2, "SIGSTOP"), (26, 1, "SIGTERM"))
"""The step, the slice, and the signal that its process gets."""
