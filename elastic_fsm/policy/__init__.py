"""Reads a policy file into a frozen `Policy`."""
