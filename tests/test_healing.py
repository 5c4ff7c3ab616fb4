import threading
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from support import quick, wait_until

from elastic_fsm.healer.threaded import Healer
from elastic_fsm.machine import healing
from elastic_fsm.machine.healing import Heal, HealAnswered, HealStage, HealthObserved, Progressed


class ClockedHealer:
    """The pure healer, with a clock."""

    def __init__(self, externally_managed=False, **settings):
        self.policy, self.state, self.now, self.orders = (
            quick(healing={"backoff": {"initial": "1s"}} | settings).healing,
            healing.HealerState(externally_managed=externally_managed),
            1000.0,
            [],
        )

    def send(self, event):
        self.state, actions = healing.step(self.policy, self.state, replace(event, time=self.now))
        self.orders += [action for action in actions if isinstance(action, Heal)]

    def see(self, well, name=0, at_start=False):
        self.send(HealthObserved({name: well}, self.now, at_start))

    def list(self, marks):
        """A mark for each slice: + is well, - is sick, and ? is unknown or suspended."""
        self.send(
            HealthObserved({n: {"+": True, "-": False}.get(mark) for n, mark in enumerate(marks)}, self.now, whole=True)
        )
        return [order.slice for order in self.orders]

    def answer(self, worked=True):
        self.send(HealAnswered(self.orders.pop(0), worked))

    def wait(self):
        """Jumps to the next deadline, and gives the time that took."""
        before, self.now = self.now, self.state.next_deadline
        self.send(healing.HealerEvent())
        return self.now - before

    def heal(self):
        waited = 0 if self.orders else self.wait()
        self.answer()
        self.answer()
        self.see(True)
        assert self.stage is HealStage.HEALTHY
        return waited

    @property
    def stage(self):
        return self.state.slices[0].stage


def test_a_heal_suspends_waits_resumes_and_cools_down():
    healer = ClockedHealer(resume_delay="10s", cooldown="7s")
    healer.see(False)
    assert healer.orders[0].stage is HealStage.SUSPENDING
    healer.answer()
    assert (healer.wait(), healer.orders[0].stage) == (10, HealStage.RESUMING)
    healer.answer()
    healer.see(False)
    assert (healer.stage, healer.wait()) == (HealStage.COOLING_DOWN, 7)
    healer.see(True)
    assert (healer.stage, healer.orders) == (HealStage.HEALTHY, [])


def test_healthy_and_unknown_slices_are_left_alone():
    healer = ClockedHealer()
    healer.send(HealthObserved({1: True}, healer.now))
    assert (healer.state.slices, healer.orders) == ({}, [])


def test_each_slice_backs_off_by_itself_when_it_fails_again_soon_and_is_never_quarantined_for_that():
    healer, waits = ClockedHealer(backoff={"initial": "1s", "max": "5s"}), []
    for _ in range(6):
        healer.see(False)
        waits.append(healer.heal())
    assert waits == [0, 1, 2, 4, 5, 5]
    healer.see(False, name=1)
    assert [order.slice for order in healer.orders] == [1]


def test_a_commit_or_a_quiet_spell_ends_the_backoff():
    for recover in (
        lambda healer: healer.send(Progressed(frozenset({0}), True)),
        lambda healer: setattr(healer, "now", 2000.0),
    ):
        healer = ClockedHealer()
        for _ in range(2):
            healer.see(False)
            healer.heal()
        recover(healer)
        healer.see(False)
        assert healer.heal() == 0


def test_failed_heals_of_every_kind_lead_to_a_quarantine_that_expires():
    healer = ClockedHealer()
    healer.see(False)
    healer.answer(worked=False)
    assert healer.wait() == 1
    assert healer.wait() == 300  # the suspend never answers
    healer.answer()  # late, and dropped
    assert (healer.stage, healer.wait()) == (HealStage.BACKING_OFF, 2)
    healer.answer()
    healer.answer()
    healer.see(False)
    assert healer.stage is HealStage.QUARANTINED
    assert healer.heal() == 600


def test_only_failed_starts_in_a_row_lead_to_quarantine():
    healer = ClockedHealer()
    for round_ in range(4):
        healer.see(False, at_start=True)
        healer.heal()
        if round_ == 1:
            healer.send(Progressed(frozenset({0}), committed=False))
    healer.see(False, at_start=True)
    assert healer.stage is HealStage.QUARANTINED


def test_a_poll_from_before_the_heal_says_nothing_of_it():
    healer = ClockedHealer()
    healer.see(False)
    healer.now += 1
    healer.answer()
    healer.answer()
    healer.send(HealthObserved({0: False}, as_of=healer.now - 1))
    assert healer.stage is HealStage.AWAITING_VERDICT


@given(st.lists(st.tuples(st.sampled_from(["sick", "well", "start", "works", "fails", "wait"]), st.integers(0, 2))))
def test_whatever_has_happened_every_slice_is_healed_once_heals_work(history):
    healer = ClockedHealer(resume_delay="1s", cooldown="1s")

    def move_on(worked):
        if healer.orders:
            healer.answer(worked)
        elif healer.state.next_deadline < float("inf"):
            healer.wait()

    for what, name in history:
        if what in ("sick", "well", "start"):
            healer.see(what == "well", name, at_start=what == "start")
        elif what == "wait" and healer.state.next_deadline < float("inf"):
            healer.wait()
        else:
            move_on(what == "works")
    for _ in range(len(healer.orders) + 20):
        move_on(True)
        healer.send(HealthObserved(dict.fromkeys(range(3), True), healer.now))
    assert all(status.stage is HealStage.HEALTHY for status in healer.state.slices.values())


def test_heals_take_turns_beyond_the_limit_and_only_while_they_are_still_called_for():
    healer = ClockedHealer(externally_managed=True, parallel=2, cooldown="5s")
    assert healer.list("-----+") == [0, 1]
    for _ in range(4):
        healer.answer()
    assert healer.list("??---+") == []  # they are cooling down
    healer.wait()
    assert healer.orders == []  # not on old news
    assert healer.list("+++?-+") == [4]  # 2 has got better, and an operator has suspended 3


def test_with_most_sick_it_holds_back_and_then_heals_one_at_a_time():
    healer = ClockedHealer(externally_managed=True, hold={"above": "50%", "duration": "1m"})
    assert healer.list("----++") == []
    healer.now += 59
    assert healer.list("----++") == []
    healer.now += 1
    assert healer.list("----++") == [0]
    assert healer.list("?--+++") == [0, 1, 2]
    assert ClockedHealer(externally_managed=True, hold={"above": "50%"}).list("--") == [0, 1]


def test_a_failed_resume_is_tried_again_through_any_hold_and_never_quarantined():
    healer = ClockedHealer(externally_managed=True, hold={"above": "50%", "duration": "never"})
    healer.list("-+++")
    healer.answer()
    waits = []
    for marks in "?---", "", "?---", "?---", "?---":
        healer.answer(worked=False)
        healer.list(marks)
        waits.append(healer.wait())
        assert [order.stage for order in healer.orders] == [HealStage.RESUMING]
    assert waits == [1, 2, 4, 8, 16]
    healer.answer(worked=False)
    healer.list("-+++")  # an operator has resumed it
    assert not healer.state.needs_resume


def test_a_suspend_that_got_no_answer_may_take_effect_late_and_a_refused_one_may_not():
    for worked, resumed in (None, [0]), (False, []):
        healer = ClockedHealer(externally_managed=True)
        healer.list("-")
        healer.answer(worked)
        healer.list("-")
        healer.now += 0.5
        assert healer.list("?") == resumed


def test_an_empty_list_does_not_end_a_quarantine():
    healer = ClockedHealer(externally_managed=True, quarantine={"after": 1})
    healer.list("-")
    healer.answer(worked=False)
    assert healer.list("-") == healer.list("") == healer.list("-") == [] and healer.stage is HealStage.QUARANTINED


@given(
    st.lists(st.one_of(st.text("+-?", min_size=4, max_size=4), st.sampled_from([True, False, None]))), st.integers(0, 4)
)
def test_the_limit_holds_and_closing_resumes_all_that_may_be_suspended(history, failures):
    healer, suspended = (
        ClockedHealer(externally_managed=True, parallel=2, resume_delay="9s", cooldown="1s", timeout="never"),
        set(),
    )

    def answer(worked):
        if (order := healer.orders[0]).stage is HealStage.SUSPENDING:
            suspended.add(order.slice)  # even if the reply says that it failed
        elif worked:
            suspended.discard(order.slice)
        healer.answer(worked)

    for move in history:
        if isinstance(move, str):
            healer.list(["?" if name in suspended else mark for name, mark in enumerate(move)])
        elif move is None and healer.state.next_deadline < float("inf"):
            healer.wait()
        elif healer.orders:
            answer(move)
        assert sum(order.stage is HealStage.SUSPENDING for order in healer.orders) <= 2
        assert suspended <= healer.state.needs_resume
    healer.send(healing.HealerStopping())
    began = healer.now
    while healer.state.needs_resume:
        failures -= 1
        answer(failures < 0) if healer.orders else healer.wait()
    assert not suspended and not healer.list("----") and healer.now - began <= 5


def test_heals_run_side_by_side_and_neither_they_nor_a_failed_poll_stop_the_polling():
    class SliceBackend:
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

    backend = SliceBackend()
    with Healer(quick(), backend, lambda name, stage: None) as healer:
        backend.all_in.wait()
        polls = backend.polls
        wait_until(lambda: backend.polls > polls + 2)
        assert healer.unwell() == {0, 1, 2}
        backend.release.set()
        wait_until(lambda: not healer.unwell())
    assert not backend.sick
