"""The cells that operators want left alone.

The cell API reports a cell that an operator suspended exactly as it reports one that crashed, so only the operator
can say which is which.
"""

import logging
from collections.abc import Collection, Hashable
from pathlib import Path

logger = logging.getLogger("elastic_fsm")


class Exemptions:
    """Names from a collection and from a file. Both may change while the healer runs."""

    def __init__(self, names: Collection[Hashable], file: Path | None) -> None:
        if isinstance(names, str | bytes) or not isinstance(names, Collection):
            raise TypeError(f'exempt must be a collection of cell names, such as {{"actor-3"}}, not {names!r}')
        self._names = names
        self._file = file
        self._names_in_file = frozenset[str]()
        self._is_unreadable = False
        try:
            self._read_file()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"cannot read the exempt file {file} ({error}); it may be empty, but must exist") from None

    def read(self) -> frozenset[Hashable]:
        """Every name that is exempt now. A file that has become unreadable lifts no exemption."""
        try:
            self._read_file()
        except (OSError, UnicodeError) as error:
            if not self._is_unreadable:
                logger.warning("cannot read the exempt file %s (%s); its last contents still apply", self._file, error)
            self._is_unreadable = True
        return frozenset(self._names) | self._names_in_file

    def _read_file(self) -> None:
        if self._file is not None:
            lines = map(str.strip, self._file.read_text(encoding="utf-8-sig").splitlines())
            self._names_in_file = frozenset(line for line in lines if line and not line.startswith("#"))
            self._is_unreadable = False
