"""The exceptions with which a run ends."""


class ElasticRuntimeError(RuntimeError):
    """The run cannot go on: the policy's retries or time are used up, or its run folder cannot be used."""


class Preempted(SystemExit):
    """The run was told to leave. Call again with the same run folder to continue it."""
