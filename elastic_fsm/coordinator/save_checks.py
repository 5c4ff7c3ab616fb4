"""Works out which of an attempt's saves are good: their replicas agree, and every rank's later readings have passed."""

import collections
from collections.abc import Collection, Sequence

from elastic_fsm.machine.narration import name_slices
from elastic_fsm.machine.numerics import NumericFault
from elastic_fsm.machine.readings import SuspectSteps
from elastic_fsm.machine.replicas import outvoted_slices
from elastic_fsm.rpc.snapshot_messages import SnapshotTaken


class SaveChecks:
    def __init__(self, ranks: int) -> None:
        self.saved_step = 0  # of the attempt's newest commit, or of what it restored
        self.on_disk: set[int] = set()  # the unchecked saves that are, or will be, checkpoints
        self._ranks = ranks
        self._passes = collections.Counter[int]()  # by step, the ranks whose readings after it have passed
        self._passed: list[int] = []  # in every rank, and not yet taken by `take_good_step`

    def on_passed(self, step: int) -> None:
        self._passes[step] += 1
        if self._passes[step] == self._ranks:
            del self._passes[step]
            self._passed.append(step)

    def take_good_step(self, in_memory: Collection[int]) -> int | None:
        """The newest save that has become good, and is still there. Its readings may pass before it is committed."""
        good = [step for step in self._passed if step <= self.saved_step]
        self._passed = self._passed[len(good) :]
        newest = max((step for step in good if step in in_memory or step in self.on_disk), default=None)
        self.on_disk.difference_update(good)
        return newest

    def replica_fault(self, reports: Sequence[SnapshotTaken]) -> NumericFault | None:
        if (outvoted := outvoted_slices(each for report in reports for each in report.checksums)) is None:
            return None
        step = reports[0].at.step
        odd_one = f"those of {name_slices(outvoted)} differ from the majority's" if outvoted else "there is no majority"
        message = f"the replicas of the state at step {step} do not agree, and {odd_one}"
        last = max(self.saved_step, step - 1)
        return NumericFault(SuspectSteps(self.saved_step, last, last), message, outvoted=tuple(sorted(outvoted)))
