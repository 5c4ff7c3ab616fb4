"""Keeps the package's log from blocking a run. A handler can block for ever, as on a pipe that nobody reads."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator

from elastic_fsm.runtime import endings
from elastic_fsm.runtime.background import BackgroundWriter

FORMATTER = logging.Formatter("%(asctime)s elastic-fsm: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")

logger = logging.getLogger("elastic_fsm")


class StderrHandler(logging.Handler):
    """Prints each record with its time."""

    def emit(self, record: logging.LogRecord) -> None:
        # In one write, and to whatever `sys.stderr` is now, since the progress bar replaces it.
        with contextlib.suppress(OSError):  # a closed terminal is no reason to stop training
            print(f"{FORMATTER.format(record)}\n", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_in_background(
    writer: BackgroundWriter | None = None, also: Callable[[logging.LogRecord], None] = lambda record: None
) -> Iterator[None]:
    """Within the block, the log's handlers run on `writer`'s thread, which is closed at the end.

    `also` gets each record at once, and must not block.
    """
    thread = writer or BackgroundWriter("the log")

    def divert(record: logging.LogRecord) -> bool:
        also(record)
        thread.submit(functools.partial(_handle, record), len(record.getMessage()))
        return False

    error: BaseException | None = None
    logger.addFilter(divert)
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        logger.removeFilter(divert)
        if not thread.close():  # at exit, Python would wait for the blocked handler's lock
            endings.exit_despite(lambda: thread.is_stuck, endings.exit_code(error))
        del error  # its traceback holds this frame


def _handle(record: logging.LogRecord) -> None:
    if logger.hasHandlers():
        logger.callHandlers(record)
    elif record.levelno >= logging.WARNING:  # as Python's last resort would, but with the time
        StderrHandler().emit(record)
