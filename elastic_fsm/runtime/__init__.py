"""Runs the state machine against the real clock, signals and disk. Nothing here imports JAX."""
