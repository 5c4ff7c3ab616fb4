"""Replays a failure trace through the machine. Supplies the clock, the slices and the costs, and decides nothing."""
