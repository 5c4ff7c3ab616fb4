"""The size of the demo's job and the faults to inject, shared by the runner and the training script."""

SLICES, DEVICES_PER_SLICE, STEPS = 4, 2, 40

FAULTS = ((8, 0, "SIGKILL"), (17, 2, "SIGSTOP"), (26, 1, "SIGTERM"))
"""The step, the slice, and the signal that its process gets."""

# Under a policy that watches the loss, the faults are ones that stop no process. Each number is a step.
SILENT_STEPS = 130
PASSING_NAN_AT = 8
BAD_BATCH_AT = 25
CORRUPT_SLICE, CORRUPT_FROM = 2, 40
SLOW_SLICE, SLOW_FROM = 1, 60
