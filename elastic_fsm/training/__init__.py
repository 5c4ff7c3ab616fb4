"""Everything that touches JAX: the step loop, probes, snapshots and checkpoints."""
