# yaml-language-server: $schema=../schemas/policy.schema.json
# For capacity that is taken away often, with little warning, and may be gone for hours.
version: 1
extends: replica_resize

slices:
  poll_interval: 5s
  stable_for: 1m        # a slice that has only just come back is often taken again

retries:
  max: 30               # notices are free; this pays for slices that go without one
  backoff: {max: 1m}

timeouts:
  drain: 12s            # leaves 3s of a 15s grace time to exit in
  wait: 1d

preemption: {grace: 15s}

# So little can be saved in the grace time that it pays to save often.
snapshot: {every: 15s}
checkpoint: {every: 3m}
