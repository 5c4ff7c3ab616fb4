"""Writes Kubernetes objects as YAML, so that Kubernetes reads every string as the same string."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

Fields = dict[str, Any]
"""A Kubernetes object, or a part of one."""


class _KubernetesYamlDumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads more words as numbers and booleans than PyYAML does, such as `1e3` and `y`.
        if re.fullmatch(r"[A-Za-z][\w./-]+", data, re.ASCII):
            style = None
        elif data.isascii() and data.replace("\n", "").isprintable():
            style = "|" if "\n" in data else "'"
        else:
            style = '"'  # the only style that has escapes
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        on_one_line = all(type(item) is int for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, on_one_line)

    def ignore_aliases(self, data: Any) -> bool:
        return True  # with an alias, an edit to one pod would change another


_KubernetesYamlDumper.add_representer(str, _KubernetesYamlDumper.represent_str)
_KubernetesYamlDumper.add_representer(list, _KubernetesYamlDumper.represent_list)


def dump_objects(objects: Iterable[Fields]) -> str:
    """Returns a YAML document for each object."""
    return yaml.dump_all(objects, Dumper=_KubernetesYamlDumper, sort_keys=False, width=2**31)


def literal(text: str) -> str:
    """Escapes an argument or a variable's value, in which Kubernetes would expand `$(NAME)` and read `$$` as `$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def without_empty(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value}
