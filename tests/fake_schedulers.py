"""Runs exported job files with no cluster: what Kubernetes and Slurm would do with them, as far as the tests need."""

import os
import re
import subprocess
from pathlib import Path

SLURM_JOB_ID = "7"

# The fake srun records its command in the file `srun-arguments`, and then runs the shell code in $FAKE_TASKS.
_FAKE_SLURM_COMMANDS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; printf "%s\\0" "$@" >"$HOME/srun-arguments"; eval "$FAKE_TASKS"',
    "scontrol": f"""case "$1 $2" in
        "show hostnames") printf '127.0.0.1\\nsecond\\n' ;;
        "show job") echo "   JobState=${{FAKE_JOB_STATE:-RUNNING}} Reason=None" ;;
        "requeue {SLURM_JOB_ID}") echo requeued ;;
    esac""",
}


def run_batch_script(script, tasks='"$@"', **variables):
    """Runs a Slurm batch script, and returns its exit code and whether it requeued the job.

    `tasks` is the shell code that runs in place of srun's tasks. By default it is srun's command, run once.
    The script and the fake commands are written to the working directory.
    """
    here = Path.cwd()
    Path("bin").mkdir(exist_ok=True)
    for name, body in _FAKE_SLURM_COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    Path("job.sh").write_text(script)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    environment |= {"PATH": f"{here}/bin:{os.environ['PATH']}", "HOME": str(here)}
    environment |= {"SLURM_JOB_ID": SLURM_JOB_ID, "FAKE_TASKS": tasks, **variables}
    done = subprocess.run(["bash", here / "job.sh"], env=environment, cwd="/", stdout=subprocess.PIPE)
    return done.returncode, done.stdout == b"requeued\n"


def job_spec(manifest):
    """Returns the spec of the Job that a JobSet creates for each slice."""
    return manifest["spec"]["replicatedJobs"][0]["template"]["spec"]


def pod_command(manifest, slice_=0, worker=0, restarts=0):
    """Returns the arguments and the environment of one pod's container, with variables expanded as Kubernetes does."""
    [container] = job_spec(manifest)["template"]["spec"]["containers"]
    pod_metadata = {
        "metadata.labels['jobset.sigs.k8s.io/jobset-uid']": "7",
        "metadata.labels['jobset.sigs.k8s.io/jobset-name']": manifest["metadata"]["name"],
        "metadata.labels['jobset.sigs.k8s.io/restart-attempt']": str(restarts),
        "metadata.labels['jobset.sigs.k8s.io/job-index']": str(slice_),
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(worker),
    }
    environment = {}

    def expand(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else environment.get(m[1], m[0]), text)

    for variable in container["env"]:
        if "valueFrom" in variable:
            environment[variable["name"]] = pod_metadata[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        else:
            environment[variable["name"]] = expand(variable["value"])
    return [expand(word) for word in container["args"]], environment
