# yaml-language-server: $schema=../schemas/policy.schema.json
# For capacity that is taken away often, with little warning, and may be gone for days or weeks.
version: 1
extends: replica_resize

slices:
  poll_interval: 5s
  stable_for: 1m        # a slice that has only just come back is often taken again

retries:
  max: 30               # a preemption with a notice spends no retry; these are for those without
  backoff: {max: 1m}

timeouts:
  drain: 12s            # leaves 3s of a 15s grace time to exit in
  wait: 60d             # longer than any of SkyPilot's spot traces, so only a forgotten job gives up

preemption: {grace: 15s}

# The grace time is often too short for a checkpoint, so save often.
snapshot: {every: 15s}
checkpoint: {every: 3m}
