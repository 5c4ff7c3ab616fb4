"""Keeps track of which host holds which shard, and directs replication, checkpoint writes and restores.

It sees names and sizes, and never array data. It runs in the supervisor or, if there is none, in process 0.
"""
