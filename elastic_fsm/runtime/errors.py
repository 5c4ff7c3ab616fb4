"""The exceptions with which a run ends."""


class ElasticRuntimeError(RuntimeError):
    """The run cannot go on: the policy's retries or time are used up, or its run directory cannot be used."""


class Preempted(SystemExit):
    """A signal told the run to stop. Call again with the same run directory to continue it."""
