"""The parts of a job file that are the same for every scheduler: size, name, grace period, command and notes."""

import json
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from elastic_fsm.lint.linter import require_sound
from elastic_fsm.policy.findings import Finding, PolicyError
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.quantities import NEVER, format_duration
from elastic_fsm.policy.serialization import pack_policy

MAX_NAME_LENGTH = 40  # Kubernetes allows 63 characters, and appends a suffix to the name for each pod

_EXIT_SECONDS = 3  # allowed for the process to exit once its drain has ended
_SECONDS_FOR_NEVER = 600  # a scheduler needs a finite grace period, so `never` becomes this


@dataclass(frozen=True)
class ExportedJob:
    """A job to write a job file for. Raises `PolicyError` if the policy cannot work under a scheduler."""

    policy: Policy
    offered_slices: int  # the value of --slices; those that the policy does not let the job use are spares
    workers_per_slice: int
    run_dir: str
    command: tuple[str, ...]  # the script, or `-m` and a module; then the arguments
    checkpoint_dir: str | None = None
    progress_from: str | None = None
    progress_timeout: str | None = None
    on_event: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_sound(self.policy).sizes(self.offered_slices)
        for name in ("exit_codes.preempted", "exit_codes.restart"):
            if (setting := self.policy.settings[name]).value == 1:
                message = f"{name} is 1, so a scheduler could not tell it from a bug; write another code"
                raise PolicyError([Finding(setting.position, message, "bad-value")])

    @property
    def module(self) -> str | None:
        """None if the job runs a file."""
        return self.command[1] if self.command[0] == "-m" else None

    @property
    def hosts(self) -> int:
        """The number of hosts to ask for, spares included."""
        return self.offered_slices * self.workers_per_slice

    @property
    def preemption_signals(self) -> list[str]:
        """The policy's, and SIGTERM, with which every scheduler ends a job."""
        return sorted({*self.policy.preemption.signals, "SIGTERM"})

    @property
    def name(self) -> str:
        """A job name made from the script's name and the run directory's, in characters that every scheduler allows."""
        words = f"{self.module or PurePosixPath(self.command[0]).stem} {PurePosixPath(self.run_dir).name}".lower()
        name = "-".join(re.findall("[a-z0-9]+", words)).lstrip("0123456789-")
        return name[:MAX_NAME_LENGTH].rstrip("-") or "job"

    @property
    def grace_seconds(self) -> int:
        """The time to ask for between the scheduler's signal and its kill: enough to drain and exit."""
        wanted = self.policy.preemption.grace, self.policy.timeouts.drain + _EXIT_SECONDS
        return math.ceil(max(_SECONDS_FOR_NEVER if seconds == NEVER else seconds for seconds in wanted))

    @property
    def final_exit_codes(self) -> list[int]:
        """The supervisor's exit codes that end the job as a failure: its verdict, a usage error, and Ctrl-C."""
        return sorted({1, 2, 130} - {self.policy.exit_codes.preempted, self.policy.exit_codes.restart})

    def supervisor_arguments(self, scheduler: str, listen: str) -> list[str]:
        """Returns the arguments of the `python` command that runs the supervisor.

        They contain the whole policy and not its path, so that the file is complete, and a later edit to the policy
        cannot make the run disagree with it.
        """
        packed = pack_policy(self.policy)
        packed["policy"]["preemption"]["signals"] = self.preemption_signals
        return [
            *("-P", "-m", "elastic_fsm", "run"),
            f"--exported={scheduler}",
            f"--listen={listen}",
            f"--slices={self.offered_slices}",
            f"--workers-per-slice={self.workers_per_slice}",
            f"--run-dir={self.run_dir}",
            *([f"--checkpoint-dir={self.checkpoint_dir}"] if self.checkpoint_dir else []),
            *([f"--progress-from={self.progress_from}"] if self.progress_from else []),
            *([f"--progress-timeout={self.progress_timeout}"] if self.progress_timeout else []),
            *(f"--on-event={command}" for command in self.on_event),
            f"--policy={_readable_json(packed)}",
            *(("-m", "--", *self.command[1:]) if self.module else ("--", *self.command)),
        ]

    def notes(self) -> Iterator[str]:
        """Yields a sentence for each setting that the job treats differently than its user may expect."""
        policy = self.policy
        if self.progress_from:
            yield f"The script must save to {self.progress_from}, which must be shared, and outlast the hosts."
        elif not self.checkpoint_dir:
            yield (
                "The checkpoints go to the run directory, which every host must share. For another place, give "
                "--checkpoint-dir; a checkpoint_dir in the script is not used."
            )
        if "SIGTERM" not in policy.preemption.signals:
            yield "preemption.signals: SIGTERM is added, because the scheduler ends a job with it."
        if NEVER in (policy.preemption.grace, policy.timeouts.drain):
            yield (
                "timeouts.drain, preemption.grace: a scheduler does not accept `never`, so the job asks for a grace "
                f"period of {format_duration(self.grace_seconds)}."
            )


def _readable_json(value: object, depth: int = 0) -> str:
    """Formats a packed policy as JSON with one line for each section and for each row, so that people can read it."""
    if isinstance(value, dict) and depth < 2:
        brackets = "{}"
        items = [f"{json.dumps(key)}: {_readable_json(each, depth + 1)}" for key, each in value.items()]
    elif isinstance(value, list) and value:
        brackets = "[]"
        items = [json.dumps(each) for each in value]
    else:
        return json.dumps(value)
    return "\n".join([brackets[0], textwrap.indent(",\n".join(items), "  "), brackets[1]])
