"""The recorded form of a request, and the key by which requests match."""

import re
from collections.abc import Iterable, Sequence
from datetime import date
from hashlib import sha256
from itertools import starmap
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from payonce.asgi.decompression import decompress_body
from payonce.cache.entry import Headers
from payonce.cache.headers import (
    CREDENTIAL_PARAMETER,
    get_header,
    is_credential_name,
    parse_query_parameters,
)
from payonce.cache.key import format_cache_key, split_body_parts
from payonce.config.header_names import CREDENTIAL_HEADERS
from payonce.formats import API_FORMATS, find_endpoint, select_endpoint
from payonce.formats.base import ApiFormat
from payonce.formats.clients import CLIENTS, get_session_id, identify_client, remove_per_run_fields
from payonce.formats.generic import UnknownRoute
from payonce.formats.uncached import UPLOADED_BYTES, find_form_boundary
from payonce.formats.values import InvalidBodyError, Json, decode_request_json, has_too_many_values
from payonce.sidecar.cassette.file import RecordedRequest
from payonce.sidecar.cassette.substitution import (
    DIRECTORY,
    HOME,
    MASKED,
    SESSION,
    Substitution,
    build_date_substitution,
    build_literal_substitution,
    build_path_substitution,
    build_secret_substitutions,
    split_secrets,
    substitute_document,
    substitute_text,
)
from payonce.utils.identifiers import hash_sha256
from payonce.utils.lru import memoize

UNKNOWN_FORMAT = API_FORMATS[UnknownRoute.name]

# The headers that providers document as changing a response.
_MATCHED_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta")
_ACCOUNT_HEADER = re.compile(rb"organization|project|account|workspace")
# Outside the prompt, these fields have the credentials of a gateway or a remote tool.
_CREDENTIAL_FIELD = re.compile(
    r"^(authorization(_token)?|(extra_)?headers)$"
    r"|((api|access|secret)_?key|(access|session)_?token|secret|password|credentials)$",
    re.IGNORECASE,
)
_PAGE_PARAMETERS = (b"pagetoken", b"page_token")
_MIN_SESSION_ID_LENGTH = 16
_CLIENTS_BY_NAME = {client.name: client for client in CLIENTS}

_find_endpoint = memoize(1024)(find_endpoint)


class IncomingRequest(NamedTuple):
    provider: str
    method: str
    path: str
    query: bytes
    headers: Headers
    body: bytes


class ComparableRequest(NamedTuple):
    """A request without the parts that are excluded from matching."""

    request: RecordedRequest
    # An agent's tool results, by call id.
    tool_results: Json

    def compute_key(self) -> str:
        request = self.request
        body_parts = split_body_parts(get_api_format(request), request.body or {})
        return format_cache_key(
            *(request.provider, request.method, request.path, request.query),
            *(sorted(request.headers.items()), request.sha256, body_parts.compute_digest()),
        )


class RequestNormalizer:
    """`substitutions` apply to requests and responses, and `masks` only to requests."""

    def __init__(
        self, substitutions: Sequence[Substitution], masks: Sequence[Substitution], max_bytes: int
    ) -> None:
        self._substitutions = substitutions
        self._masks = masks
        patterns = repr([mask.pattern.pattern for mask in masks])
        self._masks_digest = hash_sha256(patterns)[:8] if masks else ""
        self._max_bytes = max_bytes
        self._matching_substitutions = list(substitutions)
        self._directories = [each for each in substitutions if not each.is_secret]
        paths = {each.placeholder: each.literal for each in self._directories}
        self._is_in_home = paths.get(HOME) == paths[DIRECTORY]

    def exclude_directories(self, requests: Sequence[RecordedRequest]) -> None:
        """Exclude from matching what was ambiguous where `requests` were recorded, or is here."""
        paths = {path: text for each in requests for path, text in each.top_directories.items()}
        self._matching_substitutions += starmap(build_path_substitution, paths.items())
        if self._is_in_home or any(each.is_in_home for each in requests):
            self._matching_substitutions.append(build_literal_substitution(HOME, DIRECTORY))

    def list_restorations(
        self, recorded: RecordedRequest, substitutions: Sequence[Substitution]
    ) -> list[Substitution]:
        """Return the text of each placeholder in a response, in order of precedence.

        `substitutions` lack a directory of this run that the request does not name. It then names
        the recorded one, as in a question about the route /app.
        """
        top_directories = starmap(build_path_substitution, recorded.top_directories.items())
        return [*substitutions, *top_directories, *self._directories]

    def build_request(
        self, incoming: IncomingRequest
    ) -> tuple[RecordedRequest, list[Substitution]]:
        """Return the request as a cassette stores it, and the substitutions for its response."""
        parameters = parse_query_parameters(incoming.query)
        substitutions = [*find_secrets(incoming.headers + parameters), *self._substitutions]
        secrets = [each for each in substitutions if each.is_secret]
        query = [
            (name.decode("latin-1"), substitute_text(value.decode("latin-1"), secrets))
            for name, value in parameters
            if not is_credential_name(name) or name.lower() in _PAGE_PARAMETERS
        ]
        headers = {
            name: ",".join(values)
            for name in _MATCHED_HEADERS
            if (values := _parse_header_values(incoming.headers, name))
        }
        request = RecordedRequest(
            incoming.provider, incoming.method, incoming.path, sorted(query), headers
        )
        body, request.sha256 = self._parse_body(incoming, get_api_format(request))
        if body is None:
            return request, substitutions
        client = identify_client(body)
        if client is not None:
            request.client = client.name
            body = remove_per_run_fields(body)
            body = {name: body[name] for name in body if name not in client.per_machine_fields}
            session_id = get_session_id(incoming.headers) or ""
            if len(session_id) >= _MIN_SESSION_ID_LENGTH:
                substitutions.append(build_literal_substitution(session_id, SESSION))
        request.body, request.masks = body, self._masks_digest
        api_format = get_api_format(request)
        options = {name: body[name] for name in body if name not in api_format.prompt_fields}
        request.body = body | _redact_credential_fields(options)
        request = _substitute_body(request, substitutions)
        encoded = msgspec.json.encode(request.body)
        replaced = [each for each in self._directories if each.placeholder.encode() in encoded]
        request.top_directories = {
            each.literal: each.placeholder
            for each in reversed(replaced)
            if each.literal.count("/") == 1
        }
        request.is_in_home = self._is_in_home and bool(replaced)
        if api_format is not UNKNOWN_FORMAT and not any(map(body.get, api_format.history_fields)):
            # A model names a directory that it was not told only by coincidence.
            unnamed = {each.placeholder for each in self._directories} - {
                each.placeholder
                for each in self._directories
                if substitute_document(body, [each]) != body
            }
            substitutions = [each for each in substitutions if each.placeholder not in unnamed]
        if client and client.agent_name:
            substitutions = [
                each.exclude_matches(client.agent_name) if each.placeholder == HOME else each
                for each in substitutions
            ]
        return _substitute_body(request, self._masks), substitutions

    def build_comparable(
        self, request: RecordedRequest, dates: Iterable[date] = ()
    ) -> ComparableRequest:
        """Substitute again, since a recording may predate a mask or name this directory."""
        substitutions = list(self._matching_substitutions)
        if request.masks != self._masks_digest:
            substitutions += self._masks
        substitutions += map(build_date_substitution, sorted(dates))
        client = _CLIENTS_BY_NAME.get(request.client)
        if client and client.per_run_text:
            substitutions.append(Substitution("", client.per_run_text, MASKED))
        request = _substitute_body(request, substitutions)
        tool_results: Json = {}
        if client and client.per_run_text and request.body:
            request = replace(request, body=_extract_tool_results(request.body, tool_results))
        return ComparableRequest(request, tool_results)

    def _parse_body(
        self, incoming: IncomingRequest, api_format: ApiFormat
    ) -> tuple[Json | None, str]:
        """Return the fields of the body, and its digest unless it is a JSON object."""
        raw = incoming.body
        if not raw:
            return None, ""
        try:
            encoding = get_header(incoming.headers, b"content-encoding")
            raw = decompress_body(raw, encoding, self._max_bytes) or raw
        except InvalidBodyError:
            # The upstream may accept it all the same, so it is matched as it was sent.
            raw = incoming.body
        content_type = get_header(incoming.headers, b"content-type")
        if boundary := find_form_boundary(content_type):
            fields = UNKNOWN_FORMAT.parse_form_fields(raw, content_type) or {}
            fields.pop(UPLOADED_BYTES, None)
            return fields, sha256(raw.replace(boundary, b"")).hexdigest()
        try:
            body, _ = (None, False) if has_too_many_values(raw) else decode_request_json(raw)
            if isinstance(body, dict):
                # This raises InvalidBodyError if the body is nested too deeply to be traversed.
                split_body_parts(api_format, body)
                # The round trip turns NaN into null, as writing the line does.
                return msgspec.json.decode(msgspec.json.encode(body)), ""
        except (ValueError, RecursionError):
            pass
        return None, sha256(raw).hexdigest()


def get_api_format(request: RecordedRequest) -> ApiFormat:
    """Return `UNKNOWN_FORMAT` unless `request` is a model call."""
    endpoint = _find_endpoint(request.path, None) if request.method == "POST" else None
    endpoint = select_endpoint(endpoint, request.body)
    return endpoint.api_format if endpoint else UNKNOWN_FORMAT


def is_sampled(request: RecordedRequest, headers: Headers) -> bool:
    """Whether an identical model call is expected to get another response."""
    api_format = get_api_format(request)
    if api_format.service != "chat":
        return api_format.bills_output
    if any(each.eval_header and get_header(headers, each.eval_header) for each in CLIENTS):
        return True
    try:
        temperature, choice_count, _ = api_format.get_sampling_params(request.body or {})
    except InvalidBodyError:
        return True
    return temperature != 0 or choice_count > 1


def find_secrets(fields: Headers) -> list[Substitution]:
    """Return substitutions for the credentials and account ids in headers or query parameters."""
    words = [
        (name.lower(), word)
        for name, value in fields
        if (is_credential_name(name) or _ACCOUNT_HEADER.search(name.lower()))
        and name.lower() not in _PAGE_PARAMETERS
        for word in split_secrets(value.decode("latin-1"))
    ]
    keys = [word for name, word in words if name in (*CREDENTIAL_HEADERS, CREDENTIAL_PARAMETER)]
    return build_secret_substitutions((word for _, word in words), keys)


def find_dates(request: RecordedRequest, dates: Iterable[date]) -> tuple[date, ...]:
    """Return those of `dates` that the body of `request` contains."""
    return tuple(
        day
        for day in sorted(dates)
        if _substitute_body(request, [build_date_substitution(day)]).body != request.body
    )


def _parse_header_values(headers: Headers, name: str) -> list[str]:
    """Anthropic's `oauth` beta only selects the type of key."""
    values = get_header(headers, name.encode()).replace(",", " ").split()
    return sorted(value for value in values if not value.startswith("oauth-"))


def _substitute_body(
    request: RecordedRequest, substitutions: Sequence[Substitution]
) -> RecordedRequest:
    if not request.body:
        return request
    body = substitute_document(request.body, substitutions)
    if body is request.body:
        return request
    # A mask such as `\d+` must not make two models equal.
    return replace(
        request, body=body | {"model": request.body["model"]} if "model" in body else body
    )


def _redact_credential_fields(node: Any) -> Any:
    if isinstance(node, list):
        return [_redact_credential_fields(item) for item in node]
    if not isinstance(node, dict):
        return node
    redacted = {}
    for name, value in node.items():
        if isinstance(value, str | dict) and _CREDENTIAL_FIELD.search(name):
            value = MASKED
        elif name not in ("properties", "$defs", "definitions"):
            value = _redact_credential_fields(value)
        redacted[name] = value
    return redacted


def _extract_tool_results(node: Json, tool_results: Json) -> Json:
    """Move each tool result into `tool_results`. The call ids remain, sorted within each list."""
    copy = dict(node)
    for name in ("messages", "input", "content"):
        items = node.get(name)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            continue
        results = {call_id: item for item in items if (call_id := _get_result_id(item))}
        call_ids = iter(sorted(filter(None, map(_get_result_id, items))))
        copy[name] = [
            {"tool_result": next(call_ids)}
            if _get_result_id(item)
            else (_extract_tool_results(item, tool_results) if "role" in item else item)
            for item in items
        ]
        for call_id, item in results.items():
            tool_results[call_id] = item.get("content", item.get("output"))
    return copy


def _get_result_id(item: Json) -> str:
    if item.get("type") == "tool_result":
        return str(item.get("tool_use_id", ""))
    return str(item.get("call_id") or "") if str(item.get("type")).endswith("_output") else ""
