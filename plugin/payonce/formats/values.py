"""Typed access to unvalidated JSON."""

import codecs
import json
import math
import re
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import TypeAdapter

T = TypeVar("T")

Json = dict[str, Any]

MAX_VALUES = 4_000_000
_MAX_COUNT = 10**10
# A counter that `parse_count` accepts, for use in typed decoders.
Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_COUNT)]
_SURROGATE = re.compile("[\ud800-\udfff]")
_TYPE_NAMES: dict[type, str] = {bool: "true or false", float: "a number"}
_TYPE_ADAPTERS: dict[type, TypeAdapter[Any]] = {each: TypeAdapter(each) for each in _TYPE_NAMES}


class InvalidBodyError(ValueError):
    """An invalid request body. The error message is sent to the client."""


def has_too_many_values(document: bytes) -> bool:
    """A parsed value can use 30 times its encoded size. Delimiters inside strings count too."""
    return len(document) > MAX_VALUES and sum(map(document.count, b",[{:")) > MAX_VALUES


def decode_request_json(raw: bytes) -> tuple[Any, bool]:
    """Parse a request body as leniently as servers do. Raises ValueError or RecursionError.

    The flag is False if the body is not standard JSON: it has an unpaired surrogate, invalid UTF-8
    or NaN. Different bodies can then give the same value, so the value is not a cache key.
    """
    try:
        return msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8)), True
    except ValueError:
        text = raw.decode(json.detect_encoding(raw), "replace")
        return replace_surrogates(json.loads(text, strict=False)), False


def normalize_json(document: bytes) -> bytes:
    """Return `document` as standard JSON. Raises ValueError or RecursionError.

    NaN and Infinity become null. Invalid UTF-8 and unpaired surrogates are replaced.
    """
    value = json.loads(document.decode(errors="replace"), parse_constant=lambda _: None)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def replace_surrogates(value: T) -> T:
    """Return a copy of the JSON `value` with U+FFFD in place of each unpaired surrogate."""
    copy: T = json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
    return copy


def coerce_field(source: Json, name: str, field_type: type[T]) -> T | None:
    """Read a request field as `field_type`, as FastAPI does: also from "100", ".5" or "yes"."""
    value = source.get(name)
    if value is None or type(value) is field_type:
        return value
    try:
        # In strict mode, a boolean is not a number.
        coerced: T = _TYPE_ADAPTERS[field_type].validate_python(value, strict=type(value) is bool)
    except ValueError:
        raise InvalidBodyError(f"`{name}` must be {_TYPE_NAMES[field_type]}") from None
    return coerced


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_dict_list(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_str(value: object) -> str:
    return value if isinstance(value, str) else ""


def parse_count(*candidates: object) -> int | None:
    """Return the first candidate that is an integer from 0 to `_MAX_COUNT`."""
    for value in candidates:
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is int and 0 <= value <= _MAX_COUNT:
            return value
    return None


def coerce_count(value: Any) -> int | None:
    """Like `parse_count`, for a request field: also from a string, and a fraction is rounded up."""
    if type(value) in (str, float):
        with suppress(ValueError, OverflowError):
            value = math.ceil(float(value))
    return parse_count(value)


def sum_counts(*parts: int | None) -> int | None:
    """The sum of the counters that were reported, or None if none was."""
    known = [part for part in parts if part is not None]
    return sum(known) if known else None


def get_max_field(source: Json, names: tuple[str, ...]) -> int | None:
    """Return the largest positive value among the numeric request fields in `names`."""
    maximum = None
    for name in names:
        value = source.get(name)
        if value is None:
            continue
        if type(value) is not int:
            number = coerce_field(source, name, float) or 0.0
            value = math.ceil(number) if math.isfinite(number) else 0
        # Some servers interpret 0 or -1 as "no limit".
        if value > (maximum or 0):
            maximum = value
    return maximum


class _TextMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str


_TextMessages = list[_TextMessage]


def get_text_only_contents(messages: object) -> list[str] | None:
    """Return each message's `content` if all messages have only a string `role` and `content`."""
    match messages:
        case list([*_, {"content": str()}]):
            try:
                return [message.content for message in msgspec.convert(messages, _TextMessages)]
            except msgspec.ValidationError:
                return None
    return None
