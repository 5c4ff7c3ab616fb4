"""Every recovery decision, as pure functions: no I/O, clock, thread, randomness or JAX."""
