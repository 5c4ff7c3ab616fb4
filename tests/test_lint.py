import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from policy_files import child, empty_directory, write  # noqa: F401

from elastic_fsm import PolicyError, load_policy, run_with_policy
from elastic_fsm.cli import main
from elastic_fsm.lint import healer, proofs, shrink
from elastic_fsm.lint.linter import lint
from elastic_fsm.machine import healing
from elastic_fsm.policy.bundled import bundled_policies
from elastic_fsm.policy.loader import override

ROOT = Path(__file__).parents[1]
FREE_RETRY = "transitions:\n  - {from: RUNNING, on: transient, to: DRAINING, do: abort}"


def command(*words, stdin=None):
    return CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)


def rules(body):
    return [found.rule for found in lint(write("p.yaml", child(body)))]


def guarded(*guards, source="RUNNING"):
    return "transitions:\n" + "".join(
        f"  - {{from: {source}, on: hang, guard: {text}, to: FAILED}}\n" for text in guards
    )


def test_the_bundled_policies_are_clean_and_proved_without_jax():
    script = "import sys; sys.modules['jax'] = None; from elastic_fsm.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "lint", *bundled_policies()], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "7 policies are clean and proved\n")


def test_huge_limits_give_the_same_model_as_small_ones():
    def model(retries, fewest, most):
        return shrink.shrink(
            override(load_policy("spot"), {"retries": {"max": retries}, "slices": {"min": fewest, "max": most}}, "x")
        )

    assert model(1_000_000, 5000, 10_000) == model(4, 2, 3)


@pytest.mark.long
def test_the_rule_reference_and_the_diagram_are_fresh():
    assert subprocess.run([sys.executable, ROOT / "docs/generate.py", "--check"]).returncode == 0


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (guarded("retries < 0"), ["false-guard"]),
        (guarded("saving"), ["false-guard"]),
        (guarded("saving and not leaving", source="DRAINING"), []),
        (guarded("healthy_slices > total_slices"), ["false-guard"]),
        (guarded("progressed and not progressed"), ["false-guard"]),
        (guarded("retries == 1 and not 0 < retries <= 1"), ["false-guard"]),
        (guarded("retries != 1", "retries > 0"), []),
        (guarded("retries < 2", "retries >= 2", "progressed"), ["shadowed-row"]),
        ("timeouts: {wait: 1m}\nslices: {stable_for: 2m}", ["short-wait"]),
        (guarded("retries >= 3") + "retries: {max: 10, total: 50}", []),
        ("slices: {min: 5, sizes: [1, 2, 4]}", ["no-size"]),
        ("transitions: [{from: RUNNING, on: fatal, to: DRAINING, outcome: preempted}]", ["retried-bug"]),
        (
            "transitions: [{from: RUNNING, on: hang, guard: lost_slices >= 2, to: DRAINING, do: abort}]",
            ["endless-retry"],
        ),
        ("timeouts: {job: 2m}", ["long-backoff"]),
        ("timeouts: {job: 2m}\nretries: {max: 3}", []),
        ("retries: {max: never, total: 5}", []),
        ("healing: {blame: {errors: [gpu-hardwear]}}", ["never-matches"]),
        ("healing: {blame: {errors: [mine]}}\nerrors: [{name: mine, contains: Xid, kind: slice_down}]", []),
        ("errors: [{contains: '*', kind: fatal}]", ["matches-everything"]),
        ("errors: [{type: Exception, contains: ECC, kind: slice_down}]", []),
        ("errors: [{contains: '(a+)+$', kind: transient}]", ["never-matches"]),
        ("errors: [{contains: 'C++ (rank 3)', kind: transient}]", []),
        ("errors: [{type: KeyboardInterrupt, kind: transient}]", ["never-matches"]),
        ("errors:\n- {contains: ecc, kind: fatal}\n- {contains: ECC error, kind: transient}", ["never-matches"]),
        ("errors:\n- {contains: ECC error, kind: transient}\n- {contains: ecc, kind: fatal}", []),
    ],
)
def test_rules(body, expected):
    assert rules(body) == expected


def test_a_fault_that_needs_a_count_between_two_numbers_is_found():
    row = "{from: RUNNING, on: hang, guard: 4 < retries < 9, to: DRAINING, do: abort}"
    assert rules(f"transitions: [{row}]") == ["endless-retry"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("guard: failed_writes < 100", []),
        ("guard: failed_writes != 100", ["endless-retry"]),
        ("guard: failed_writes > 100", ["endless-retry"]),
        ("guard: failed_writes == 0", ["false-guard"]),
        ("guard: failed_writes < 3, to: DRAINING, do: abort", []),
        ("guard: failed_writes < 3, to: DRAINING, outcome: restart", ["endless-retry"]),
        ("to: DRAINING, do: abort", ["endless-retry"]),
        ("to: FAILED", []),
    ],
)
def test_a_row_for_failed_writes_must_be_bounded(row, expected):
    assert rules(f"transitions: [{{from: RUNNING, on: write_failed, {row}}}]") == expected


def test_writes_may_fail_for_ever_if_retries_max_is_never():
    assert rules("retries: {max: never, total: 5}\ntransitions: [{from: RUNNING, on: write_failed}]") == []


def test_failing_at_the_end_of_the_data_is_a_needless_stop():
    assert rules("transitions: [{from: RUNNING, on: data_ended, to: FAILED}]") == ["needless-stop"]


def test_failing_on_a_stale_program_is_a_needless_stop():
    assert rules("transitions: [{from: RUNNING, on: stale_program, to: FAILED}]") == ["needless-stop"]


def test_a_failed_write_must_not_fail_a_run_that_is_leaving():
    assert rules("transitions: [{from: DRAINING, on: write_failed, to: FAILED}]") == ["ignored-signal"]


def test_inherited_rows_for_the_end_of_the_data_bring_no_finding_to_a_childs_own_rows():
    # Only the end of the data leads to a clean-up while leaving, where this row would outrank `leave`.
    assert rules("transitions: [{from: DRAINING, on: stranded, to: DRAINING, outcome: restart}]") == []


def test_a_finding_in_a_bundled_policy_is_cited_by_name_and_shows_its_line():
    write("p.yaml", child("transitions: [{from: RUNNING, on: notice, to: DRAINING, do: checkpoint}]"))
    first, source, _ = command("lint", "p.yaml").stdout.splitlines()
    assert first.startswith("pause_resume:")
    assert "name: heed-notice" in source
    assert [entry["file"] for entry in json.loads(command("lint", "--format", "json", "p.yaml").stdout)] == [
        "pause_resume"
    ]
    assert command("lint", "--format", "github", "p.yaml").stdout.startswith("::warning file=pause_resume,line=")


def test_a_cycle_through_new_processes_is_found():
    assert "endless-retry" in rules("transitions: [{from: RUNNING, on: hang, to: DRAINING, outcome: restart}]")


def test_the_manuals_example_of_a_table_is_clean():
    example = (ROOT / "docs/policies.md").read_text().partition("## The table")[2].split("```")[1]
    assert lint(write("p.yaml", example.removeprefix("yaml"))) == []


def test_what_is_waived_is_not_called_proved():
    result = command("lint", write("p.yaml", child(f"{FREE_RETRY}  # lint: ignore[endless-retry]")))
    assert (result.exit_code, result.stderr.endswith("not proved: endless-retry\n")) == (0, True)


def test_a_healer_that_forgets_a_slice_is_caught():
    def forgetful(settings, state, event):
        quarantined = state.stage_of(0) is healing.HealStage.QUARANTINED
        return (state, []) if quarantined else healing.step(settings, state, event)

    assert [found.rule for found in healer.prove(load_policy("spot"), forgetful)] == ["stuck-healer"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("timeouts: {wait: 5s}  # lint: ignore[short-wait]", []),
        ("# lint: ignore[long-backoff, short-wait]\ntimeouts: {wait: 5s}", []),
        ("# lint: ignore[short-wait]\n\ntimeouts: {wait: 5s}", ["short-wait"]),
        ("timeouts: {wait: 5s}  # lint: ignore[long-backoff]", ["short-wait"]),
        ("# lint: ignore-file[ignored-notice]\ntransitions: [{name: heed-notice, remove: true}]", []),
        ("transitions:\n  - from: RUNNING\n    on: slice_down\n    to: FAILED  # lint: ignore[needless-stop]", []),
        ("timeouts: {wiat: 5s}  # lint: ignore[unknown-key]", ["unknown-key"]),
    ],
)
def test_a_comment_waives_its_own_rule_in_its_own_place(body, expected):
    assert rules(body) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_finding_in_a_parent_points_into_the_parent_and_is_underlined(encoding):
    write("base.yaml", "version: 1\r\ntimeouts: {wait: 5s}\r\n".encode(encoding))
    result = command("lint", write("p.yaml", "version: 1\nextends: base.yaml\n"))
    first, *rest = result.stdout.splitlines()
    assert (result.exit_code, first[:25], first[-12:]) == (1, "base.yaml:2:18: warning: ", "[short-wait]")
    assert rest == ["  2 | timeouts: {wait: 5s}", "    |                  ^^"]


def test_json_and_github_formats():
    write("a,b.yaml", child(FREE_RETRY))
    [entry] = json.loads(command("lint", "--format", "json", "a,b.yaml").stdout)
    assert [entry[key] for key in ("file", "line", "column", "rule", "level")] == [
        "a,b.yaml",
        4,
        5,
        "endless-retry",
        "error",
    ]
    assert len(entry["counterexample"]) == 6  # the limits, the four moves, and "again"
    [line] = command("lint", "--format", "github", "a,b.yaml").stdout.splitlines()
    assert line.startswith("::error file=a%2Cb.yaml,line=4,col=5,title=endless-retry::attempts can")
    assert (command("lint", "--format", "json", "spot").stdout, command("lint").exit_code) == ("[]\n", 2)


def test_a_counterexample_replays_from_its_file_and_only_while_it_is_true():
    command("lint", "--counterexamples", "found", write("p.yaml", child(FREE_RETRY)))
    file = Path("found/1-endless-retry.json")
    assert command("replay", str(file)).stdout.endswith("This shows endless-retry.\n")
    fields = json.loads(file.read_text())
    for damaged, words in [
        (fields | {"repeats_from": 1}, "does not show"),
        (fields | {"moves": ["x"]}, "cannot happen"),
        ([], "not a counter"),
    ]:
        file.write_text(json.dumps(damaged))
        result = command("replay", str(file))
        assert (result.exit_code, words in result.output) == (1, True)


def test_a_run_refuses_an_error_before_the_first_step_but_not_a_warning_or_a_waived_error():
    with pytest.raises(PolicyError, match=r"(?s)p.yaml:4:5: attempts can go round.*again, for ever"):
        run_with_policy(lambda state, ctx: 1 / 0, write("p.yaml", child(FREE_RETRY)), num_steps=1)
    assert (
        "attempts can go round"
        in command("run", "--policy", "p.yaml", "--slices", "1", "--run-dir", "r", __file__).output
    )
    for body in (f"{FREE_RETRY}  # lint: ignore[endless-retry]", "retries: {max: never}"):
        assert run_with_policy(lambda state, ctx: 1, write("p.yaml", child(body)), num_steps=1).state == 1


def test_a_table_past_the_limit_is_given_up_on(monkeypatch):
    monkeypatch.setattr(proofs, "MAX_WORK", 10_000)
    assert [found.rule for found in lint("spot")] == ["too-complex"]


def test_show_prints_a_file_that_loads_as_the_same_policy_and_says_where_values_came_from():
    original = write(
        "p.yaml", "version: 1\nextends: spot\nretries: {max: 7}\nerrors: [{contains: 'a: #b', kind: fatal}]"
    )
    text = command("show", original).stdout
    assert load_policy(write("shown.yaml", text)) == load_policy(original)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "max: 7 # p.yaml:3:16" in lines
    assert any(line.startswith("drain: 12s # spot:") for line in lines)


def test_policies_lists_each_with_a_sentence():
    assert [(line.split()[0], line[-1]) for line in command("policies").stdout.splitlines()] == [
        (name, ".") for name in bundled_policies()
    ]


def test_graph_draws_the_edited_table():
    write("p.yaml", child("transitions: [{name: my-row, from: RUNNING, on: hang, to: RESUMING}]"))
    assert "    RUNNING --> RESUMING: my-row\n" in command("graph", "p.yaml").stdout
    assert '    RUNNING -> RESUMING [label="my-row"]\n' in command("graph", "--format", "dot", "p.yaml").stdout


@pytest.mark.parametrize(
    ("policy", "message", "words"),
    [
        (
            "batch_job",
            "DATA_LOSS: gone",
            ["slice_down, by", "spends a retry", "If it comes 4 times", "'out-of-retries'"],
        ),
        ("spot", "DATA_LOSS: gone", ["If it comes 31 times", "'out-of-retries'"]),
        ("spot", "INTERNAL: odd", ["unknown, by", "If it comes 4 times", "'likely-bug'"]),
        (
            "spot",
            'Traceback (most recent call last):\n  File "x"\nKeyError: DATA_LOSS: x',
            ["fatal, by", "ends as failed"],
        ),
        (
            "fail_fast",
            "jax.errors.JaxRuntimeError: DATA_LOSS: gone",
            ["slice_down, by", "RUNNING, the run ends as failed"],
        ),
    ],
)
def test_classify_says_what_the_policy_would_do(policy, message, words):
    output = command("classify", "--policy", policy, stdin=message).stdout
    assert [word for word in words if word not in output] == []


def test_the_pre_commit_hook_is_a_command_that_works():
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert command(*hook["entry"].split()[1:], write("p.yaml", "version: 2")).exit_code == 1
