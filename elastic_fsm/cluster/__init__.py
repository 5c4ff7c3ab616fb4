"""Starts agents on this machine or on Ray, or lets them join, and passes on the cluster's notices."""
