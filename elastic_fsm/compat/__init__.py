"""A drop-in for `pathwaysutils.elastic` 0.1.14. Its arguments become a policy, which our state machine runs."""
