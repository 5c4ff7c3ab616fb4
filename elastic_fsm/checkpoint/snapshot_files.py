"""The files in shared memory that make up a snapshot, and how any process on any host reads them.

Each worker writes a header, and a file for each group of its shards that the same processes hold. So workers with the
same shards write files with the same content, and a snapshot is whole while each content is in some surviving file.

A file is array data followed by a JSON table. A shard file's table has each chunk's offset, size and checksum. A header
has no data, and its table is the state's description (see `description.py`). The format has no version, because the
writer and the reader always run the same release.
"""

import collections
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from elastic_fsm.checkpoint import chunks, description
from elastic_fsm.checkpoint.chunks import Bytes, ChunkedArray, DamageError, Position
from elastic_fsm.checkpoint.description import Description
from elastic_fsm.rpc.file_messages import FileInfo, FileSource, ReadRange
from elastic_fsm.rpc.server import RangeClient
from elastic_fsm.rpc.shared_file import SharedFile

ChunkTable = dict[str, tuple[int, int, int]]
"""From `chunk_key` to the chunk's offset, size and checksum."""
Copy = tuple[FileSource, SharedFile | None]
"""Where one copy of a file is, with the file itself if it is on this host."""
Locate = Callable[[str], Sequence[Copy]]
"""Gives the copies of a content, in the order in which to try them."""


def append_table(file: SharedFile, data_bytes: int, content: str, table: Any) -> FileInfo:
    """Completes a file whose first `data_bytes` are written."""
    text = json.dumps(table, separators=(",", ":")).encode()
    os.ftruncate(file.fd, data_bytes + len(text))
    os.pwrite(file.fd, text, data_bytes)
    return FileInfo(secrets.token_hex(8), content, data_bytes + len(text), data_bytes, chunks.crc32(text))


class SnapshotReader:
    """Reads a snapshot's files, each from the first of its copies that can be reached and is undamaged.

    If there is none, it raises `ConnectionError` if some copy could not be reached, and otherwise `DamageError`.
    """

    def __init__(self, locate: Locate, client: RangeClient) -> None:
        """`locate` is asked once for each content that is read."""
        self._locate = locate
        self._client = client
        self._copies: dict[str, Sequence[Copy]] = {}
        self._tables: dict[str, Any] = {}
        self._loading_table = threading.Lock()

    @classmethod
    def of(cls, sources: Iterable[FileSource], local: Mapping[str, SharedFile], client: RangeClient) -> Self:
        """A reader of just these files. `local` has those of this host, by name."""
        copies = collections.defaultdict(list)
        for source in sources:
            copies[source.info.content].append((source, local.get(source.info.name)))
        return cls(copies.__getitem__, client)

    def describe(self, digests: Sequence[str]) -> Description:
        """The whole state's description. `digests` names the header of each process, in order, or one for all."""
        return description.merge([self.table(digest) for digest in digests])

    def table(self, content: str) -> Any:
        with self._loading_table:
            if content not in self._tables:
                self._copies[content] = self._locate(content)
                spans = [
                    (copy, info.table_offset, info.size - info.table_offset, info.table_crc)
                    for copy in self._copies[content]
                    for info in [copy[0].info]
                ]
                self._tables[content] = json.loads(bytes(self._read_first(spans, "a table of the snapshot", None)))
        return self._tables[content]

    def read_chunk(self, content: str, key: str, path: str, buffer: memoryview | None = None) -> Bytes:
        """`path` names the chunk's array in an error. A chunk on this host is read into `buffer`, if there is one."""
        offset, size, crc = self.table(content)[key]
        return self._read_first([(copy, offset, size, crc) for copy in self._copies[content]], path, buffer)

    def open_array(self, described: Description, number: int) -> ChunkedArray:
        """The leaf with that number, which must be one that is kept in shard files."""
        entry = described["leaves"][number]
        shape, shard_shape, chunk_shape = (tuple(entry[name]) for name in ("shape", "shard", "chunks"))
        contents = described["tilings"][entry["tiling"]]

        def read_chunk(position: Position, buffer: memoryview | None) -> Bytes:
            shard = tuple(at * size // span for at, size, span in zip(position, chunk_shape, shard_shape, strict=True))
            content = contents[chunks.ordinal(shard, shape, shard_shape)]
            return self.read_chunk(content, chunks.chunk_key(number, position), entry["path"], buffer)

        return ChunkedArray(shape, np.dtype(entry["dtype"]), chunk_shape, read_chunk, path=entry["path"])

    def _read_first(self, spans: Sequence[tuple[Copy, int, int, int]], what: str, buffer: memoryview | None) -> Bytes:
        if not spans:
            raise ConnectionError(f"could not get {what}: every host that held it has been lost")
        error: Exception = DamageError(f"{what} does not match its checksum")
        for copy, offset, size, crc in spans:
            try:
                if chunks.crc32(data := self._read(copy, offset, size, buffer)) == crc:
                    return data
            except OSError as cause:
                error = ConnectionError(f"could not get {what} from the host that holds it ({cause})")
        raise error

    def _read(self, copy: Copy, offset: int, size: int, buffer: memoryview | None) -> Bytes:
        source, file = copy
        if file:
            if buffer is None:
                return os.pread(file.fd, size, offset)
            os.preadv(file.fd, [buffer], offset)  # a short read fails the checksum
            return buffer
        if source.holder is None:
            raise FileNotFoundError("this host no longer has the file")
        return self._client.read(source.holder, ReadRange(source.info.name, offset, size))
