"""Writes job files for Slurm and Kubernetes from a policy. Each runs `python -m elastic_fsm.task` on every host."""
