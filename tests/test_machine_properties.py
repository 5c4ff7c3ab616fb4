"""Drives the machine with the bundled tables, generated limits and generated orders of events.

`World` checks the invariants at every event, and each run ends by stopping the faults and demanding completion.
"""

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from machine_world import World

from elastic_fsm import load_policy
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import override
from elastic_fsm.policy.vocabulary import LOSSES, Outcome, Trigger

TOTAL = 4
# Explaining a failure reruns it for minutes.
SETTINGS = settings(stateful_step_count=30, phases=set(Phase) - {Phase.explain}, report_multiple_bugs=False)


def some_of(**choices):
    """A section that sets some of these keys, and leaves the others as the bundled policy has them."""
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in choices.items()})


LIMITS = st.fixed_dictionaries(
    {
        "slices": some_of(min=[1, 2, "75%"], max=[3], sizes=[[1, 3, 4]], poll_interval=["1m"], stable_for=["20s"]),
        "retries": some_of(
            max=[0, 1, 2, "never"],
            total=[1, 3],
            unexplained=[0, 1],
            backoff=[{"initial": "0s"}, {"initial": "1m", "factor": 10, "max": "2h", "jitter": 1}],
        ),
        "timeouts": some_of(
            job=["10m", "3h"],
            drain=["1s", "never"],
            save=["30s", "never"],
            wait=["5m", "never"],
            resume=["30s", "never"],
        ),
        "preemption": some_of(grace=["0s", "2m"]),
    }
)
SLICES = st.frozensets(st.integers(0, TOTAL - 1), max_size=2)
STOPS = st.sampled_from(["SIGTERM", "SIGINT", "crash", Trigger.SLICE_DOWN, Trigger.FATAL, Trigger.OUT_OF_MEMORY])
MOVES = st.integers(0, 8)


class Runs(RuleBasedStateMachine):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.world = policy, None

    @initialize(limits=LIMITS, misfits=st.frozensets(st.integers(1, TOTAL)), num_steps=st.sampled_from([50, 3]))
    def start(self, limits, misfits, num_steps):
        policy = override(self.policy, limits, "generated")
        self.world = World(policy, TOTAL, num_steps, misfits - {max(policy.sizes(TOTAL))})

    @rule(moves=MOVES)
    def proceed(self, moves):
        for _ in range(moves):
            self.world.proceed()

    @rule(steps=st.integers(1, 5), save=st.booleans())
    def work(self, steps, save):
        self.world.work(steps, save)

    @rule(channel=st.sampled_from(["from_worker", "from_probe", "from_disk"]))
    def answer(self, channel):
        self.world.answer(getattr(self.world, channel))

    @rule(down=SLICES)
    def poll(self, down):
        self.world.up = set(range(TOTAL)) - down
        self.world.poll()

    @rule(seconds=st.sampled_from([0.5, 10, 30, 700, 4000]))
    def wait(self, seconds):
        self.world.wait(seconds)

    # Each fault follows some healthy moves, or few would ever meet an attempt that is under way.
    @rule(moves=MOVES, kind=st.sampled_from(LOSSES), lost=SLICES, reports=st.integers(1, 3), back=st.booleans())
    def lose(self, moves, kind, lost, reports, back):
        self.proceed(moves)
        self.world.fail(kind, lost, reports)
        if back:
            self.world.up = set(range(TOTAL))

    @rule(kind=st.sampled_from(LOSSES), times=st.integers(2, 5))
    def lose_at_every_start(self, kind, times):
        for _ in range(4 * times):
            self.world.proceed()
            if self.world.attempt.stepping:
                self.world.fail(kind)

    @rule(moves=MOVES, times=st.integers(1, 3))
    def fail_writes(self, moves, times):
        self.proceed(moves)
        for _ in range(times):
            self.world.fail_write()

    @rule(moves=MOVES)
    def end_data(self, moves):
        self.proceed(moves)
        self.world.end_data()

    @rule(moves=MOVES, slices=SLICES)
    def notice(self, moves, slices):
        self.proceed(moves)
        self.world.notice(slices)

    @rule(moves=MOVES, causes=st.lists(STOPS, min_size=1, max_size=3))
    def stop(self, moves, causes):
        self.proceed(moves)
        for cause in causes:
            if cause == "crash":
                self.world.call_again()
            elif isinstance(cause, Trigger):
                self.world.fail(cause)
            else:
                self.world.signal(cause)

    @rule()
    def hear_from_old_attempts(self):
        for event in list(self.world.late_events()):
            self.world.send(event)

    @precondition(lambda self: self.world.state.ending)
    @rule()
    def call_again(self):
        self.world.call_again()

    def teardown(self):
        if not (world := self.world):
            return
        world.settle()
        world.call_again()
        world.settle()
        assert world.outcome is Outcome.COMPLETED or world.now >= world.first_start + world.policy.timeouts.job


@pytest.mark.parametrize("name", bundled_policies())
def test_the_machine_keeps_its_invariants(name):
    policy = load_policy(name)
    run_state_machine_as_test(lambda: Runs(policy), settings=SETTINGS)


def lose_twice(world):
    for _ in range(2):
        while not world.attempt.stepping and not world.outcome:
            world.proceed()
        world.fail(Trigger.TRANSIENT, lost={0})


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"name": "out-of-retries", "remove": True}, "retries.max is not kept"),
        ({"from": "RUNNING", "on": "loss", "to": "DRAINING", "do": "abort"}, "retries.max is not kept"),
        ({"from": "DRAINING", "on": "drained", "to": "DRAINING", "outcome": "completed"}, "steps left"),
    ],
)
def test_the_world_catches_a_table_that_mishandles_losses(row, complaint):
    policy = override(load_policy("replica_resize"), {"retries": {"max": 1}, "transitions": [row]}, "broken")
    with pytest.raises(AssertionError, match=complaint):
        lose_twice(World(policy))


def test_the_world_catches_a_table_that_retries_writes_without_a_limit():
    changes = {"retries": {"max": 0}, "transitions": [{"from": "any", "on": "write_failed"}]}
    with pytest.raises(AssertionError, match="too many writes were retried"):
        World(override(load_policy("pause_resume"), changes, "broken")).fail_write()


def test_the_world_catches_a_table_that_never_starts():
    policy = override(load_policy("pause_resume"), {"transitions": [{"name": "start", "remove": True}]}, "broken")
    with pytest.raises(AssertionError, match="stands still in WAITING_FOR_SLICES"):
        World(policy).settle()
