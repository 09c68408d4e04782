"""The base class of formats that are metered but never cached."""

import re
from typing import ClassVar

from payonce.formats.base import ApiFormat
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.values import Json

# The pseudo form field that contains the size of the multipart body.
UPLOADED_BYTES = "uploaded_bytes"

_BOUNDARY = re.compile(r'multipart/form-data.*?boundary="?([^";\s]{1,200})', re.I)
_PART_HEADERS = re.compile(rb'\bname="?([\w\[\]]{1,64})"?(;\s*filename)?[^\0]*?\r\n\r\n')
_MAX_HEADER_BYTES = 1_000
_MAX_FIELD_BYTES = 100_000
_MAX_PARTS = 200


class UncachedFormat(ApiFormat):
    needs_price = False
    # On a common path, a body is in this format if it has every field of one of these sets.
    identifying_fields: ClassVar[tuple[tuple[str, ...], ...]] = ()

    def matches_body(self, body: Json) -> bool:
        # Servers written in Go ignore the case of a field's name.
        names = {name.lower() for name, value in body.items() if value is not None}
        return any(map(names.issuperset, self.identifying_fields))

    def parse_form_fields(self, raw: bytes, content_type: str) -> Json | None:
        marker = find_form_boundary(content_type)
        if marker is None:
            return None
        fields: Json = {UPLOADED_BYTES: len(raw)}
        start = raw.find(marker)
        for _ in range(_MAX_PARTS):
            end = raw.find(b"\r\n" + marker, start + 1)
            if start < 0 or end < 0:
                break
            head = _PART_HEADERS.search(raw, start, min(start + _MAX_HEADER_BYTES, end + 2))
            if head and not head[2] and end - head.end() <= _MAX_FIELD_BYTES:
                name = head[1].decode()
                fields[name] = _convert_form_value(
                    name, raw[head.end() : end].decode(errors="replace")
                )
            start = end + 2
        return fields


def find_form_boundary(content_type: str) -> bytes | None:
    """Return the delimiter of a multipart body's parts."""
    boundary = _BOUNDARY.match(content_type)
    return b"--" + boundary[1].encode(errors="replace") if boundary else None


def mark_complete(state: ResponseParseState, raw_usage: Json | None) -> None:
    state.terminal = True
    state.has_content = True
    state.unfinished_choices.clear()
    state.raw_usage = raw_usage or state.raw_usage
    state.finish_reasons.add("complete")


def select_fields(source: Json, *names: str) -> Json:
    return {name: source[name] for name in names if source.get(name) is not None}


def _convert_form_value(name: str, value: str) -> object:
    if name == "stream":
        return value.strip().lower() == "true"
    if name in ("n", "seconds") and re.fullmatch("[0-9]{1,9}", value):
        return int(value)
    return value
