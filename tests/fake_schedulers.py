"""Runs exported job files with no cluster: what Kubernetes and Slurm would do with them, as far as the tests need."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

SLURM_JOB_ID = "7"

# The fake srun records its flags in the file `srun-flags`, and runs its command once. The fake scontrol takes a list of
# nodes as names with commas between them, and fails once for each file named `silence-*`.
_FAKE_SLURM_COMMANDS = {
    "srun": 'flags=; while [[ $1 == --* ]]; do flags+="$1 "; shift; done; echo "$flags" >>~/srun-flags; "$@"',
    "scontrol": f"""case "$1 $2" in
        "show hostnames") tr , '\\n' <<<"${{3:-$SLURM_JOB_NODELIST}}" ;;
        "show node") echo "NodeName=$3 NodeAddr=${{FAKE_NODE_ADDRESS:-127.0.0.1}} NodeHostName=$3" ;;
        "show job")
            for file in ~/silence-*; do rm "$file" 2>/dev/null && exit 1; done
            echo " JobState=${{FAKE_JOB_STATE:-RUNNING}} PreemptTime=${{FAKE_PREEMPT_TIME:-None}} ReqNodeList=(null)"
            echo " NodeList=${{FAKE_NODES_LEFT:-$SLURM_JOB_NODELIST}} Restarts=${{FAKE_RESTARTS:-0}}" ;;
        "requeue {SLURM_JOB_ID}") touch ~/requeued ;;
    esac""",
}


def write_command(name, body):
    """Writes a shell script to `bin/`, which comes first in the PATH of a fake Slurm job. Returns its path."""
    Path("bin").mkdir(exist_ok=True)
    file = Path.cwd() / "bin" / name
    file.write_text(f"#!/bin/bash\n{body}\n")
    file.chmod(0o755)
    return file


def fake_slurm_job(**variables):
    """Writes the fake commands to the working directory, which becomes HOME. Returns the variables of a job there."""
    for name, body in _FAKE_SLURM_COMMANDS.items():
        write_command(name, body)
    job = {"SLURM_JOB_ID": SLURM_JOB_ID, "SLURM_JOB_NODELIST": "127.0.0.1", "SLURMD_NODENAME": "127.0.0.1"}
    return {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", "HOME": str(Path.cwd())} | job | variables


def run_batch_script(script, **variables):
    """Runs a Slurm batch script, and returns its exit code and whether it requeued the job."""
    Path("job.sh").write_text(script)
    Path("requeued").unlink(missing_ok=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    environment |= fake_slurm_job(**variables)
    with subprocess.Popen(["bash", Path.cwd() / "job.sh"], env=environment, cwd="/", start_new_session=True) as job:
        try:
            return job.wait(120), Path("requeued").exists()
        finally:
            with contextlib.suppress(ProcessLookupError):  # as Slurm ends what a job leaves behind
                os.killpg(job.pid, signal.SIGKILL)


def pod_command(manifest, slice_=0, worker=0, restarts=0):
    """Returns the arguments and the environment of a pod of a format 1 JobSet, expanded as Kubernetes does."""
    [container] = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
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
