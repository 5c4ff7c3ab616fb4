"""The healer's decisions, on a clock that the tests move."""

import math
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import quick, wait_until

from elastic_fsm.healer.threaded import Healer
from elastic_fsm.machine import healing
from elastic_fsm.machine.healing import (
    STOPPED,
    ExemptionsRead,
    Heal,
    HealAnswered,
    HealerEvent,
    HealerState,
    HealerStopping,
    HealStage,
    HealthObserved,
    Progressed,
)

HEALTH_MARKS = {"+": True, "-": False, "s": STOPPED, "?": None}


class ClockedHealer:
    """`healing.step` with a clock. `calls` are the suspends and resumes that it has asked for, still unanswered."""

    def __init__(self, externally_managed=False, **settings):
        self.policy = quick(healing={"backoff": {"initial": "1s"}} | settings).healing
        self.state = HealerState(externally_managed=externally_managed)
        self.now = 1000.0
        self.calls = []

    def send(self, event):
        self.state, actions = healing.step(self.policy, self.state, replace(event, time=self.now))
        self.calls += [action for action in actions if isinstance(action, Heal)]

    def observe(self, health, name=0, at_start=False):
        self.send(HealthObserved({name: health}, self.now, at_start))

    def poll(self, marks):
        """Lists every slice, with one of `HEALTH_MARKS` each. Returns the slices that now have a call in flight."""
        self.send(HealthObserved({name: HEALTH_MARKS[mark] for name, mark in enumerate(marks)}, self.now, whole=True))
        return [call.slice for call in self.calls]

    def answer(self, worked=True):
        self.send(HealAnswered(self.calls.pop(0), worked))

    def wait(self):
        """Jumps to the next deadline, and returns the seconds that passed."""
        seconds = self.state.next_deadline - self.now
        self.now += seconds
        self.send(HealerEvent())
        return seconds

    def heal(self):
        """Takes slice 0 through a heal that works, and returns the seconds that it first had to wait."""
        waited = 0 if self.calls else self.wait()
        self.answer()
        self.answer()
        self.observe(True)
        assert self.stage is HealStage.HEALTHY
        return waited

    @property
    def stage(self):
        return self.state.stage_of(0)

    @property
    def has_deadline(self):
        return self.state.next_deadline < math.inf


def cell_healer(**settings):
    return ClockedHealer(externally_managed=True, **settings)


# Slices that only the healer controls


def test_a_heal_suspends_waits_resumes_and_cools_down():
    healer = ClockedHealer(resume_delay="10s", cooldown="7s")
    healer.observe(False)
    assert healer.calls[0].stage is HealStage.SUSPENDING
    healer.answer()
    assert (healer.wait(), healer.calls[0].stage) == (10, HealStage.RESUMING)
    healer.answer()
    healer.observe(False)
    assert (healer.stage, healer.wait()) == (HealStage.COOLING_DOWN, 7)
    healer.observe(True)
    assert (healer.stage, healer.calls) == (HealStage.HEALTHY, [])


def test_healthy_and_unknown_slices_are_left_alone():
    healer = ClockedHealer()
    assert healer.poll("+?") == []
    assert healer.state.slices == {}


def test_a_slice_that_keeps_relapsing_backs_off_alone_and_is_never_quarantined():
    healer = ClockedHealer(backoff={"initial": "1s", "max": "5s"})
    waits = []
    for _ in range(6):
        healer.observe(False)
        waits.append(healer.heal())
    assert waits == [0, 1, 2, 4, 5, 5]
    healer.observe(False, name=1)
    assert [call.slice for call in healer.calls] == [1]


def healer_after_a_relapse():
    healer = ClockedHealer()
    for _ in range(2):
        healer.observe(False)
        healer.heal()
    return healer


def test_a_commit_resets_the_backoff():
    healer = healer_after_a_relapse()
    healer.send(Progressed(frozenset({0}), committed=True))
    healer.observe(False)
    assert healer.heal() == 0


def test_staying_healthy_through_the_relapse_window_resets_the_backoff():
    healer = healer_after_a_relapse()
    healer.now += healer.policy.relapse_window
    healer.observe(False)
    assert healer.heal() == 0


def test_failed_heals_of_every_kind_lead_to_a_quarantine_that_expires():
    healer = ClockedHealer()
    healer.observe(False)
    healer.answer(worked=False)
    assert healer.wait() == 1
    assert healer.wait() == 300  # the second suspend times out
    healer.answer()  # its late answer is ignored
    assert (healer.stage, healer.wait()) == (HealStage.BACKING_OFF, 2)
    healer.answer()
    healer.answer()
    healer.observe(False)  # the third heal leaves it sick
    assert healer.stage is HealStage.QUARANTINED
    assert healer.heal() == 600


def test_only_failed_starts_in_a_row_lead_to_quarantine():
    healer = ClockedHealer()
    for start in range(4):
        healer.observe(False, at_start=True)
        healer.heal()
        if start == 1:
            healer.send(Progressed(frozenset({0}), committed=False))
    healer.observe(False, at_start=True)
    assert healer.stage is HealStage.QUARANTINED


def test_a_poll_that_began_before_a_heal_ended_does_not_fail_it():
    healer = ClockedHealer()
    healer.observe(False)
    healer.now += 1
    healer.answer()
    healer.answer()
    healer.send(HealthObserved({0: False}, as_of=healer.now - 1))
    assert healer.stage is HealStage.AWAITING_VERDICT


@given(st.lists(st.tuples(st.sampled_from(["sick", "healthy", "start", "works", "fails", "wait"]), st.integers(0, 2))))
def test_whatever_has_happened_every_slice_is_healed_once_heals_work(history):
    healer = ClockedHealer(resume_delay="1s", cooldown="1s")

    def answer_or_wait(worked):
        if healer.calls:
            healer.answer(worked)
        elif healer.has_deadline:
            healer.wait()

    for what, name in history:
        if what in ("sick", "healthy", "start"):
            healer.observe(what == "healthy", name, at_start=what == "start")
        elif what == "wait" and healer.has_deadline:
            healer.wait()
        else:
            answer_or_wait(what == "works")
    for _ in range(len(healer.calls) + 20):
        answer_or_wait(True)
        healer.send(HealthObserved(dict.fromkeys(range(3), True), healer.now))
    assert all(status.stage is HealStage.HEALTHY for status in healer.state.slices.values())


# Cells, which their server and its operators also stop and start


def test_heals_beyond_the_limit_queue_and_begin_only_if_a_fresh_list_still_calls_for_them():
    healer = cell_healer(parallel=2, cooldown="5s")
    assert healer.poll("-s--s+") == [0, 1]
    for _ in range(4):
        healer.answer()
    assert healer.poll("??--s+") == []  # 0 and 1 count against the limit while they cool down
    healer.wait()
    assert healer.calls == []
    assert healer.poll("+++?s+") == [4]  # 2 has recovered, and someone else is restarting 3


def test_with_most_cells_sick_it_holds_back_and_then_heals_one_at_a_time():
    healer = cell_healer(hold={"above": "50%", "duration": "1m"})
    assert healer.poll("--ss++") == []
    healer.now += 59
    assert healer.poll("--ss++") == []
    healer.now += 1
    assert healer.poll("--ss++") == [0]
    assert healer.poll("?-s+++") == [0, 1, 2]


def test_two_sick_cells_are_too_few_for_a_hold():
    assert cell_healer(hold={"above": "50%"}).poll("--") == [0, 1]


@pytest.mark.parametrize("suspended", "s?")
def test_a_failed_resume_is_retried_through_any_hold_and_never_quarantined(suspended):
    healer = cell_healer(hold={"above": "50%", "duration": "never"})
    healer.poll("-+++")
    healer.answer()
    waits = []
    for marks in [f"{suspended}---", "", *[f"{suspended}---"] * 3]:
        healer.answer(worked=False)
        healer.poll(marks)
        waits.append(healer.wait())
        assert [call.stage for call in healer.calls] == [HealStage.RESUMING]
    assert waits == [1, 2, 4, 8, 16]
    healer.answer(worked=False)
    healer.poll("-+++")  # an operator has resumed it
    assert not healer.state.needs_resume


@pytest.mark.parametrize("suspended", "s?")
def test_a_suspend_that_timed_out_and_takes_effect_late_is_followed_by_a_resume(suspended):
    healer = cell_healer()
    healer.poll("-")
    healer.answer(worked=None)
    healer.poll("-")
    healer.now += 0.5
    healer.poll(suspended)
    assert [call.stage for call in healer.calls] == [HealStage.RESUMING]


def test_a_refused_suspend_needs_no_resume_once_the_cell_is_seen_running():
    healer = cell_healer()
    healer.poll("-")
    healer.answer(worked=False)
    healer.poll("-")
    healer.now += 0.5
    assert healer.poll("?") == []
    assert not healer.state.needs_resume


def healer_after_an_acknowledged_resume():
    healer = cell_healer(cooldown="10s")
    healer.poll("s")
    healer.answer()
    healer.answer()
    return healer


def test_a_resume_counts_as_done_only_when_a_list_confirms_it():
    healer = healer_after_an_acknowledged_resume()
    healer.poll("s")
    assert healer.state.needs_resume == {0}
    healer.poll("?")
    assert not healer.state.needs_resume


def test_a_cell_that_is_still_stopped_after_its_cooldown_is_healed_again():
    healer = healer_after_an_acknowledged_resume()
    healer.wait()
    healer.poll("s")
    assert (healer.stage, healer.wait(), healer.poll("s")) == (HealStage.BACKING_OFF, 1, [0])


def test_a_stopping_healer_believes_an_acknowledged_resume_if_no_list_comes():
    healer = healer_after_an_acknowledged_resume()
    healer.send(HealerStopping())
    assert healer.state.needs_resume == {0}
    assert healer.wait() == 5
    assert (healer.state.needs_resume, healer.calls) == (set(), [])


def test_an_empty_list_does_not_end_a_quarantine():
    healer = cell_healer(quarantine={"after": 1})
    healer.poll("-")
    healer.answer(worked=False)
    assert healer.poll("-") == healer.poll("") == healer.poll("-") == []
    assert healer.stage is HealStage.QUARANTINED


def test_exempt_cells_are_neither_healed_nor_counted_towards_a_hold():
    healer = cell_healer(hold={"above": "50%"})
    healer.send(ExemptionsRead(frozenset({0, "1", 2})))
    assert healer.poll("sss-+") == [3]


def test_exempting_a_cell_abandons_its_heal():
    healer = cell_healer()
    healer.poll("-")
    healer.send(ExemptionsRead(frozenset({0})))
    healer.answer()
    healer.send(HealerStopping())
    assert (healer.poll("s"), healer.state.needs_resume) == ([], set())


OUTCOMES = st.sampled_from(["works", "fails", "lost"])


@given(st.lists(st.text("+-s?", min_size=4, max_size=4) | OUTCOMES | st.just("wait")), st.lists(OUTCOMES, max_size=4))
def test_the_limit_holds_and_stopping_resumes_every_cell_that_the_healer_suspended(history, final_outcomes):
    healer = cell_healer(parallel=2, resume_delay="9s", cooldown="1s", timeout="never")
    suspended = set()

    def answer(outcome):
        call = healer.calls[0]
        if call.stage is HealStage.SUSPENDING:
            suspended.add(call.slice)  # even if the reply says that it failed
        elif outcome == "works":
            suspended.discard(call.slice)
        healer.answer(worked=outcome != "fails")

    def poll(marks):
        return healer.poll(["s" if name in suspended else mark for name, mark in enumerate(marks)])

    for move in history:
        if move[0] in HEALTH_MARKS:
            poll(move)
        elif move == "wait" and healer.has_deadline:
            healer.wait()
        elif healer.calls:
            answer(move)
        assert sum(call.stage is HealStage.SUSPENDING for call in healer.calls) <= 2
        assert suspended <= healer.state.needs_resume
    healer.send(HealerStopping())
    began = healer.now
    while healer.state.needs_resume:
        if healer.calls:
            answer(final_outcomes.pop() if final_outcomes else "works")
        elif not poll("++++") and healer.state.needs_resume:
            healer.wait()
    assert not suspended
    assert poll("----") == []
    assert healer.now - began <= 5


# The threads


def test_heals_run_side_by_side_and_neither_they_nor_a_failed_poll_stop_the_polling():
    class Backend:
        def __init__(self):
            self.sick = {0, 1, 2}
            self.polls = 0
            self.all_suspending = threading.Barrier(4)
            self.release = threading.Event()

        def health(self):
            self.polls += 1
            if self.polls == 1:
                raise ConnectionError("not up yet")
            return {name: name not in self.sick for name in range(4)}

        def suspend(self, name):
            self.all_suspending.wait()
            self.release.wait()

        def resume(self, name):
            self.sick.remove(name)

    backend = Backend()
    with Healer(quick(), backend, noun="cell"):
        backend.all_suspending.wait()
        polls = backend.polls
        wait_until(lambda: backend.polls > polls + 2)
        assert backend.sick == {0, 1, 2}
        backend.release.set()
        wait_until(lambda: not backend.sick)
