"""Event files for TensorBoard, written with its own record writer."""

import importlib.util
import os
import re
import time
from typing import Any

from elastic_fsm.listeners.file_listener import FileListener, Values

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d{10})\b")


class TensorBoardListener(FileListener):
    """Writes the logged numbers as TensorBoard's scalars. It needs the `tensorboard` extra.

    A rollback tells TensorBoard to discard the steps that will run again. Only process 0 writes.
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ImportError("TensorBoardListener needs TensorBoard; install this package's `tensorboard` extra")
        # Imported now: on the listeners' thread it would delay the first values, which a kill could then lose.
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer import record_writer

        super().__init__(log_dir)
        self._protos = event_pb2
        self._record_writer = record_writer.RecordWriter
        self._numbers: dict[str, float] = {}  # of the newest step
        self._is_whole = False  # the open file ends in a whole record

    def _go_back(self, step: int) -> None:
        if not self._is_whole:
            self._open(self._path / self._next_file_name(), "xb")
            self._add(file_version="brain.Event:2")
        self._add(step=step, session_log={"status": "START"})  # TensorBoard's mark for a restart from this step

    def _write(self, step: int, attempt: int, values: Values, is_same_step: bool) -> None:
        numbers = {name: float(value) for name, value in values.items() if not isinstance(value, str)}
        earlier = self._numbers if is_same_step else {}
        self._numbers = earlier | numbers
        if earlier.keys() & numbers.keys():  # the newer value takes the older one's place
            self._go_back(step)
            numbers = self._numbers
        if numbers:
            scalars = [{"tag": name, "simple_value": number} for name, number in numbers.items()]
            self._add(step=step, summary={"value": scalars})

    def _add(self, **fields: Any) -> None:
        assert self._file
        record = self._protos.Event(wall_time=time.time(), **fields).SerializeToString()
        self._is_whole = False
        self._record_writer(self._file).write(record)
        self._file.flush()
        self._is_whole = True

    def _next_file_name(self) -> str:
        """TensorBoard reads files in the order of their names, so this one sorts last whatever the clock says."""
        earlier = [int(found[1]) for file in self._path.glob("events.*") if (found := _FILE_NAME.match(file.name))]
        return f"events.out.tfevents.{max(int(time.time()), max(earlier, default=0) + 1):010}.elastic-fsm"
