"""Turns messages into lines of JSON and back, going by their fields' annotations. Nothing is pickled.

A dataclass is an object with its class name under "type". A `SharedFile` travels beside the line.
"""

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform

from elastic_fsm.rpc.shared_file import SharedFile

_Class = TypeVar("_Class")
_NextFile = Callable[[], SharedFile]
_Decoder = Callable[[Any, _NextFile], Any]


class ProtocolError(ConnectionError):
    """The other end sent something that is not one of our messages."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(kind: type[_Class]) -> type[_Class]:
    """Declares a message, or a part of one. mypy holds it to be frozen, which at run time would be slow."""
    return dataclasses.dataclass(kind)


@record
class Message:
    """The base class of all that a channel carries."""


def encode(message: Message) -> tuple[bytes, list[SharedFile]]:
    """The line, and the files in the order in which it mentions them."""
    files: list[SharedFile] = []

    def to_json(item: Any) -> Any:
        if isinstance(item, SharedFile):
            files.append(item)
            return "file"
        if isinstance(item, bytes):
            return item.decode("latin-1")
        if isinstance(item, frozenset):
            return sorted(item)
        return {"type": type(item).__name__, **vars(item)}

    return json.dumps(message, default=to_json).encode() + b"\n", files


def decode(line: bytes | bytearray, next_file: _NextFile) -> Message:
    try:
        message: Message = _decode_dataclass(Message, json.loads(line), next_file)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ProtocolError(f"received a malformed message ({error!r})") from None
    return message


def _decode_dataclass(base: type, fields: dict[str, Any], next_file: _NextFile) -> Any:
    kind, decoders = _find_class(base, fields.pop("type"))
    for name, decoder in decoders:
        fields[name] = decoder(fields[name], next_file)
    return kind(**fields)


@functools.cache
def _find_class(base: type, name: str) -> tuple[type, list[tuple[str, _Decoder]]]:
    """`base` or its subclass of that name, with a decoder for each field that JSON does not give back as it was."""
    candidates = [base]
    for kind in candidates:
        if kind.__name__ == name:
            hints = typing.get_type_hints(kind)
            # In the order in which `encode` meets the fields, which is the order of their files.
            fields = [field.name for field in dataclasses.fields(kind)]
            return kind, [(field, decoder) for field in fields if (decoder := _decoder(hints[field]))]
        candidates += kind.__subclasses__()
    raise LookupError(f"there is no {base.__name__} named {name}")


def _decoder(hint: Any) -> _Decoder | None:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        present = _decoder(arguments[0])
        return present and (lambda item, next_file: None if item is None else present(item, next_file))
    if origin in (tuple, frozenset):
        each = _decoder(arguments[0])
        if each is None:
            return lambda items, next_file: origin(items)
        return lambda items, next_file: origin([each(item, next_file) for item in items])
    if origin is Mapping or hint in (bool, float, int, str):
        return None
    if hint is SharedFile:
        return lambda item, next_file: next_file()
    if hint is bytes:
        return lambda item, next_file: item.encode("latin-1")
    if issubclass(hint, enum.Enum):
        return lambda item, next_file: hint(item)
    return functools.partial(_decode_dataclass, hint)
