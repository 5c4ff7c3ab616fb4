"""The snapshot files that one host's agent holds. It keeps them, hands them out, and copies them from other hosts."""

import contextlib
import functools
from collections.abc import Callable, Iterable

from elastic_fsm.rpc import agent_messages as wire
from elastic_fsm.rpc.codec import Message
from elastic_fsm.rpc.file_messages import KeepFiles, WithFiles
from elastic_fsm.rpc.handover_messages import SnapshotRecord
from elastic_fsm.rpc.helper_messages import FileKept, FilesReleased
from elastic_fsm.rpc.server import RangeClient
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.runtime.background import off_loop


class HostFiles:
    def __init__(self, token: str, timeout: float, on_change: Callable[[Message], None] = lambda change: None) -> None:
        """`on_change` gets a `FileKept` or a `FilesReleased` for each change."""
        self.by_name: dict[str, SharedFile] = {}
        self.records: dict[str, SnapshotRecord] = {}  # by the snapshot's name
        self._token = token
        self._timeout = timeout
        self._on_change = on_change

    def find(self, name: str) -> SharedFile:
        """For the host's `Server`."""
        if file := self.by_name.get(name):
            return file
        raise FileNotFoundError("this host no longer has the file")

    def keep_from(self, process: int, message: Message) -> wire.FromProcess:
        """Keeps any files that came with a process's message, and returns what to pass on to the coordinator."""
        if not isinstance(message, KeepFiles):
            return wire.FromProcess(process, message)
        for name, file in zip(message.names, message.files, strict=True):
            self._keep(name, file)
        return wire.FromProcess(process, message.message, message.names)

    def attach(self, names: Iterable[str], message: Message) -> WithFiles:
        held = tuple(name for name in names if name in self.by_name)
        return WithFiles(held, tuple(self.by_name[name] for name in held), message)

    async def fetch(self, request: wire.Fetch) -> wire.Fetched:
        try:
            with contextlib.closing(RangeClient(self._token, self._timeout)) as client:
                file = await off_loop(functools.partial(client.copy_file, request.holder, request.name))
        except OSError as error:
            return wire.Fetched(request.name, str(error))
        self._keep(request.name, file)
        return wire.Fetched(request.name)

    def release(self, request: wire.Release) -> None:
        for name in request.names:
            self.by_name.pop(name, None)
        self.records = {
            name: record
            for name, record in self.records.items()
            if any(file.info.name in self.by_name for file in record.files)
        }
        self._on_change(FilesReleased(request.names))

    def _keep(self, name: str, file: SharedFile) -> None:
        self.by_name[name] = file
        self._on_change(FileKept(name, file))
