import contextlib
import json
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from supervision import ENVIRONMENT, Supervised, records, result_of, write_policy, write_script

from elastic_fsm import ElasticRuntimeError, run_with_policy
from elastic_fsm.cli import main

ONE = ["--slices", "1"]
TWO = ["--slices", "2"]
ENDLESS = {"steps": None, "pause": 0.02}


def test_a_workers_own_bug_reaches_the_user_with_its_traceback_and_is_not_retried(tmp_path):
    job = Supervised(tmp_path, write_policy(tmp_path), TWO, faults=[[0, 7, 1, "raise_a_bug"]]).ends_with(1)
    for text in (job.output, (job.run_dir / "logs/rank-1.log").read_text()):
        assert text.count("in raise_a_bug") == 1
    assert job.output.endswith("Error: rank 1 on slice 1: ZeroDivisionError: my own bug\n")
    assert job.rows == ["start", "run", "bug"]
    assert {line["rank"] for line in records(tmp_path, "transitions") if line["to"] == "FAILED"} == {0, 1}
    assert re.match(
        r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d elastic-fsm: ", log := (job.run_dir / "logs/supervisor.log").read_text()
    )
    assert "RUNNING -> FAILED" in log
    assert [folder.name for folder in (job.run_dir / "checkpoints").iterdir()] == ["5"]


@pytest.mark.long
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_the_supervisor_saves_to_disk_and_the_next_start_goes_on(number, code, tmp_path):
    with Supervised(tmp_path, "pause_resume", TWO, **ENDLESS) as job:
        job.until(lambda: job.attempts() and len(job.attempts()[0][1]) > 3)
        with pytest.raises(ElasticRuntimeError, match=f"process {job.process.pid} on"):
            run_with_policy(print, "pause_resume", run_dir=job.run_dir)
        if number == signal.SIGTERM:  # a scheduler signals every process
            for process in job.processes():
                process.send_signal(number)
        else:
            job.process.send_signal(number)
        job.ends_with(code)
    assert "Traceback" not in job.output
    job = Supervised(tmp_path, "pause_resume", TWO, steps=job.attempts()[0][1][-1] + 3).ends_with(0)
    assert [step for _, steps in job.attempts() for step in steps] == list(range(result_of(tmp_path)["steps"]))
    assert job.journal[-1]["budget"]["total_retries"] == 0


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_supervisor_leaves_nothing_behind_and_its_budgets_carry_over(tmp_path):
    """clemsgrs/slide2vec PR 131, pytorch/pytorch issue 147064"""
    policy = write_policy(tmp_path, checkpoint={"every": "5 steps"}, retries={"total": 2})
    faults = [[1, 7, 1, "SIGKILL"], [2, 7, 0, "start_a_helper"], [2, 8, 0, "SIGSTOP"], [3, 7, 0, "SIGKILL"]]
    with Supervised(tmp_path, policy, TWO, faults=faults) as job:
        pid = job.until(
            lambda: next(
                (
                    line["pid"]
                    for line in records(tmp_path, "steps")
                    if (line["attempt"], line["step"], line["rank"]) == (2, 8, 0)
                ),
                None,
            )
        )
        job.until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        job.until(lambda: (job.run_dir / "checkpoints/5").exists())

        held = [link for link in Path(f"/proc/{job.process.pid}/fd").iterdir() if "memfd" in os.path.realpath(link)]
        assert {(stat.S_IMODE(link.stat().st_mode), link.stat().st_nlink) for link in held} == {(0o600, 0)}
        listening = []
        for process in job.processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # the checkpoint's writer may be exiting
                listening += [link for link in process.net_connections() if link.status == "LISTEN"]
        assert {link.laddr.ip.removeprefix("::ffff:") for link in listening} == {"127.0.0.1"}

        job.process.kill()
        job.ends_with(-signal.SIGKILL)
    job = Supervised(tmp_path, policy, TWO, faults=faults).ends_with(1)
    assert "retries.total is 2" in job.output
    assert "retry-after-crash" in job.rows
    assert job.attempts()[-1][1][0] == 5
    assert len({line["budget"]["first_start"] for line in job.journal}) == 1

    expired = write_policy(tmp_path, timeouts={"job": "1s"})
    assert "timeouts.job is 1s" in Supervised(tmp_path, expired, TWO).ends_with(1).output


@pytest.mark.long
def test_an_ending_that_asks_for_a_snapshot_saves_the_step_that_was_reached(tmp_path):
    policy = write_policy(
        tmp_path,
        snapshot={"every": "never"},
        transitions=[{"from": "RUNNING", "on": "notice", "to": "FAILED", "do": "snapshot"}],
    )
    job = Supervised(tmp_path, policy, TWO, faults=[[1, 3, 0, "SIGTERM"]], **ENDLESS).ends_with(1)
    assert [folder.name for folder in (job.run_dir / "checkpoints").iterdir()] == [str(job.attempts()[0][1][-1] + 1)]


def test_a_script_that_initializes_jax_and_sets_its_flags_runs_unchanged(tmp_path):
    (tmp_path / "sibling.py").write_text("STEPS = 6")
    file = write_script(
        tmp_path,
        """
        import os, sys
        os.environ["JAX_ENABLE_X64"] = "1"
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
        import jax, jax.numpy as jnp, sibling
        jax.config.update("jax_num_cpu_devices", 8)
        jax.config.update("jax_default_prng_impl", "rbg")
        jax.distributed.initialize("127.0.0.1:1", 9, 8, cluster_detection_method="deactivate")
        from elastic_fsm import run_with_policy

        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.rpartition("/")[2]))
        update = jax.jit(lambda x: x + 1)

        def step(state, ctx):
            if (ctx.attempt, ctx.step, jax.process_index()) == (1, 5, 0):
                os._exit(3)
            before = len(hits)
            state = update(state)
            if ctx.attempt == 2:
                print("cache:", [name for name in hits[before:] if name in ("cache_hits", "cache_misses")])
            return state

        def init(ctx):
            return jax.jit(lambda: jnp.zeros(4), out_shardings=jax.NamedSharding(ctx.mesh, jax.P()))()

        x = run_with_policy(step, "none.yaml", init_fn=init, num_steps=sibling.STEPS, slices=4, run_dir="ignored").state
        print(__name__, sys.argv[2], x.dtype, x.sharding.mesh.devices.shape, jax.random.key(0).dtype, end="")
        sys.exit(7 * jax.process_index())
        """,
    )
    environment = {name: value for name, value in ENVIRONMENT.items() if "CACHE" not in name}
    flags = [*TWO, "--devices-per-slice", "3"]
    job = Supervised(tmp_path, write_policy(tmp_path), flags, file, environment).ends_with(7)
    assert "rank 0 on slice 0 exited with code 3" in job.output
    assert "the training is complete and saved, but afterwards rank 1 on slice 1 exited with code 7" in job.output
    assert "[rank 1] __main__ {} float64 (2, 3) key<rbg>\n" in job.output
    for rank in (0, 1):
        assert f"[rank {rank}] cache: ['cache_hits']" in job.output
    assert not Path("ignored").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("print('no run')", 1, "ended without calling run_with_policy"),
        ("def broken(:", 1, "SyntaxError"),
        ("import argparse; argparse.ArgumentParser().parse_args()", 2, "unrecognized arguments"),
    ],
)
def test_a_script_that_never_reaches_its_run_is_not_retried(text, code, message, tmp_path):
    job = Supervised(tmp_path, "pause_resume", ["--slices", "1"], write_script(tmp_path, text)).ends_with(code)
    assert (message in job.output, "Traceback" in job.output) == (True, code == 1)
    assert job.rows == ["start", "bug"]


@pytest.mark.long
def test_with_no_collective_a_freeze_is_caught_at_the_step_limit_and_one_rank_finishing_alone_is_a_bug(tmp_path):
    text = """
        import os, signal, jax
        from elastic_fsm import run_with_policy

        def step(state, ctx):
            if (ctx.attempt, ctx.step, jax.process_index()) == (1, 7, 1):
                os.kill(os.getpid(), signal.SIGSTOP)
            if (ctx.step, jax.process_index()) == (12, 0):
                ctx.finish()

        run_with_policy(step, "pause_resume")
    """
    job = Supervised(
        tmp_path, write_policy(tmp_path, timeouts={"step": "3s"}), TWO, write_script(tmp_path, text)
    ).ends_with(1)
    assert "rank 1 on slice 1 does not answer, and no work finished in time: timeouts.step" in job.output
    assert "rank 0 on slice 0 finished at step 13, and others did not" in job.output
    assert job.rows.count("retry") == 1


@pytest.mark.long
def test_checkpoints_pass_between_a_supervisor_and_one_process_and_damage_is_named(tmp_path):
    policy = write_policy(tmp_path, checkpoint={"every": "5 steps"})
    job = Supervised(tmp_path, policy, TWO, steps=10).ends_with(0)
    (job.run_dir / "checkpoints/10/elastic_fsm.json").write_text("{")
    job = Supervised(tmp_path, policy, TWO, steps=10).ends_with(0)
    assert "the checkpoint of step 10 is damaged" in job.output
    assert job.attempts()[-1][1][0] == 5

    options = json.dumps({"steps": 12, "run_dir": str(job.run_dir)})
    subprocess.run(
        [sys.executable, Path(__file__).parent / "jobs/train.py", tmp_path, options], env=ENVIRONMENT, check=True
    )
    assert [records(tmp_path, "result")[-1][key] for key in ("steps", "seen", "samples")] == [12, [1], 144]

    for manifest in job.run_dir.glob("checkpoints/*/elastic_fsm.json"):
        manifest.unlink()
    assert "no checkpoint in" in Supervised(tmp_path, policy, TWO, steps=20).ends_with(1).output


@pytest.mark.long
@pytest.mark.parametrize(("ending", "code"), [("raise OSError('export failed')", 1), ("sys.exit(5)", 5)])
def test_an_error_after_the_run_ends_the_job_although_a_peer_waits_in_a_barrier(ending, code, tmp_path):
    text = f"""
        import sys, jax
        from jax.experimental import multihost_utils
        from elastic_fsm import run_with_policy

        run_with_policy(lambda state, ctx: state, "pause_resume", num_steps=1)
        if jax.process_index() == 0:
            {ending}
        multihost_utils.sync_global_devices("exported")
    """
    job = Supervised(tmp_path, "pause_resume", TWO, write_script(tmp_path, text)).ends_with(code)
    assert f"but afterwards rank 0 on slice 0 exited with code {code}" in job.output
    assert ("[rank 0] OSError: export failed" in job.output) == (code == 1)


@pytest.mark.long
def test_the_job_limit_also_ends_a_script_that_hangs_after_the_run(tmp_path):
    text = """
        import threading
        from elastic_fsm import run_with_policy

        run_with_policy(lambda state, ctx: state, "pause_resume", num_steps=1)
        threading.Event().wait()
    """
    script = write_script(tmp_path, text)
    with Supervised(tmp_path, write_policy(tmp_path, timeouts={"job": "25s", "drain": "2s"}), ONE, script) as job:
        assert "the script still runs" in job.ends_with(1).output


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--slices", "0"], 2, "not in the range"),
        (["--workers-per-slice", "2", "--devices-per-slice", "3"], 2, "must be a multiple"),
        (["--run-dir", "gs://bucket"], 2, "mounted file system"),
        (["--policy", "spott"], 1, "did you mean 'spot'?"),
    ],
)
def test_bad_flags_are_named(flags, code, message, tmp_path):
    result = CliRunner().invoke(main, ["run", "--policy", "spot", *TWO, "--run-dir", str(tmp_path), *flags, __file__])
    assert (result.exit_code, message in result.output) == (code, True)
