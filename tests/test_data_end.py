"""The iterator from `data=` ends. AI-Hypercomputer/maxtext PR 1420."""

import pytest
from support import bits, init_fn, journal, quick, step_fn

from elastic_fsm import ElasticRuntimeError, run_with_policy

POLICY = quick(snapshot={"every": "5 steps"})


class Batches:
    def __init__(self, count):
        self.count, self.served = count, 0

    def __next__(self):
        if self.served == self.count:
            raise StopIteration
        self.served += 1

    def get_state(self):
        return self.served

    def set_state(self, served):
        self.served = served


def step_with_two_batches(state, ctx):
    """When the second batch is missing, the state has been donated already."""
    next(ctx.data)
    state = step_fn(state, ctx)
    next(ctx.data)
    return state


def run(batches, **options):
    return run_with_policy(step_with_two_batches, POLICY, init_fn=init_fn, data=lambda ctx: Batches(batches), **options)


def unbroken(steps):
    return bits(run_with_policy(step_fn, POLICY, init_fn=init_fn, num_steps=steps).state)


@pytest.mark.parametrize("batches", [0, 10, 16, 17])
def test_without_num_steps_the_run_is_complete_with_its_last_whole_step(batches):
    result = run(batches)
    assert (result.step, bits(result.state)) == (batches // 2, unbroken(batches // 2))


def test_a_run_that_completed_so_takes_no_step_and_no_retry_when_launched_again(tmp_path):
    run(17, run_dir=tmp_path)
    assert run(1000, run_dir=tmp_path).step == 8
    assert journal(tmp_path)[-1]["budget"]["total_retries"] == 0


def test_with_num_steps_the_finished_steps_are_saved_and_more_data_continues_from_them(tmp_path):
    with pytest.raises(ElasticRuntimeError, match="the data ran out after 8 of 12 steps"):
        run(17, num_steps=12, run_dir=tmp_path)
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["8"]
    assert bits(run(24, num_steps=12, run_dir=tmp_path).state) == unbroken(12)


def test_the_end_of_another_iterator_is_still_a_bug():
    with pytest.raises(StopIteration):
        run_with_policy(lambda state, ctx: next(iter(())), POLICY, data=lambda ctx: Batches(9))
