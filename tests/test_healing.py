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

    def __init__(self, listed=False, **settings):
        self.policy, self.ward, self.now, self.orders = (
            quick(healing={"backoff": {"initial": "1s"}} | settings).healing,
            healing.Ward(listed=listed),
            1000.0,
            [],
        )

    def send(self, event):
        self.ward, actions = healing.step(self.policy, self.ward, replace(event, time=self.now))
        self.orders += [action for action in actions if isinstance(action, Treat)]

    def see(self, well, name=0, at_start=False):
        self.send(Examined({name: well}, self.now, at_start))

    def list(self, marks):
        """A mark for each slice: + is well, - is sick, and ? is unknown or suspended."""
        self.send(
            Examined({n: {"+": True, "-": False}.get(mark) for n, mark in enumerate(marks)}, self.now, whole=True)
        )
        return [order.slice for order in self.orders]

    def answer(self, worked=True):
        self.send(Treated(self.orders.pop(0), worked))

    def wait(self):
        """Jumps to the next deadline, and gives the time that took."""
        before, self.now = self.now, self.ward.next_deadline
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
        return self.ward.cases[0].stage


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
    assert (ward.ward.cases, ward.orders) == ({}, [])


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
        elif ward.ward.next_deadline < float("inf"):
            ward.wait()

    for what, name in history:
        if what in ("sick", "well", "start"):
            ward.see(what == "well", name, at_start=what == "start")
        elif what == "wait" and ward.ward.next_deadline < float("inf"):
            ward.wait()
        else:
            move_on(what == "works")
    for _ in range(len(ward.orders) + 20):
        move_on(True)
        ward.send(Examined(dict.fromkeys(range(3), True), ward.now))
    assert all(case.stage is Stage.WELL for case in ward.ward.cases.values())


def test_heals_take_turns_beyond_the_limit_and_only_while_they_are_still_called_for():
    ward = Ward(listed=True, parallel=2, cooldown="5s")
    assert ward.list("-----+") == [0, 1]
    for _ in range(4):
        ward.answer()
    assert ward.list("??---+") == []  # they are cooling down
    ward.wait()
    assert ward.orders == []  # not on old news
    assert ward.list("+++?-+") == [4]  # 2 has got better, and an operator has suspended 3


def test_with_most_sick_it_holds_back_and_then_heals_one_at_a_time():
    ward = Ward(listed=True, hold={"above": "50%", "duration": "1m"})
    assert ward.list("----++") == []
    ward.now += 59
    assert ward.list("----++") == []
    ward.now += 1
    assert ward.list("----++") == [0]
    assert ward.list("?--+++") == [0, 1, 2]
    assert Ward(listed=True, hold={"above": "50%"}).list("--") == [0, 1]


def test_a_failed_resume_is_tried_again_through_any_hold_and_never_quarantined():
    ward = Ward(listed=True, hold={"above": "50%", "duration": "never"})
    ward.list("-+++")
    ward.answer()
    waits = []
    for marks in "?---", "", "?---", "?---", "?---":
        ward.answer(worked=False)
        ward.list(marks)
        waits.append(ward.wait())
        assert [order.stage for order in ward.orders] == [Stage.RESUMING]
    assert waits == [1, 2, 4, 8, 16]
    ward.answer(worked=False)
    ward.list("-+++")  # an operator has resumed it
    assert not ward.ward.owed


def test_a_suspend_that_got_no_answer_may_take_effect_late_and_a_refused_one_may_not():
    for worked, resumed in (None, [0]), (False, []):
        ward = Ward(listed=True)
        ward.list("-")
        ward.answer(worked)
        ward.list("-")
        ward.now += 0.5
        assert ward.list("?") == resumed


def test_an_empty_list_does_not_end_a_quarantine():
    ward = Ward(listed=True, quarantine={"after": 1})
    ward.list("-")
    ward.answer(worked=False)
    assert ward.list("-") == ward.list("") == ward.list("-") == [] and ward.stage is Stage.QUARANTINED


@given(
    st.lists(st.one_of(st.text("+-?", min_size=4, max_size=4), st.sampled_from([True, False, None]))), st.integers(0, 4)
)
def test_the_limit_holds_and_closing_resumes_all_that_may_be_suspended(history, failures):
    ward, suspended = Ward(listed=True, parallel=2, resume_delay="9s", cooldown="1s", timeout="never"), set()

    def answer(worked):
        if (order := ward.orders[0]).stage is Stage.SUSPENDING:
            suspended.add(order.slice)  # even if the reply says that it failed
        elif worked:
            suspended.discard(order.slice)
        ward.answer(worked)

    for move in history:
        if isinstance(move, str):
            ward.list(["?" if name in suspended else mark for name, mark in enumerate(move)])
        elif move is None and ward.ward.next_deadline < float("inf"):
            ward.wait()
        elif ward.orders:
            answer(move)
        assert sum(order.stage is Stage.SUSPENDING for order in ward.orders) <= 2
        assert suspended <= ward.ward.owed
    ward.send(healing.Closing())
    began = ward.now
    while ward.ward.owed:
        failures -= 1
        answer(failures < 0) if ward.orders else ward.wait()
    assert not suspended and not ward.list("----") and ward.now - began <= 5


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
