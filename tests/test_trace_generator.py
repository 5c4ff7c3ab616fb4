"""Generated traces have the statistics that were asked for, and read back as they were made."""

import math
import statistics
from collections import Counter

import pytest
from click.testing import CliRunner

from elastic_fsm.cli.generate import generate as command
from elastic_fsm.sim.generator import generate
from elastic_fsm.sim.readers import ReadOptions, read_trace
from elastic_fsm.sim.trace import ChangeKind


def up_and_down_times(trace):
    """How long slices stayed up, and how long down."""
    last = dict.fromkeys(range(trace.slices), (0.0, ChangeKind.UP))
    lengths = {ChangeKind.UP: [], ChangeKind.DOWN: []}
    for time, index, kind, *_ in trace.changes:
        since, state = last[index]
        assert kind is not state and since <= time < trace.duration
        lengths[state].append(time - since)
        last[index] = time, kind
    return lengths[ChangeKind.UP], lengths[ChangeKind.DOWN]


@pytest.mark.parametrize("shape", [0.7, 1, 3])
def test_times_up_are_weibull_with_the_given_mean(shape):
    up, down = up_and_down_times(generate(4, 300_000, 100, 50, shape=shape))
    assert statistics.fmean(up) == pytest.approx(100, rel=0.05)
    assert statistics.median(up) == pytest.approx(
        100 / math.gamma(1 + 1 / shape) * math.log(2) ** (1 / shape), rel=0.06
    )
    assert (statistics.fmean(down), statistics.median(down)) == pytest.approx((50, 50 * math.log(2)), rel=0.05)


@pytest.mark.parametrize("repair", [0, 30])
def test_a_fixed_repair_always_takes_the_same_time(repair):
    _, down = up_and_down_times(generate(2, 5000, 100, repair, fixed_repair=True))
    assert down and down == pytest.approx([repair] * len(down))


def test_correlated_failures_take_a_group_and_keep_the_mean():
    trace = generate(8, 150_000, 100, 0.01, correlated=0.25, group_size=4)
    downs = [change for change in trace.changes if change.kind is ChangeKind.DOWN]
    sizes = Counter(Counter(change.time for change in downs).values())
    assert sizes[4] / sizes.total() == pytest.approx(0.25, abs=0.02)
    assert len({(change.time, change.slice // 4) for change in downs}) == sizes.total()
    assert statistics.fmean(up_and_down_times(trace)[0]) == pytest.approx(100, rel=0.05)


def test_the_same_seed_gives_the_same_trace():
    assert generate(2, 1000, 100, 5, seed=1) == generate(2, 1000, 100, 5, seed=1)
    assert generate(2, 1000, 100, 5, seed=1).changes != generate(2, 1000, 100, 5, seed=2).changes


@pytest.mark.parametrize(("repair", "seconds"), [("10m", 600), ("never", math.inf)])
def test_what_is_printed_reads_back(tmp_path, repair, seconds):
    result = CliRunner().invoke(command, f"--slices 3 --duration 2d --mtbf 4h --repair {repair} --seed 5")
    (tmp_path / "trace").write_text(result.output)
    read, made = read_trace(tmp_path / "trace", ReadOptions(3)), generate(3, 172_800, 14_400, seconds, seed=5)
    assert read.duration == made.duration
    assert read.availability() == pytest.approx(made.availability())


@pytest.mark.parametrize(
    "option",
    ["--slices 0", "--duration never", "--mtbf 0s", "--mtbf soon", "--shape nan", "--correlated 2", "--group-size 0"],
)
def test_a_bad_option_is_named(option):
    result = CliRunner().invoke(command, f"--slices 2 --mtbf 1d {option}")
    assert result.exit_code == 2 and option.split()[0] in result.output


def test_too_many_events_are_refused_at_once():
    result = CliRunner().invoke(command, "--slices 1000 --mtbf 1s --repair 1s")
    assert result.exit_code == 2 and "shorter --duration" in result.output
