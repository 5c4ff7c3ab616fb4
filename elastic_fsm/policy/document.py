"""Reads YAML into plain values, and records the position of each key and value for use in findings."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from elastic_fsm.policy.findings import Finding, PolicyError, Position, quote

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000

KeyPath = tuple[str | int, ...]

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")


@dataclass
class Document:
    """One parsed policy file. Each check adds to `findings`, so that the user sees all mistakes at once."""

    file: str
    data: Any = None
    keys: dict[KeyPath, Position] = field(default_factory=dict)
    values: dict[KeyPath, Position] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def position(self, path: KeyPath) -> Position:
        """The position of the value at `path`, or else of the nearest value that encloses it."""
        while path and path not in self.values:
            path = path[:-1]
        return self.values.get(path, Position(self.file))

    def report(self, path: KeyPath, message: str, rule: str) -> None:
        self.findings.append(Finding(self.position(path), message, rule))


def read_document(source: bytes, file: str) -> Document:
    """Parses a file. Raises `PolicyError` if it is unreadable; other mistakes go into the document's findings."""
    if len(source) > MAX_BYTES:
        raise _policy_error(
            Position(file), f"a policy may be at most {MAX_BYTES // 1024} KiB; is this the right file?", "too-large"
        )
    document = Document(file)
    try:
        roots = [root for root in _Composer(source, file).roots() if root.value != ""]
    except PolicyError:  # a ValueError, but already worded
        raise
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise _policy_error(_position(file, mark), f"this is not valid YAML: {_explain(error)}") from None
    except yaml.reader.ReaderError as error:
        line = source[: error.position].count(b"\n") + 1
        raise _policy_error(Position(file, line), f"this is not text ({error.reason}); save it as UTF-8") from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out for an escape such as "\UFFFFFFFF"
        raise _policy_error(Position(file), f"this is not valid YAML: {error}; use single quotes") from None
    if len(roots) > 1:
        raise _policy_error(_position(file, roots[1].start_mark), "a file holds one policy; remove the `---` above")
    if roots:
        document.data = _Builder(document).build(roots[0], ())
    return document


def _explain(error: yaml.MarkedYAMLError) -> str:
    problem = ", ".join(part[:200] for part in (error.context, error.problem) if part)
    if "'\\t'" in problem:
        return "it has a tab; indent with spaces"
    if error.problem_mark and "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or ""):
        return f"{problem}; the file has no-break spaces, as text from a web page may; retype them as plain spaces"
    return f"{problem}; check the indentation and brackets, and quote text that holds : # * or {{"


def _position(file: str, mark: Any, end: Any = None) -> Position:
    if not mark:
        return Position(file)
    return Position(file, mark.line + 1, mark.column + 1, end.index - mark.index if end else 1, mark.buffer or "")


def _policy_error(position: Position, message: str, rule: str = "not-yaml") -> PolicyError:
    return PolicyError([Finding(position, message, rule)])


class _Composer(yaml.BaseLoader):
    """Parses every scalar as text, so that YAML 1.1 cannot make `on` true or `12:00:00` a number."""

    def __init__(self, source: bytes, file: str) -> None:
        super().__init__(source)
        self._file = file
        self._depth = 0

    def roots(self) -> list[Any]:
        return list(iter(self.get_node, None)) if self.check_node() else []

    def get_node(self) -> Any:
        return super().get_node() if self.check_node() else None

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        here = _position(self._file, event.start_mark)
        if self._depth > MAX_DEPTH:
            raise _policy_error(here, f"values may nest at most {MAX_DEPTH} deep; flatten this", "too-large")
        if (tag := getattr(event, "tag", None)) and not _STANDARD_TAG.fullmatch(tag):
            raise _policy_error(here, f"a policy takes no tags; remove {quote(tag)}")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if tag and tag.endswith("str") and isinstance(node, yaml.ScalarNode):
            node.style = "'"
        return node


class _Builder:
    """Turns YAML nodes into plain values. It expands aliases and merge keys, within limits on size and depth."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._visited = 0

    def build(self, node: yaml.Node, path: KeyPath) -> Any:
        self._document.values[path] = self._visit(node, len(path))
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            entries = self._entries(node, len(path))
            self._document.keys |= {(*path, name): self._at(key) for name, (key, _) in entries.items()}
            return {name: self.build(value, (*path, name)) for name, (_, value) in entries.items()}
        return node.value if getattr(node, "style", None) else plain_scalar(node.value)

    def _entries(self, node: yaml.MappingNode, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._visit(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                self._report(key, "a key must be a plain word")
            elif key.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._visit(source, depth)
                    if isinstance(source, yaml.MappingNode):
                        merged = self._entries(source, depth + 1) | merged
                    else:
                        self._report(source, "`<<` merges mappings; write the alias of one, as in `<<: *base`")
            elif (name := key.value.lower()) in own:
                first = self._at(own[name][0]).line
                self._report(key, f"{quote(name)} is already set on line {first}; keep only one", "duplicate-key")
            else:
                own[name] = key, value
        return merged | own

    def _visit(self, node: yaml.Node, depth: int) -> Position:
        self._visited += 1
        if depth > MAX_DEPTH or self._visited > MAX_VALUES:
            limits = f"{MAX_VALUES} keys and values, {MAX_DEPTH} deep"
            raise _policy_error(
                self._at(node), f"with aliases expanded, a policy may hold at most {limits}; shorten it", "too-large"
            )
        return self._at(node)

    def _at(self, node: yaml.Node) -> Position:
        return _position(self._document.file, node.start_mark, node.end_mark)

    def _report(self, node: yaml.Node, message: str, rule: str = "not-yaml") -> None:
        self._document.findings.append(Finding(self._at(node), message, rule))


def plain_scalar(text: str) -> Any:
    """The value of unquoted YAML text: a number, a boolean, None, or else the text itself."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def listed(value: Any) -> tuple[Any, ...]:
    """The entries of a key that takes one value or a list of them."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list) else (value,)
