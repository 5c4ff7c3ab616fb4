"""The guard language: comparisons of variables and constants, joined by `and`, `or` and `not`."""

import ast
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from elastic_fsm.policy.findings import quote, suggest
from elastic_fsm.policy.vocabulary import Facts

MAX_LENGTH = 500
MAX_DEPTH = 20

_Term = Callable[[Facts], Any]
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
FLAGS = frozenset(name for name, kind in Facts.__annotations__.items() if kind is bool)
_BOOLEANS = {"true": True, "false": False}
_EXAMPLE = "`retries < max_retries and not leaving`"


class GuardError(ValueError):
    """A guard cannot be compiled. `problems` has a message for each mistake in it."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems


@dataclass(frozen=True)
class Guard:
    """A row's compiled condition. `variables` are the names that it reads."""

    text: str
    variables: frozenset[str] = field(compare=False, repr=False)
    holds: Callable[[Facts], bool] = field(compare=False, repr=False)

    def __reduce__(self) -> tuple[Callable[[str], "Guard"], tuple[str]]:
        # Closures cannot be copied to another process, but their text can.
        return compile_guard, (self.text,)


def compile_guard(text: str, max_length: float = MAX_LENGTH) -> Guard:
    """Compiles a guard into closures. Python's parser reads the text, but the text is never executed."""
    source = " ".join(text.lower().split())
    if len(source) > max_length:
        raise GuardError([f"a guard may have at most {MAX_LENGTH} characters; split it into several rows"])
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise GuardError([f"cannot read the guard {quote(text)}; write one such as {_EXAMPLE}"]) from None
    compiler = _Compiler(source)
    holds = compiler.condition(tree.body, depth=0)
    if compiler.problems:
        raise GuardError(compiler.problems)
    return Guard(source, frozenset(compiler.variables), holds)


class _Compiler:
    """Walks a guard's syntax tree, and collects the variables that it reads and the mistakes in it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.problems: list[str] = []
        self.variables: set[str] = set()

    def condition(self, node: ast.expr, depth: int) -> _Term:
        match node:
            case _ if depth > MAX_DEPTH:
                self.problems.append(f"a guard may nest at most {MAX_DEPTH} deep; split it into several rows")
                return lambda facts: False
            case ast.BoolOp(op=op, values=values):
                terms = [self.condition(value, depth + 1) for value in values]
                return _join(_both if isinstance(op, ast.And) else _either, terms)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                negated = self.condition(operand, depth + 1)
                return lambda facts: not negated(facts)
            case ast.Compare():
                return self._comparison(node)
        term, kind = self._operand(node)
        if kind is int:
            self._complain(node, f"is a number; compare it, as in `{self._text(node)} > 0`")
        return term

    def _comparison(self, node: ast.Compare) -> _Term:
        terms, kinds = zip(*map(self._operand, [node.left, *node.comparators]), strict=True)
        if any(type(op) not in _COMPARISONS for op in node.ops):
            self._complain(node, "is not allowed in a guard; compare with <, <=, >, >=, == or !=")
            return terms[0]  # type: ignore[no-any-return]
        ordered = any(not isinstance(op, ast.Eq | ast.NotEq) for op in node.ops)
        if bool in kinds and (int in kinds or ordered):
            self._complain(node, "treats a flag as a number; write the flag alone, or after `not`")
        return _join(_both, [_link(_COMPARISONS[type(op)], terms[i], terms[i + 1]) for i, op in enumerate(node.ops)])

    def _operand(self, node: ast.expr) -> tuple[_Term, type | None]:
        match node:
            case ast.Constant(value=int(number)):
                return lambda facts: number, int
            case ast.Name(id=name) if name in _BOOLEANS:
                return lambda facts: _BOOLEANS[name], bool
            case ast.Name(id=name) if name in Facts._fields:
                self.variables.add(name)
                return operator.attrgetter(name), bool if name in FLAGS else int
            case ast.Name(id=name):
                self._complain(node, f"is not a guard variable; {suggest(name, Facts._fields)}")
            case _:
                self._complain(
                    node, f"is not allowed: a guard only compares variables and whole numbers, as in {_EXAMPLE}"
                )
        return lambda facts: False, None

    def _text(self, node: ast.expr) -> str:
        return ast.get_source_segment(self.source, node) or self.source

    def _complain(self, node: ast.expr, problem: str) -> None:
        self.problems.append(f"{quote(self._text(node))} {problem}")


def _join(pair: Callable[[_Term, _Term], _Term], terms: list[_Term]) -> _Term:
    """Combines the terms as a balanced tree, so that a long guard does not make deeply nested calls."""
    half = len(terms) // 2
    return pair(_join(pair, terms[:half]), _join(pair, terms[half:])) if half else terms[0]


def _both(left: _Term, right: _Term) -> _Term:
    return lambda facts: left(facts) and right(facts)


def _either(left: _Term, right: _Term) -> _Term:
    return lambda facts: left(facts) or right(facts)


def _link(compare: Callable[[Any, Any], bool], left: _Term, right: _Term) -> _Term:
    return lambda facts: compare(left(facts), right(facts))
