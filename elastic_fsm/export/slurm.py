"""Writes a Slurm batch script, for `sbatch`.

No text from the user goes into the #SBATCH lines, because Slurm applies its own quoting and `%` patterns to them.
"""

import math
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.export.exported_job import ExportedJob
from elastic_fsm.export.job_file import JobFile, header_comment
from elastic_fsm.export.restarts import loss_codes, most_in_a_row
from elastic_fsm.policy.quantities import NEVER

_EARLY_SIGNAL_SECONDS = 60  # Slurm may send the signal that warns of the time limit this much too early
_MAX_WARNING_SECONDS = 65535  # the most that `sbatch --signal` accepts

# How long srun waits, at least, for the other tasks once one has exited. JAX aborts a process 100 s after its peer
# has died, so a task that is still there after this long is frozen.
_MIN_TASK_WAIT_SECONDS = 120

_SCRIPT = """\
#!/bin/bash
{header}

{directives}

python={python}
run_dir={run_dir}
cd -- {working_dir} || exit 1

export ELASTIC_FSM_JOB=${{SLURM_JOB_ID:?submit this file with sbatch}} ELASTIC_FSM_RESTARTS=${{SLURM_RESTART_COUNT:-0}}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export ELASTIC_FSM_COORDINATOR=${{first_node:-$HOSTNAME}}:$((61440 + SLURM_JOB_ID % 4096))
# The tasks record each start and exit here. Slurm reuses job ids, so a first start clears any old records.
starts_dir=$run_dir/starts/$ELASTIC_FSM_JOB
((ELASTIC_FSM_RESTARTS)) || rm -rf -- "$starts_dir"

# The time limit's warning goes only to the tasks. A SIGTERM to this script means scancel, or Slurm's own requeue.
terminated=
trap terminated=1 TERM

srun --label --ntasks={workers} --distribution=block --export=ALL --kill-on-bad-exit=0 --wait={task_wait} \\
    {task}
code=$?

# srun returns the highest exit code, which may hide a task that exited 1 with a bug, so check the tasks' own record.
# It is listed with ls because NFS may answer a test for one file from a stale cache.
ls -- "$starts_dir" 2>/dev/null | grep -qx failed && code=1
case $code in
    {preempted}) ;;  # preempted: requeue, without costing a retry
    {losses})  # a loss: the tasks count retries, unless they died before recording this start
        [[ -d $starts_dir/$ELASTIC_FSM_RESTARTS ]] || ((ELASTIC_FSM_RESTARTS < {retries})) || exit 1 ;;
    *) exit "$code" ;;
esac

# `scontrol requeue` would restart even a cancelled job, so check for that first.
if [[ -z $terminated && ! $(scontrol show job "$SLURM_JOB_ID") =~ JobState=(CANCELLED|COMPLETING) ]]; then
    echo "elastic-fsm: requeueing after exit code $code" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


def batch_script(job: ExportedJob, image: str | None) -> JobFile:
    """Returns a script that runs the current Python in the current directory. Every node must have both paths."""
    policy = job.policy
    notes = (*job.notes(), *_notes(job, image))
    text = _SCRIPT.format(
        header=header_comment(policy, notes),
        directives="\n".join(f"#SBATCH {directive}" for directive in _directives(job)),
        python=_quote(sys.executable),
        run_dir=_quote(job.run_dir),
        working_dir=_quote(str(Path.cwd())),
        workers=job.workers,
        task_wait=max(_warning_seconds(job), _MIN_TASK_WAIT_SECONDS),
        task=_task_command(job),
        preempted=policy.exit_codes.preempted,
        losses="|".join(map(str, loss_codes(policy))),
        retries=most_in_a_row(policy),
    )
    return JobFile(text, notes)


def _warning_seconds(job: ExportedJob) -> int:
    """Returns how long before its time limit the job asks to be signalled."""
    return min(job.grace_seconds, _MAX_WARNING_SECONDS)


def _directives(job: ExportedJob) -> Iterator[str]:
    warning = _warning_seconds(job)
    yield f"--job-name={job.name}"
    yield f"--nodes={job.workers}"
    yield f"--ntasks={job.workers}"
    if (limit := job.policy.timeouts.job) < NEVER:
        # With too short a limit, the warning would arrive as soon as the job began. Asking for more time is safe,
        # because the run itself enforces timeouts.job.
        hours, minutes = divmod(math.ceil(max(limit, 2 * (warning + _EARLY_SIGNAL_SECONDS)) / 60), 60)
        yield f"--time={hours}:{minutes:02}:00"
    yield f"--signal={job.policy.preemption.signals[0].removeprefix('SIG')}@{warning}"
    yield "--requeue"
    yield "--open-mode=append"


def _task_command(job: ExportedJob) -> str:
    """Returns the shell command that srun starts on each node."""
    words = job.task_arguments()
    if ":" in words:  # srun reads a lone colon as the start of a second program, so hide it inside `bash -c`
        inner = " ".join(['exec "$0"', *map(_quote, words)])
        return f'bash -c {_quote(inner)} "$python"'
    return '"$python"' + "".join((" \\\n    " if word.startswith("--") else " ") + _quote(word) for word in words)


def _quote(word: str) -> str:
    """Quotes a word for bash. Control characters are escaped, because sbatch refuses a script that contains CR LF."""
    if word.replace("\n", "").isprintable():
        return shlex.quote(word)
    letters = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(letters)}'"


def _notes(job: ExportedJob, image: str | None) -> Iterator[str]:
    yield (
        f"preemption.grace: the job is warned {_warning_seconds(job)} s before its time limit. "
        "The warning before a preemption is set by the cluster's administrator, with GraceTime and KillWait."
    )
    yield "Each task runs on its own node. Give sbatch the partition, CPUs, memory and GPUs, such as --gpus-per-node=8."
    if not os.path.isfile(job.command[0]):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        yield f"There is no script {job.command[0]} here. It must exist when the job starts."
    if image:
        yield f"--image: Slurm does not run images, so {image} is not used. The job runs {sys.executable}."
