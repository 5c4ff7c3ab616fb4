"""Names the files that make up a snapshot, and passes them between a process and its host's agent."""

from elastic_fsm.rpc.codec import Message, record
from elastic_fsm.rpc.shared_file import SharedFile


@record
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@record
class FileInfo:
    """Describes one file of a snapshot. `checkpoint/snapshot_files.py` has the format."""

    name: str  # unique to the worker that wrote it; its replicas have the same
    content: str  # files of one snapshot with the same content can stand in for each other
    size: int
    table_offset: int  # where the array data ends, and the JSON begins
    table_crc: int

    @property
    def is_header(self) -> bool:
        return self.table_offset == 0


@record
class FileSource:
    """Where a process can read one copy of a file."""

    info: FileInfo
    holder: Address | None  # None if it is on the reader's own host


@record
class KeepFiles(Message):
    """Process to agent: keep these files under these names, then pass `message` on."""

    names: tuple[str, ...]
    files: tuple[SharedFile, ...]
    message: Message


@record
class WithFiles(Message):
    """Agent to process: a message of the coordinator's, with those of its files that this host has."""

    names: tuple[str, ...]
    files: tuple[SharedFile, ...]
    message: Message


@record
class ReadRange(Message):
    """To another host's `Server`, which answers with bytes and not with a message. No `size` asks for the rest."""

    name: str
    offset: int = 0
    size: int | None = None
