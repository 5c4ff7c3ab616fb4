"""Finds the root cause of a failed attempt, and decides which slices are at fault.

When one worker fails, its peers fail too: they raise connection errors, abort, or hang in a collective. These
functions take all that the supervisor has seen, and tell the cause from its consequences.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import field
from enum import IntEnum, StrEnum, auto

from elastic_fsm.machine.classification import mentions
from elastic_fsm.machine.frozen_dataclass import replace, value
from elastic_fsm.policy.model import Blame
from elastic_fsm.policy.vocabulary import Trigger

_ABORTED = -6  # SIGABRT. JAX aborts every worker that loses its coordinator.
_BUGS = (Trigger.FATAL, Trigger.OUT_OF_MEMORY)
_MUST_AGREE = "ctx.finish() and num_steps must agree in all"


class _Likelihood(IntEnum):
    """That a report is the root cause."""

    UNLIKELY = auto()
    POSSIBLE = auto()
    LIKELY = auto()
    CERTAIN = auto()


class LostWith(StrEnum):
    """What a process went down with, through no fault of its own."""

    HOST = auto()
    FORK_SERVER = auto()


class ErrorTrait(StrEnum):
    """What an error says about where it comes from, beyond its classification."""

    RELAYED = auto()  # it quotes an error of another process
    NO_DEVICES = auto()  # the process could not open its accelerators
    FAILED_DEVICE_CHECK = auto()  # it came from the test computation that each new worker runs


_PHRASES = {
    ErrorTrait.RELAYED: ("error reported from /job", "polled an error", "another task died", "megascale detects"),
    ErrorTrait.NO_DEVICES: (
        *("resource busy", "already in use", "in use by", "busy or unavailable", "devices_unavailable"),
        *("no visible", "no_device", "no supported devices", "no tpu devices", "couldn't open device"),
        "unable to initialize backend",
    ),
}


def error_traits(error: BaseException) -> frozenset[ErrorTrait]:
    return frozenset(trait for trait, phrases in _PHRASES.items() if mentions(error, phrases))


@value
class FailureReport:
    """One worker's death or error."""

    rank: int
    slice: int
    kind: Trigger
    message: str
    rule: str = ""
    traits: frozenset[ErrorTrait] = frozenset()
    has_died: bool = False
    exit_code: int | None = None  # negative for a signal; None until the process has been reaped
    lost_with: LostWith | None = None

    @property
    def is_conclusive(self) -> bool:
        """Whether this cannot be the consequence of another worker's failure, so that no more reports are needed."""
        return self.exit_code is not None and self.exit_code != _ABORTED


@value
class WorkerStatus:
    """What is known of a worker when the attempt hangs."""

    rank: int
    slice: int
    step: int | None  # None before the state is restored
    location: str  # the function and line that its main thread is at
    is_silent: bool  # its heartbeat has stopped
    has_finished: bool = False

    def __str__(self) -> str:
        return f"rank {self.rank} on slice {self.slice}"


@value
class FailureContext:
    """What a failure is judged against."""

    job_has_stepped: bool  # some attempt has completed a step, so the script and the installation are sound
    attempt_has_stepped: bool
    unreaped: frozenset[int] = frozenset()  # slices on which a killed worker has not exited
    untried: frozenset[int] = frozenset()  # ranks on hosts that have never completed a step, though other hosts have


@value
class Diagnosis:
    """The one fault that the machine is told of, and what follows for the slices."""

    kind: Trigger
    message: str
    rule: str = ""
    rank: int | None = None  # whose report or silence is the root cause
    down: frozenset[int] = frozenset()  # slices to heal
    faulty: frozenset[int] = frozenset()  # those of `down` with bad hardware, whose memory is not trusted either
    lagging: int | None = None  # the slice that alone was behind in a hang


def diagnose_failure(policy: Blame, reports: Sequence[FailureReport], context: FailureContext) -> Diagnosis:
    """`reports` is in the order of arrival. Among equally likely causes, the first is chosen."""

    def likelihood(report: FailureReport) -> _Likelihood:
        if report.is_conclusive or _has_bad_hardware(policy, report, context) or _lacks_devices(report, context):
            return _Likelihood.CERTAIN
        if report.has_died:
            return _Likelihood.POSSIBLE if report.exit_code == _ABORTED else _Likelihood.LIKELY
        return _Likelihood.LIKELY if report.kind in _BUGS else _Likelihood.UNLIKELY

    cause = max(reports, key=likelihood)
    faulty = frozenset({cause.slice} if _has_bad_hardware(policy, cause, context) else ())
    died = [report for report in reports if report.is_conclusive or (report is cause and report.has_died)]
    down = faulty.union(
        (report.slice for report in died if report.lost_with is None),
        (report.slice for report in reports if _lacks_devices(report, context)),
        _misconfigured_slices(reports, context),
    )
    kind = Trigger.SLICE_DOWN if cause.slice in down else cause.kind
    return Diagnosis(kind, cause.message, cause.rule, cause.rank, down, faulty)


def _has_bad_hardware(policy: Blame, report: FailureReport, context: FailureContext) -> bool:
    if ErrorTrait.FAILED_DEVICE_CHECK in report.traits:
        # At the job's first start, a check that cannot even compile points at the installation.
        return context.job_has_stepped or report.kind not in _BUGS
    return report.rule in policy.errors and ErrorTrait.RELAYED not in report.traits


def _lacks_devices(report: FailureReport, context: FailureContext) -> bool:
    """Whether a start failed only because this host's devices are missing, or still held by an earlier worker."""
    if context.attempt_has_stepped or not context.job_has_stepped:
        return False
    is_memory_held = report.kind is Trigger.OUT_OF_MEMORY and report.slice in context.unreaped
    return is_memory_held or (ErrorTrait.NO_DEVICES in report.traits and ErrorTrait.RELAYED not in report.traits)


def _misconfigured_slices(reports: Sequence[FailureReport], context: FailureContext) -> set[int]:
    """A script that has trained elsewhere, and fails to start only on new hosts, lacks something on those hosts."""
    bugs = [report for report in reports if report.kind in _BUGS and not report.has_died]
    if context.attempt_has_stepped or not all(report.rank in context.untried for report in bugs):
        return set()
    return {report.slice for report in bugs}


def diagnose_hang(workers: Sequence[WorkerStatus], limit: str) -> Diagnosis:
    """`limit` names the time limit that has passed."""
    message = f"no work finished in time: {limit}"
    if frozen := frozen_workers(workers):
        down = frozenset(worker.slice for worker in frozen)
        return Diagnosis(Trigger.HANG, f"{frozen[0]} does not answer, and {message}", rank=frozen[0].rank, down=down)
    if mismatch := diagnose_early_finish(workers, steps_past=0):
        return mismatch
    if not (behind := _behind(workers)):
        return Diagnosis(Trigger.HANG, message)
    lagging = behind[0].slice if all(worker.slice == behind[0].slice for worker in behind) else None
    where = f", at {behind[0].location}" if behind[0].location else ""
    return Diagnosis(
        Trigger.HANG, f"{behind[0]} is behind the others{where}, and {message}", rank=behind[0].rank, lagging=lagging
    )


def frozen_workers(workers: Sequence[WorkerStatus]) -> list[WorkerStatus]:
    """Those whose heartbeat has stopped. If all of several have stopped, the cause is common, and none is blamed."""
    silent = [worker for worker in workers if worker.is_silent]
    return [] if len(silent) == len(workers) > 1 else silent


def _behind(workers: Sequence[WorkerStatus]) -> list[WorkerStatus]:
    """Those at the lowest step or, if all are at one step, those that are not where the majority waits."""
    steps = [worker.step or 0 for worker in workers]
    if (lowest := min(steps)) < max(steps):
        return [worker for worker, step in zip(workers, steps, strict=True) if step == lowest]
    [(usual, count)] = collections.Counter(worker.location for worker in workers).most_common(1)
    return [worker for worker in workers if worker.location != usual] if 2 * count > len(workers) else []


def diagnose_early_finish(workers: Sequence[WorkerStatus], steps_past: int) -> Diagnosis | None:
    """A bug in the script: one worker has finished, and another that has not is `steps_past` or more ahead of it."""
    first = next((worker for worker in workers if worker.has_finished), None)
    if first is None or first.step is None:
        return None
    if not any(not worker.has_finished and (worker.step or 0) >= first.step + steps_past for worker in workers):
        return None
    return Diagnosis(Trigger.FATAL, f"{first} finished at step {first.step}, and others did not; {_MUST_AGREE}")


def diagnose_uneven_stop(steps: Sequence[int]) -> Diagnosis:
    return Diagnosis(Trigger.FATAL, f"the workers stopped at different steps, {sorted(set(steps))}; {_MUST_AGREE}")


@value
class Suspects:
    """Slices that pass for healthy, but that the job had better not run on."""

    avoid_until: Mapping[int, float] = field(default_factory=dict)
    lagging: int | None = None  # in the newest hang
    hangs: int = 0  # in a row in which that slice was behind

    def after_diagnosis(self, policy: Blame, diagnosis: Diagnosis, now: float) -> "Suspects":
        suspects = self.avoiding(policy, diagnosis.faulty, now)
        if diagnosis.kind is not Trigger.HANG:
            return suspects
        hangs = self.hangs + 1 if diagnosis.lagging == self.lagging else 1
        suspects = replace(suspects, lagging=diagnosis.lagging, hangs=hangs)
        if diagnosis.lagging is None or hangs < policy.hangs:
            return suspects
        return suspects.avoiding(policy, frozenset({diagnosis.lagging}), now)

    def avoiding(self, policy: Blame, slices: frozenset[int], now: float) -> "Suspects":
        return replace(self, avoid_until={**self.avoid_until, **dict.fromkeys(slices, now + policy.avoid_for)})

    def after_replacement(self, index: int, avoid_until: float = 0.0) -> "Suspects":
        """Other hosts now make up this slice, so only what is held against them counts."""
        remaining = {other: until for other, until in self.avoid_until.items() if other != index}
        remaining |= {index: avoid_until} if avoid_until else {}
        return Suspects(remaining) if self.lagging == index else replace(self, avoid_until=remaining)

    def at(self, now: float) -> frozenset[int]:
        return frozenset(index for index, until in self.avoid_until.items() if now < until)


def offered_slices(healthy: frozenset[int], avoided: frozenset[int], fewest: int) -> frozenset[int]:
    """The slices to report as healthy: a suspect one is left out, unless the job could not run without it.

    Trying it again costs a retry at worst, and waiting for it would cost the whole of `avoid_for`.
    """
    preferred = healthy - avoided
    return preferred.union(sorted(healthy & avoided)[: max(0, fewest - len(preferred))])
