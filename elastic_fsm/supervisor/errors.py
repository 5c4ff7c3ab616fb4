"""The exceptions that stand for those of another process."""

import textwrap


class ScriptExit(SystemExit):
    """The training is complete, but a script failed afterwards."""


class WorkerError(Exception):
    """Carries the text of a worker's exception, which itself is never unpickled."""

    def __init__(
        self, message: str, traceback: str = "", rank: int | None = None, exit_code: int | None = None
    ) -> None:
        """`exit_code` is what the script gave `sys.exit` before its run began."""
        super().__init__(message)
        self.exit_code = exit_code
        self.traceback = textwrap.indent(traceback, "" if rank is None else f"[rank {rank}] ")
