"""Heals the cells of another system, through its HTTP API or the user's own functions."""
