"""`elastic_fsm.attach`: a loop that the user owns."""

import difflib
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jobs.watched import Counter
from supervision import ENVIRONMENT, Supervised, write_policy
from support import Recorder, journal, quick, rows_taken

from elastic_fsm import ElasticRuntimeError, Preempted, attach, load_checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples"
POLICY = quick(snapshot={"every": "5 steps"})
WATCHING = quick(snapshot={"every": "5 steps"}, numerics={"watch": ["loss"]})

add = jax.jit(lambda state, amount: jax.tree.map(lambda leaf: leaf + amount, state), donate_argnums=0)


def train(run_dir, steps, policy=POLICY, fresh=None, meanwhile=lambda job: None, **options):
    """Sums the data steps."""
    with attach(policy, run_dir=run_dir, **options) as job:
        state = job.restore(jnp.zeros(8) if fresh is None else fresh)
        while job.step < steps:
            loss = meanwhile(job)
            state = add(state, job.data_step)
            job.advance(state, loss=loss or 1.0)
    return state


def rows_of(devices):
    return NamedSharding(Mesh(np.array(jax.devices()[:devices]), ("rows",)), PartitionSpec("rows"))


def test_leaving_the_block_completes_the_run_and_a_later_launch_can_go_further(tmp_path):
    recorder = Recorder()
    assert train(tmp_path, 12, listeners=[recorder])[0] == sum(range(12))
    assert (recorder.commits, len(recorder.logs), rows_taken(tmp_path)[-1]) == ([5, 10, 12], 12, "complete")
    assert [train(tmp_path, steps)[0] for steps in (12, 20)] == [sum(range(12)), sum(range(20))]
    assert load_checkpoint(tmp_path)[0] == sum(range(20))


def test_it_needs_no_run_directory_and_sets_no_mesh():
    def meanwhile(job):
        assert jax.sharding.get_abstract_mesh().empty

    assert train(None, 7, meanwhile=meanwhile)[0] == 21


def test_sigterm_saves_that_step_and_the_next_launch_goes_on(tmp_path):
    with pytest.raises(Preempted):
        train(tmp_path, 20, meanwhile=lambda job: signal.raise_signal(signal.SIGTERM) if job.step == 7 else None)
    assert (journal(tmp_path)[-1]["budget"]["stored_step"], train(tmp_path, 20)[0]) == (8, sum(range(20)))


def test_a_bug_is_raised_as_it_is_and_the_last_snapshot_is_written(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 20, meanwhile=lambda job: 1 / (job.step - 7))
    assert (rows_taken(tmp_path)[-1], load_checkpoint(tmp_path)[0]) == ("bug", sum(range(5)))


def test_a_bug_before_the_restore_is_raised_as_it_is(tmp_path):
    with pytest.raises(ZeroDivisionError), attach(POLICY, run_dir=tmp_path):
        1 / 0  # noqa: B018


def test_a_bad_number_stops_it_and_later_launches_replay_and_then_skip(tmp_path):
    def launch():
        return train(tmp_path, 30, WATCHING, meanwhile=lambda job: np.nan if job.data_step == 13 else 1.0)

    for _ in range(2):
        with pytest.raises(SystemExit) as stopped:
            launch()
        assert (stopped.value.code, load_checkpoint(tmp_path)[0]) == (42, sum(range(10)))
    assert launch()[0] == sum(range(12)) + sum(range(32, 50))


@pytest.mark.parametrize("as_shapes", [False, True])
def test_the_saved_state_is_placed_like_the_one_that_is_given(as_shapes, tmp_path):
    train(tmp_path, 3, fresh={"weights": jax.device_put(np.zeros(8, np.float32), rows_of(4)), "count": jnp.zeros(())})
    like = {"weights": jax.device_put(np.zeros(8, np.float32), rows_of(2)), "count": jnp.zeros(())}
    if as_shapes:
        like = {
            "weights": jax.ShapeDtypeStruct((8,), "float32", sharding=rows_of(2)),
            "count": jax.eval_shape(lambda: 0.0),
        }
    state = train(tmp_path, 5, fresh=like)
    assert (state["weights"].sharding, state["weights"][0], state["count"]) == (rows_of(2), 10, 10)


def test_shapes_come_back_as_they_are_if_nothing_is_saved(tmp_path):
    shapes = jax.eval_shape(lambda: jnp.zeros(3))
    with attach(POLICY, run_dir=tmp_path) as job:
        assert job.restore(shapes) is shapes
        job.advance(jnp.ones(3))
    assert load_checkpoint(tmp_path).tolist() == [1, 1, 1]


def test_the_data_goes_on_from_the_saved_position(tmp_path):
    def launch(steps):
        with attach(POLICY, run_dir=tmp_path) as job:
            seen = job.restore([], data=(data := Counter()))
            while job.step < steps:
                job.advance(seen := [*seen, next(data)])
        return seen

    assert [launch(4), launch(9)] == [list(range(4)), list(range(9))]


def test_a_batch_that_was_drawn_before_a_break_is_drawn_again(tmp_path):
    def launch(steps):
        with attach(POLICY, run_dir=tmp_path) as job:
            seen = job.restore([], data=Counter())
            while (batch := next(job.data)) is not None and job.step < steps:
                job.advance(seen := [*seen, batch])
        return seen

    assert [launch(4), launch(9)] == [list(range(4)), list(range(9))]


def test_data_that_runs_out_under_next_is_the_loops_own_error_in_every_launch(tmp_path, caplog):
    class Short(Counter):
        def __next__(self):
            if (batch := super().__next__()) >= 7:
                raise StopIteration
            return batch

    for _ in range(2):
        with pytest.raises(StopIteration), attach(POLICY, run_dir=tmp_path) as job:
            total = job.restore(0, data=Short())
            while True:
                job.advance(total := total + next(job.data))
    assert load_checkpoint(tmp_path) == sum(range(5)) and "for batch in job.data" in caplog.text


@pytest.mark.parametrize(("code", "row", "saved"), [(0, "complete", 7), (None, "complete", 7), (3, "bug", 5)])
def test_an_exit_in_the_block_completes_the_run_only_if_it_means_success(code, row, saved, tmp_path):
    with pytest.raises(SystemExit) as left:
        train(tmp_path, 20, meanwhile=lambda job: sys.exit(code) if job.step == 7 else None)
    assert (left.value.code, rows_taken(tmp_path)[-1], load_checkpoint(tmp_path)[0]) == (code, row, sum(range(saved)))


def test_likely_mistakes_get_a_warning(caplog):
    with attach(POLICY) as job:
        job.restore(1)
    with attach(POLICY) as job:
        job.advance((job.restore({}), 0.5))
    assert "without calling job.advance" in caplog.text and "given a tuple, but job.restore a dict" in caplog.text


def test_a_function_is_no_state():
    with pytest.raises(TypeError, match="not a function"), attach(POLICY) as job:
        job.restore(add)


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda job: job.advance(1), r"call job.restore\(state\) first"),
        (lambda job: add(job.restore(jnp.zeros(8)), 1), "call job.advance after every step"),
        (lambda job: None, "without calling job.restore"),
        (lambda job: [job.restore(1), job.restore(1)], "only once"),
    ],
)
def test_a_call_out_of_order_says_what_to_do(misuse, advice):
    with pytest.raises(ElasticRuntimeError, match=advice), attach(POLICY) as job:
        misuse(job)


def test_the_two_examples_differ_in_at_most_six_lines():
    plain, attached = ((EXAMPLES / f"nnx_{name}.py").read_text().splitlines() for name in ("plain", "attached"))
    assert 0 < sum(line.startswith("+ ") and line != "+ " for line in difflib.ndiff(plain, attached)) <= 6


class SupervisedExample(Supervised):
    def __init__(self, folder, policy, steps):
        self.folder, self.run_dir = folder, folder / "run"
        words = [
            "run",
            "--policy",
            policy,
            "--slices",
            3,
            "--run-dir",
            self.run_dir,
            EXAMPLES / "nnx_attached.py",
            steps,
        ]
        with (folder / "output").open("w") as output:
            command = [sys.executable, *self.MAIN, *map(str, words)]
            environment = ENVIRONMENT | {"TEST_JOB": str(folder), "JAX_NUM_CPU_DEVICES": "1"}
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    def kill_a_worker(self):
        os.kill(self.helpers()[1].children()[-1].pid, signal.SIGKILL)

    def final_weights(self):
        [weights] = {line.rpartition(" ")[2] for line in self.output.splitlines() if "final weights" in line}
        return weights


@pytest.mark.long
def test_the_example_survives_a_kill_from_memory_and_ends_as_the_plain_loop_does(tmp_path):
    with SupervisedExample(tmp_path, write_policy(tmp_path), 300) as job:
        job.until(lambda: job.has_committed(1))
        job.kill_a_worker()
        job.ends_with(0)
    assert ("from memory" in job.output, job.charges, job.repeated_no_committed_step()) == (True, 1, True)
    command = [sys.executable, EXAMPLES / "nnx_plain.py", "300"]
    plain = subprocess.run(command, env=ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "3"}, capture_output=True, text=True)
    assert float(job.final_weights()) == pytest.approx(float(plain.stdout.split()[-1]), abs=0.05)


@pytest.mark.long
def test_the_example_shrinks_to_two_slices_and_grows_back(tmp_path):
    policy = write_policy(tmp_path, "replica_resize", healing={"resume_delay": "3s"})
    with SupervisedExample(tmp_path, policy, 10**6) as job:
        job.until(lambda: job.has_committed(1))
        job.kill_a_worker()
        job.until(lambda: job.has_committed(3))
        job.process.terminate()
        job.ends_with(143)
    assert [len(line["slices"]) for line in job.journal if line["event"] == "resumed"] == [3, 2, 3]
    assert job.repeated_no_committed_step() and "from disk" not in job.output
