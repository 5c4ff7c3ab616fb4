"""Heals the cells of another system, through its HTTP API or the user's own functions.

`machine/healing.py` makes the decisions. This package polls the cells, and makes the calls that it asks for.
"""
