#!/bin/bash
# Exported by elastic-fsm with a copy of policy.yaml. Export again when that changes.
#
# What this file cannot express, or leaves to you:
# - healing, slices.stable_for: the scheduler replaces nodes by its own rules, with no quarantine.
# - retries.backoff, timeouts.wait: the scheduler decides how long a restart waits.
# - snapshot.every: a snapshot outlives a loss only if process 0 lives to write it to disk.
# - preemption.grace: the job is warned 30 s before its time limit. The notice of a preemption is the site's to set,
#   with GraceTime and KillWait.
# - Each task has a node. Give sbatch the partition, CPUs, memory and GPUs, such as --gpus-per-node=8.

#SBATCH --job-name=train-run
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --signal=TERM@30
#SBATCH --requeue
#SBATCH --open-mode=append

python=/opt/bin/python
run_dir=/tmp/job/run
cd -- /tmp/job || exit 1

export ELASTIC_FSM_JOB=${SLURM_JOB_ID:?submit this file with sbatch} ELASTIC_FSM_RESTARTS=${SLURM_RESTART_COUNT:-0}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export ELASTIC_FSM_COORDINATOR=${first_node:-$HOSTNAME}:$((61440 + SLURM_JOB_ID % 4096))
ledger=$run_dir/starts/$ELASTIC_FSM_JOB
((ELASTIC_FSM_RESTARTS)) || rm -rf -- "$ledger"  # Slurm uses a job's number again

ended=
trap ended=1 TERM  # the warning reaches only the tasks; this is scancel, or Slurm's own requeue

srun --label --ntasks=1 --distribution=block --export=ALL --kill-on-bad-exit=0 --wait=120 \
    "$python" -P -m elastic_fsm.task \
    --slices=1 \
    --workers-per-slice=1 \
    --run-dir=/tmp/job/run \
    '--policy={
  "file": "policy.yaml",
  "policy": {
    "version": 1,
    "slices": {"min": "all", "max": "all", "sizes": "any", "poll_interval": "10s", "probe_timeout": "30s", "lease": "10s", "stable_for": "0s"},
    "retries": {"max": 7, "unexplained": 3, "total": "never", "backoff": {"initial": "10ms", "factor": 2, "max": "50ms", "jitter": 0.1, "seed": 0}},
    "timeouts": {"job": "never", "first_step": "30m", "step": "10m", "drain": "25s", "save": "30m", "wait": "1h", "resume": "10m"},
    "snapshot": {"every": "2 steps"},
    "checkpoint": {"every": "4 steps", "keep": 1},
    "preemption": {"grace": "30s", "signals": ["SIGTERM"]},
    "cleanup": {"clear_caches": false, "delete_live_arrays": false},
    "healing": {"resume_delay": "0s", "cooldown": "0s", "timeout": "5m", "relapse_window": "1m", "backoff": {"initial": "2s", "factor": 2, "max": "5m"}, "quarantine": {"after": 3, "duration": "10m"}, "parallel": "all", "hold": {"above": "100%", "duration": "5m"}},
    "exit_codes": {"preempted": 143, "restart": 42},
    "errors": [],
    "transitions": [
      {"name": "save-and-leave", "from": ["RUNNING"], "on": ["terminate", "interrupt"], "to": "DRAINING", "do": ["checkpoint"]},
      {"name": "keep-saving", "from": ["DRAINING"], "on": ["terminate", "interrupt"], "guard": "saving"},
      {"name": "leave-now", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["terminate", "interrupt"], "to": "DRAINING", "outcome": "preempted"},
      {"name": "leave", "from": ["DRAINING"], "on": ["drained", "stranded", "timeout", "job_timeout", "slice_down", "preempted", "transient", "unknown", "hang", "fatal", "out_of_memory"], "guard": "leaving", "to": "DRAINING", "outcome": "preempted"},
      {"name": "start", "from": ["WAITING_FOR_SLICES"], "on": ["polled"], "guard": "usable_slices >= min_slices and not backing_off", "to": "RESUMING"},
      {"name": "run", "from": ["RESUMING"], "on": ["resumed"], "to": "RUNNING"},
      {"name": "finish", "from": ["RUNNING", "DRAINING"], "on": ["finished"], "to": "DRAINING", "do": ["checkpoint"]},
      {"name": "complete", "from": ["DRAINING"], "on": ["drained"], "guard": "finished", "to": "DRAINING", "outcome": "completed"},
      {"name": "go-again", "from": ["DRAINING"], "on": ["drained"], "to": "WAITING_FOR_SLICES"},
      {"name": "grow", "from": ["RUNNING"], "on": ["polled"], "guard": "usable_slices > active_slices", "to": "DRAINING", "do": ["snapshot"]},
      {"name": "heed-notice", "from": ["RUNNING"], "on": ["notice"], "to": "DRAINING", "do": ["checkpoint"]},
      {"name": "choose-again", "from": ["RESUMING"], "on": ["notice", "misfit"], "to": "DRAINING", "do": ["abort"]},
      {"name": "missed-notice", "from": ["DRAINING"], "on": ["timeout", "slice_down", "preempted"], "guard": "saving and noticed", "to": "DRAINING", "do": ["abort"]},
      {"name": "preempted-after-progress", "from": ["RUNNING", "DRAINING"], "on": ["preempted"], "guard": "progressed", "to": "DRAINING", "do": ["abort"]},
      {"name": "bug", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["fatal", "out_of_memory"], "to": "FAILED", "outcome": "failed"},
      {"name": "likely-bug", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["unknown"], "guard": "lost_slices == 0 and unexplained_retries >= max_unexplained_retries", "to": "FAILED", "outcome": "failed"},
      {"name": "last-save", "from": ["DRAINING"], "on": ["job_timeout"], "guard": "finished"},
      {"name": "out-of-time", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["job_timeout"], "to": "FAILED", "do": ["snapshot"], "outcome": "failed"},
      {"name": "no-slices", "from": ["WAITING_FOR_SLICES"], "on": ["timeout"], "to": "FAILED", "outcome": "failed"},
      {"name": "stuck", "from": ["DRAINING"], "on": ["timeout", "stranded"], "guard": "not saving", "to": "DRAINING", "outcome": "restart"},
      {"name": "out-of-retries", "from": ["WAITING_FOR_SLICES", "RESUMING", "RUNNING", "DRAINING"], "on": ["slice_down", "preempted", "transient", "unknown", "hang", "timeout", "crashed"], "guard": "retries >= max_retries or total_retries >= max_total_retries", "to": "FAILED", "outcome": "failed"},
      {"name": "retry", "from": ["RESUMING", "RUNNING", "DRAINING"], "on": ["slice_down", "preempted", "transient", "unknown", "hang", "timeout"], "to": "DRAINING", "do": ["abort", "charge"]},
      {"name": "retry-after-crash", "from": ["WAITING_FOR_SLICES"], "on": ["crashed"], "do": ["charge"]}
    ]
  },
  "lines": {
    "/opt/site-packages/elastic_fsm/policies/pause_resume.yaml": {"slices.min": [7, 8], "slices.max": [8, 8], "slices.sizes": [9, 10], "slices.poll_interval": [10, 18], "slices.probe_timeout": [11, 18], "slices.lease": [12, 10], "slices.stable_for": [13, 15], "retries.unexplained": [17, 16], "retries.total": [18, 10], "retries.backoff.factor": [19, 34], "retries.backoff.jitter": [19, 54], "retries.backoff.seed": [19, 65], "timeouts.job": [21, 17], "timeouts.first_step": [21, 36], "timeouts.step": [21, 47], "timeouts.drain": [21, 59], "timeouts.save": [21, 70], "timeouts.wait": [21, 81], "timeouts.resume": [21, 93], "preemption.grace": [25, 21], "preemption.signals": [25, 35], "cleanup.clear_caches": [26, 25], "cleanup.delete_live_arrays": [26, 52], "healing.resume_delay": [30, 17], "healing.cooldown": [31, 13], "healing.timeout": [32, 12], "healing.relapse_window": [33, 19], "healing.backoff.initial": [34, 22], "healing.backoff.factor": [34, 34], "healing.backoff.max": [34, 42], "healing.quarantine.after": [35, 23], "healing.quarantine.duration": [35, 36], "healing.parallel": [36, 13], "healing.hold.above": [37, 17], "healing.hold.duration": [37, 33], "exit_codes.preempted": [27, 25], "exit_codes.restart": [27, 39], "row 0": [42, 5], "row 1": [43, 5], "row 2": [44, 5], "row 3": [45, 5], "row 4": [49, 5], "row 5": [51, 5], "row 6": [52, 5], "row 7": [53, 5], "row 8": [54, 5], "row 9": [57, 5], "row 10": [58, 5], "row 11": [59, 5], "row 12": [60, 5], "row 13": [62, 5], "row 14": [66, 5], "row 15": [67, 5], "row 16": [69, 5], "row 17": [70, 5], "row 18": [71, 5], "row 19": [72, 5], "row 20": [75, 5], "row 21": [77, 5], "row 22": [78, 5]},
    "policy.yaml": {"retries.max": [5, 16], "retries.backoff.initial": [5, 38], "retries.backoff.max": [5, 49], "snapshot.every": [3, 19], "checkpoint.every": [4, 21], "checkpoint.keep": [4, 36]}
  }
}' \
    -- train.py 3
code=$?

# srun gives the highest code, which may hide the one that matters. Listing is not fooled by NFS's cache.
ls -- "$ledger" 2>/dev/null | grep -qx failed && code=1
case $code in
    143) ;;
    42|129|131|132|133|134|135|136|137|138|139|140|141|142|255)  # the tasks keep the budget, if they get far enough to
        [[ -d $ledger/$ELASTIC_FSM_RESTARTS ]] || ((ELASTIC_FSM_RESTARTS < 7)) || exit 1 ;;
    *) exit "$code" ;;
esac

# scontrol would bring even a cancelled job back.
if [[ -z $ended && ! $(scontrol show job "$SLURM_JOB_ID") =~ JobState=(CANCELLED|COMPLETING) ]]; then
    echo "elastic-fsm: requeueing after exit code $code" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
