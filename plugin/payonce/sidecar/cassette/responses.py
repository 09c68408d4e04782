"""Converts a response body to its recorded form and back."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from payonce.formats.framing import StreamEvent, StreamFramingError
from payonce.formats.generic import UnknownRoute
from payonce.formats.values import Json
from payonce.sidecar.cassette.file import RecordedResponse
from payonce.sidecar.cassette.substitution import (
    Substitution,
    encode_literal,
    substitute_document,
    substitute_json,
    substitute_text,
)

# A client concatenates the values of these fields over the events of a stream.
_DELTA_FIELDS = frozenset(
    {"arguments", "content", "delta", "input", "partial_json", "text", "thinking"}
    | {"reasoning", "reasoning_content", "refusal", "response"}
)
# These tell apart the choices, blocks and tool calls whose deltas a stream interleaves.
_CHANNEL_FIELDS = ("type", "index", "output_index", "content_index", "summary_index")

# The objects that have a fragment of each text, by the text's location in an event.
_Channels = dict[tuple[str, ...], list[Json]]


def build_recorded_response(
    status: int, content_type: str, body: bytes, substitutions: Sequence[Substitution]
) -> RecordedResponse:
    response = RecordedResponse(status, content_type if content_type.isascii() else "")
    try:
        text = body.decode()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        response.binary = body
    elif (document := _decode_json(body)) is not None:
        # Gemini streams its events as one array.
        substitute = _substitute_events if isinstance(document, list) else substitute_document
        replaced = substitute(document, substitutions)
        encoded = body if replaced == document else msgspec.json.encode(replaced)
        response.body = msgspec.Raw(msgspec.json.format(encoded, indent=-1))
    elif body:
        response.chunks = _substitute_stream(_split_events(body), substitutions)
    return response


def build_response_body(response: RecordedResponse, substitutions: Sequence[Substitution]) -> bytes:
    """Return the body to replay, with this run's directories in place of the placeholders."""
    body = "".join(response.chunks).encode() or bytes(response.body)
    for each in substitutions:
        if not each.is_secret:
            body = body.replace(each.placeholder.encode(), encode_literal(each.literal))
    return body or response.binary


def _split_events(body: bytes) -> list[StreamEvent]:
    framing = UnknownRoute().select_framing(body.lstrip())
    assert framing is not None
    try:
        return [event for event in framing.feed(body) + framing.finish() if event.raw]
    except StreamFramingError:
        return [StreamEvent(body, b"")]


def _substitute_stream(
    events: list[StreamEvent], substitutions: Sequence[Substitution]
) -> list[str]:
    documents = _substitute_events([_decode_json(event.data) for event in events], substitutions)
    chunks = []
    for event, document in zip(events, documents, strict=True):
        if document is None:
            chunks.append(substitute_text(event.raw.decode(), substitutions))
        elif document == _decode_json(event.data):
            chunks.append(event.raw.decode())
        else:
            data = msgspec.json.encode(document)
            raw = event.raw.replace(event.data, data)
            # An event with several `data:` lines does not contain its data contiguously.
            chunks.append((raw if event.data in event.raw else b"data: %b\n\n" % data).decode())
    return chunks


def _substitute_events(documents: list[Any], substitutions: Sequence[Substitution]) -> list[Any]:
    """Return substituted copies. A path or a secret may be split over several events."""
    copies: list[Any] = substitute_json(documents, substitutions)
    sources: _Channels = defaultdict(list)
    targets: _Channels = defaultdict(list)
    _collect_deltas(documents, (), sources)
    _collect_deltas(copies, (), targets)
    for location, parents in zip(sources, targets.values(), strict=False):
        field = location[-1]
        fragments = [parent[field] for parent in sources[location]]
        for substitution in substitutions:
            if substitution.applies_to(field):
                fragments = substitution.replace_fragments(fragments)
        for parent, text in zip(parents, fragments, strict=False):
            parent[field] = text
    return copies


def _collect_deltas(node: Any, location: tuple[str, ...], channels: _Channels) -> None:
    if isinstance(node, list):
        for item in node:
            _collect_deltas(item, location, channels)
    elif isinstance(node, dict):
        # Only the first delta of a Chat tool call has its `type`.
        names = _CHANNEL_FIELDS[1:] if "function" in node else _CHANNEL_FIELDS
        location += tuple(str(node.get(name)) for name in names)
        for name, value in node.items():
            if isinstance(value, str) and name in _DELTA_FIELDS:
                channels[(*location, name)].append(node)
            else:
                _collect_deltas(value, (*location, name), channels)


def _decode_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return None
