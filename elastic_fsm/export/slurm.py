"""A batch script for `sbatch`. Nothing of the user's is in its #SBATCH lines, which have their own quoting and `%`."""

import math
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from elastic_fsm.export.header import header
from elastic_fsm.export.request import JobFile, Request
from elastic_fsm.export.restarts import loss_codes, most_in_a_row
from elastic_fsm.policy.quantities import NEVER

_EARLY_SECONDS = 60  # by which Slurm's warning may come early
_LONGEST_WARNING = 65535
_STRAGGLER_SECONDS = 120  # JAX aborts a process 100 s after its peer died, so only a frozen one is left by then

_SCRIPT = """\
#!/bin/bash
{header}

{directives}

python={python}
run_dir={run_dir}
cd -- {folder} || exit 1

export ELASTIC_FSM_JOB=${{SLURM_JOB_ID:?submit this file with sbatch}} ELASTIC_FSM_RESTARTS=${{SLURM_RESTART_COUNT:-0}}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export ELASTIC_FSM_COORDINATOR=${{first_node:-$HOSTNAME}}:$((61440 + SLURM_JOB_ID % 4096))
ledger=$run_dir/starts/$ELASTIC_FSM_JOB
((ELASTIC_FSM_RESTARTS)) || rm -rf -- "$ledger"  # Slurm uses a job's number again

ended=
trap ended=1 TERM  # the warning reaches only the tasks; this is scancel, or Slurm's own requeue

srun --label --ntasks={workers} --distribution=block --export=ALL --kill-on-bad-exit=0 --wait={patience} \\
    {task}
code=$?

# srun gives the highest code, which may hide the one that matters. Listing is not fooled by NFS's cache.
ls -- "$ledger" 2>/dev/null | grep -qx failed && code=1
case $code in
    {preempted}) ;;
    {losses})  # the tasks keep the budget, if they get far enough to
        [[ -d $ledger/$ELASTIC_FSM_RESTARTS ]] || ((ELASTIC_FSM_RESTARTS < {retries})) || exit 1 ;;
    *) exit "$code" ;;
esac

# scontrol would bring even a cancelled job back.
if [[ -z $ended && ! $(scontrol show job "$SLURM_JOB_ID") =~ JobState=(CANCELLED|COMPLETING) ]]; then
    echo "elastic-fsm: requeueing after exit code $code" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


def batch_script(request: Request, image: str | None) -> JobFile:
    """For this Python and this working folder, which the nodes must see at the same paths."""
    policy, notes = request.policy, (*request.notes(), *_notes(request, image))
    body = _SCRIPT.format(
        header=header(policy, notes),
        directives="\n".join(f"#SBATCH {directive}" for directive in _directives(request)),
        python=_quote(sys.executable),
        run_dir=_quote(request.run_dir),
        folder=_quote(str(Path.cwd())),
        workers=request.workers,
        patience=max(min(request.grace, _LONGEST_WARNING), _STRAGGLER_SECONDS),
        task=_task(request),
        preempted=policy.exit_codes.preempted,
        losses="|".join(map(str, loss_codes(policy))),
        retries=most_in_a_row(policy),
    )
    return JobFile(body, notes)


def _directives(request: Request) -> Iterator[str]:
    warning = min(request.grace, _LONGEST_WARNING)
    yield f"--job-name={request.name}"
    yield f"--nodes={request.workers}"
    yield f"--ntasks={request.workers}"
    if (limit := request.policy.timeouts.job) < NEVER:
        # A very short job would otherwise be warned as soon as it began. The policy ends it on time.
        hours, minutes = divmod(math.ceil(max(limit, 2 * (warning + _EARLY_SECONDS)) / 60), 60)
        yield f"--time={hours}:{minutes:02}:00"
    yield f"--signal={request.policy.preemption.signals[0].removeprefix('SIG')}@{warning}"
    yield "--requeue"
    yield "--open-mode=append"


def _task(request: Request) -> str:
    words = request.task_arguments()
    if ":" in words:  # srun would take it for the start of a second program
        inner = " ".join(['exec "$0"', *map(_quote, words)])
        return f'bash -c {_quote(inner)} "$python"'
    return '"$python"' + "".join((" \\\n    " if word.startswith("--") else " ") + _quote(word) for word in words)


def _quote(word: str) -> str:
    """With escapes where need be, because sbatch refuses a script with DOS line ends, even in quotes."""
    if word.replace("\n", "").isprintable():
        return shlex.quote(word)
    letters = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(letters)}'"


def _notes(request: Request, image: str | None) -> Iterator[str]:
    yield (
        f"preemption.grace: the job is warned {min(request.grace, _LONGEST_WARNING)} s before its time limit. "
        "The notice of a preemption is the site's to set, with GraceTime and KillWait."
    )
    yield "Each task has a node. Give sbatch the partition, CPUs, memory and GPUs, such as --gpus-per-node=8."
    if not os.path.isfile(request.command[0]):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        yield f"There is no script {request.command[0]} here. It must exist when the job starts."
    if image:
        yield f"--image: Slurm does not run images, so {image} is not used. The job runs {sys.executable}."
