"""Notices early that a script does not use this package, and so will never put itself under the supervisor."""

import contextlib
import sys
import threading
import types
from collections.abc import Collection, Iterator
from pathlib import Path

from elastic_fsm.rpc.process_messages import PackageUnused
from elastic_fsm.runtime.supervisor_client import SupervisorClient

_PACKAGE = "elastic_fsm"
_CHECK_AFTER_SECONDS = 3.0


@contextlib.contextmanager
def reporting_if_unused(client: SupervisorClient, main: types.ModuleType) -> Iterator[None]:
    """The script runs inside this block. It may yet import us, so what is reported earns only a warning."""
    imported_before = frozenset(sys.modules)

    def check() -> None:
        if client.rank == 0 and not client.has_joined and not _uses_package(main, imported_before):
            client.report(PackageUnused())

    timer = threading.Timer(_CHECK_AFTER_SECONDS, check)
    timer.daemon = True
    if client.rank == 0:
        timer.start()
    try:
        yield
    except SystemExit as error:
        if not error.code:  # the job exits 0 too, with no error to carry the advice
            check()
        raise
    finally:
        timer.cancel()


def _uses_package(main: types.ModuleType, imported_before: Collection[str]) -> bool:
    """The worker has imported the package itself, so `sys.modules` cannot tell."""
    with contextlib.suppress(AttributeError, OSError):
        if _PACKAGE.encode() in Path(main.__file__ or "").read_bytes():  # it may be busy with an earlier import
            return True
    new = [module for name, module in sys.modules.copy().items() if name not in imported_before]
    modules = [module for module in (main, *new) if type(module) is types.ModuleType]
    return any(_is_ours(value) for module in modules for value in vars(module).copy().values())


def _is_ours(value: object) -> bool:
    """It goes by exact types, since a lazy object would act on any look at its attributes."""
    if type(value) is types.ModuleType:
        name = vars(value).get("__name__")
    else:
        name = getattr(value, "__module__", None) if type(value) in (type, types.FunctionType) else None
    return isinstance(name, str) and name.partition(".")[0] == _PACKAGE
