"""Open files that can be passed to another process on the same host."""

import os
import tempfile
from typing import Any


class SharedFile:
    """An open file with no name, so that it cannot outlive its last holder, and nobody else can open it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def in_memory(cls) -> "SharedFile":
        if hasattr(os, "memfd_create"):
            file = cls(os.memfd_create("elastic-fsm"))
            os.fchmod(file.fd, 0o600)
            return file
        with tempfile.TemporaryFile() as unlinked:
            return cls(os.dup(unlinked.fileno()))

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)
