import threading
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from support import quick, wait_until

from elastic_fsm.machine import healing
from elastic_fsm.machine.healing import Examined, Proved, Stage, Treat, Treated
from elastic_fsm.runtime.healer import Healer


class Ward:
    """The pure healer, with a clock."""

    def __init__(self, **settings):
        self.policy, self.ward, self.now, self.orders = (
            quick(healing={"backoff": {"initial": "1s"}} | settings).healing,
            {},
            1000.0,
            [],
        )

    def send(self, event):
        self.ward, actions = healing.step(self.policy, self.ward, replace(event, time=self.now))
        self.orders += [action for action in actions if isinstance(action, Treat)]

    def see(self, well, name=0, at_start=False):
        self.send(Examined({name: well}, self.now, at_start))

    def answer(self, worked=True):
        self.send(Treated(self.orders.pop(0), worked))

    def wait(self):
        """Jumps to the next deadline, and gives the time that took."""
        before, self.now = self.now, healing.next_deadline(self.ward)
        self.send(healing.Event())
        return self.now - before

    def heal(self):
        waited = 0 if self.orders else self.wait()
        self.answer()
        self.answer()
        self.see(True)
        assert self.stage is Stage.WELL
        return waited

    @property
    def stage(self):
        return self.ward[0].stage


def test_a_heal_suspends_waits_resumes_and_cools_down():
    ward = Ward(resume_delay="10s", cooldown="7s")
    ward.see(False)
    assert ward.orders[0].stage is Stage.SUSPENDING
    ward.answer()
    assert (ward.wait(), ward.orders[0].stage) == (10, Stage.RESUMING)
    ward.answer()
    ward.see(False)
    assert (ward.stage, ward.wait()) == (Stage.COOLING_DOWN, 7)
    ward.see(True)
    assert (ward.stage, ward.orders) == (Stage.WELL, [])


def test_healthy_and_unknown_slices_are_left_alone():
    ward = Ward()
    ward.send(Examined({1: True}, ward.now))
    assert (ward.ward, ward.orders) == ({}, [])


def test_each_slice_backs_off_by_itself_when_it_fails_again_soon_and_is_never_quarantined_for_that():
    ward, waits = Ward(backoff={"initial": "1s", "max": "5s"}), []
    for _ in range(6):
        ward.see(False)
        waits.append(ward.heal())
    assert waits == [0, 1, 2, 4, 5, 5]
    ward.see(False, name=1)
    assert [order.slice for order in ward.orders] == [1]


def test_a_commit_or_a_quiet_spell_ends_the_backoff():
    for recover in (lambda ward: ward.send(Proved(frozenset({0}), True)), lambda ward: setattr(ward, "now", 2000.0)):
        ward = Ward()
        for _ in range(2):
            ward.see(False)
            ward.heal()
        recover(ward)
        ward.see(False)
        assert ward.heal() == 0


def test_failed_heals_of_every_kind_lead_to_a_quarantine_that_expires():
    ward = Ward()
    ward.see(False)
    ward.answer(worked=False)
    assert ward.wait() == 1
    assert ward.wait() == 300  # the suspend never answers
    ward.answer()  # late, and dropped
    assert (ward.stage, ward.wait()) == (Stage.BACKING_OFF, 2)
    ward.answer()
    ward.answer()
    ward.see(False)
    assert ward.stage is Stage.QUARANTINED
    assert ward.heal() == 600


def test_only_failed_starts_in_a_row_lead_to_quarantine():
    ward = Ward()
    for round_ in range(4):
        ward.see(False, at_start=True)
        ward.heal()
        if round_ == 1:
            ward.send(Proved(frozenset({0}), committed=False))
    ward.see(False, at_start=True)
    assert ward.stage is Stage.QUARANTINED


def test_a_poll_from_before_the_heal_says_nothing_of_it():
    ward = Ward()
    ward.see(False)
    ward.now += 1
    ward.answer()
    ward.answer()
    ward.send(Examined({0: False}, as_of=ward.now - 1))
    assert ward.stage is Stage.AWAITING_VERDICT


@given(st.lists(st.tuples(st.sampled_from(["sick", "well", "start", "works", "fails", "wait"]), st.integers(0, 2))))
def test_whatever_has_happened_every_slice_is_healed_once_heals_work(history):
    ward = Ward(resume_delay="1s", cooldown="1s")

    def move_on(worked):
        if ward.orders:
            ward.answer(worked)
        elif healing.next_deadline(ward.ward) < float("inf"):
            ward.wait()

    for what, name in history:
        if what in ("sick", "well", "start"):
            ward.see(what == "well", name, at_start=what == "start")
        elif what == "wait" and healing.next_deadline(ward.ward) < float("inf"):
            ward.wait()
        else:
            move_on(what == "works")
    for _ in range(len(ward.orders) + 20):
        move_on(True)
        ward.send(Examined(dict.fromkeys(range(3), True), ward.now))
    assert all(case.stage is Stage.WELL for case in ward.ward.values())


def test_heals_run_side_by_side_and_neither_they_nor_a_failed_poll_stop_the_polling():
    class Patients:
        def __init__(self):
            self.sick, self.polls, self.all_in, self.release = {0, 1, 2}, 0, threading.Barrier(4), threading.Event()

        def health(self):
            self.polls += 1
            if self.polls == 1:
                raise ConnectionError("not up yet")
            return {name: name not in self.sick for name in range(4)}

        def suspend(self, name):
            self.all_in.wait()
            self.release.wait()

        def resume(self, name):
            self.sick.remove(name)

    patients = Patients()
    with Healer(quick(), patients, lambda name, stage: None) as healer:
        patients.all_in.wait()
        polls = patients.polls
        wait_until(lambda: patients.polls > polls + 2)
        assert healer.unwell() == {0, 1, 2}
        patients.release.set()
        wait_until(lambda: not healer.unwell())
    assert not patients.sick
