"""The size of the demo's job and the faults to inject, shared by the runner and the training script."""

SLICES, DEVICES_PER_SLICE, STEPS = 4, 2, 40

FAULTS = ((8, 0, "SIGKILL"), (17, 2, "SIGSTOP"), (26, 1, "SIGTERM"))
"""The step, the slice, and the signal that its process gets."""
