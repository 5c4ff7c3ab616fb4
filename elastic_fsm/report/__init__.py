"""Reads a real run from its journal, and shows results."""
