"""The exceptions with which a run ends."""

from elastic_fsm.rpc.storage_messages import TaskFailed


class ElasticRuntimeError(RuntimeError):
    """The run cannot go on: the policy's retries or time are used up, or its run directory cannot be used."""


class Preempted(SystemExit):
    """A signal told the run to stop. Call again with the same run directory to continue it."""


class Stopped(SystemExit):
    """`elastic-fsm ctl stop` has ended the run. Unlike `Preempted`, it is no reason to start the run again."""


class StorageError(ElasticRuntimeError):
    """A snapshot or a checkpoint could not be written or read. `failure` has the cause, already classified."""

    def __init__(self, failure: TaskFailed) -> None:
        super().__init__(failure.message)
        self.failure = failure
