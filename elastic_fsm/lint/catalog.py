"""The lint rules: each one's name, whether it is an error or a warning, and what it means."""

from typing import Any, NamedTuple

from elastic_fsm.policy.findings import Finding, Position


class Rule(NamedTuple):
    is_error: bool
    summary: str


LOADING = {
    "unreadable": Rule(True, "The file, or one that it extends, cannot be read."),
    "not-yaml": Rule(True, "The file is not one YAML document of plain values."),
    "too-large": Rule(True, "The file, its nesting or its aliases go past a limit."),
    "duplicate-key": Rule(True, "A key or a row's name is given twice."),
    "unknown-key": Rule(True, "A key that the format does not have."),
    "missing-key": Rule(True, "A key that must be there is not."),
    "bad-value": Rule(True, "A value of the wrong kind, or out of range."),
    "misread-value": Rule(True, "A value that YAML tools read as something else."),
    "no-size": Rule(True, "No number of slices is allowed, as when the minimum is above the maximum."),
    "bad-guard": Rule(True, "A guard that cannot be read, or is ill-typed."),
    "impossible-row": Rule(True, "A row that no run could carry out."),
    "extends-cycle": Rule(True, "`extends` leads back to the file, or goes too deep."),
}
"""These stop the file from loading, so they cannot be waived."""

STATIC = {
    "short-wait": Rule(False, "`timeouts.wait` ends before a slice could be seen to come back."),
    "long-backoff": Rule(False, "A backoff is longer than the whole job."),
    "long-drain": Rule(False, "A drain may outlast the grace time."),
    "never-saved": Rule(False, "Nothing is saved on schedule, so each loss throws all the work away."),
    "unnamed-best": Rule(False, "`keep_best` names no value to go by, so it keeps nothing."),
    "unlimited-retries": Rule(False, "No count and no time limits the retries, or the rollbacks."),
    "false-guard": Rule(False, "A guard that can never hold."),
    "shadowed-row": Rule(False, "Earlier rows take every case of a row."),
    "never-matches": Rule(
        False, "An error rule that cannot match, or a name in `healing.blame.errors` that no rule has."
    ),
    "matches-everything": Rule(True, "An error rule that takes every error, your own bugs too."),
    "unknown-waiver": Rule(False, "A comment waives a rule that does not exist or cannot be waived."),
}

PROOFS = {
    "never-completes": Rule(True, "A run with no faults does not complete."),
    "unreachable-state": Rule(False, "No sequence of events leads to one of the five states."),
    "unhandled-event": Rule(True, "An event can occur that no row answers."),
    "endless-retry": Rule(
        True, "Attempts or checkpoint writes can be retried for ever, with no progress and no limit reached."
    ),
    "endless-rollback": Rule(True, "Bad numbers can send the run back for ever, with no limit reached."),
    "lost-good-save": Rule(True, "A state with bad numbers can be saved, or returned, in place of a good one."),
    "endless-wait": Rule(True, "A wait can outlast its timeout for ever."),
    "ignored-job-limit": Rule(True, "The run can step or wait on after `timeouts.job`."),
    "retried-bug": Rule(True, "The run goes on after a fatal error."),
    "ignored-notice": Rule(False, "A notice while RUNNING does not start a save."),
    "below-minimum": Rule(True, "An attempt can start on fewer slices than `slices.min`."),
    "false-completion": Rule(True, "The run can count as completed with steps left."),
    "unclean-restart": Rule(True, "An attempt can start though the one before could not be stopped."),
    "needless-stop": Rule(False, "The run can fail when nothing is wrong, or at a lost slice with retries left."),
    "discarded-work": Rule(False, "A healthy attempt can be left without a save."),
    "never-grows": Rule(False, "A job that has shrunk stays small when every slice is back."),
    "ignored-signal": Rule(
        False, "After SIGTERM, Ctrl-C or `ctl stop`, the run does something other than save and leave."
    ),
    "ignored-request": Rule(True, "A request that needs the attempt to end is accepted, and the attempt goes on."),
    "over-budget": Rule(False, "More retries, rollbacks or skips can be spent than a limit allows."),
    "skipped-backoff": Rule(False, "An attempt can start before its backoff is over."),
    "stuck-healer": Rule(False, "A sick slice can stay unhealed for ever, though no setting says `never`."),
    "too-complex": Rule(False, "The table has too many cases to explore, so nothing is proved."),
}

WAIVABLE = STATIC | PROOFS


def finding(rule: str, position: Position, message: str, proof: Any = None) -> Finding:
    """A finding for a rule in `WAIVABLE`, at the level that the rule has."""
    return Finding(position, message, rule, WAIVABLE[rule].is_error, proof)
