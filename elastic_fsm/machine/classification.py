"""Decides what kind of failure an exception reports, from its class, its text and its causes."""

import builtins
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from elastic_fsm.machine import error_families as families
from elastic_fsm.policy.error_rules import ErrorRule
from elastic_fsm.policy.vocabulary import ErrorKind

MAX_ERRORS = 100
"""How many exceptions of one chain or group are read."""

MAX_CHARACTERS = 16_000
"""How much of one message is read: half from its start and half from its end."""


@dataclass(frozen=True)
class Classification:
    """The kind of an error, and the name of the rule that matched."""

    kind: ErrorKind
    rule: str


_PYTHON_ERROR = Classification(ErrorKind.FATAL, "python-error")
_UNRECOGNISED = Classification(ErrorKind.UNKNOWN, "unrecognised")

BUILT_IN_RULE_NAMES = (
    *(
        rule.name
        for rule in (families.ENDING, *families.BY_CLASS, *families.BY_CAUSE, *families.STORAGE, *families.RUNTIME)
    ),
    _PYTHON_ERROR.rule,
    _UNRECOGNISED.rule,
)

# When an error and its causes differ, the kinds that no retry can cure win, and then the most specific.
_PRECEDENCE = (
    ErrorKind.OUT_OF_MEMORY,
    ErrorKind.FATAL,
    ErrorKind.PREEMPTED,
    ErrorKind.SLICE_DOWN,
    ErrorKind.TRANSIENT,
    ErrorKind.UNKNOWN,
)

_CODE = "|".join(families.STATUSES)
_OLD_CODE = "|".join(code.replace("_", " ").capitalize() for code in families.STATUSES)
_ANY_STATUS = re.compile(rf"\b(?:{_CODE})\b|\b(?:{_OLD_CODE})(?=:)")
_QUOTED_STATUS = re.compile(rf"\b(?:{_CODE}):|(?:^|: )(?:{_OLD_CODE}):")
_LEADING_STATUS = re.compile(rf"(?:^|: )(?:{_CODE}):")
_RAISED = re.compile(
    r"^(?:\[rank \d+\] )?([A-Za-z_][\w.]{0,200}(?:Error|Exception|Interrupt|Exit))(?:: |$)", re.MULTILINE
)
_EXCEPTION_LINE = re.compile(r"^([\w.]+)(?:: |$)", re.MULTILINE)


@dataclass(frozen=True)
class _ParsedError:
    """The parts of one exception that rules match on, and the same for its causes."""

    types: frozenset[str]
    message: str
    statuses: frozenset[str]
    causes: tuple["_ParsedError", ...] = ()

    def is_a(self, type_names: Iterable[str]) -> bool:
        return not self.types.isdisjoint(type_names)

    def mentions(self, marks: Iterable[str]) -> bool:
        text = self.message.casefold()
        return any(mark in text for mark in marks)

    def matches(self, rule: ErrorRule) -> bool:
        # Statuses nest, as in "INTERNAL: Error dispatching computation: DATA_LOSS: ...", and any will do.
        status = next((status for status in rule.statuses if status in self.statuses), None)
        return rule.matches(self.types, status, self.message)

    def chain(self) -> Iterator["_ParsedError"]:
        yield self
        for cause in self.causes:
            yield from cause.chain()


def classify(error: BaseException, rules: Sequence[ErrorRule] = ()) -> Classification:
    """Classifies an exception with its causes. `rules` are tried before the built-in ones."""
    return _classify_parsed(_parse_chain(error, seen=set()), rules)


def classify_text(message: str, type_name: str = "JaxRuntimeError", rules: Sequence[ErrorRule] = ()) -> Classification:
    """Classifies a message as if an exception of the named class had carried it."""
    return _classify_parsed(_parse(_implied_types(type_name), message), rules)


def classify_pasted(text: str, rules: Sequence[ErrorRule] = ()) -> Classification:
    """Classifies a message or a traceback from a log, which may name the exception's class."""
    *_, raised = None, *_RAISED.finditer(text)
    name = raised[1].replace("XlaRuntimeError", "JaxRuntimeError") if raised else "JaxRuntimeError"
    return classify_text(text[raised.end() :] if raised else text, name, rules)


def mentions(error: BaseException, phrases: Iterable[str]) -> bool:
    """Whether the error or one of its causes has one of these lower-case phrases in its message."""
    return any(report.mentions(phrases) for report in _parse_chain(error, seen=set()).chain())


def _classify_parsed(report: _ParsedError, rules: Sequence[ErrorRule]) -> Classification:
    # The error that ends a run quotes its cause, so a user's rule could mistake it for one more loss.
    return _first_match((families.ENDING, *rules), list(report.chain())) or _classify_built_in(report)


def _first_match(rules: Iterable[ErrorRule], reports: Sequence[_ParsedError]) -> Classification | None:
    matching = (rule for rule in rules if any(report.matches(rule) for report in reports))
    return next((Classification(rule.kind, rule.name) for rule in matching), None)


def _classify_built_in(report: _ParsedError) -> Classification:
    """Classifies an error and its causes by the built-in rules. `_PRECEDENCE` picks among their kinds."""
    verdicts = [_classify_built_in(cause) for cause in report.causes]
    if own := _recognise(report):
        # Libraries raise a meaningful error from a trivial one, which is then no bug.
        verdicts = [own, *(verdict for verdict in verdicts if verdict != _PYTHON_ERROR)]
    return min(verdicts, key=lambda verdict: _PRECEDENCE.index(verdict.kind), default=_PYTHON_ERROR)


def _recognise(report: _ParsedError) -> Classification | None:
    """The built-in verdict on one error alone. None for a plain Python error or a mere wrapper."""
    if _callback_text(report) is not None:
        return None
    if verdict := _first_match(families.BY_CLASS, [report]):
        return verdict
    from_runtime, from_storage = _from_runtime(report), report.is_a(families.STORAGE_TYPES)
    if not (from_runtime or from_storage):
        return None
    table = families.STORAGE if from_storage or report.mentions(families.STORAGE_MARKS) else families.RUNTIME
    verdict = _first_match((*families.BY_CAUSE, *table), [report])
    if verdict is None and (report.statuses or report.is_a(families.RUNTIME_TYPES)):
        return _UNRECOGNISED
    return verdict


def _from_runtime(report: _ParsedError) -> bool:
    """Whether native code wrote the message. JAX and TensorStore also raise theirs as built-in classes."""
    if report.is_a(families.RUNTIME_TYPES):
        return True
    if report.is_a(families.BUG_TYPES):
        return False
    # A ValueError is usually a complaint about an argument, so it needs the stronger evidence.
    status = _LEADING_STATUS if report.is_a(["ValueError"]) else _QUOTED_STATUS
    return bool(status.search(report.message)) or report.mentions(families.NATIVE_MARKS)


def _parse_chain(error: BaseException, seen: set[int]) -> _ParsedError:
    seen.add(id(error))
    report = _parse(_implied_types(type(error).__name__) | _class_names(type(error)), _message(error))
    causes = [
        _parse_chain(cause, seen)
        for cause in _causes(error, report)
        if id(cause) not in seen and len(seen) < MAX_ERRORS
    ]
    return replace(report, causes=(*report.causes, *causes))


def _causes(error: BaseException, report: _ParsedError) -> Sequence[BaseException]:
    """The exceptions behind this one that should count towards its kind."""
    if report.matches(families.ENDING):
        return ()
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions
    if error.__cause__ is not None:
        return (error.__cause__,)
    if error.__context__ is None or error.__suppress_context__:
        return ()
    # Without `from`, only an error that says nothing itself stands for the one that was being handled.
    is_wrapper = type(error).__name__ in families.WRAPPER_TYPES and not (report.causes or _recognise(report))
    return (error.__context__,) if is_wrapper else ()


def _parse(types: frozenset[str], message: str) -> _ParsedError:
    if len(message) > MAX_CHARACTERS:
        # The indent keeps the cut line from passing for the last line of a traceback.
        message = f"{message[: MAX_CHARACTERS // 2]}\n {message[-MAX_CHARACTERS // 2 :]}"
    statuses = frozenset(code.upper().replace(" ", "_") for code in _ANY_STATUS.findall(message))
    report = _ParsedError(types, message, statuses)
    if (text := _callback_text(report)) and (line := _EXCEPTION_LINE.search(text)):
        return replace(report, causes=(_parse(_implied_types(line[1]), text[line.end() :]),))
    return report


def _callback_text(report: _ParsedError) -> str | None:
    """The traceback of a Python callback's exception, which XLA passes on only as text."""
    _, marker, rest = report.message.rpartition("CpuCallback error")
    if not marker or not _from_runtime(report):
        return None
    # Older versions list the frames last, after "At:".
    return rest.partition(": ")[2].partition("\n\nAt:\n")[0]


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _implied_types(type_name: str) -> frozenset[str]:
    """The class names that an exception of this name must have. A built-in's name also gives its bases."""
    bare = type_name.rpartition(".")[2]
    named = getattr(builtins, bare, RuntimeError if bare in families.RUNTIME_TYPES else Exception)
    return _class_names(named if isinstance(named, type) else Exception) | {type_name, bare}


def _class_names(cls: type) -> frozenset[str]:
    return frozenset(name for base in cls.__mro__ for name in (base.__name__, f"{base.__module__}.{base.__qualname__}"))
