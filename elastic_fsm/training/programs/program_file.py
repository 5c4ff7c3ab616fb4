"""The file of a kept program: a line of JSON, its constants, and then XLA's executable. It lives only in memory."""

import functools
import hashlib
import json
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.training.jax_patches import Compilation
from elastic_fsm.training.programs.interface import Interface, require_within_limit


def write_program(
    fingerprint: str, interface: Interface, constants: Sequence[NDArray[Any]], executable: bytes
) -> tuple[SharedFile, str]:
    """Returns the file and its digest."""
    header = json.dumps([fingerprint, interface]).encode() + b"\n"
    content = b"".join([header, *(each.tobytes() for each in constants), executable])
    require_within_limit(len(content))
    file = SharedFile.in_memory()
    with open(file.fd, "wb", closefd=False) as stream:
        stream.write(content)
    return file, hashlib.sha256(content).hexdigest()


class KeptProgram:
    def __init__(self, file: SharedFile, digest: str) -> None:
        self._content = mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ)
        self._digest = digest
        self._executable: Any = None
        self.fingerprint: str
        self.interface: Interface
        self.fingerprint, self.interface = json.loads(self._content.readline())
        self._header_bytes = self._content.tell()

    @functools.cached_property
    def is_intact(self) -> bool:
        return hashlib.sha256(self._content).hexdigest() == self._digest

    def constants(self) -> list[NDArray[Any]]:
        arrays, offset = [], self._header_bytes
        for shape, dtype, _digest in self.interface["constants"]:
            arrays.append(np.ndarray(shape, dtype, self._content, offset))
            offset += arrays[-1].nbytes
        return arrays

    def serialize(self) -> bytes:
        return self._content[self._header_bytes + sum(each.nbytes for each in self.constants()) :]

    def load(self, compilation: Compilation) -> Any:
        """Returns the executable, which is loaded onto the devices only once."""
        if self._executable is None:
            self._executable = compilation.load(self.serialize())
        return self._executable
