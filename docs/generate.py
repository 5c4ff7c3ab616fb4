"""Writes the rule reference and the README's diagram from real output. With `--check`, fails if they are stale."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

from elastic_fsm import load_policy
from elastic_fsm.lint.catalog import LOADING, PROOFS, STATIC
from elastic_fsm.lint.diagram import as_mermaid
from elastic_fsm.lint.formats import as_text
from elastic_fsm.lint.linter import lint
from elastic_fsm.policy.bundled import bundled_policies

ROOT = Path(__file__).parents[1]


def rows(*entries, parent="pause_resume"):
    return f"extends: {parent}\ntransitions:\n" + "\n".join(f"  - {{{entry}}}" for entry in entries)


EXAMPLES = {
    "unreadable": "extends: replica_resise",
    "not-yaml": "retries: {max: 3",
    "too-large": f"slices: {'[' * 21}{']' * 21}",
    "duplicate-key": "retries: {max: 3, max: 5}",
    "unknown-key": "timeouts: {stepp: 5m}",
    "missing-key": "errors: [{contains: ECC}]",
    "bad-value": "timeouts: {step: 600}",
    "misread-value": "timeouts: {job: 12:00:00}",
    "no-size": "slices: {min: 4, max: 2}",
    "bad-guard": rows("from: RUNNING, on: hang, guard: retries, to: FAILED"),
    "impossible-row": rows("from: RUNNING, on: slice_down, to: DRAINING, do: checkpoint"),
    "extends-cycle": "extends: policy.yaml",
    "short-wait": "timeouts: {wait: 5s}",
    "long-backoff": "timeouts: {job: 1h}\nretries: {backoff: {max: 2h}}",
    "long-drain": "preemption: {grace: 15s}",
    "never-saved": "snapshot: {every: never}\ncheckpoint: {every: never}",
    "unnamed-best": "checkpoint: {keep_best: {count: 3}}",
    "unlimited-retries": "retries: {max: never}",
    "false-guard": rows("from: RUNNING, on: hang, guard: retries > 2 and retries < 3, to: FAILED"),
    "shadowed-row": rows(*(f"from: RUNNING, on: hang, guard: retries > {n}, to: FAILED" for n in (0, 1))),
    "never-matches": "errors: [{contains: 'ECC .* error', kind: slice_down}]",
    "matches-everything": "errors: [{type: Exception, kind: transient}]",
    "unknown-waiver": "timeouts: {wait: 1h}  # lint: ignore[short-wiat]",
    "never-completes": rows("name: complete, remove: true"),
    "unreachable-state": rows("name: run, from: RESUMING, on: resumed, to: FAILED"),
    "unhandled-event": rows("name: stuck, remove: true"),
    "endless-retry": rows("from: RUNNING, on: transient, to: DRAINING, do: abort"),
    "endless-rollback": rows("name: out-of-rollbacks, remove: true", parent="unattended"),
    "lost-good-save": rows("from: RUNNING, on: bad_numbers, to: FAILED, do: snapshot", parent="unattended"),
    "endless-wait": rows("from: WAITING_FOR_SLICES, on: timeout"),
    "ignored-job-limit": "extends: batch_job\ntransitions: [{from: RUNNING, on: job_timeout}]",
    "retried-bug": rows("from: RUNNING, on: fatal, guard: retries < max_retries, to: DRAINING, do: [charge, abort]"),
    "ignored-notice": rows("name: heed-notice, remove: true"),
    "below-minimum": rows("name: start, from: WAITING_FOR_SLICES, on: polled, guard: not backing_off, to: RESUMING"),
    "false-completion": rows("name: complete, from: DRAINING, on: drained, to: DRAINING, outcome: completed"),
    "unclean-restart": rows("from: DRAINING, on: stranded, guard: not leaving, to: WAITING_FOR_SLICES"),
    "needless-stop": rows("from: RUNNING, on: slice_down, to: FAILED"),
    "discarded-work": rows(
        "name: grow, from: RUNNING, on: polled, guard: usable_slices > active_slices, to: DRAINING, do: abort",
        parent="replica_resize",
    ),
    "never-grows": rows("name: grow, remove: true", parent="replica_resize"),
    "ignored-signal": rows("name: save-and-leave, remove: true"),
    "ignored-request": rows("from: RUNNING, on: ctl_pause"),
    "over-budget": rows("from: RUNNING, on: hang, guard: retries <= max_retries, to: DRAINING, do: [charge, abort]"),
    "skipped-backoff": rows(
        "name: start, from: WAITING_FOR_SLICES, on: polled, guard: usable_slices > 0, to: RESUMING"
    ),
    "stuck-healer": None,
    "too-complex": rows(
        *(
            f"from: RUNNING, on: hang, guard: total_retries == {n}0 and total_slices == {n}0, to: FAILED"
            for n in range(1, 8)
        )
    ),
}
"""No policy is known to break the healer's proof: it is there for the healer's own code."""


def output(rule):
    """The example, and the first finding of that rule."""
    source = f"version: 1\n{EXAMPLES[rule]}\n"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("policy.yaml").write_text(source)
        found = [finding for finding in lint("policy.yaml") if finding.rule == rule]
    if not found:
        raise AssertionError(f"the example of {rule} does not break it")
    return source, as_text(found[:1])


def reference():
    parts = ["# Lint rules", "<!-- Written by docs/generate.py. Run `make docs` to renew it. -->"]
    parts.append("Each example is real output of [`elastic-fsm lint`](lint.md). A run refuses a policy with an error.")
    for title, rules in (("Loading", LOADING), ("Settings, guards and error rules", STATIC), ("Proofs", PROOFS)):
        parts.append(f"## {title}")
        for name, rule in rules.items():
            parts += [f"### `{name}`", f"{'Error' if rule.is_error else 'Warning'}. {rule.summary}"]
            if EXAMPLES[name]:
                source, text = output(name)
                parts += [f"```yaml\n{source}```", f"```text\n{text}```"]
    return "\n\n".join(parts) + "\n"


def readme():
    diagram = f"```mermaid\n{as_mermaid(load_policy(bundled_policies()['pause_resume']))}```"
    return re.sub(r"```mermaid\n.*?```", lambda _: diagram, (ROOT / "README.md").read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    for path, text in ((ROOT / "docs/rules.md", reference()), (ROOT / "README.md", readme())):
        if sys.argv[1:] != ["--check"]:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path.name} is stale; run `make docs`")
