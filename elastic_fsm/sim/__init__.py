"""Simulates a policy on a failure trace.

This package supplies the clock, the slices and the costs. Every decision comes from the production machine.
"""
