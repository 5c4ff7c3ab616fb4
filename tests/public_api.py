"""Describes the installed package's public interface, and lists the changes that would break a released caller.

Run as a script, it prints the description as YAML. It reaches every object as a user would, through a public name or a
return value, so internal modules and classes may be renamed freely.
"""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys

import click
import pytest
import yaml

import elastic_fsm
import elastic_fsm.compat.elastic
import elastic_fsm.compat.manager
import elastic_fsm.testing
from elastic_fsm.cli import main

MODULES = [elastic_fsm, elastic_fsm.testing, elastic_fsm.compat.manager, elastic_fsm.compat.elastic]

# Only the library constructs these, so their constructors are not part of the interface.
NOT_CONSTRUCTED_BY_USERS = (elastic_fsm.Context, elastic_fsm.Policy, elastic_fsm.ErrorKind)


def describe():
    description = {"attributes": {}, "signatures": {}, "base classes": {}}
    for module in MODULES:
        description["attributes"][module.__name__] = [name for name in module.__all__ if hasattr(module, name)]
        for name in description["attributes"][module.__name__]:
            _describe_export(description, f"{module.__name__}.{name}", getattr(module, name))
    for label, instance in _instances().items():
        _describe_members(description, label, instance)
    _describe_fields(description, "load_policy()", elastic_fsm.load_policy("spot"))
    description["values"] = {"elastic_fsm.ErrorKind": [f"{kind.name}={kind}" for kind in elastic_fsm.ErrorKind]}
    description["commands"] = dict(_commands("elastic-fsm", main)) | {"python -m elastic_fsm.task": _task_flags()}
    return description


def breaking_changes(released, current):
    """Returns a sentence for each difference between two descriptions, other than an addition."""
    changes = []
    for section in ("attributes", "base classes", "values"):
        for owner, names in released[section].items():
            changes += [f"{owner} lost {name}" for name in names if name not in current[section].get(owner, [])]
    for name, old in released["signatures"].items():
        new = current["signatures"].get(name)
        if new is None or not _accepts_the_same_calls(old, new):
            changes.append(f"{name}{old} is now {new or 'gone'}")
    for command, old in released["commands"].items():
        changes += _command_changes(command, old, current["commands"].get(command))
    return changes


def _instances():
    """Returns the objects whose attributes cannot all be read from a public class."""
    contexts = []
    elastic_fsm.run_with_policy(lambda state, ctx: contexts.append(ctx), "fail_fast", num_steps=1)
    with elastic_fsm.start_healer(list_cells=dict, suspend=print, resume=print) as healer:
        pass
    with pytest.raises(elastic_fsm.PolicyError) as refusal:
        elastic_fsm.load_policy("no_such_policy")
    checker = elastic_fsm.compat.elastic.DefaultSliceHealthChecker({})
    checker.dispatch()
    return {
        "ctx": contexts[0],
        "classify()": elastic_fsm.classify(ValueError()),
        "start_healer()": healer,
        "PolicyError()": refusal.value,
        "PolicyError().findings[0]": refusal.value.findings[0],
        "PolicyError().findings[0].position": refusal.value.findings[0].position,
        "Manager()": elastic_fsm.Manager(),
        "ElasticRetryLimit()": elastic_fsm.compat.manager.ElasticRetryLimit(1),
        "DefaultSliceHealthChecker()": checker,
    }


def _describe_export(description, name, value):
    if inspect.isfunction(value):
        description["signatures"][name] = _signature(value)
    if not inspect.isclass(value):
        return
    if inspect.isfunction(value.__init__) and value not in NOT_CONSTRUCTED_BY_USERS:
        description["signatures"][name] = _signature(value)
    if bases := [base.__name__ for base in value.__mro__[1:-1] if _is_builtin_or_exported(base)]:
        description["base classes"][name] = bases
    if value not in (elastic_fsm.Context, elastic_fsm.Manager, elastic_fsm.ErrorKind):  # these have entries elsewhere
        _describe_members(description, name, value)


def _is_builtin_or_exported(cls):
    return cls.__module__ == "builtins" or any(cls.__name__ in module.__all__ for module in MODULES)


def _describe_members(description, label, owner):
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    inherited = dir(SystemExit)  # what Python gives every exception
    names = sorted(name for name in {*dir(owner), *fields} if not name.startswith("_") and name not in inherited)
    if not inspect.isclass(owner):
        names += [name for name in ("__call__", "__enter__", "__exit__") if hasattr(owner, name)]
    if names:
        description["attributes"][label] = names
    for name in names:
        if inspect.isroutine(member := getattr(owner, name, None)):
            description["signatures"][f"{label}.{name}"] = _signature(member)


def _describe_fields(description, label, section):
    """Records the fields of a policy's sections, and of the sections within them."""
    names = [field.name for field in dataclasses.fields(section) if not field.name.startswith("_")]
    description["attributes"][label] = names
    for name in names:
        if name != "position" and dataclasses.is_dataclass(value := getattr(section, name)):
            _describe_fields(description, f"{label}.{name}", value)


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def _parameters(signature):
    """Parses a signature's text into (name, kind, default) triples. A parameter with no default has None."""
    parsed = ast.parse(f"def function{signature}: ...").body[0].args
    positional = [(argument.arg, "positional only") for argument in parsed.posonlyargs]
    positional += [(argument.arg, "positional") for argument in parsed.args]
    defaults = [None] * (len(positional) - len(parsed.defaults)) + parsed.defaults
    found = [(*parameter, default) for parameter, default in zip(positional, defaults, strict=True)]
    found += [("*", "variadic", None)] if parsed.vararg else []
    found += [(a.arg, "keyword", default) for a, default in zip(parsed.kwonlyargs, parsed.kw_defaults, strict=True)]
    found += [("**", "variadic", None)] if parsed.kwarg else []
    return [(name, kind, default and ast.unparse(default)) for name, kind, default in found]


def _accepts_the_same_calls(old_signature, new_signature):
    old = _parameters(old_signature)
    new = _parameters(new_signature)
    positional = [parameter for parameter in old if parameter[1].startswith("positional")]
    added = [parameter for parameter in new if parameter not in old]
    return (
        [parameter for parameter in new if parameter in old] == old
        and new[: len(positional)] == positional
        and all(default is not None or kind == "variadic" for _, kind, default in added)
    )


def _commands(name, command):
    """Yields each command's name and its parameters: a flag under each of its spellings, an argument by position."""
    parameters = {}
    positions = iter(range(1, 100))
    for parameter in command.get_params(click.Context(command, help_option_names=["-h", "--help"])):
        facts = parameter.to_info_dict()
        is_argument = isinstance(parameter, click.Argument)
        recorded = {
            "name": parameter.human_readable_name if is_argument else None,
            "type": "flag" if facts.get("is_flag") else _value_type(facts["type"]["param_type"]),
            "choices": [str(choice) for choice in facts["type"].get("choices", ())] or None,
            "default": None if facts.get("is_flag") and not facts["default"] else facts["default"],
            "required": facts["required"] or None,
            "repeatable": facts["multiple"] or facts["nargs"] == -1 or None,
        }
        spellings = [f"argument {next(positions)}"] if is_argument else facts["opts"] + facts["secondary_opts"]
        for spelling in spellings:
            parameters[spelling] = {key: value for key, value in recorded.items() if value is not None}
    if isinstance(command, click.Group):
        yield name, parameters
        for subcommand_name, subcommand in command.commands.items():
            yield from _commands(f"{name} {subcommand_name}", subcommand)
    else:
        yield name, {spelling: facts for spelling, facts in parameters.items() if spelling not in ("-h", "--help")}


def _value_type(click_type):
    """A path or a duration counts as a string: the name of the class that parses it is internal."""
    name = click_type.removesuffix("Range").lower()
    return name if name in ("int", "float", "choice") else "string"


def _task_flags():
    command = [sys.executable, "-m", "elastic_fsm.task", "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n\n")[0]
    flags = re.findall(r"(\[?)(--[a-z-]+)(\s+[A-Z_]+)?", usage)
    return {
        flag: {"type": "string" if value else "flag"} | ({} if optional else {"required": True})
        for optional, flag, value in flags
    }


def _command_changes(command, old, new):
    if new is None:
        return [f"`{command}` is gone"]
    changes = [f"`{command}` lost {name}" for name in old if name not in new]
    for name, facts in new.items():
        before = old.get(name, {})
        if facts.get("required") and not before.get("required"):
            changes.append(f"`{command}` now requires {name}")
        kept = all(facts.get(key) == before.get(key) for key in ("name", "type", "default", "repeatable"))
        if before and not (kept and set(before.get("choices", ())) <= set(facts.get("choices", ()))):
            changes.append(f"`{command}` changed {name} from {before} to {facts}")
    return changes


if __name__ == "__main__":
    sections = describe()
    signatures = {"signatures": sections.pop("signatures")}
    print(yaml.safe_dump(signatures, sort_keys=False, width=1000), end="")
    print(yaml.safe_dump(sections, sort_keys=False, width=120, default_flow_style=None), end="")
