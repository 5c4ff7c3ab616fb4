"""SIGKILL of a worker to the first finished step on all ranks, on Slurm: today's export beside the first release's.

Needs Slurm, munge and this repository's history. Run it under `tests/isolated.sh`: each node is a set of namespaces.
`slurm_recovery.py transformer` or `slurm_recovery.py linear` times one model alone.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import jobs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import slurm_cluster

ROOT = Path(__file__).absolute().parents[1]
FIRST_RELEASE = "3b691c6"
TARGET = 10
# Only today's side has `elastic_fsm.jit`. The linear model takes almost no time to trace, so it shows the other gains.
SCRIPTS = {"transformer": ROOT / "benchmarks/transformer_job.py", "linear": ROOT / "benchmarks/linear_job.py"}
POLICY = "{version: 1, snapshot: {every: 10 steps}, checkpoint: {every: 20 steps}}"


class SlurmJob(jobs.Job):
    """A job that the package in the directory `source` exports and runs. It keeps its compiled programs."""

    def __init__(self, slurm, folder, script, source):
        super().__init__(folder)
        self.timed = []
        self._slurm = slurm
        self._run = functools.partial(slurm.run, cwd=folder, PYTHONPATH=str(source), **jobs.compile_cache(folder))
        (folder / "policy.yaml").write_text(POLICY)
        flags = ["--policy", "policy.yaml", "--slices", jobs.RANKS, "--run-dir", "run"]
        export = [sys.executable, "-m", "elastic_fsm", "export", "slurm", *flags, script, folder, "ours"]
        (folder / "job.sh").write_text(self._run(*export))

    def time_a_recovery(self):
        """Submits the job, kills a worker after a new checkpoint, and cancels the job once it has stepped again."""
        job_id = self._run("sbatch", "--parsable", "--exclusive", "--output=log", "job.sh")
        self.timed.append(recovery := self.recover(len(self.timed) % jobs.RANKS))
        self._run("scancel", job_id)
        self._slurm.wait_until(lambda: self._slurm.job_fields(job_id)["JobState"] == "CANCELLED")
        return recovery.stepped - recovery.killed

    def newest_save(self):
        names = (path.name for path in self.folder.glob("run/checkpoints/*"))
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def kill(self, rank):
        """Kills a rank from its own node, where its process id means something. Returns the time of that."""
        pid = self.worker_pid(rank)
        node = self._slurm.nodes[f"node{rank}"]
        killer = node.start("bash", "-c", f"kill -KILL {pid} && echo $EPOCHREALTIME", stdout=subprocess.PIPE)
        return float(killer.communicate()[0].replace(b",", b"."))


def unpack_first_release(folder):
    folder.mkdir()
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "elastic_fsm"], cwd=folder, check=True)
    return folder


def compare(slurm, folder, script, first_release):
    folder.mkdir()
    today = SlurmJob(slurm, folder / "today", script, ROOT)
    released = SlurmJob(slurm, folder / "released", script, first_release)
    seconds = common.interleave({"today": today.time_a_recovery, "released": released.time_a_recovery}, jobs.KILLS)
    speedup = common.ratio(seconds, "released", "today")
    ours, theirs = (jobs.describe(job.timed) for job in (today, released))
    line = f"{folder.name}: {ours}, {speedup:.1f} x faster than the first release's {theirs} (target {TARGET})"
    common.report(line, speedup >= TARGET)
    jobs.show_phases(today, today.timed)


if not slurm_cluster.IS_INSTALLED:
    sys.exit("install slurmctld, slurmd, slurm-client and munge")
with tempfile.TemporaryDirectory() as name, slurm_cluster.cluster(jobs.RANKS, jobs.ENVIRONMENT) as slurm:
    source = unpack_first_release(Path(name, "source"))
    for model in sys.argv[1:] or SCRIPTS:
        compare(slurm, Path(name, model), SCRIPTS[model], source)
common.finish()
