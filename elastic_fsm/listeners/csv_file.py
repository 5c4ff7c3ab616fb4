"""A CSV file with a row for each step.

Every row ends in CR LF, and no cell holds a CR. So rows can be found from the end of the file, even past one that was
cut short, and a rollback reads only the rows that it removes.
"""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from elastic_fsm.listeners.file_listener import FileListener, Values

MAX_REWRITES = 256
"""New names rewrite the file. Without a limit, a name that holds the step would do so at every step."""

_OWN_COLUMNS = ("step", "attempt")
_END = b"\r\n"
_BLOCK_BYTES = 2**16


class CsvListener(FileListener):
    """Writes the logged values to a CSV file: a row for each step that logs, and a column for each name.

    A rollback removes the rows of the steps that will run again. Only process 0 writes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._columns: dict[str, None] = {}
        self._row: Values = {}
        self._row_start = 0
        self._rewrites = 0

    def _go_back(self, step: int) -> None:
        file = self._open(self._path, "a+b")
        file.seek(0)
        header = file.readline()
        if header and not (header.startswith(_encode(_OWN_COLUMNS).rstrip()) and header.endswith(_END)):
            raise ValueError(f"{self._path} was not written by CsvListener; name another file, or delete it")
        self._columns = dict.fromkeys(next(csv.reader([header.decode()])))
        file.truncate(_end_of_rows_before(file, step) or len(header))

    def _write(self, step: int, attempt: int, values: Values, is_same_step: bool) -> None:
        assert self._file
        if is_same_step:
            self._file.truncate(self._row_start)
        else:
            self._row = {"step": step, "attempt": attempt}
        self._row |= {_column(name): _text(each) if isinstance(each, str) else each for name, each in values.items()}
        if new := [name for name in self._row if name not in self._columns]:
            self._add_columns(new)
        self._row_start = self._file.seek(0, os.SEEK_END)
        self._file.write(_encode(self._row.get(name, "") for name in self._columns))
        self._file.flush()

    def _add_columns(self, names: list[str]) -> None:
        """Replaces the file in one go, so that a kill leaves the old one or the new."""
        if self._rewrites == MAX_REWRITES:
            self._warn_once(f"has added columns {MAX_REWRITES} times, and leaves out any more new names")
            return
        self._rewrites += 1
        self._columns |= dict.fromkeys(names)
        path = self._path.resolve()
        draft = path.with_name(f".{path.name}.tmp")
        with path.open("rb") as old, draft.open("wb") as new:
            old.readline()
            new.write(_encode(self._columns))
            new.writelines(line.replace(_END, b"," * len(names) + _END) for line in old)
            new.flush()
            os.fsync(new.fileno())
        draft.replace(path)
        self._open(path, "a+b")


def _end_of_rows_before(file: BinaryIO, step: int) -> int:
    """Where the last whole row of an earlier step ends, or 0 if there is none."""
    starts = _row_starts_from_the_end(file)
    end = next(starts, 0)  # what follows it was cut short
    for start in starts:
        file.seek(start)
        first_cell = file.read(32).partition(b",")[0]
        if first_cell.isdigit() and int(first_cell) < step:
            return end
        end = start
    return 0


def _row_starts_from_the_end(file: BinaryIO) -> Iterator[int]:
    end = file.seek(0, os.SEEK_END)
    while end >= len(_END):
        start = file.seek(max(0, end - _BLOCK_BYTES))
        block = file.read(end - start)
        found = len(block)
        while (found := block.rfind(_END, 0, found)) >= 0:
            yield start + found + len(_END)
        end = start + 1  # a CR LF may lie across two blocks


def _encode(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().encode()


def _column(name: str) -> str:
    return f"logged/{name}" if name in _OWN_COLUMNS else _text(name).replace("\n", " ")


def _text(text: str) -> str:
    """An apostrophe in front keeps a spreadsheet from running the text as a formula."""
    text = text.encode(errors="backslashreplace").decode().replace("\r\n", "\n").replace("\r", "\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
