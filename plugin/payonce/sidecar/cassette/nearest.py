"""Finds the recording that is nearest to a request, and the first JSON path where they differ."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from payonce.formats.values import Json
from payonce.sidecar.cassette.file import RecordedRequest
from payonce.sidecar.cassette.requests import get_api_format

_ABSENT: Any = object()
_CONTEXT_LENGTH = 24
_EXCERPT_LENGTH = 80
_NEIGHBOUR_COUNT = 4


class JsonDifference(NamedTuple):
    path: str
    recorded: Any
    actual: Any

    def measure_size(self) -> int:
        """Return the number of characters that differ, without the common prefix and suffix."""
        texts = [_format_value(self.recorded), _format_value(self.actual)]
        start = _measure_common_prefix(*texts)
        texts = [text[start:][::-1] for text in texts]
        return sum(map(len, texts)) - 2 * _measure_common_prefix(*texts)

    def format_text(self) -> str:
        texts = [_format_value(self.recorded), _format_value(self.actual)]
        start = max(_measure_common_prefix(*texts) - _CONTEXT_LENGTH, 0)
        end = start + _EXCERPT_LENGTH
        recorded, actual = (
            "..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in texts
        )
        return f"{self.path}: recorded {recorded}, got {actual}"


class NearestIndex:
    """Compares only the requests with the longest common prefix or suffix, found by bisection."""

    def __init__(self, requests: Iterable[tuple[int, RecordedRequest]]) -> None:
        """Each request is paired with its line number."""
        self._documents = {number: _build_document(request) for number, request in requests}
        encoded = [(_encode_document(each), number) for number, each in self._documents.items()]
        self._by_prefix = sorted(encoded)
        self._by_suffix = sorted((data[::-1], number) for data, number in encoded)

    def find_nearest(self, request: RecordedRequest) -> tuple[int, JsonDifference] | None:
        """Return the line number of the nearest request, and its first difference."""
        document = _build_document(request)
        data = _encode_document(document)
        line_numbers: set[int] = set()
        for entries, value in ((self._by_prefix, data), (self._by_suffix, data[::-1])):
            index = bisect_left(entries, (value, 0))
            neighbours = entries[max(index - _NEIGHBOUR_COUNT, 0) : index + _NEIGHBOUR_COUNT]
            line_numbers.update(number for _, number in neighbours)
        candidates = []
        for number in line_numbers:
            recorded = self._documents[number]
            differences = list(find_differences(recorded, document, ""))
            differences = differences or [JsonDifference("the order of `properties`", "", "")]
            size = sum(each.measure_size() for each in differences)
            candidates.append((recorded["URL"] != document["URL"], size, number, differences[0]))
        if not candidates:
            return None
        _, _, line_number, difference = min(candidates)
        return line_number, difference


def find_differences(recorded: Any, actual: Any, path: str) -> Iterator[JsonDifference]:
    if isinstance(recorded, dict) and isinstance(actual, dict):
        for name in actual | recorded:
            values = recorded.get(name, _ABSENT), actual.get(name, _ABSENT)
            yield from find_differences(*values, f"{path}.{name}" if path else name)
    elif isinstance(recorded, list) and isinstance(actual, list):
        for index in range(max(len(recorded), len(actual))):
            items = (each[index] if index < len(each) else _ABSENT for each in (recorded, actual))
            yield from find_differences(next(items), next(items), f"{path}[{index}]")
    elif recorded != actual or type(recorded) is not type(actual):
        yield JsonDifference(path, recorded, actual)


def _measure_common_prefix(first: str, second: str) -> int:
    indexes = range(min(len(first), len(second)))
    return bisect_left(indexes, True, key=lambda index: not second.startswith(first[: index + 1]))


def _build_document(request: RecordedRequest) -> Json:
    """The URL and the prompt come first, since they identify a request best."""
    api_format = get_api_format(request)
    body = api_format.remove_nonce(request.body or {})
    query = "&".join(f"{name}={value}" for name, value in request.query)
    document: Json = {
        "URL": f"{request.method} {request.provider}{request.path}?{query}".rstrip("?")
    }
    document |= {name: body[name] for name in api_format.prompt_fields if name in body}
    document |= {name: body[name] for name in sorted(body)}
    document |= {f"header {name}": value for name, value in sorted(request.headers.items())}
    return document | ({"the body's SHA-256": request.sha256} if request.sha256 else {})


def _encode_document(document: Json) -> bytes:
    return msgspec.json.encode(list(document.values()), order="sorted")


def _format_value(value: Any) -> str:
    # `json.dumps` escapes control characters, which a terminal would interpret.
    return "nothing" if value is _ABSENT else json.dumps(value)
