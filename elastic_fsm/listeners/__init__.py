"""Listeners that write what `ctx.log` is given to a file, with each step once however often it is rolled back."""

from elastic_fsm.listeners.csv_file import CsvListener
from elastic_fsm.listeners.tensorboard_files import TensorBoardListener

__all__ = ["CsvListener", "TensorBoardListener"]
