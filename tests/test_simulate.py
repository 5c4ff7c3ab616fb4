"""The simulator gives the figures that can be worked out by hand, and `elastic-fsm simulate` shows them."""

import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from commands import FREE, command, command_json

from elastic_fsm import load_policy
from elastic_fsm.policy.loader import override
from elastic_fsm.sim.costs import Costs, ReturnDetection, SnapshotSurvival
from elastic_fsm.sim.generator import generate
from elastic_fsm.sim.replay import simulate
from elastic_fsm.sim.trace import Change, ChangeKind, Trace, TraceError

ROOT = Path(__file__).parents[1]
INFINITEHBD = ROOT.parent / "shared/data/traces/infinitehbd/fault_trace.json"
EXAMPLE = ["--trace", ROOT / "examples/trace.csv", "--slices", 8]
DAY = 86400
NO_COSTS = Costs(snapshot=0, save=0, restore=0, restart=0)
DISK_ONLY = {"snapshot": {"every": "never"}, "checkpoint": {"every": "100s"}}


def replayed(changes, name="pause_resume", costs=NO_COSTS, slices=2, duration=1000, **settings):
    trace = Trace(
        slices, [Change(time, index, ChangeKind(kind), *rest) for time, index, kind, *rest in changes], duration
    )
    return simulate(name, override(load_policy(name), settings, "test.yaml"), trace, costs)


def seconds(result):
    """Each part of the breakdown that is not zero, in seconds of the whole job."""
    return {part: round(share * result.duration, 6) for part, share in result.shares.items() if share}


def test_every_cost_goes_to_its_own_part():
    costs = Costs(save=10, restore=20, restart=5, compile=3, cold_start=7, detect=4)
    result = replayed([(300, 1, "down"), (395, 1, "up")], costs=costs, **DISK_ONLY)
    # Steps begin at 15, and are saved at 125 and 235. Polls find the loss at 302 and the return at 402.
    assert seconds(result) == {
        "goodput": 200 + 520,
        "start_up": 15,
        "restarting": 8,
        "restoring": 20,
        "saving": 20 + 50,
        "lost_work": 65 + 2,
        "waiting": 100,
    }
    assert (result.outcome, result.attempts, result.retries) == ("completed", 2, 1)


def test_a_shrunken_job_leaves_slices_idle_and_saves_to_grow():
    result = replayed([(100, 1, "down"), (495, 1, "up")], "replica_resize", replace(NO_COSTS, snapshot=2))
    assert seconds(result)["idle_slices"] == (502 - 100) / 2
    assert seconds(result)["lost_work"] == 4
    assert (result.attempts, result.retries) == (3, 1)


@pytest.mark.parametrize(("down_at", "lost"), [(109.9, 100), (110, 0)])
def test_a_save_commits_at_its_end(down_at, lost):
    result = replayed([(down_at, 0, "down"), (down_at, 0, "up")], costs=replace(NO_COSTS, save=10), **DISK_ONLY)
    assert seconds(result).get("lost_work", 0) == lost


@pytest.mark.parametrize(("save", "write", "lost"), [(10, 0, 0), (24, 0, 0), (26, 0, 50), (1, 60, 0)])
def test_a_notice_saves_the_work_if_the_save_fits_the_drain(save, write, lost):
    changes = [(50, 0, "notice"), (80, 0, "down"), (200, 0, "up")]
    result = replayed(changes, costs=replace(NO_COSTS, save=save, write=write), **DISK_ONLY)
    assert (seconds(result).get("lost_work", 0), result.retries) == (lost, 0)


def test_a_notice_time_warns_of_each_loss():
    result = replayed([(80, 0, "down"), (200, 0, "up")], costs=replace(NO_COSTS, notice=20), **DISK_ONLY)
    assert (seconds(result), result.retries) == ({"goodput": 860, "waiting": 140}, 0)


@pytest.mark.parametrize(
    ("survives", "down", "lost"),
    [("always", [0, 1], 10), ("peers", [0], 10), ("peers", [0, 1], 100), ("never", [0], 100)],
)
def test_a_snapshot_may_be_lost_with_its_slices(survives, down, lost):
    changes = [(100, index, kind) for kind in ("down", "up") for index in down]
    result = replayed(changes, costs=replace(NO_COSTS, snapshot_survives=SnapshotSurvival(survives)))
    assert (seconds(result)["lost_work"], result.retries) == (lost, 1)


def test_an_announced_return_does_not_wait_for_a_poll():
    changes = [(30, 0, "down"), (31, 0, "up")]
    assert seconds(replayed(changes))["waiting"] == 10
    assert seconds(replayed(changes, costs=replace(NO_COSTS, returns=ReturnDetection.ANNOUNCED)))["waiting"] == 1


def test_a_spare_takes_over_and_its_own_loss_interrupts_nothing():
    trace = Trace(
        3, [Change(60, 2, ChangeKind.DOWN), Change(70, 2, ChangeKind.UP), Change(300, 0, ChangeKind.DOWN)], 900
    )
    result = simulate("p", override(load_policy("pause_resume"), {"slices": {"max": 2}}, "p"), trace, NO_COSTS)
    assert (seconds(result), result.attempts) == ({"goodput": 600, "idle_slices": 300}, 2)


def test_a_hang_is_found_by_the_step_limit():
    assert seconds(replayed([(90, None, "hang")], timeouts={"step": "2m"}))["lost_work"] == 120


def test_the_policy_classifies_an_error():
    changes = [(100, 0, "error", "RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes")]
    result = replayed(changes)
    assert (result.outcome, result.ended_at) == ("failed", 100)
    assert seconds(result) == {"goodput": 90, "lost_work": 10, "stopped": 900}
    assert replayed(changes, errors=[{"name": "o", "contains": "8 bytes", "kind": "transient"}]).retries == 1


def test_an_error_may_name_its_class():
    assert replayed([(100, 0, "error", "RuntimeError: loss is NaN")]).outcome == "failed"


def test_a_checkpoint_waits_only_for_the_write_of_the_one_before():
    costs = replace(NO_COSTS, save=10, write=150)
    assert seconds(replayed([], costs=costs, duration=300, **DISK_ONLY)) == {"goodput": 230, "saving": 10 + 60}


def test_a_failure_says_when_and_by_which_line():
    result = replayed([(100, 0, "down")], timeouts={"wait": "5m"})
    assert result.ended_at == 400
    assert "row 'no-slices' at" in result.reason and "timeouts.wait is 5m at test.yaml" in result.reason


@pytest.mark.parametrize("days", [2, 45])  # SkyPilot's longest spot trace lasts 45 days
def test_spot_waits_out_a_long_time_with_no_capacity(days):
    changes = [(time, index, kind) for time, kind in ((DAY, "down"), ((1 + days) * DAY, "up")) for index in (0, 1)]
    result = replayed(changes, "spot", duration=(days + 2) * DAY)
    assert (result.outcome, seconds(result)["goodput"]) == ("completed", pytest.approx(2 * DAY, abs=120))


def test_spot_gives_up_on_capacity_that_never_returns():
    result = replayed([(DAY, 0, "down"), (DAY, 1, "down")], "spot", duration=365 * DAY)
    assert (result.outcome, result.ended_at) == ("failed", 61 * DAY)


def test_the_job_limit_keeps_the_unsaved_work():
    assert seconds(replayed([], timeouts={"job": "100s"})) == {"goodput": 100, "stopped": 900}


@pytest.mark.parametrize("costs", [Costs(step=601), Costs(compile=1800), Costs(restart=601), Costs(snapshot=1801)])
def test_costs_beyond_the_timeouts_fail_the_run(costs):
    result = replayed([], costs=costs, duration=10**6, snapshot={"every": "2 steps"}, checkpoint={"every": "never"})
    assert (result.outcome, result.goodput, result.retries) == ("failed", 0, 10)


def test_a_custom_row_changes_the_outcome():
    rows = [{"name": "give-up", "from": "RUNNING", "on": "slice_down", "guard": "total_retries == 1", "to": "FAILED"}]
    result = replayed([(time, 0, kind) for time in (100, 200) for kind in ("down", "up")], transitions=rows)
    assert result.ended_at == 200 and "give-up" in result.reason


def test_a_table_that_loops_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("elastic_fsm.sim.replay.MAX_DECISIONS", 100)
    rows = [{"name": "spin", "from": "WAITING_FOR_SLICES", "on": "polled", "to": "WAITING_FOR_SLICES"}]
    with pytest.raises(TraceError, match=r"loops without end.*row 'spin'"):
        replayed([], transitions=rows)


@pytest.mark.skipif(not INFINITEHBD.exists(), reason="the InfiniteHBD trace is not beside this checkout")
def test_free_recovery_meets_the_infinitehbd_figures(tmp_path):
    figures = {"min: all": 0.011163, "min: 45": 0.551426, "min: 40": 0.884375, "min: 1": 0.901560, "max: 40": 0.782374}
    files = [tmp_path / f"{index}.yaml" for index in range(5)]
    for file, size in zip(files, figures, strict=True):
        file.write_text(f"version: 1\nslices: {{{size}}}\ntimeouts: {{wait: never}}\n")
    results = command_json("simulate", *files, "--trace", INFINITEHBD, "--slices", 50, "--nodes-per-slice", 8, *FREE)
    assert [result["goodput"] for result in results] == pytest.approx([*figures.values()], abs=0.0005)
    assert results[0]["upper_bound"] == pytest.approx(0.901560, abs=1e-6)


@pytest.mark.parametrize(("work", "save", "restore", "down", "mean"), [(600, 60, 120, 30, 3600), (90, 20, 5, 200, 400)])
def test_goodput_under_exponential_failures_matches_the_exact_formula(work, save, restore, down, mean):
    exact = work / (math.exp(restore / mean) * (mean + down) * math.expm1((work + save) / mean))
    settings = DISK_ONLY | {"checkpoint": {"every": f"{work}s"}, "retries": {"max": 1000, "backoff": {"initial": "0s"}}}
    policy, costs = override(load_policy("pause_resume"), settings, "p"), replace(NO_COSTS, save=save, restore=restore)
    traces = [generate(1, 1000 * mean, mean, down, fixed_repair=True, seed=seed) for seed in range(10)]
    samples = [
        simulate("p", policy, trace, replace(costs, returns=ReturnDetection.ANNOUNCED)).goodput for trace in traces
    ]
    average = sum(samples) / len(samples)
    error = math.sqrt(sum((sample - average) ** 2 for sample in samples) / 90)
    assert abs(average - exact) < 3 * error < 0.01


def test_the_command_states_what_it_read_and_assumed(tmp_path):
    page, picture = tmp_path / "new/page.html", tmp_path / "picture.svg"
    words = ["simulate", "fail_fast", "spot", *EXAMPLE, "--save-cost", "1m30s"]
    shown = command(*words, "--html", page, "--svg", picture).stdout
    results = command_json(*words)
    assert [(result["policy"], result["outcome"]) for result in results] == [
        ("fail_fast", "failed"),
        ("spot", "completed"),
    ]
    assert results[1]["costs"]["save"] == 90 and "save 1m30s" in shown and "8 slices over" in shown
    assert "retries.max is 0 at" in results[0]["reason"]
    assert all(f"{results[1]['goodput']:.2%}" in text for text in (shown, page.read_text()))
    assert picture.read_text().startswith("<svg")


def test_min_goodput_fails_the_command_below_it():
    goodput = command_json("simulate", "spot", *EXAMPLE)[0]["goodput"]
    command("simulate", "spot", *EXAMPLE, "--min-goodput", f"{100 * goodput - 0.01}%")
    assert "spot has" in command("simulate", "spot", *EXAMPLE, "--min-goodput", goodput + 1e-4, code=1).output


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--min-goodput", "85"], 2, "0.85, or 85%"),
        (["--min-goodput", "nan"], 2, "0.85, or 85%"),
        (["--save-cost", "60"], 2, "not a duration"),
        (["--duration", "never"], 2, "at most 20 years"),
        (["--duration", "0s"], 1, "no time to simulate"),
        (["--step-time", "0s"], 2, "at least"),
        (["--slices", "2"], 1, "trace.csv:"),
        (["--html", ROOT / "LICENSE"], 1, "holds something else"),
        (["--costs-from", ROOT / "tests/data/run_v1"], 1, "measure a longer run"),
        (["--costs-from", ROOT / "docs"], 1, "does not exist"),
    ],
)
def test_bad_input_gets_a_message(words, code, message):
    assert message in command("simulate", "spot", *EXAMPLE, *words, code=code).output


def test_jax_is_not_imported(tmp_path):
    script = "import sys; from elastic_fsm.cli import main; main(standalone_mode=False); print('numpy' in sys.modules)"
    words = ["simulate", "spot", *EXAMPLE, "--html", tmp_path / "page.html"]
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, words)], text=True)
    assert output.endswith("False\n")  # JAX cannot be imported without NumPy
