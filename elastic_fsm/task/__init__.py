"""What a job file of format 1 runs on each host. Today's exports run a supervisor and its agents instead.

Job files outlive a release, so the flags, variables and markers that those files use must stay as they are.
"""
