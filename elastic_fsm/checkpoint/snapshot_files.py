"""The files in shared memory that make up a snapshot, and how any process on any host reads them.

Each worker writes a header, and a file for each group of its shards that the same processes hold. So workers with the
same shards write files with the same content, and a snapshot is whole while each content is in some surviving file.

A file is array data followed by a JSON table. A shard file's table has each chunk's offset, size and checksum. A header
has no data, and its table is the state's description (see `description.py`). The format has no version, because the
writer and the reader always run the same release.
"""

import json
import os
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from elastic_fsm.checkpoint import chunks, description
from elastic_fsm.checkpoint.chunks import Bytes, ChunkedArray, DamageError, Position
from elastic_fsm.checkpoint.description import Description
from elastic_fsm.rpc.file_messages import FileInfo, FileSource, ReadRange
from elastic_fsm.rpc.server import RangeClient
from elastic_fsm.rpc.shared_file import SharedFile

ChunkTable = dict[str, tuple[int, int, int]]
"""From `chunk_key` to the chunk's offset, size and checksum."""


def chunk_key(leaf: int, position: Position) -> str:
    return f"{leaf}/{chunks.position_name(position)}"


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

    def __init__(self, sources: Iterable[FileSource], local: Mapping[str, SharedFile], client: RangeClient) -> None:
        """`local` has the files of this host, by name."""
        self._sources: dict[str, list[FileSource]] = {}
        for source in sources:
            self._sources.setdefault(source.info.content, []).append(source)
        self._local = local
        self._client = client
        self._tables: dict[str, Any] = {}
        self._loading_table = threading.Lock()

    def header(self) -> Description:
        """The header of any one process, for what is the same in all."""
        content = next(content for content, sources in self._sources.items() if sources[0].info.is_header)
        return dict(self.table(content))

    def describe(self, digests: Sequence[str]) -> Description:
        """The whole state's description. `digests` names the header of each process, in order, or one for all."""
        return description.merge([self.table(digest) for digest in digests])

    def table(self, content: str) -> Any:
        with self._loading_table:
            if content not in self._tables:
                spans = [
                    (
                        source,
                        source.info.table_offset,
                        source.info.size - source.info.table_offset,
                        source.info.table_crc,
                    )
                    for source in self._sources[content]
                ]
                self._tables[content] = json.loads(bytes(self._read_first(spans, "a table of the snapshot", None)))
        return self._tables[content]

    def read_chunk(self, content: str, key: str, path: str, buffer: memoryview | None = None) -> Bytes:
        """`path` names the chunk's array in an error. A chunk on this host is read into `buffer`, if there is one."""
        offset, size, crc = self.table(content)[key]
        return self._read_first([(source, offset, size, crc) for source in self._sources[content]], path, buffer)

    def open_array(self, described: Description, number: int) -> ChunkedArray:
        """The leaf with that number, which must be one that is kept in shard files."""
        entry = described["leaves"][number]
        shape, shard_shape, chunk_shape = (tuple(entry[name]) for name in ("shape", "shard", "chunks"))
        contents = described["tilings"][entry["tiling"]]

        def read_chunk(position: Position, buffer: memoryview | None) -> Bytes:
            shard = tuple(at * size // span for at, size, span in zip(position, chunk_shape, shard_shape, strict=True))
            content = contents[chunks.ordinal(shard, shape, shard_shape)]
            return self.read_chunk(content, chunk_key(number, position), entry["path"], buffer)

        return ChunkedArray(shape, np.dtype(entry["dtype"]), chunk_shape, read_chunk, path=entry["path"])

    def _read_first(
        self, spans: Iterable[tuple[FileSource, int, int, int]], what: str, buffer: memoryview | None
    ) -> Bytes:
        error: Exception = DamageError(f"{what} does not match its checksum")
        for source, offset, size, crc in spans:
            try:
                if chunks.crc32(data := self._read(source, offset, size, buffer)) == crc:
                    return data
            except OSError as cause:
                error = ConnectionError(f"could not get {what} from the host that holds it ({cause})")
        raise error

    def _read(self, source: FileSource, offset: int, size: int, buffer: memoryview | None) -> Bytes:
        if file := self._local.get(source.info.name):
            if buffer is None:
                return os.pread(file.fd, size, offset)
            os.preadv(file.fd, [buffer], offset)  # a short read fails the checksum
            return buffer
        if source.holder is None:
            raise FileNotFoundError("this host no longer has the file")
        return self._client.read(source.holder, ReadRange(source.info.name, offset, size))
