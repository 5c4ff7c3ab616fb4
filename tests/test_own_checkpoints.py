"""Scripts with their own loop and checkpoints under the supervisor: `--progress-from`, `Manager`, and `-m`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from supervision import Supervised, records, write_policy, write_script

from elastic_fsm.agent.orbax_directory import newest_step
from elastic_fsm.cli import main
from elastic_fsm.cluster.project import find_project

ORBAX_JOB = Path(__file__).parent / "jobs/own_checkpoints.py"


def watching(folder, slices, *flags):
    return ["--slices", slices, "--progress-from", folder / "own", *flags]


def stored(job):
    return [line["input"]["step"] for line in job.journal if line["event"] == "stored"]


def pid_of(folder, attempt, rank):
    return next(line["pid"] for line in records(folder, "starts") if (line["attempt"], line["rank"]) == (attempt, rank))


@pytest.mark.parametrize(
    ("name", "files", "step"),
    [
        ("7", {"commit_success.txt": ""}, 7),
        ("my_model_0007", {"commit_success.txt": ""}, 7),
        ("7", {"_CHECKPOINT_METADATA": '{"commit_timestamp_nsecs": 5}'}, 7),
        ("7", {"checkpoint": ""}, 7),
        ("7", {"_CHECKPOINT_METADATA": '{"commit_timestamp_nsecs": null}'}, 3),
        ("7", {"_CHECKPOINT_METADATA": ""}, 3),
        ("7.orbax-checkpoint-tmp", {"commit_success.txt": ""}, 3),
        ("7.orbax-checkpoint-tmp-1234", {}, 3),
        ("metadata", {}, 3),
    ],
)
def test_only_a_finalised_checkpoint_counts(name, files, step, tmp_path):
    (tmp_path / "3").mkdir()
    (tmp_path / "notes_9").touch()
    (tmp_path / name).mkdir()
    for file, text in files.items():
        (tmp_path / name / file).write_text(text)
    assert newest_step(str(tmp_path)) == step


def test_a_directory_that_does_not_exist_yet_has_no_checkpoint(tmp_path):
    assert newest_step(str(tmp_path / "later")) is None


@pytest.mark.long
def test_an_orbax_trainer_survives_a_kill_and_saves_for_a_notice(tmp_path):
    policy = write_policy(tmp_path, timeouts={"first_step": "1s"}, numerics={"watch": ["loss"]})
    with Supervised(tmp_path, policy, watching(tmp_path, 2), ORBAX_JOB, last=3) as job:
        job.until(lambda: job.has_committed(1))
        os.kill(pid_of(tmp_path, 1, 1), signal.SIGKILL)
        job.until(lambda: job.has_committed(2))
        os.kill(pid_of(tmp_path, 2, 1), signal.SIGTERM)
        job.ends_with(0)
    assert [row for row in job.rows if row not in ("start", "run", "go-again")] == [
        *("retry", "heed-notice", "finish", "complete")
    ]
    first, second, for_notice, last = stored(job)
    assert (first, second, last) == (2, 4, for_notice + 2)
    assert (job.charges, job.journal[-1]["budget"]["retries"]) == (1, 0)
    assert not (job.run_dir / "checkpoints").exists()
    assert CliRunner().invoke(main, ["report", "--verify", str(job.run_dir)]).exit_code == 0


@pytest.mark.long
def test_sigterm_reaches_the_scripts_own_handler_and_its_exit_is_no_fault(tmp_path):
    text = """
        import atexit, pathlib, signal, sys
        own = pathlib.Path(sys.argv[1], "own")
        atexit.register(lambda: (own / "2").mkdir(exist_ok=True))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        (own / "1").mkdir(parents=True)
        while True:
            signal.sigtimedwait([], 0.05)
    """
    with Supervised(tmp_path, "pause_resume", watching(tmp_path, 1), write_script(tmp_path, text)) as job:
        job.until(lambda: job.has_committed(1))
        job.process.terminate()
        job.ends_with(143)
    assert (job.rows[2:], stored(job), job.charges) == (["save-and-leave", "leave"], [1, 2], 0)


@pytest.mark.long
def test_a_script_that_saves_after_sigterm_but_trains_on_is_ended(tmp_path):
    text = """
        import pathlib, sys, threading, time
        from jax.experimental import multihost_utils
        folder = pathlib.Path(sys.argv[1])
        multihost_utils.reached_preemption_sync_point(1)  # as Orbax's `save` does
        (folder / "own/1").mkdir(parents=True)
        while not (folder / "go").exists():
            time.sleep(0.05)
        (folder / "own/2").mkdir()
        threading.Event().wait()
    """
    with Supervised(tmp_path, "pause_resume", watching(tmp_path, 1), write_script(tmp_path, text)) as job:
        job.until(lambda: job.has_committed(1))
        with ThreadPoolExecutor() as pool:
            stop = pool.submit(CliRunner().invoke, main, ["ctl", str(job.run_dir), "stop"])
            job.until(lambda: "SIGTERM caught" in job.output)
            (tmp_path / "go").touch()
            job.ends_with(130)
    assert stop.result().exit_code == 0
    assert "has saved step 2 since SIGTERM, but has not exited" in job.output
    assert [line["input"]["saved"] for line in job.journal if line["event"] == "drained"] == [True]
    assert (stored(job), job.charges) == ([1, 2], 0)


@pytest.mark.long
@pytest.mark.parametrize("command", ["pause", "stop"])
def test_a_script_with_no_handler_is_ended_before_it_can_save_again(command, tmp_path):
    text = """
        import pathlib, sys, threading, time
        folder = pathlib.Path(sys.argv[1])
        (folder / "own/1").mkdir(parents=True)
        while "ending it" not in (folder / "output").read_text():
            time.sleep(0.05)
        time.sleep(1.5)  # less than the grace that idle workers get
        (folder / "own/2").mkdir()
        threading.Event().wait()
    """
    with Supervised(tmp_path, "pause_resume", watching(tmp_path, 1), write_script(tmp_path, text)) as job:
        job.until(lambda: job.has_committed(1))
        assert CliRunner().invoke(main, ["ctl", str(job.run_dir), command]).exit_code == 0
        assert newest_step(str(tmp_path / "own")) == 1


@pytest.mark.long
def test_a_run_that_completes_with_no_checkpoint_names_the_directory(tmp_path):
    job = Supervised(tmp_path, "pause_resume", watching(tmp_path, 1), write_script(tmp_path, "pass")).ends_with(0)
    assert f"no checkpoint in {tmp_path / 'own'}" in job.output


@pytest.mark.long
def test_a_script_whose_steps_are_timed_is_warned_that_progress_timeout_does_not_apply(tmp_path):
    text = """
        import elastic_fsm
        elastic_fsm.run_with_policy(lambda state, ctx: state + 1, "pause_resume", init_fn=lambda ctx: 0, num_steps=2)
    """
    flags = ["--slices", 2, "--progress-timeout", "1h"]
    job = Supervised(tmp_path, "pause_resume", flags, write_script(tmp_path, text)).ends_with(0)
    assert job.output.count("ignoring --progress-timeout") == 1


@pytest.mark.long
def test_a_freeze_and_a_hang_are_retried_and_an_exit_code_is_kept(tmp_path):
    text = """
        import os, signal, sys, threading
        attempt = os.environ["ELASTIC_FSM_ATTEMPT"]
        if attempt == "1":
            os.kill(os.getpid(), signal.SIGSTOP)
        if attempt == "2":
            threading.Event().wait()
        sys.exit(5)
    """
    policy = write_policy(tmp_path, timeouts={"step": "1s"}, slices={"lease": "3s"})
    flags = watching(tmp_path, 1, "--progress-timeout", "10s")
    job = Supervised(tmp_path, policy, flags, write_script(tmp_path, text)).ends_with(5)
    assert "rank 0 on slice 0 does not answer, and no work finished in time: slices.lease" in job.output
    assert "no work finished in time: --progress-timeout is 10s" in job.output
    assert (job.charges, job.rows[-1]) == (2, "bug")


@pytest.mark.long
def test_a_script_that_would_not_save_is_not_stopped_to_grow(tmp_path):
    text = """
        import os, pathlib, sys, time
        if (os.environ["ELASTIC_FSM_ATTEMPT"], os.environ["ELASTIC_FSM_RANK"]) == ("1", "1"):
            os._exit(9)
        while True:
            time.sleep(0.05)
            if pathlib.Path(sys.argv[1], "go").exists():
                pathlib.Path(sys.argv[1], "own/1").mkdir(parents=True, exist_ok=True)
    """
    policy = write_policy(tmp_path, "replica_resize", healing={"resume_delay": "2s"})
    with Supervised(tmp_path, policy, watching(tmp_path, 2), write_script(tmp_path, text)) as job:
        job.until(lambda: job.rows.count("run") == 2 and any(line["event"] == "replaced" for line in job.journal))
        (tmp_path / "go").touch()
        job.until(lambda: job.has_committed(2))
        job.process.terminate()
        job.ends_with(143)
    assert "grow" not in job.rows
    assert "the script has no SIGTERM handler" in job.output


@pytest.mark.long
def test_a_managers_function_shrinks_and_grows_with_all_ranks_stopping_together(tmp_path):
    text = """
        import itertools, json, os, sys, time
        import elastic_fsm, jax

        manager = elastic_fsm.Manager(slices=7)
        attempt, rank = int(os.environ["ELASTIC_FSM_ATTEMPT"]), jax.process_index()

        def note(name, **fields):
            with open(f"{sys.argv[1]}/{name}.jsonl", "a") as file:
                print(json.dumps(fields), file=file)

        @manager.with_policy("fail_fast")
        def train():
            note("sizes", size=[sorted(manager.active_slice_indices), manager.scale_by_active_slices(6)])
            assert manager.active_devices == jax.devices() and jax.numpy.ones(2).sum() == 2
            manager.report_progress(attempt)
            for call in itertools.count():
                if (attempt, rank) == (1, 0):
                    os._exit(9)
                if attempt == 3:
                    return "the result"
                if manager.should_stop():
                    return note("stops", call=call)
                time.sleep(0.01 * (1 + rank))

        print(train())
    """
    policy = write_policy(tmp_path, "replica_resize", healing={"resume_delay": "3s"})
    job = Supervised(tmp_path, policy, script=write_script(tmp_path, text)).ends_with(0)
    sizes = [line["size"] for line in records(tmp_path, "sizes")]
    assert sizes[-5:] == [[[1, 2], 4]] * 2 + [[[0, 1, 2], 6]] * 3
    one, other = records(tmp_path, "stops")
    assert one == other
    assert ("grow" in job.rows, job.charges, stored(job)) == (True, 1, [1, 2, 3])
    assert job.output.count("the result") == 3


@pytest.mark.long
def test_a_module_that_uses_elastic_retry_is_retried_by_the_supervisor_alone(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "words.py").write_text("LOST = 'DATA_LOSS: gone'")
    text = """
        import os, sys, jax
        from elastic_fsm.compat import manager
        from . import words

        @manager.Manager().elastic_retry(pre_callback=lambda: print("called:", __name__, sys.argv[:2]))
        def train():
            if os.environ["ELASTIC_FSM_ATTEMPT"] == "1":
                raise jax.errors.JaxRuntimeError(words.LOST)

        train()
    """
    file = write_script(package, text)
    flags, prefix = ["--slices", "1", "-m"], ["env", "-C", str(tmp_path)]
    job = Supervised(tmp_path, write_policy(tmp_path), flags, "package.job", prefix=prefix).ends_with(0)
    assert job.output.count(f"called: __main__ {[str(file), str(tmp_path)]}") == 2
    assert job.charges == 1


@pytest.mark.long
def test_a_script_that_does_not_import_the_package_is_told_what_to_do_as_it_runs(tmp_path):
    script = write_script(tmp_path, "import threading; threading.Event().wait()")
    with Supervised(tmp_path, "pause_resume", ["--slices", "1"], script) as job:
        job.until(lambda: "has not imported elastic_fsm" in job.output)
        assert all(way in job.output for way in ("run_with_policy", "attach", ".with_policy", "--progress-from"))
        assert job.rows == ["start"]


@pytest.mark.long
def test_a_script_that_never_joins_fails_at_the_resume_limit(tmp_path):
    script = write_script(tmp_path, "import elastic_fsm, threading; threading.Event().wait()")
    job = Supervised(tmp_path, write_policy(tmp_path, timeouts={"resume": "6s"}), ["--slices", "1"], script)
    job.ends_with(1)
    assert "the script has not begun its run in time" in job.output
    assert "has not imported" not in job.output
    assert job.rows[-1] == "bug"  # on a busy machine, the first worker may not even reach the script in time


def test_on_ray_a_module_runs_in_a_copy_of_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = find_project(("-m", "package.train", "--lr=1"), None, outputs=[])
    assert (project.folder, project.command) == (tmp_path, ("-m", "package.train", "--lr=1"))


@pytest.mark.parametrize("scheduler", ["slurm", "jobset", "kubernetes"])
def test_an_exported_job_passes_the_flags_on_to_its_supervisor(scheduler):
    flags = ["--progress-from=/runs/a/own", "--progress-timeout=2h", "--on-event=./tell.sh"]
    words = ["export", scheduler, "--policy=spot", "--slices=2", "--run-dir=/runs/a", "--image=i", *flags]
    result = CliRunner().invoke(main, [*words, "-m", "package.train", "--lr=1"])
    assert result.exit_code == 0, result.output
    assert all(flag in result.stdout for flag in flags)
    given = [word.strip("'\",[]") for word in result.stdout.split() if word not in ("-", "\\")]
    place = given.index("--lr=1")
    assert given[place - 3 : place + 1] == ["-m", "--", "package.train", "--lr=1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "train.py"], "name a module"),
        (["--progress-timeout=0s", "-m", "a"], "above 0"),
        (["--progress-timeout=soon", "-m", "a"], "is not a duration"),
        (["--progress-from=a", "--checkpoint-dir=b", "-m", "a"], "leave --checkpoint-dir out"),
        (["--progress-from=s3://a", "-m", "a"], "gs://BUCKET/FOLDER"),
    ],
)
def test_a_bad_flag_is_refused(words, message, tmp_path):
    result = CliRunner().invoke(main, ["run", "--policy=spot", "--slices=1", f"--run-dir={tmp_path}", *words])
    assert (result.exit_code, message in result.output) == (2, True)
