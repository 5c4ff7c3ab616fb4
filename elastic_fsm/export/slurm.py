"""Writes a Slurm batch script, for `sbatch`. It runs the supervisor, and an agent on each node as a step of its own.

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
from elastic_fsm.policy.quantities import NEVER

_EARLY_SIGNAL_SECONDS = 60  # Slurm may send the signal that warns of the time limit this much too early
_NODE_TIMEOUT_SECONDS = 300  # Slurm's default SlurmdTimeout
_MAX_WARNING_SECONDS = 65535  # the most that `sbatch --signal` accepts

_HEAD = """\
#!/bin/bash
{header}

{directives}

python={python}
agents={agents} workers_per_slice={workers_per_slice} grace_seconds={grace_seconds}
export exit_preempted={exit_preempted} exit_restart={exit_restart} leave_signals={leave_signals}
cd -- {working_dir} || exit 1

run_supervisor() {{
    run_and_pass_on_signals "$python" {supervisor_arguments}
}}
"""

# The same in every job file, so it is not a format string.
_BODY = r"""
# Runs a command to its end. A signal to leave becomes a SIGTERM for that command alone, and sets `told_to_leave`.
run_and_pass_on_signals() {
    "$@" &
    local pid=$!
    trap "told_to_leave=1; kill $pid 2>/dev/null" $leave_signals
    ((told_to_leave)) && kill $pid
    while kill -0 $pid 2>/dev/null; do wait $pid; done  # a signal interrupts `wait`
    trap told_to_leave=1 $leave_signals
    wait $pid
}

# Prints a field of `scontrol show job`. Jobs outlive a controller that is down, so this waits for one.
job_field() {
    local job
    until job=$(scontrol show job "$SLURM_JOB_ID"); do sleep 10; done
    [[ $job =~ [[:space:]]$1=([^[:space:]]*) ]] && echo "${BASH_REMATCH[1]}"
}

is_allocated() {
    scontrol show hostnames "$(job_field NodeList)" | grep -Fqx -- "$1"
}

# `scontrol requeue` would restart even a cancelled job. A node that was cut off may find that its job has moved on.
requeue_unless_ending() {
    if [[ $(job_field JobState) == RUNNING && $(job_field Restarts) == "${SLURM_RESTART_COUNT:-0}" ]]; then
        echo "elastic-fsm: requeueing the job" >&2
        scontrol requeue "$SLURM_JOB_ID"
    fi
}

# Runs on each node. Slurm leaves a --no-kill job running even when this script's own node has failed. The agents then
# exit 69, because no supervisor comes, and only they are left to requeue the job.
run_agent() {
    local supervisor_node=$1 code
    export SLURM_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
    while run_and_pass_on_signals "${@:2}"; code=$?; ((code == 69 && !told_to_leave)); do
        is_allocated "$supervisor_node" || { requeue_unless_ending; break; }
    done
    return $code
}

# Starts agent number $1, and starts it again for as long as its node is in the allocation.
keep_agent_running() {
    local node=${nodes[$1 * ${#nodes[@]} / agents]} name delay=1 started code
    ((agents > ${#nodes[@]})) && name=$node.$1 || name=$node
    while :; do
        started=$SECONDS
        srun --nodes=1 --ntasks=1 --nodelist="$node" --job-name=agent --input=none --export=ALL "${resources[@]}" \
            bash -c "$agent_step" agent "$SLURMD_NODENAME" "$python" -P -m elastic_fsm agent --join="$address" \
            --slice=$(($1 / workers_per_slice)) --place=$(($1 % workers_per_slice)) --name="$name"
        code=$?
        # A node that had a notice may be about to go. One whose agent keeps dying must not flood Slurm with steps.
        ((delay = SECONDS - started > 60 ? 2 : delay < 256 ? 2 * delay : delay))
        sleep $((code == exit_preempted ? grace_seconds : delay))
        is_allocated "$node" || return
    done
}

: "${SLURM_JOB_ID:?submit this file with sbatch}"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
agent_step="$(declare -f run_and_pass_on_signals job_field is_allocated requeue_unless_ending run_agent)"'
run_agent "$@"'
ELASTIC_FSM_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export ELASTIC_FSM_TOKEN

host=$SLURMD_NODENAME
[[ $(scontrol show node "$host") =~ NodeAddr=([^[:space:]]+) ]] && host=${BASH_REMATCH[1]}
if ((${#nodes[@]} > 1)) && [[ $(getent ahostsv4 "$host") == 127.* ]]; then
    read -r host _ < <(hostname -I)  # Debian gives a host's own name a loopback address, which no other node can reach
fi
address=$host:$((61440 + SLURM_JOB_ID % 4096))

if ((agents > ${#nodes[@]})) && [[ $SLURM_GPUS_PER_TASK ]]; then
    resources=(--exact --mem=0)  # agents that share a node get GPUs of their own
else
    # Each step gets all that the job has on its node. srun would take these variables as requests for another amount.
    resources=(--overlap --mem=0 --cpu-bind=none ${SLURM_GPUS_ON_NODE:+"--gres=gpu:$SLURM_GPUS_ON_NODE"})
    unset {SLURM,SRUN}_CPUS_PER_TASK SLURM_{TRES_PER_TASK,CPUS_PER_GPU,NTASKS_PER_GPU,GPUS,GPUS_PER_{NODE,SOCKET,TASK}}
fi

told_to_leave= code=$exit_preempted
trap told_to_leave=1 $leave_signals
trap 'kill $(jobs -p) 2>/dev/null' EXIT
for ((agent = 0; agent < agents; agent++)); do
    keep_agent_running $agent &
done

until ((told_to_leave)); do
    run_supervisor
    code=$?
    ((code == exit_preempted)) && break
    # Any code is the run's verdict, except `restart` and a death by a signal other than Ctrl-C.
    ((code == exit_restart || code > 128 && code <= 192 && code != 130)) || exit $code
    echo "elastic-fsm: the supervisor exited with code $code; a new one will continue the run" >&2
    sleep 1
done
requeue_unless_ending
exit $exit_preempted
"""


def batch_script(job: ExportedJob, image: str | None) -> JobFile:
    """Returns a script that runs the current Python in the current directory. Every node must have both paths."""
    policy = job.policy
    notes = (*job.notes(), *_notes(job, image))
    head = _HEAD.format(
        header=header_comment(policy, notes),
        directives="\n".join(f"#SBATCH {directive}" for directive in _directives(job)),
        python=_quote(sys.executable),
        agents=job.hosts,
        workers_per_slice=job.workers_per_slice,
        grace_seconds=job.grace_seconds,
        exit_preempted=policy.exit_codes.preempted,
        exit_restart=policy.exit_codes.restart,
        leave_signals=_quote(" ".join(job.preemption_signals)),
        working_dir=_quote(str(Path.cwd())),
        supervisor_arguments=_supervisor_arguments(job),
    )
    return JobFile(head + _BODY, notes)


def _warning_seconds(job: ExportedJob) -> int:
    """Returns how long before its time limit the job asks to be signalled."""
    return min(job.grace_seconds, _MAX_WARNING_SECONDS)


def _directives(job: ExportedJob) -> Iterator[str]:
    warning = _warning_seconds(job)
    yield f"--job-name={job.name}"
    yield f"--nodes={job.hosts}"
    yield f"--ntasks={job.hosts}"
    if (limit := job.policy.timeouts.job) < NEVER:
        # With too short a limit, the warning would arrive as soon as the job began. Asking for more time is safe,
        # because the run itself enforces timeouts.job.
        hours, minutes = divmod(math.ceil(max(limit, 2 * (warning + _EARLY_SIGNAL_SECONDS)) / 60), 60)
        yield f"--time={hours}:{minutes:02}:00"
    yield f"--signal=B:{job.policy.preemption.signals[0].removeprefix('SIG')}@{warning}"  # B: the batch shell alone
    yield "--no-kill"
    yield "--requeue"
    yield "--open-mode=append"


def _supervisor_arguments(job: ExportedJob) -> str:
    """Returns them as shell text, a flag to a line. All are quoted but the address, which only the job can know."""
    arguments = job.supervisor_arguments("slurm", listen="")
    words = [*map(_quote, arguments)]
    words[arguments.index("--listen=")] = '--listen="$address"'
    return "".join((" \\\n        " if word.startswith(("--", "'--")) else " ") + word for word in words).lstrip()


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
    if job.policy.timeouts.wait <= _NODE_TIMEOUT_SECONDS:
        yield (
            "timeouts.wait: Slurm may take 5 minutes (SlurmdTimeout) to mark a node down, so a job that is short of "
            "nodes may fail before it can be requeued."
        )
    if job.policy.exit_codes.preempted == job.policy.exit_codes.restart:
        yield "exit_codes: `preempted` and `restart` are equal, so the job is requeued where a restart would do."
    yield "Each agent has its own node. Give sbatch the partition, CPUs, memory and GPUs, such as --gpus-per-node=8."
    if not (job.module or os.path.isfile(job.command[0])):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        yield f"There is no script {job.command[0]} here. It must exist when the job starts."
    if image:
        yield f"--image: Slurm does not run images, so {image} is not used. The job runs {sys.executable}."
