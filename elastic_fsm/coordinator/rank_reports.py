"""Waits for a report from every rank."""

import collections
from typing import Any, TypeVar

_Report = TypeVar("_Report")


class RankReports:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._reports: dict[type, dict[int, Any]] = collections.defaultdict(dict)

    def collect(self, rank: int, report: _Report) -> list[_Report] | None:
        """The reports of this class from all ranks, in order, if this one was the last. Otherwise None."""
        reports = self._reports[type(report)]
        reports[rank] = report
        if len(reports) < self._ranks:
            return None
        del self._reports[type(report)]
        return [reports[rank] for rank in range(self._ranks)]
