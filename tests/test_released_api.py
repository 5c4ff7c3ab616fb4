"""Code and command lines written for the released version keep working. Additions are allowed; nothing else is."""

import copy
from pathlib import Path

import pytest
import yaml
from public_api import breaking_changes, describe

RELEASED = yaml.safe_load((Path(__file__).parent / "data/released/api.yaml").read_text())


def test_every_released_name_signature_and_flag_still_exists():
    assert breaking_changes(RELEASED, describe()) == []


def changes_after(path, value):
    """Compares the release with a copy in which one entry is replaced, or deleted if `value` is None."""
    current = entry = copy.deepcopy(RELEASED)
    for key in path[:-1]:
        entry = entry[key]
    if value is None:
        del entry[path[-1]]
    else:
        entry[path[-1]] = value
    return breaking_changes(RELEASED, current)


CLASSIFY = ("signatures", "elastic_fsm.classify")
RESULT = ("attributes", "elastic_fsm.Result")
RUN = ("commands", "elastic-fsm run")
FORMAT = ("commands", "elastic-fsm lint", "--format")
FORMAT_FACTS = RELEASED["commands"]["elastic-fsm lint"]["--format"]

ADDITIONS = {
    "optional parameter": (CLASSIFY, "(error, policy=None, strict=False)"),
    "optional keyword": (CLASSIFY, "(error, policy=None, *, strict=False)"),
    "attribute": (RESULT, ["attempts", "state", "step"]),
    "optional flag": ((*RUN, "--quiet"), {"type": "flag"}),
    "choice": (FORMAT, FORMAT_FACTS | {"choices": [*FORMAT_FACTS["choices"], "xml"]}),
    "command": (("commands", "elastic-fsm status"), {}),
}

BREAKS = {
    "function removed": (CLASSIFY, None),
    "parameter removed": (CLASSIFY, "(error)"),
    "parameter renamed": (CLASSIFY, "(exception, policy=None)"),
    "parameters reordered": (("signatures", "elastic_fsm.Result"), "(step, state)"),
    "parameter inserted before another": (CLASSIFY, "(error, strict=False, policy=None)"),
    "parameter made keyword-only": (CLASSIFY, "(error, *, policy=None)"),
    "default changed": (CLASSIFY, "(error, policy='spot')"),
    "required parameter added": (CLASSIFY, "(error, policy=None, *, strict)"),
    "attribute renamed": (RESULT, ["state", "steps"]),
    "base class changed": (("base classes", "elastic_fsm.Preempted"), ["Exception", "BaseException"]),
    "command removed": (RUN, None),
    "flag removed": ((*RUN, "--ray"), None),
    "flag made required": ((*RUN, "--ray"), {"type": "string", "required": True}),
    "required flag added": ((*RUN, "--hosts"), {"type": "string", "required": True}),
    "flag's default changed": (FORMAT, FORMAT_FACTS | {"default": "json"}),
    "choice removed": (FORMAT, FORMAT_FACTS | {"choices": FORMAT_FACTS["choices"][:-1]}),
}


@pytest.mark.parametrize("addition", ADDITIONS)
def test_the_comparison_allows_an_addition(addition):
    assert changes_after(*ADDITIONS[addition]) == []


@pytest.mark.parametrize("change", BREAKS)
def test_the_comparison_reports_a_breaking_change(change):
    assert len(changes_after(*BREAKS[change])) == 1
