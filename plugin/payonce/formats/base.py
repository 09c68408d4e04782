"""The base class of the API formats: request inspection and response parsing."""

import re
from collections.abc import Mapping
from types import NoneType
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from blake3 import blake3

from payonce.formats.block_filter import REMOVABLE_HINTS, BlockFilter
from payonce.formats.blocks import (
    BLOCK_HINTS,
    BLOCK_POINTERS,
    TOP_LEVEL_HINTS,
    collect_all_blocks,
    collect_special_blocks,
    has_remote_input,
    has_remote_source,
    list_passthrough_objects,
)
from payonce.formats.framing import StreamFraming, detect_framing
from payonce.formats.message_batches import (
    MIN_BATCH_SIZE,
    LazyList,
    analyze_tools,
    select_candidates,
)
from payonce.formats.models import is_search_model
from payonce.formats.parse_state import FinishReason, ResponseParseState
from payonce.formats.usage import TokenUsage, add_gateway_fields
from payonce.formats.values import (
    InvalidBodyError,
    Json,
    as_dict,
    as_dict_list,
    as_str,
    coerce_field,
    get_max_field,
    get_text_only_contents,
    has_too_many_values,
)

ServiceType = Literal["chat", "embedding", "rerank", "media", "batch"]
# The field name and the value of each prompt cache hint.
CacheHints = list[tuple[str, object]]

# Apart from `messages`, none of these carries input, a tool, a hint or a pointer in any format.
_BASIC_FIELDS = frozenset(
    {
        *("model", "messages", "temperature", "top_p", "n", "seed", "stop", "user", "stream"),
        *("stream_options", "max_tokens", "max_completion_tokens", "reasoning_effort"),
        *("frequency_penalty", "presence_penalty", "stop_sequences", "top_k", "metadata"),
    }
)
_BILLING_HEADER = "x-anthropic-billing-header:"
_BILLING_NONCE = re.compile(f"({_BILLING_HEADER}" r"(?:[^\n]{0,500}?;)?? ?cch=)[\w-]{1,64}(?=;)")
_MAX_NONCE_DEPTH = 5
_HINT_FILTER = BlockFilter((), REMOVABLE_HINTS)


class SamplingParams(NamedTuple):
    temperature: float | None
    choices: int
    output_limit: int | None


class RequestScan(msgspec.Struct):
    """The result of one traversal of a request body. It references parts of that body."""

    # The message texts, if the body has few messages, no other input and only `_BASIC_FIELDS`.
    texts: list[str] | None = None
    # The blocks that may contain a pointer, a cache hint, a URL or a tool.
    blocks: list[Json] = []
    # The names of the fields that only the provider that issued them can resolve.
    pointers: list[str] = []
    hints: CacheHints = []
    # The tools that the provider executes, including those declared inside the conversation.
    server_tools: list[Json] = []
    # A server tool or a request field enables live data or side effects.
    uses_live_data: bool = False
    # The provider downloads part of the input, which may change between requests.
    has_remote_url: bool = False


class ImmutableBody(Json):
    """A body that no code modifies, so that it is scanned once. A copy of it is a plain dict."""

    __slots__ = ("api_format", "scan")
    api_format: "ApiFormat"
    scan: RequestScan | None


class ApiFormat:
    name: ClassVar[str]
    provider_family: ClassVar[str]
    # The provider whose prices are looked up first, if only that provider serves the route.
    provider: ClassVar[str | None] = None
    service: ClassVar[ServiceType] = "chat"
    # Matches the end of the request path. It may capture `model` and `stream`.
    path: ClassVar[re.Pattern[str]]

    # The fields that contain the conversation. The first is the canonical one.
    prompt_fields: ClassVar[tuple[str, ...]]
    # The fields that precede the conversation in the context: tools and instructions.
    prefix_fields: ClassVar[tuple[str, ...]] = ()
    sampling_fields: ClassVar[tuple[str, ...]] = ()
    limit_fields: ClassVar[tuple[str, ...]] = ()
    choice_fields: ClassVar[tuple[str, ...]] = ()

    # Top-level pointers to provider-side state. A transcript can replace `history_fields`.
    history_fields: ClassVar[tuple[str, ...]] = ()
    state_fields: ClassVar[tuple[str, ...]] = ()
    # Top-level fields that enable live data or side effects.
    live_fields: ClassVar[tuple[str, ...]] = ()
    # Tool types that the client executes or that only read the request. Others are server tools.
    client_tools: ClassVar[tuple[str, ...]] = ("function", "custom")
    default_hint: ClassVar[str | None] = None

    finish_reasons: ClassVar[Mapping[str, FinishReason]] = {}
    # Streams have no terminal event.
    terminates_on_close: ClassVar[bool] = False
    # Streams report usage only if the request sets `stream_options.include_usage`.
    requires_include_usage: ClassVar[bool] = False

    # False for routes that are only metered. They are never cached, and they are refused when a
    # budget is exhausted but not when the price is missing.
    needs_price: ClassVar[bool] = True
    # A response can be continued, fetched and deleted by its id.
    stores_responses: ClassVar[bool] = False
    # Unrelated apps may use this path, so the format applies only if `matches_body` is true.
    has_ambiguous_path: ClassVar[bool] = False

    @property
    def block_fields(self) -> tuple[str, ...]:
        """The fields that contain messages, content blocks and tools."""
        return self.prefix_fields + self.prompt_fields

    @property
    def bills_output(self) -> bool:
        return self.service not in ("embedding", "rerank")

    def matches_body(self, body: Json) -> bool:
        return True

    def get_default_model(self, body: Json) -> str:
        """Return the model that the provider uses if `body` has no `model`, or "" if unknown."""
        return ""

    def parse_form_fields(self, raw: bytes, content_type: str) -> Json | None:
        """Return the short text fields of a multipart body, if the format accepts one."""
        return None

    def validate_request(self, body: Json) -> None:
        if not isinstance(body.get("model"), (str, NoneType)):
            raise InvalidBodyError("`model` must be a string")
        coerce_field(body, "stream", bool)
        for name in self.prompt_fields:
            if name in body and not isinstance(body[name], (list, str, dict, NoneType)):
                raise InvalidBodyError(f"`{name}` must be text or a list")

    def get_sampling_params(self, body: Json) -> SamplingParams:
        source = body
        if self.sampling_fields:
            source = as_dict(next(filter(None, map(body.get, self.sampling_fields)), None))
        return SamplingParams(
            coerce_field(source, "temperature", float),
            get_max_field(source, self.choice_fields) or 1,
            get_max_field(source, self.limit_fields),
        )

    def freeze_body(self, body: Json) -> Json:
        frozen = ImmutableBody(body)
        frozen.api_format, frozen.scan = self, None
        return frozen

    def scan_request(self, body: Json) -> RequestScan:
        if type(body) is not ImmutableBody or body.api_format is not self:
            return self._scan_body(body)
        body.scan = body.scan or self._scan_body(body)
        return body.scan

    def _scan_body(self, body: Json) -> RequestScan:
        messages = body.get("messages")
        is_short = type(messages) is list and len(messages) < MIN_BATCH_SIZE
        if is_short and _BASIC_FIELDS.issuperset(body) and "messages" in self.prompt_fields:
            texts = get_text_only_contents(messages)
            if texts is not None:
                return RequestScan(texts)

        parts = list_passthrough_objects(body)
        names = self.block_fields
        blocks = collect_special_blocks([part.get(name) for part in parts for name in names])
        scan = RequestScan(None, blocks, self._find_pointers(parts, blocks))
        for sources, hint_names in ((parts, TOP_LEVEL_HINTS), (blocks, BLOCK_HINTS)):
            scan.hints += [
                (name, source[name])
                for source in sources
                for name in hint_names.intersection(source)
                if source[name] is not None
            ]
        if self.service == "chat":
            scan.server_tools = self._find_server_tools(parts + blocks)
            scan.uses_live_data = bool(scan.server_tools) or any(map(self.has_live_field, parts))
            scan.has_remote_url = any(map(has_remote_source, blocks))
        else:
            scan.has_remote_url = has_remote_input([body.get(name) for name in self.prompt_fields])
        return scan

    def _find_pointers(self, parts: list[Json], blocks: list[Json]) -> list[str]:
        names = self.history_fields + self.state_fields
        pointers = {name for part in parts for name in names if part.get(name)}
        for block in blocks:
            pointers.update(filter(block.get, BLOCK_POINTERS.intersection(block)))
            if name := self.get_block_pointer(block):
                pointers.add(name)
        return sorted(pointers)

    def _find_server_tools(self, sources: list[Json]) -> list[Json]:
        tools: list[Json] = []
        for source in sources:
            declared = source.get("tools") or source.get("definition")
            if type(declared) is LazyList:
                declared = select_candidates(declared, self._is_server_tool_object)
            # An `mcp_list_tools` item lists a server's tools under `tools` but declares none.
            if declared and source.get("type") != "mcp_list_tools":
                tools += as_dict_list(declared if isinstance(declared, list) else [declared])
        return list(filter(self.is_server_tool, tools))

    def _is_server_tool_object(self, value: object) -> bool:
        return isinstance(value, dict) and self.is_server_tool(value)

    def is_live(self, scan: RequestScan, model: str) -> bool:
        """Whether the provider may read live data or cause side effects."""
        return scan.uses_live_data or (self.service == "chat" and is_search_model(model))

    def has_live_field(self, body: Json) -> bool:
        return any(body[name] not in (None, False, []) for name in body.keys() & self.live_fields)

    def is_server_tool(self, tool: Json) -> bool:
        return not (as_str(tool.get("type")) or "custom").startswith(self.client_tools)

    def get_block_pointer(self, block: Json) -> str | None:
        return None

    def get_all_blocks(self, body: Json) -> list[Json]:
        """Return every message, content block and tool, but no object of user data."""
        return collect_all_blocks(map(body.get, self.block_fields))

    def get_previous_response_id(self, body: Json) -> str | None:
        for name in ("previous_response_id", "previous_interaction_id"):
            if name in body and name in self.history_fields and as_str(body[name]):
                return as_str(body[name])
        return None

    def get_fallback_requests(self, body: Json) -> list[Json]:
        """Return the provider-side fallbacks: each has a `model` and the fields it overrides."""
        return [
            {"model": name}
            for part in list_passthrough_objects(body)
            if isinstance(part.get("models"), list)
            for name in part["models"]
            if isinstance(name, str)
        ]

    def get_batched_requests(self, body: Json) -> list[tuple["ApiFormat", Json]]:
        """Return the inline requests of a batch, each with its format."""
        return []

    def has_media_output(self, body: Json) -> bool:
        return False

    def get_json_schema(self, body: Json) -> Json | None:
        """The schema of the requested output: `{}` for any JSON, None if no JSON is requested."""
        return None

    def get_prompt_prefix(self, body: Json) -> list[Any]:
        """Return the part of the prompt that is expected to be constant across requests."""
        return [body[name] for name in self.prefix_fields if body.get(name)]

    def encode_prompt_prefix(self, body: Json) -> bytes:
        """Encode the prefix without its nonce and hints, which do not change what is cached."""
        prefix = self.get_prompt_prefix(self.remove_nonce(body))
        return b"[%b]" % b",".join(map(_encode_without_hints, prefix)) if prefix else b""

    def hash_prompt_prefix(self, body: Json) -> bytes:
        """Return the digest of the result of `encode_prompt_prefix`, or `b""` if that is empty."""
        prefix = self.get_prompt_prefix(self.remove_nonce(body))
        if not prefix:
            return b""
        if prefix[0] is body.get("tools") and isinstance(prefix[0], list):
            hasher = analyze_tools(prefix[0], _start_prefix_hash).copy()
        else:
            hasher = _start_prefix_hash(prefix[0])
        for part in prefix[1:]:
            hasher.update(b"," + _encode_without_hints(part))
        return hasher.update(b"]").digest()

    def remove_hints(self, body: Json) -> Json:
        return BlockFilter(self.block_fields, REMOVABLE_HINTS).filter_body(body)

    def remove_nonce(self, body: Json) -> Json:
        """Remove the billing nonce that agent clients put at the start of the system prompt.

        Returns `body` itself if it has no nonce. Otherwise the copy is for hashing, not sending.
        """
        for name in self.prefix_fields:
            if name not in ("tools", "functions", "toolConfig") and body.get(name):
                return _remove_field_nonce(body, name)
        for name in self.prompt_fields:
            messages = body.get(name)
            first = messages[0] if isinstance(messages, (list, tuple)) and messages else None
            if isinstance(first, dict) and first.get("role") in ("system", "developer"):
                content = first.get("content")
                if type(content) is str and not content.startswith(_BILLING_HEADER):
                    return body
                return _remove_field_nonce(body, name)
        return body

    def add_cache_breakpoint(
        self, field: str, part: Json, marker: Json, model: str
    ) -> list[Json] | None:
        """Return the parts that replace `part`, an item of `field`, to end a cached prefix there.

        Returns None if the provider accepts no breakpoint at `part`.
        """
        return None

    def get_worst_case_usages(self, body: Json) -> list[TokenUsage]:
        """Return the maximum usage of a media request, once for each pricing method."""
        return []

    def get_fixed_usage(self, body: Json) -> TokenUsage | None:
        """Return the billed usage if the request alone determines it."""
        return None

    def select_framing(self, first_bytes: bytes) -> StreamFraming | None:
        """Return the framing that `first_bytes` indicates, or None for one JSON document."""
        return None if first_bytes.startswith(b"{") else detect_framing(first_bytes[:1])

    def decode_response(self, document: bytes) -> object:
        """A result other than a dict marks `document` as malformed."""
        return None if has_too_many_values(document) else msgspec.json.decode(document)

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        """Update `state` from a complete response."""
        raise NotImplementedError

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        """Update `state` from one stream event."""
        self.read_response(event, state)

    def read_text_event(self, data: bytes, state: ResponseParseState) -> bool:
        """Fast path of `read_event`. Return False, leaving `state` unchanged, for other events."""
        return False

    def read_done(self, state: ResponseParseState) -> None:
        """Handle a `[DONE]` marker, which some servers add to formats that define none."""

    def get_output_texts(self, event: Json) -> list[tuple[int, str]]:
        """The (choice index, text) pairs in a response or a stream event, without reasoning."""
        return []

    def parse_usage(self, raw: Json) -> TokenUsage:
        raise NotImplementedError

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        """Add the billed work that the response reports outside its usage object."""
        return usage

    def get_total_usage(self, state: ResponseParseState) -> TokenUsage:
        raw = state.raw_usage or {}
        usage = add_gateway_fields(self.parse_usage(raw), raw, state.service_tier)
        return self.add_billing_details(usage, state)

    def build_error_body(self, status: int, code: str, message: str, details: Json) -> Json:
        return {"error": {"message": message, "type": code, "param": None, "code": code, **details}}

    def map_finish_reason(self, reason: object) -> FinishReason:
        return self.finish_reasons.get(as_str(reason), "incomplete")


def parse_output_format(output_format: object) -> Json | None:
    """Return the JSON schema in an OpenAI-style or Anthropic-style output format object."""
    if not isinstance(output_format, dict):
        return None
    # LiteLLM's SDK accepts a pydantic model, which arrives here as its bare schema.
    if output_format.get("type") == "object":
        return output_format
    if output_format.get("type") not in ("json_object", "json_schema"):
        return None
    wrapper = as_dict(output_format.get("json_schema"))
    return as_dict(output_format.get("schema") or wrapper.get("schema"))


def has_media_modality(modalities: object) -> bool:
    if not modalities:
        return False
    names = modalities if isinstance(modalities, list) else [modalities]
    return any(as_str(name).lower() != "text" for name in names)


def _start_prefix_hash(first_part: Any) -> blake3:
    return blake3(b"[" + _encode_without_hints(first_part))


def _encode_without_hints(part: Any) -> bytes:
    if type(part) is LazyList:
        part = part.copy()
    encoded = msgspec.json.encode(part)
    return msgspec.json.encode(_HINT_FILTER.filter_node(part)) if b"cache" in encoded else encoded


def _remove_field_nonce(body: Json, name: str) -> Json:
    """Descend to the text of the field's first block. Return `body` itself if that has no nonce."""
    path: list[tuple[Any, str | int]] = [(body, name)]
    node = body[name]
    while not isinstance(node, str) and node and len(path) <= _MAX_NONCE_DEPTH:
        key: str | int = 0
        if isinstance(node, dict):
            key = "content" if "content" in node else "parts" if "parts" in node else "text"
        elif not isinstance(node, list):
            break
        path.append((node, key))
        node = node.get(key) if key else node[0]
    if not (isinstance(node, str) and (match := _BILLING_NONCE.match(node))):
        return body
    replacement: Any = match[1] + node[match.end() :]
    for parent, key in reversed(path):
        child, replacement = replacement, parent.copy()
        replacement[key] = child
    result: Json = replacement
    return result
