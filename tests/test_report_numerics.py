"""`report` and `checkpoints list` show bad numbers and slow hosts, and count what they cost."""

import json
import re
import shlex
from xml.etree import ElementTree

import jax.numpy as jnp
import pytest
from commands import command, command_json
from support import init_fn, journal, quick, step_fn

from elastic_fsm import load_policy, run_with_policy
from elastic_fsm.machine import events
from elastic_fsm.machine.numerics import NumericFault
from elastic_fsm.machine.readings import SuspectSteps
from elastic_fsm.machine.skips import SkippedRange
from elastic_fsm.machine.stragglers import Straggler
from elastic_fsm.policy.vocabulary import State, Trigger
from elastic_fsm.report import curve_chart
from elastic_fsm.report.curves import WatchedValue
from elastic_fsm.report.metrics import _Collector
from elastic_fsm.report.run import RecordedRun
from elastic_fsm.runtime.driver import Driver

EPOCH = 1_800_000_000
ALL = frozenset(range(4))
SLOW_RANK = Straggler(rank=2, slice=2, step_seconds=5.0, expected_seconds=1.0, evidence="its <host> is busy")


class FakeRun(Driver):
    """Writes the journal of a job of four slices through the real driver, on a fake clock.

    A restore takes 2 s, a step 1 s unless told otherwise, and all else no time.
    """

    def __init__(self, run_dir, policy="unattended", name="loss"):
        run_dir.mkdir(exist_ok=True)
        self.path = run_dir / "journal.jsonl"
        self.name, self.time, self.step, self.seconds = name, 0.0, 0, 0.0
        super().__init__(load_policy(policy), record=self._write, now=lambda: EPOCH + self.time)
        self.send(events.Started(4))
        self.resume(0)

    def _write(self, line):
        with self.path.open("a") as file:
            file.write(json.dumps(line, default=sorted) + "\n")

    def carry_out(self, action, time_left):
        pass

    @property
    def attempt(self):
        return self.state.budget.attempt

    def send(self, event):
        self.handle(self, event)

    def resume(self, step):
        if self.state.phase is State.DRAINING:
            self.send(events.Drained(self.attempt, saved=self.state.live))
        self.send(events.Polled(self.attempt, State.WAITING_FOR_SLICES, ALL))
        self.time += 2
        self.step = self.resumed_at = step
        self.send(events.Resumed(self.attempt, step))

    def run_to(self, end, step_seconds=1.0):
        steps = tuple(range(self.step, end))
        for step in steps:
            self.step, self.time, self.seconds = step + 1, self.time + step_seconds, self.seconds + step_seconds
            if step == self.resumed_at:
                self.send(events.Stepped(self.attempt, self.step, self.seconds))
        self.send(events.Logged(self.attempt, (events.Curve(self.name, steps, tuple(100.0 - s for s in steps)),)))

    def save(self, is_good=True, **marks):
        self.send(events.Committed(self.attempt, self.step, self.seconds))
        self.send(events.Stored(self.step, **marks))
        if is_good:
            self.send(events.Checked(self.step))

    def nan_at(self, step):
        self.run_to(step)
        fault = NumericFault(SuspectSteps(step - 1, step, step), f"{self.name} is nan at step {step}", step)
        self.send(events.NumbersBad(self.attempt, fault, (events.Curve(self.name, (step,), (None,)),)))

    def timed(self, step_seconds, straggler=None, slow_for=0.0):
        self.send(events.Timed(self.attempt, step_seconds, straggler, slow_for))

    def finish(self, end, step_seconds=1.0, **marks):
        self.run_to(end, step_seconds)
        self.send(events.Finished(self.attempt))
        self.save(**marks)
        self.send(events.Drained(self.attempt, saved=True))
        self.send(events.Closed())


def run_with_fault(run_dir, strikes, name="loss"):
    """Step 10 is saved and good. Step 15 gives NaN whenever `strikes(run)`. The last step is 30."""
    run = FakeRun(run_dir, name=name)
    run.run_to(10)
    run.save()
    while not run.state.ending:
        if strikes(run):
            run.nan_at(15)
        elif run.state.is_trial:
            run.run_to(19)
            run.send(events.TrialPassed(run.attempt))
        else:
            run.finish(30)
        if not run.state.ending:
            run.resume(10)
    return run_dir


FAULTS = {
    "passing": lambda run: run.attempt == 1,
    "slice": lambda run: 2 in run.state.active,
    "data": lambda run: not run.state.numerics.skips,
    "endless": lambda run: True,
}


def seconds(report):
    parts = {part: round(share * report["duration"], 3) for part, share in report["breakdown"].items()}
    return {part: time for part, time in parts.items() if time}


def changes(run_dir):
    run = RecordedRun(run_dir)
    trace = run.trace_builder.trace(run.catch_up().duration)
    return [(change.time, change.slice, change.kind) for change in trace.changes]


def edit_first(run_dir, kind, **fields):
    lines = journal(run_dir)
    next(line for line in lines if line["input"]["type"] == kind)["input"] |= fields
    (run_dir / "journal.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def live(monkeypatch):
    """The run directory counts as locked."""
    monkeypatch.setattr("elastic_fsm.report.run.is_locked", lambda run_dir: True)


# Verdicts.


def test_a_passing_fault_has_one_verdict(tmp_path):
    report = command_json("report", run_with_fault(tmp_path, FAULTS["passing"]), "--verify")
    assert report["verdicts"] == [
        {
            "time": 17,
            "step": 15,
            "event": "bad_numbers",
            "slices": [0, 1, 2, 3],
            "evidence": "loss is nan at step 15",
            "decision": "replay",
            "good_step": 10,
            "quarantined": [],
            "skipped": None,
        }
    ]
    assert (report["good_step"], report["skipped"], report["quarantined"]) == (30, [], [])


def test_replayed_steps_are_lost_work(tmp_path):
    report = command_json("report", run_with_fault(tmp_path, FAULTS["passing"]))
    assert seconds(report) == {"goodput": 30, "start_up": 2, "restoring": 2, "lost_work": 5}


def test_a_quarantine_names_its_slice(tmp_path):
    report = command_json("report", run_with_fault(tmp_path, FAULTS["slice"]))
    assert [each["decision"] for each in report["verdicts"]] == ["replay", "trial", "trial", "quarantine"]
    assert report["quarantined"] == report["verdicts"][-1]["quarantined"] == [2]
    shown = command("report", tmp_path).stdout
    assert "quarantined for corrupting results: slice 2" in shown
    assert "trial on slices 0, 1: no fault" in shown
    assert "quarantine slice 2, replay from step 10  trial on slices 0, 2: loss is nan at step 15" in shown


def test_a_skip_names_its_range(tmp_path):
    report = command_json("report", run_with_fault(tmp_path, FAULTS["data"]))
    assert (
        report["skipped"] == [report["verdicts"][-1]["skipped"]] == [{"start": 14, "stop": 34, "batches_per_step": 1}]
    )
    shown = command("report", tmp_path).stdout
    assert "skipped data: steps 14 to 33 (20 steps' worth)" in shown
    assert "skip the data of steps 14 to 33, replay from step 10" in shown


def test_a_failure_keeps_only_the_work_up_to_the_good_save(tmp_path):
    report = command_json("report", run_with_fault(tmp_path, FAULTS["endless"]))
    assert (report["verdicts"][-1]["decision"], seconds(report)["goodput"]) == ("fail", 10)
    assert "fail, keeping step 10" in command("report", tmp_path).stdout


def test_all_of_a_trials_steps_are_lost_work(tmp_path):
    report = command_json("report", run_with_fault(tmp_path, FAULTS["slice"]))
    two_replays, two_trials_on_half_the_slices = 5 + 4, (9 + 5) / 2
    assert seconds(report)["lost_work"] == two_replays + two_trials_on_half_the_slices
    assert seconds(report)["restarting"] == 1  # the first step of the replay, which never reached a commit


def test_a_trial_is_no_recovery_and_no_sample_of_the_costs(tmp_path):
    run = FakeRun(tmp_path)
    run.run_to(10)
    run.save()
    for _ in range(2):
        run.nan_at(15)
        run.resume(10)
    run.run_to(19, step_seconds=50)
    report = command_json("report", tmp_path)
    assert (report["costs"]["step"], report["costs"]["compile"]) == (1, 0)
    assert [each["recovery"] for each in report["incidents"]] == [3, None]


def test_a_checkpoint_in_doubt_is_not_kept_work_even_before_it_is_set_aside(tmp_path):
    run = FakeRun(tmp_path)
    run.run_to(10)
    run.save()
    run.run_to(14)
    run.save(is_good=False)
    run.nan_at(15)
    report = command_json("report", tmp_path)
    assert (seconds(report)["goodput"], report["incidents"][0]["lost_steps"]) == (10, 5)
    run.send(events.SetAside(10))
    assert command_json("report", tmp_path)["stored_step"] == 10


def test_a_live_trial_is_not_goodput(tmp_path, live):
    run = FakeRun(tmp_path)
    run.run_to(10)
    run.save()
    for _ in range(2):
        run.nan_at(15)
        run.resume(10)
    run.run_to(14)
    result = RecordedRun(tmp_path).catch_up()
    assert result.goodput * result.duration == pytest.approx(10)


# Slow hosts.


def run_with_slow_spell(run_dir):
    """Steps 10 to 29 take 5 s, and are timed twice. No row evicts."""
    run = FakeRun(run_dir, "pause_resume")
    run.run_to(10)
    run.save()
    run.run_to(14, step_seconds=5)
    run.save()
    run.run_to(16, step_seconds=5)
    run.timed(5.0, SLOW_RANK, slow_for=30)
    run.run_to(28, step_seconds=5)
    run.timed(5.0, Straggler(2, 2, 5.0, 1.0, "timed again"), slow_for=60)
    run.run_to(30, step_seconds=5)
    run.timed(1.0)
    run.finish(40)
    return run_dir


def test_a_slow_spell_is_one_entry_however_often_it_is_timed(tmp_path):
    report = command_json("report", run_with_slow_spell(tmp_path), "--verify")
    assert report["slow_workers"] == [{"time": 12, "duration": 100, "step": 16, **vars(SLOW_RANK), "other_slices": []}]
    shown = command("report", tmp_path).stdout
    assert "rank 2 on slice 2  5s in place of 1s  its <host> is busy" in shown
    assert "No incidents" not in shown


def test_slow_time_is_lost_work_and_not_a_cost_of_the_step(tmp_path):
    report = command_json("report", run_with_slow_spell(tmp_path))
    assert seconds(report) == {"goodput": 40, "start_up": 2, "lost_work": 80}
    assert (report["slow_seconds"], report["costs"]["step"]) == pytest.approx((80, 1))
    assert "slow hosts added 1m20s" in command("report", tmp_path).stdout


def test_a_run_that_is_slow_throughout_has_less_goodput_than_a_healthy_one(tmp_path):
    FakeRun(tmp_path / "healthy", "pause_resume").finish(40)
    run = FakeRun(tmp_path / "slow", "pause_resume")
    run.run_to(20, step_seconds=5)
    run.timed(5.0, SLOW_RANK, slow_for=1000)
    run.finish(40, step_seconds=5)
    goodputs = [command_json("report", tmp_path / name)["goodput"] for name in ("healthy", "slow")]
    assert goodputs == pytest.approx([40 / 42, 40 / 202], abs=1e-4)


def test_slow_steps_that_are_rolled_back_are_lost_once(tmp_path):
    run = FakeRun(tmp_path, "pause_resume")
    run.run_to(10)
    run.save()
    run.run_to(20, step_seconds=5)
    run.timed(5.0, SLOW_RANK, slow_for=50)
    run.send(events.Faulted(1, Trigger.PREEMPTED))
    run.resume(10)
    run.finish(30)
    report = command_json("report", tmp_path)
    assert (seconds(report)["goodput"], seconds(report)["lost_work"], report["slow_seconds"]) == (30, 50, 0)


def run_with_eviction(run_dir, seconds_after):
    run = FakeRun(run_dir)
    run.run_to(10)
    run.save()
    run.run_to(20, step_seconds=5)
    run.timed(5.0, SLOW_RANK, slow_for=50)
    run.save()
    run.resume(20)
    run.run_to(30, seconds_after)
    run.timed(seconds_after)
    return run


@pytest.mark.parametrize(
    ("seconds_after", "undone_at", "result"), [(1.0, None, "not undone"), (5.0, 114, "undone 52s later")]
)
def test_an_eviction_is_shown_with_its_result(tmp_path, seconds_after, undone_at, result):
    run_with_eviction(tmp_path, seconds_after)
    (eviction,) = command_json("report", tmp_path)["evictions"]
    assert eviction == {"time": 62, "step": 20, "slice": 2, "step_seconds": 5, "undone_at": undone_at}
    assert f"slice 2  {result}" in command("report", tmp_path).stdout


# The page.


def paths(page_file):
    root = ElementTree.fromstring(page_file.read_text())
    return {path.get("class"): path.get("d") for path in root.iter("path")}


def test_the_page_marks_the_rollback_the_nan_and_the_skip_at_their_steps(tmp_path):
    command("report", run_with_fault(tmp_path, FAULTS["data"]), "--html", tmp_path / "page.html")
    drawn = paths(tmp_path / "page.html")  # 30 steps over 900 columns
    assert (drawn["rollback"], drawn["skip"], drawn["not_finite"]) == ("M300 0V180", "M420 0V180", "M450 4v2")
    assert re.findall(r"[ML](\d+)", drawn["kept"]) == [str(30 * step) for step in range(30)]
    assert re.findall(r"M(\d+)", drawn["abandoned"]) == ["300"] * 5  # two attempts and three trials


def test_a_watched_name_stays_text(tmp_path):
    name = '"><script>alert(1)</script>'
    run = FakeRun(tmp_path, name=name)
    run.nan_at(5)
    command("report", tmp_path, "--html", tmp_path / "page.html")
    root = ElementTree.fromstring((tmp_path / "page.html").read_text())
    assert not list(root.iter("script"))
    assert f"{name} is nan at step 5" in [cell.text for cell in root.iter("td")]


def test_a_chart_does_not_grow_with_the_run():
    watched = WatchedValue("loss")
    for step in range(100_000):
        watched.kept.steps.append(step)
        watched.kept.values.append(step * 7919 % 1000 if step % 50 else float("nan"))
        if step % 20 == 19:
            watched.abandon_from(step - 9)
    skips = [SkippedRange(start, start + 1) for start in range(0, 100_000, 10)]
    assert len(curve_chart.draw(watched, range(100_000), skips).markup) < 100_000


@pytest.mark.parametrize("values", [[], [None], [3.0], [3.0, 3.0], [-1.7e308, 1.7e308], [0.0, 5e-324]])
def test_odd_readings_are_drawn(tmp_path, values):
    FakeRun(tmp_path).run_to(2)
    edit_first(tmp_path, "logged", curves=[{"name": "loss", "steps": [*range(len(values))], "values": values}])
    command("report", tmp_path, "--html", tmp_path / "page.html")
    assert "Watched values" in (tmp_path / "page.html").read_text()


# Damage.


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("logged", {"curves": None}),
        ("logged", {"curves": [{"name": "loss", "steps": [1, 2], "values": [1.0]}]}),
        ("numbersbad", {"fault": None}),
        ("stored", {"new_nan": "weights", "step_without_nan": "4"}),
        ("stored", {"new_nan": ["weights"]}),
        ("timed", {"slow_for": None}),
        ("timed", {"slow_for": -5.0}),
        ("timed", {"straggler": vars(SLOW_RANK) | {"step_seconds": 0}}),
        ("timed", {"straggler": vars(SLOW_RANK) | {"expected_seconds": 0}}),
    ],
)
def test_a_damaged_line_gives_a_warning(tmp_path, caplog, kind, fields):
    run_with_eviction(tmp_path, 1.0).nan_at(35)
    edit_first(tmp_path, kind, **fields)
    report = command_json("report", tmp_path, "--html", tmp_path / "page.html")
    assert "skipped a damaged line" in caplog.text
    assert min(report["breakdown"].values()) >= 0


# The trace and the metrics.


@pytest.mark.parametrize(
    ("fault", "index", "kind"),
    [("passing", None, "nan"), ("slice", 2, "corrupt"), ("data", None, "bad_batch"), ("endless", None, "bad_batch")],
)
def test_one_fault_is_one_change_at_its_first_sighting(tmp_path, fault, index, kind):
    assert changes(run_with_fault(tmp_path, FAULTS[fault])) == [(17, index, kind)]


def test_a_slow_spell_is_a_change_with_its_factor(tmp_path):
    run = RecordedRun(run_with_slow_spell(tmp_path))
    slow, up = run.trace_builder.trace(run.catch_up().duration).changes
    assert (slow[:3], slow.factor, up[:3]) == ((12, 2, "slow"), 5, (112, 2, "up"))


def test_an_evicted_slice_stays_slow_in_the_trace(tmp_path):
    run_with_eviction(tmp_path, 1.0).finish(40)
    assert changes(tmp_path) == [(12, 2, "slow")]


@pytest.mark.parametrize(("is_named_again", "later"), [(True, []), (False, [(54, 2, "up")])])
def test_a_slice_is_slow_after_a_restart_only_if_it_is_named_again(tmp_path, is_named_again, later):
    run = FakeRun(tmp_path, "pause_resume")
    run.run_to(10, step_seconds=5)
    run.save()
    run.timed(5.0, SLOW_RANK, slow_for=50)
    run.send(events.Faulted(1, Trigger.PREEMPTED))
    run.resume(10)
    run.run_to(20)
    run.timed(5.0, SLOW_RANK if is_named_again else None, slow_for=10)
    assert [change for change in changes(tmp_path) if change[1] == 2] == [(2, 2, "slow"), *later]


def test_a_hang_under_a_learned_limit_begins_that_long_before_it_is_found(tmp_path):
    run = FakeRun(tmp_path)
    run.run_to(100)
    run.time += 75
    run.send(events.Faulted(1, Trigger.HANG, "no work finished in time: `timeouts.step: auto` gave it 1m15s"))
    assert changes(tmp_path) == [(102, None, "hang")]
    assert "time to detect a hang or a silent host: 1m15s" in command("report", tmp_path).stdout


def counters(run_dir):
    samples = {sample.name: sample.value for family in _Collector(run_dir).collect() for sample in family.samples}
    return [samples[f"elastic_fsm_{name}_total"] for name in ("rollbacks", "trials", "skipped_steps", "evictions")]


def test_metrics_count_rollbacks_trials_and_skipped_steps(tmp_path):
    assert counters(run_with_fault(tmp_path, FAULTS["data"])) == [2, 3, 20, 0]


def test_metrics_count_evictions(tmp_path):
    run_with_eviction(tmp_path, 5.0)
    assert counters(tmp_path) == [0, 0, 0, 1]


# NaN in a run that watches nothing.


@pytest.mark.parametrize(("good_step", "goodput"), [(10, 10), (0, None)])
def test_the_work_after_the_last_checkpoint_without_nan_is_lost(tmp_path, good_step, goodput):
    run = FakeRun(tmp_path, "pause_resume")
    run.run_to(10)
    run.save(new_nan="" if good_step else "weights")
    run.finish(30, new_nan="weights", step_without_nan=good_step)
    parts = seconds(command_json("report", tmp_path))
    assert (parts.get("goodput"), parts["lost_work"]) == (goodput, 30 - good_step)


def train(run_dir, nan_at):
    def step(state, ctx):
        state = step_fn(state, ctx)
        return state | {"weights": state["weights"] * jnp.nan} if ctx.step == nan_at else state

    policy = quick(checkpoint={"every": "2 steps", "keep": 2})
    run_with_policy(step, policy, init_fn=init_fn, num_steps=10, slices=2, run_dir=run_dir)


def test_a_real_run_is_warned_of_nan_until_it_has_gone_back(tmp_path):
    train(tmp_path, nan_at=5)
    rewind = f"elastic-fsm checkpoints rewind {tmp_path} 4"
    listed = command_json("checkpoints", "list", tmp_path)
    assert [(row["step"], bool(row["new_nan"])) for row in listed] == [(4, False), (8, True), (10, True)]
    assert listed[0]["warning"] is None
    assert listed[-1]["warning"].endswith(rewind)
    listing = command("checkpoints", "list", tmp_path).stdout
    assert (listing.count("NaN in "), listing.count(rewind)) == (2, 1)
    assert "rewind RUN_DIR 4" in command("checkpoints", "list", tmp_path / "checkpoints").stdout
    shown = command("report", tmp_path).stdout
    assert rewind in shown
    assert "No incidents" not in shown
    found = command_json("report", tmp_path)["new_nan"]
    assert (found["step"], found["step_without_nan"], "weights" in found["leaf"]) == (6, 4, True)

    command(*shlex.split(rewind)[1:])
    train(tmp_path, nan_at=None)
    assert "NaN" not in command("report", tmp_path).stdout + command("checkpoints", "list", tmp_path).stdout
    assert command_json("report", tmp_path, "--verify")["new_nan"] is None
