import contextlib
from collections.abc import Iterator

from elastic_fsm.supervisor.core import Supervisor


@contextlib.contextmanager
def publishing_status(supervisor: Supervisor) -> Iterator[None]:
    yield
