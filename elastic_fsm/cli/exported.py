"""What `run` and `agent` do differently in a job file of format 2, whose scheduler acts on their exit codes."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import click

from elastic_fsm.export.kubernetes_jobs import JOB_UID_VARIABLE
from elastic_fsm.policy.findings import PolicyError
from elastic_fsm.policy.model import Policy
from elastic_fsm.policy.serialization import unpack_policy
from elastic_fsm.policy.vocabulary import Outcome
from elastic_fsm.rpc.agent_messages import Shutdown
from elastic_fsm.runtime import journal
from elastic_fsm.runtime.errors import ElasticRuntimeError
from elastic_fsm.runtime.history import read_history
from elastic_fsm.supervisor.errors import ScriptExit, WorkerError

_COMPLETED_BY = "completed-by"


def read_packed_policy(text: str) -> Policy:
    try:
        return unpack_policy(json.loads(text))
    except PolicyError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise click.UsageError(f"the job file's copy of the policy is damaged ({error!r}); export it again") from None


@contextlib.contextmanager
def verdict_as_exit_code(run_dir: Path) -> Iterator[None]:
    """Every failure exits 1. A script's own code could pass for a death, and have the job started again for ever."""
    try:
        yield
    except ScriptExit:
        raise SystemExit(1) from None
    except (ElasticRuntimeError, WorkerError) as error:
        if isinstance(cause := error.__cause__ or error, WorkerError) and cause.exit_code:
            cause.exit_code = 1
        raise
    if uid := os.environ.get(JOB_UID_VARIABLE):
        with contextlib.suppress(OSError):
            (run_dir / _COMPLETED_BY).write_text(uid)


def has_this_job_completed(run_dir: Path) -> bool:
    """Kubernetes replaces a supervisor's pod whose sidecar has failed, even after the run and its agents have ended."""
    try:
        return (run_dir / _COMPLETED_BY).read_text(errors="replace") == os.environ.get(JOB_UID_VARIABLE)
    except OSError:
        return False


def worker_pod_exit_code(ending: Shutdown, run_dir: Path) -> int:
    """A worker's Job replaces every pod that fails, so its agent exits 0 once the run is over, however it ended."""
    if ending.exit_code == os.EX_UNAVAILABLE:  # the run may have ended while this pod was on its way
        outcome = read_history(run_dir / journal.FILE_NAME).outcome
        return 0 if outcome in (Outcome.COMPLETED, Outcome.FAILED) else ending.exit_code
    return 0 if ending.is_final else ending.exit_code
