"""The step loop, and the ways to run it: in one process, under a supervisor, or under another launcher."""
