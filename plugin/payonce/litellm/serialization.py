"""Serializes LiteLLM's result objects for the cache, and deserializes them."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import litellm
import msgspec
from litellm.types import caching as cache_types
from litellm.types.llms import openai as response_types
from litellm.types.responses.main import GenericResponseOutputItem
from litellm.types.utils import ModelResponse, ModelResponseStream, TextCompletionResponse
from pydantic import BaseModel

from payonce.formats.base import ApiFormat
from payonce.formats.framing import ServerSentEvents, StreamEvent
from payonce.formats.values import Json
from payonce.litellm.request_body import to_json_value

DONE_EVENT = b"data: [DONE]\n\n"

# The key of a Messages stream in LiteLLM's cache, in releases that can replay one.
_EVENTS_KEY = getattr(cache_types, "CACHED_STREAM_EVENTS_KEY", "events")
# Marks a Responses result that LiteLLM translated from chat, which has its own item classes.
_TRANSLATED_KEY = "payonce_translated"
_RESULT_CLASSES: dict[str, Any] = {
    "openai_chat": ModelResponse,
    "openai_responses": response_types.ResponsesAPIResponse,
}
_encode = msgspec.json.Encoder(enc_hook=to_json_value).encode


def serialize_result(result: object) -> bytes:
    """Return invalid JSON, which is never stored, if `result` cannot be serialized."""
    try:
        return _encode_result(result)
    except (TypeError, ValueError):
        # For example, a string has an unpaired surrogate.
        return b"{"


def _encode_result(result: object) -> bytes:
    if isinstance(result, BaseModel):
        body = result.model_dump_json(exclude_unset=True, warnings=False).encode()
        output = vars(result).get("output")
        if isinstance(output, list) and GenericResponseOutputItem in map(type, output):
            return b'%s,"%s":true}' % (body[:-1], _TRANSLATED_KEY.encode())
        return body
    if isinstance(result, dict):
        return _encode({name: value for name, value in result.items() if not name.startswith("_")})
    return b""


def add_cost(result: object, kwargs: Json) -> None:
    """Newer releases add their cost to a Responses result. Add it first, so that a hit matches."""
    with suppress(Exception):
        logging_obj = kwargs["litellm_logging_obj"]
        utils: Any = litellm.utils
        utils.update_response_metadata(
            result, logging_obj, kwargs.get("model"), kwargs, logging_obj.start_time, datetime.now()
        )


def serialize_chunk(chunk: object) -> bytes:
    """Messages streams yield raw bytes. Other streams yield objects."""
    if isinstance(chunk, bytes):
        return chunk
    if isinstance(chunk, str):
        return chunk.encode()
    return b"event: %s\ndata: %s\n\n" % (type(chunk).__name__.encode(), serialize_result(chunk))


def deserialize_result(
    api_format: ApiFormat, body: bytes, streamed: bool
) -> tuple[object, Iterator[object] | None]:
    """Return the result in LiteLLM's cache format and, for a stream, the original chunks.

    The chunks that LiteLLM would generate from the result differ from them and omit fields.
    """
    if not streamed:
        payload = msgspec.json.decode(body)
        # Given a dict, LiteLLM would convert it once more and change provider-specific fields.
        model_class = _RESULT_CLASSES.get(api_format.name)
        if model_class is None:
            return payload, None
        fields = payload
        if payload.pop(_TRANSLATED_KEY, False):
            fields = {**payload, "output": list(map(_build_translated_item, payload["output"]))}
        return _restore_fields(model_class(**fields), payload), None
    framing = ServerSentEvents()
    events = framing.feed(body) + framing.finish()
    if api_format.name == "anthropic_messages":
        return {_EVENTS_KEY: [event.raw.decode() for event in events]}, None
    events = [event for event in events if event.data.startswith(b"{")]
    parsed = [msgspec.json.decode(event.data) for event in events]
    if api_format.name == "openai_responses":
        # LiteLLM treats a response whose id starts with `chatcmpl` as a chat completion.
        payload = parsed[-1]["response"]
        payload = {**payload, "id": payload["id"].removeprefix("chatcmpl")}
        return payload, map(_build_responses_event, events, parsed)
    chunks: list[Any]
    if api_format.name == "openai_completions":
        chunks = [_restore_fields(TextCompletionResponse(**event), event) for event in parsed]
        text = "".join(c.get("text") or "" for event in parsed for c in event.get("choices", ()))
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return {"choices": [choice], "usage": parsed[-1].get("usage")}, iter(chunks)
    chunks = [_restore_fields(ModelResponseStream(**event), event) for event in parsed]
    assembled: Any = litellm.stream_chunk_builder(chunks)
    return assembled.model_dump(), iter(chunks)


def _build_translated_item(item: Json) -> object:
    if item.get("type") in ("message", "reasoning"):
        return GenericResponseOutputItem(**item)
    return item


def is_final_chunk(chunk: object) -> bool:
    """Whether consumers stop reading at this chunk."""
    return getattr(chunk, "type", None) == "response.completed"


def _restore_fields(instance: Any, fields: Any) -> Any:
    """Undo the additions, omissions and reordering of fields by LiteLLM's constructors."""
    if fields is None:
        return None
    if isinstance(instance, list) and isinstance(fields, list):
        for pair in zip(instance, fields, strict=False):
            _restore_fields(*pair)
    elif isinstance(instance, BaseModel) and isinstance(fields, dict):
        declared, extra = type(instance).model_fields, instance.model_extra
        values = {**vars(instance), **(extra or {})}
        stored = {
            name: _restore_fields(values.get(name, value), value) for name, value in fields.items()
        }
        unset = {
            name: None if declared[name].default is None else value
            for name, value in vars(instance).items()
            if name in declared and name not in stored
        }
        instance.__dict__ = {name: stored[name] for name in stored if name in declared} | unset
        instance.__pydantic_fields_set__ = set(stored)
        if extra is not None:
            instance.__pydantic_extra__ = {
                name: stored[name] for name in stored if name not in declared
            }
    return instance


def _build_responses_event(event: StreamEvent, fields: Json) -> object:
    name = event.raw.split(maxsplit=2)[1].decode()
    model_class: Any = getattr(response_types, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, BaseModel)):
        model_class = response_types.GenericEvent
    try:
        return model_class(**fields)
    except ValueError:
        return model_class.model_construct(**fields)
