"""`elastic-fsm tune` finds the settings that are known to be best, within the user's bounds."""

import math
from pathlib import Path

import pytest
import yaml
from commands import FREE, command, command_json

from elastic_fsm import load_policy

EXAMPLE = ["--trace", Path(__file__).parents[1] / "examples/trace.csv", "--slices", 8]
SHORT_OUTAGES = "time,slice,event\n" + "".join(f"{t},0,down\n{t + 60},0,up\n" for t in range(5000, 60000, 5000))


@pytest.fixture(autouse=True)
def _in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize(("save", "start", "seed"), [(60, "8m", 1), pytest.param(5, "3h", 2, marks=pytest.mark.long)])
def test_the_interval_is_within_a_thousandth_of_the_best(save, start, seed):
    def exact(work):
        return work / (math.exp(120 / 3600) * 3630 * math.expm1((work + save) / 3600))

    failures = ["--mtbf", "1h", "--repair", "30s", "--fixed-repair", "--duration", "15d", "--seed", seed]
    trace = write("trace.csv", command("generate-trace", "--slices", 1, *failures).stdout)
    policy = write(
        "mine/p.yaml", f"version: 1\nsnapshot: {{every: never}}\ncheckpoint: {{every: {start}}}\nretries: {{max: 999}}"
    )
    costs = [*FREE, "--save-cost", f"{save}s", "--restore-cost", "2m"]
    command("tune", policy, "--trace", trace, "--slices", 1, *costs, "--stable-for", "0s", "-o", "out/tuned.yaml")
    assert exact(load_policy("out/tuned.yaml").checkpoint.every.seconds) > 0.999 * max(map(exact, range(1, 3600)))
    assert yaml.safe_load(Path("out/tuned.yaml").read_text())["extends"] == "../mine/p.yaml"


def test_a_policy_tuned_within_bounds_gains_on_the_held_out_part():
    bounds = ["--min-slices", "6..8", "--spares", "0..1", "--checkpoint-every", "20m..30m", "--wait", "1h..1d"]
    found = command_json("tune", "pause_resume", *EXAMPLE, *bounds)
    tuned, (before, after) = load_policy("tuned.yaml"), found["held_out"]
    assert 6 <= tuned.bounds(8)[0] < 8 and tuned.bounds(8)[1] >= 7
    assert 1200 <= tuned.checkpoint.every.seconds <= 1800 and 3600 <= tuned.timeouts.wait <= 86400
    assert found["gain"] == after["goodput"] - before["goodput"] > 0
    assert before["duration"] == pytest.approx(found["tuned_on"][0]["duration"] * 3 / 7)
    assert len(Path("tuned.yaml").read_text().splitlines()) < 10


def test_the_held_out_part_does_not_affect_the_search():
    late = "".join(f"{t},1,down\n{t + 5000},1,up\n" for t in range(71000, 95000, 6000))
    words = ["tune", "pause_resume", "--slices", 2, "--duration", "100000s", "--trace"]
    calm, stormy = (command_json(*words, write("t.csv", text)) for text in (SHORT_OUTAGES, SHORT_OUTAGES + late))
    assert calm["changes"] == stormy["changes"]
    assert [result["outcome"] for result in stormy["held_out"]] == ["failed", "failed"]


def test_by_default_the_size_and_the_checkpoint_interval_are_kept():
    trace = write("t.csv", SHORT_OUTAGES)
    found = command_json("tune", "pause_resume", "--slices", 2, "--duration", "100000s", "--trace", trace)
    assert found["changes"].keys() == {"snapshot"}


def test_spares_are_found_where_they_pay():
    flaps = "".join(f"{t},3,down\n{t + 100},3,up\n" for t in range(500, 90000, 500))
    trace = write("t.csv", "time,slice,event\n" + flaps)
    found = command_json(
        "tune", "pause_resume", "--trace", trace, "--slices", 4, "--spares", "0..2", "--stable-for", "0"
    )
    assert found["changes"]["slices"] == {"max": 3}


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["-o", "p.yaml"], 2, "cannot extend itself"),
        (["-o", "other.yaml"], 1, "holds something else"),
        (["--spares", "3..1"], 2, "LOW..HIGH"),
        (["--wait", "soon"], 2, "LOW..HIGH"),
        (["--spares", "9"], 1, "no policy within these bounds"),
        (["--min-slices", "9..12"], 1, "no policy within these bounds"),
    ],
)
def test_bad_input_gets_a_message_and_overwrites_no_file(words, code, message):
    write("p.yaml", "version: 1"), write("other.yaml", "version: 1")
    assert message in command("tune", "p.yaml", *EXAMPLE, *words, code=code).output
    assert {file.name: file.read_text() for file in Path().iterdir()} == dict.fromkeys(
        ["p.yaml", "other.yaml"], "version: 1"
    )


def test_snapshots_that_never_survive_are_turned_off():
    found = command_json("tune", "replica_resize", *EXAMPLE, "--snapshot-survives", "never", "--snapshot-cost", "10s")
    assert found["changes"]["snapshot"] == {"every": "never"}
