"""Runs the machine against the real clock, signals and disk. No JAX."""
