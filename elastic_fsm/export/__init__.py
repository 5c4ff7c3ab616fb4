"""Writes job files for Slurm and Kubernetes from a policy. Each runs a supervisor, and an agent on every host."""
