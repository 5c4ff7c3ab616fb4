"""Deletes, unguards and redirects each row of each bundled table."""

import pytest
from mutants import mutated, mutations

from elastic_fsm import load_policy
from elastic_fsm.lint import counterexample, guards, proofs
from elastic_fsm.lint.shrink import shrink
from elastic_fsm.policy.bundled import bundled_policies

ALL = set(bundled_policies()) - {"heal_cells"}  # it differs from its parent only in what no table reads
FIXED_SIZE = {"pause_resume", "batch_job", "fail_fast"}
NO_JOB_LIMIT = ALL - {"batch_job"}
NO_RETRIES = {"fail_fast"}

HARMLESS = [
    ("unguard keep-saving", ALL, "a signal waits for the clean-up, within timeouts.drain, and then `leave` is taken"),
    ("unguard leave-unsaved", ALL, "bad numbers in a drain end the launch, and the next goes on from the good save"),
    ("unguard stop-after-saving", ALL, "as for keep-saving"),
    ("delete save-and-wait, delete new-workers, delete start-over, delete accept", ALL, "the request is refused"),
    ("unguard save-and-wait, unguard new-workers, unguard start-over", ALL, "a request costs a needless restart"),
    ("unguard accept", ALL, "a run that is ending accepts a request, which the next launch follows"),
    ("redirect start-over to WAITING_FOR_SLICES", ALL, "the engine still aborts the attempt"),
    ("delete quarantine-slice, delete bisect-slices, delete skip-data", ALL, "it replays until out of rollbacks"),
    ("delete replay", ALL, "bad numbers are then fatal, as in any table that has no row for them"),
    (
        "redirect quarantine-slice to FAILED, redirect bisect-slices to FAILED, redirect skip-data to FAILED, "
        "redirect replay to FAILED",
        ALL,
        "stopping at bad numbers is a fair choice",
    ),
    ("redirect bisect-slices", FIXED_SIZE, "no trial can run on fewer slices"),
    ("delete evict-slice, delete undo-eviction", ALL, "a slow slice is only logged, or stays out for avoid_for"),
    ("unguard evict-slice", ALL, "an eviction that does not pay still saves first"),
    ("redirect evict-slice", ALL - {"unattended"}, "never taken"),
    ("delete grow, redirect grow", FIXED_SIZE, "the job never runs on fewer slices than it could"),
    ("delete choose-again", FIXED_SIZE, "no size can misfit, and a notice in RESUMING at worst becomes a charged loss"),
    (
        "redirect choose-again to WAITING_FOR_SLICES",
        ALL,
        "the engine still aborts the attempt, and no work is done yet",
    ),
    ("delete missed-notice", ALL, "the loss is charged like any other"),
    ("redirect missed-notice to WAITING_FOR_SLICES", ALL, "the engine still aborts the attempt"),
    ("delete preempted-after-progress", ALL - NO_RETRIES, "the loss is charged like any other"),
    (
        "redirect preempted-after-progress to WAITING_FOR_SLICES",
        ALL - NO_RETRIES,
        "the engine still aborts the attempt",
    ),
    ("delete replay-to-data-end", ALL, "the end of the data is then fatal, as in any table that has no row for it"),
    ("delete compile-again", ALL, "workers then trace before they step, so no program is ever stale"),
    ("delete cannot-write", ALL, "past the limit, a failed write is charged as a loss, until the retries run out"),
    ("unguard likely-bug", ALL, "an unknown error counts as a bug at once: stricter, and a fair choice"),
    ("delete likely-bug", {"batch_job", "fail_fast"}, "retries.max is no higher than retries.unexplained"),
    (
        "delete last-save, redirect last-save to FAILED",
        ALL,
        "the job limit is kept to the letter; the ending still saves",
    ),
    ("unguard last-save", ALL, "any drain may outlast the job limit, which is asked again in the next state"),
    ("redirect last-save to WAITING_FOR_SLICES, delete out-of-time, redirect out-of-time", NO_JOB_LIMIT, "never taken"),
    ("redirect stuck to FAILED", ALL, "exit 1 in place of 42, for a site that does not restart jobs"),
    ("redirect missed-notice to FAILED", NO_RETRIES, "the first loss fails the run, as this policy intends"),
    ("redirect likely-bug, delete no-slices", NO_RETRIES, "with no retries, `out-of-retries` would fail the run too"),
    ("delete retry, redirect retry, delete retry-after-crash, redirect retry-after-crash", NO_RETRIES, "never taken"),
]


def is_listed(mutant, policy_name):
    names = [name for listed, policies, _ in HARMLESS if policy_name in policies for name in listed.split(", ")]
    return mutant in names or mutant.partition(" to ")[0] in names


def test_spot_needs_no_mutants_of_its_own():
    spot, parent = (shrink(load_policy(name)) for name in ("spot", "replica_resize"))
    assert (spot.policy.transitions, str(spot)) == (parent.policy.transitions, str(parent))


def misjudged_mutants(name, tmp_path, rows=None):
    """Mutants that are reported though listed as harmless, or the reverse. Also replays each counterexample."""
    policy = load_policy(name)
    wrong = []
    for mutation, entry in mutations(policy):
        if rows and entry["name"] not in rows:
            continue
        mutant = mutated(policy, entry)
        proved = next(proofs.prove(mutant), None)
        if bool(proved or next(guards.check(mutant), None)) == is_listed(mutation, name):
            wrong.append(f"{mutation}: {proved and proved.rule}")
        if proved and proved.proof:
            proved.proof.write(tmp_path / "found.json")
            assert counterexample.replay(tmp_path / "found.json").shows_its_fault(), mutation
    return wrong


def test_the_mutants_of_a_few_rows_are_reported_or_harmless(tmp_path):
    assert misjudged_mutants("pause_resume", tmp_path, rows={"write-again", "cannot-write", "complete"}) == []


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(ALL - {"spot"}))
def test_every_mutant_is_reported_or_harmless(name, tmp_path):
    assert misjudged_mutants(name, tmp_path) == []
