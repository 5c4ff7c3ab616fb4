"""Messages between the supervisor and a worker. The host's agent relays them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import field

from elastic_fsm.machine import events
from elastic_fsm.machine.actions import StepPlan
from elastic_fsm.machine.blame import ErrorTrait
from elastic_fsm.machine.transition import Transition
from elastic_fsm.policy.vocabulary import Outcome, Trigger
from elastic_fsm.rpc.codec import Message, record

# What a process is started with.


@record
class AttemptSpec:
    """What all the workers of an attempt are told."""

    number: int
    command: tuple[str, ...]  # the script, or `-m` and a module; then the arguments
    slice_runs: tuple[tuple[int, int], ...]  # each a start and a stop; a list of all would grow with the job
    workers_per_slice: int
    total_slices: int
    coordinator_host: str
    coordinator_port: int
    cpu_devices: int | None  # for each worker; None leaves the count to the script
    run_dir: str
    compile_cache: str | None = None  # one that every worker sees; without it, each host has its own
    working_dir: str | None = None  # for the hosts that have it; the others use their agent's
    progress_from: str | None = None  # the Orbax directory of a script that knows nothing of us

    @property
    def slices(self) -> tuple[int, ...]:
        """In the order of their ranks."""
        return _expand(self.slice_runs)

    @property
    def workers(self) -> int:
        return len(self.slices) * self.workers_per_slice

    def slice_of(self, rank: int) -> int:
        return self.slices[rank // self.workers_per_slice]


def as_runs(slices: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """For `AttemptSpec.slice_runs`. `slices` is in ascending order."""
    groups = itertools.groupby(enumerate(slices), key=lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in pairs] for _, pairs in groups)
    return tuple((run[0], run[-1] + 1) for run in runs)


@functools.lru_cache(maxsize=1)
def _expand(runs: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    return tuple(index for start, stop in runs for index in range(start, stop))


@record
class WorkerSpec(Message):
    attempt: AttemptSpec
    rank: int
    gpus: tuple[int, ...]
    host: str  # the address to listen on
    private_compile_cache: str | None
    token: str  # for reading other hosts' shards


@record
class WriterSpec(Message):
    host: str  # the address to listen on
    token: str


# Worker to supervisor.


@record
class WorkerReport(Message):
    progress: tuple[int, ...] = field(default=(), kw_only=True)  # the step first; it changes whenever work finishes


@record
class Heartbeat(WorkerReport):
    location: str  # the function and line that the main thread is at


@record
class ScriptStarted(WorkerReport):
    """The worker's own start-up is over, and the script's first line comes next."""


@record
class PackageUnused(WorkerReport):
    """No module of the script has imported elastic_fsm so far."""


@record
class Joined(WorkerReport):
    """The script has called `run_with_policy` or its like, or needs no such call."""

    process_index: int  # JAX's, which on a TPU need not be the rank
    has_probe: bool
    num_steps: int | None
    saves_itself: bool = False  # it has its own loop and checkpoints
    found_step: int | None = None  # under `--progress-from`, rank 0 gives the newest checkpoint's step, or 0


@record
class OwnCheckpointSaved(WorkerReport):
    """A script that saves itself has completed a checkpoint."""

    step: int


@record
class StopsWhenTold(WorkerReport):
    """The function has called `Manager.should_stop`, so stopping it loses no work."""


@record
class OwnLoopEnded(WorkerReport):
    """A script that saves itself has no more to do in this worker."""

    was_told_to_stop: bool  # otherwise its work is complete
    has_heard: bool = True  # False if it has no way to hear SIGTERM, and so has saved nothing for it


@record
class EventPosted(WorkerReport):
    """An event for the machine. Most count only once every rank has posted them."""

    event: events.Event


@record
class ErrorRaised(WorkerReport):
    """An exception, classified."""

    kind: Trigger
    message: str
    rule: str = ""
    traits: frozenset[ErrorTrait] = frozenset()
    traceback: str = ""
    exit_code: int | None = None  # what the script gave `sys.exit` before its run began, as argparse does


@record
class TimeLimitSet(WorkerReport):
    """The work from now on must finish within this time. None says that the machine times it."""

    seconds: float | None
    description: str = ""
    waits_for_peers: bool = False


@record
class ImportsListed(WorkerReport):
    modules: Mapping[str, str]  # each module's name, and its file


@record
class ReadyToExit(WorkerReport):
    """The script is over and its files are flushed, so a kill loses nothing."""


@record
class ScriptFailed(WorkerReport):
    """The script raised, or exited non-zero, after the run was complete."""

    exit_code: int


# Supervisor to worker.


@record
class BeginAttempt(Message):
    saved_at: int | None  # the step at which the last attempt stopped and saved, if it did
    plan: StepPlan


@record
class AllJoined(Message):
    rank_of_process: tuple[int, ...]  # by JAX's process index; empty if each index is the rank


@record
class StartStepping(Message):
    pass


@record
class StopStepping(Message):
    """Stop after this step, without a save."""


@record
class PassOnSigterm(Message):
    """Ask a script that knows nothing of us to save and exit."""


@record
class RunProbe(Message):
    """Call the script's probe, and post `Polled`."""


@record
class ListImports(Message):
    pass


@record
class TransitionTaken(Message):
    transition: Transition


@record
class EndAttempt(Message):
    outcome: Outcome | None  # None if the run goes on in new workers
