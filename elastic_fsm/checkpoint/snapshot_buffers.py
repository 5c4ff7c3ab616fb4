"""The shared memory that a process copies its shards into. It is reused, since new pages cost more than the copy."""

import mmap
import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elastic_fsm.checkpoint import chunks, description, transfer
from elastic_fsm.checkpoint.local_shards import LocalShards, Shard
from elastic_fsm.checkpoint.snapshot import StateSnapshot
from elastic_fsm.checkpoint.snapshot_files import append_table
from elastic_fsm.rpc.file_messages import FileInfo
from elastic_fsm.rpc.shared_file import SharedFile
from elastic_fsm.runtime.background import in_background


class _Buffer:
    def __init__(self, size: int) -> None:
        self.file = SharedFile.in_memory()
        os.ftruncate(self.file.fd, size)
        self.memory = np.frombuffer(mmap.mmap(self.file.fd, size), np.uint8)


class SnapshotBuffers:
    """Room for one process's part of one snapshot: a file for each content."""

    def __init__(self) -> None:
        self._buffers: dict[str, _Buffer] = {}
        self._allocating: Future[None] | None = None

    @property
    def is_allocating(self) -> bool:
        return self._allocating is not None and not self._allocating.done()

    def allocate_in_background(self, file_bytes: Mapping[str, int]) -> None:
        def touch_pages() -> None:
            self._resize(file_bytes)
            for buffer in self._buffers.values():
                buffer.memory[:: mmap.PAGESIZE] = 0

        self._allocating = in_background(touch_pages)

    def fill(self, shards: LocalShards, flattened: StateSnapshot) -> None:
        """Copies the shards from the devices. This is the only part of a snapshot that the steps must wait for."""
        if self._allocating:
            self._allocating.result()
        self._resize(shards.file_bytes)
        transfer.to_host(
            [
                (self.view(content, shard), shard.data_in(flattened))
                for content, own in shards.by_content.items()
                for shard in own
            ]
        )

    def view(self, content: str, shard: Shard) -> NDArray[Any]:
        return np.ndarray(shard.shape, shard.dtype, self._buffers[content].memory, shard.offset)

    def finish(self, shards: LocalShards) -> list[tuple[FileInfo, SharedFile]]:
        """Adds the checksums to the files that `fill` has filled. Returns them, after a new file with the header."""
        header, header_file = shards.header(), SharedFile.in_memory()
        files = [(append_table(header_file, 0, description.digest(header), header), header_file)]
        for content, own in shards.by_content.items():
            buffer = self._buffers[content]
            spans = (span for shard in own for span in shard.chunk_spans())
            table = {key: (at, size, chunks.crc32(buffer.memory[at : at + size])) for key, at, size in spans}
            files.append((append_table(buffer.file, len(buffer.memory), content, table), buffer.file))
        return files

    def _resize(self, file_bytes: Mapping[str, int]) -> None:
        kept = {content: old for content, old in self._buffers.items() if len(old.memory) == file_bytes.get(content)}
        self._buffers = {content: kept.get(content) or _Buffer(size) for content, size in file_bytes.items()}
