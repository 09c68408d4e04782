"""The parse step: the analysis of a request body, which adapters cache by the body's digest."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from blake3 import blake3

from payonce.cache.controls import (
    NO_CONTROLS,
    CacheControls,
    has_salt_field,
    parse_body_controls,
    remove_salt,
)
from payonce.cache.eligibility import CacheabilityInfo, assess_cacheability
from payonce.cache.embeddings.inputs import EmbeddingBatch, parse_embedding_batch
from payonce.cache.key import MAX_DEPTH, BodyParts, split_body_parts
from payonce.config.settings import Settings
from payonce.formats import ApiEndpoint
from payonce.formats.base import ApiFormat
from payonce.formats.clients import parse_metadata_user
from payonce.formats.message_batches import LazyList, analyze_tools, decode_lazily
from payonce.formats.values import (
    MAX_VALUES,
    InvalidBodyError,
    Json,
    coerce_field,
    decode_request_json,
    has_too_many_values,
)

MAX_MODEL_NAME = 200

# A body above either limit takes several milliseconds to analyze.
_LARGE_BYTES = 1 << 20
_LARGE_OBJECT_COUNT = 2000
# Lower, because each input is hashed separately.
_LARGE_EMBEDDING_BYTES = 1 << 18
# A prime, so that the sample is rarely aligned with objects of equal size.
_SAMPLE_INTERVAL = 61
# Source code in a string has braces too, but there a quotation mark is escaped.
_OBJECT_START = re.compile(rb'{\s*["}]')
_BRACE = re.compile(b"{")

# A smaller body has too little to skip.
_MIN_LAZY_BYTES = 8192

# About 1,000 tokens. Providers cache no shorter prompt.
_MIN_PROMPT_CACHE_BYTES = 3000
_MESSAGES_FORMATS = ("anthropic_messages", "bedrock_invoke", "vertex_raw_predict")


class ParsedRequestBody(msgspec.Struct, frozen=True, gc=False):
    api_format: ApiFormat
    model: str
    cacheability: CacheabilityInfo
    digest: bytes = b""
    controls: CacheControls = NO_CONTROLS
    # Why the body is invalid.
    parse_error: str | None = None
    user: str = ""
    # The body has a cache salt field, which must not reach the provider even if it is blank.
    has_salt_field: bool = False
    # By `is_large_body` or `EmbeddingBatch.is_large`. Such a body is processed in a thread.
    is_large: bool = False
    # The inputs of an embeddings request that can be cached one by one.
    batch: EmbeddingBatch | None = None
    # The inputs of `digest`.
    parts: BodyParts = BodyParts()
    # The fraction of the prompt that is tools and instructions, if a provider can cache those.
    prefix_share: float | None = None
    # The encoded schema that a response must satisfy to be stored, if the request asks for JSON.
    json_schema: bytes | None = None
    # The body decompresses to more than `PAYONCE_MAX_REQUEST_BYTES`.
    is_decompression_bomb: bool = False


def is_large_body(raw: bytes, service: str = "chat") -> bool:
    """The number of objects is estimated from a sample of the bytes."""
    if len(raw) > (_LARGE_EMBEDDING_BYTES if service == "embedding" else _LARGE_BYTES):
        return True
    sample, max_count = raw[::_SAMPLE_INTERVAL], _LARGE_OBJECT_COUNT // _SAMPLE_INTERVAL
    if sample.count(b"{") <= max_count:
        return False
    offsets = (brace.start() * _SAMPLE_INTERVAL for brace in _BRACE.finditer(sample))
    return sum(1 for offset in offsets if _OBJECT_START.match(raw, offset)) > max_count


def analyze_body(
    endpoint: ApiEndpoint, body: Json, settings: Settings, is_large: bool = False
) -> ParsedRequestBody:
    api_format = endpoint.api_format
    has_salt = has_salt_field(body)
    unsalted = remove_salt(body) if has_salt else body
    try:
        api_format.validate_request(body)
        model = endpoint.model or body.get("model") or ""
        batch = None
        if api_format.service == "embedding":
            batch = parse_embedding_batch(api_format, unsalted, model)
        inputs_digest = b""
        if batch is not None:
            inputs_digest = blake3(batch.input_digests).digest()
        parts = split_body_parts(
            api_format, unsalted, trim_text=settings.cache_trim_text, prompt_digest=inputs_digest
        )
        prefix_share = _compute_prefix_share(api_format, unsalted, parts.size)
        cacheability = assess_cacheability(
            api_format,
            unsalted,
            model,
            endpoint.streamed or coerce_field(body, "stream", bool) is True,
            omitted_is_zero=settings.cache_omitted_temperature_is_zero,
        )
        json_schema = api_format.get_json_schema(body)
    except (InvalidBodyError, RecursionError, UnicodeError) as error:
        return msgspec.structs.replace(
            build_unreadable_body(endpoint, str(error)), has_salt_field=has_salt
        )
    return ParsedRequestBody(
        api_format,
        model[:MAX_MODEL_NAME],
        cacheability,
        parts.compute_digest(),
        parse_body_controls(body),
        user=_get_end_user(api_format, body),
        has_salt_field=has_salt,
        is_large=is_large or (batch is not None and batch.is_large),
        batch=batch,
        parts=parts,
        prefix_share=prefix_share,
        json_schema=None if json_schema is None else msgspec.json.encode(json_schema),
    )


def build_unreadable_body(
    endpoint: ApiEndpoint, message: str, reason: str = "unreadable_body"
) -> ParsedRequestBody:
    model = (endpoint.model or "")[:MAX_MODEL_NAME]
    return ParsedRequestBody(
        endpoint.api_format, model, CacheabilityInfo(bypass_reason=reason), parse_error=message
    )


def parse_body(
    endpoint: ApiEndpoint, raw: bytes, settings: Settings, is_large: bool = False
) -> tuple[ParsedRequestBody, Json | None]:
    """Return the analysis of `raw`, and its fields if it is a JSON object, even an invalid one."""
    if has_too_many_values(raw):
        message = f"the body has more than {MAX_VALUES} commas, colons and opening brackets"
        return build_unreadable_body(endpoint, message, "too_large"), None
    try:
        body, is_standard_json = _decode_body(endpoint.api_format, raw)
    except RecursionError:
        return build_unreadable_body(
            endpoint, f"the JSON is nested more than {MAX_DEPTH} levels deep"
        ), None
    except ValueError as error:
        return build_unreadable_body(endpoint, f"the body is not valid JSON ({error})"), None
    if not isinstance(body, dict):
        return build_unreadable_body(endpoint, "the body is not a JSON object"), None
    body = endpoint.api_format.freeze_body(body)
    parsed_body = analyze_body(endpoint, body, settings, is_large)
    if not is_standard_json:
        cacheability = parsed_body.cacheability._replace(bypass_reason="unreadable_body")
        parsed_body = msgspec.structs.replace(parsed_body, cacheability=cacheability)
    return parsed_body, body


def _decode_body(api_format: ApiFormat, raw: bytes) -> tuple[Any, bool]:
    """Like `decode_request_json`, but without decoding what an earlier turn has sent."""
    if len(raw) >= _MIN_LAZY_BYTES and api_format.service == "chat":
        with suppress(ValueError, RecursionError):
            has_tools = "tools" in api_format.prefix_fields
            return decode_lazily(raw, api_format.prompt_fields, has_tools), True
    return decode_request_json(raw)


def _get_end_user(api_format: ApiFormat, body: Json) -> str:
    name = body.get("user") or body.get("safety_identifier")
    if not name and "metadata" in body and api_format.name in _MESSAGES_FORMATS:
        name = parse_metadata_user(body["metadata"])
    return str(name)[:MAX_MODEL_NAME] if isinstance(name, (str, int)) else ""


def _compute_prefix_share(api_format: ApiFormat, body: Json, size: int) -> float | None:
    if size < _MIN_PROMPT_CACHE_BYTES or api_format.default_hint is None:
        return None
    try:
        # The array's header is one byte.
        prefix_size = 1 + sum(map(_measure_packed_size, api_format.get_prompt_prefix(body)))
    except (TypeError, OverflowError):
        return None
    return round(min(prefix_size / size, 1), 3)


def _measure_packed_size(part: Any) -> int:
    if type(part) is LazyList:
        return analyze_tools(part, _measure_packed_size)
    return len(msgspec.msgpack.encode(part))
