"""What is to be exported, in the terms that all schedulers share."""

import json
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from elastic_fsm.lint.linter import require_sound
from elastic_fsm.policy.bundled import DEFAULT_POLICY, bundled_policies
from elastic_fsm.policy.findings import Finding, PolicyError
from elastic_fsm.policy.loader import load_policy
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.packing import pack_policy
from elastic_fsm.policy.quantities import NEVER, format_duration

MAX_NAME = 40  # Kubernetes adds to it for each pod, and allows 63

_EXIT_SECONDS = 3  # from the end of a drain to the end of the process
_ENDLESS_SECONDS = 600  # stands in for `never`


@dataclass(frozen=True)
class JobFile:
    body: str
    notes: tuple[str, ...]
    """What the file cannot express, or leaves to its user. The body has them as comments too."""


@dataclass(frozen=True)
class Request:
    policy: Policy
    offered_slices: int
    workers_per_slice: int
    run_dir: str
    command: tuple[str, ...]
    checkpoint_dir: str | None = None

    def __post_init__(self) -> None:
        require_sound(self.policy).sizes(self.offered_slices)
        for name in ("exit_codes.preempted", "exit_codes.restart"):
            if (setting := self.policy.settings[name]).value == 1:
                message = f"{name} is 1, so a scheduler could not tell it from a bug; write another code"
                raise PolicyError([Finding(setting.position, message, "bad-value")])

    @property
    def slices(self) -> int:
        """The size is fixed, so it is the largest that the policy allows."""
        return max(self.policy.sizes(self.offered_slices))

    @property
    def workers(self) -> int:
        return self.slices * self.workers_per_slice

    @property
    def name(self) -> str:
        """The script's and the run folder's, as far as any scheduler takes them."""
        words = f"{PurePosixPath(self.command[0]).stem} {PurePosixPath(self.run_dir).name}".lower()
        return "-".join(re.findall("[a-z0-9]+", words)).lstrip("0123456789-")[:MAX_NAME].rstrip("-") or "job"

    @property
    def grace(self) -> int:
        """Seconds from the warning to the kill."""
        wanted = self.policy.preemption.grace, self.policy.timeouts.drain + _EXIT_SECONDS
        return math.ceil(max(_ENDLESS_SECONDS if seconds == NEVER else seconds for seconds in wanted))

    def task_arguments(self) -> list[str]:
        """For Python. They hold the whole policy, so that the file and the run cannot come to disagree."""
        packed = pack_policy(self.policy)
        packed["policy"]["preemption"]["signals"] = sorted({*self.policy.preemption.signals, "SIGTERM"})
        return [
            *("-P", "-m", "elastic_fsm.task"),
            f"--slices={self.slices}",
            f"--workers-per-slice={self.workers_per_slice}",
            f"--run-dir={self.run_dir}",
            *([f"--checkpoint-dir={self.checkpoint_dir}"] if self.checkpoint_dir else []),
            f"--policy={_readable_json(packed)}",
            "--",
            *self.command,
        ]

    def notes(self) -> Iterator[str]:
        policy, default = self.policy, load_policy(bundled_policies()[DEFAULT_POLICY])
        if len(policy.sizes(self.offered_slices)) > 1:
            yield f"slices.min: the job cannot shrink or grow. It always waits for {self.slices} slices."
        if self.slices < self.offered_slices:
            yield (
                f"slices.max, slices.sizes: there are no spares. The job asks for {self.slices} of the "
                f"{self.offered_slices} slices, and that is its ctx.total_slices."
            )
        yield "healing, slices.stable_for: the scheduler replaces nodes by its own rules, with no quarantine."
        yield "retries.backoff, timeouts.wait: the scheduler decides how long a restart waits."
        if not policy.snapshot.every.never:
            yield "snapshot.every: a snapshot outlives a loss only if process 0 lives to write it to disk."
        if "SIGTERM" not in policy.preemption.signals:
            yield "preemption.signals: SIGTERM is added, because the scheduler ends a job with it."
        if NEVER in (policy.preemption.grace, policy.timeouts.drain):
            yield f"timeouts.drain, preemption.grace: never cannot be asked for. It is {format_duration(self.grace)}."
        if policy.exit_codes.preempted == policy.exit_codes.restart:
            yield "exit_codes: the two are the same, so the scheduler takes a loss for a preemption."
        if policy.transitions != default.transitions:
            changed = {row.name or "a row with no name" for row in {*policy.transitions} ^ {*default.transitions}}
            yield (
                f"transitions: the scheduler sees only exit codes, not the edits to the table "
                f"({', '.join(sorted(changed)) or 'its order'}). Each process obeys them, but no row can resize "
                "the job or recover it without a restart."
            )


def _readable_json(value: object, depth: int = 0) -> str:
    """A line for each section of the policy, and for each of its rows."""
    if isinstance(value, dict) and depth < 2:
        ends, items = "{}", [f"{json.dumps(key)}: {_readable_json(each, depth + 1)}" for key, each in value.items()]
    elif isinstance(value, list) and value:
        ends, items = "[]", [json.dumps(each) for each in value]
    else:
        return json.dumps(value)
    return "\n".join([ends[0], textwrap.indent(",\n".join(items), "  "), ends[1]])
