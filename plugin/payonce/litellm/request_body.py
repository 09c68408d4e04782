"""Converts between a LiteLLM call's arguments and the JSON body that is hashed and priced."""

import inspect
import math
from typing import Any

import msgspec
from litellm.types.utils import all_litellm_params
from pydantic import BaseModel

from payonce.formats.base import ApiFormat
from payonce.formats.values import Json, as_dict, coerce_count, replace_surrogates
from payonce.litellm.arguments import ACCOUNT_PARAMS, Kwargs

# LiteLLM parameters that affect the response. Its others route, authenticate or log.
_OUTPUT_AFFECTING_PARAMS = frozenset(
    {
        *("cache", "litellm_system_prompt", "mock_response", "guardrails", "tags", "roles"),
        *("prompt_id", "prompt_variables", "prompt_version", "prompt_label", "prompt_environment"),
        *("merge_reasoning_content_in_choices", "allowed_openai_params", "custom_prompt_dict"),
        *("final_prompt_value", "bos_token", "eos_token", "hf_model_name", "complete_response"),
        *("ensure_alternating_roles", "user_continue_message", "assistant_continue_message"),
        *("initial_prompt_value", "thought_signature_in_tool_call_id"),
        *("supports_system_message", "use_chat_completions_api", "enable_prompt_caching"),
    }
)
_INTERNAL_PARAMS = {
    *all_litellm_params,
    *ACCOUNT_PARAMS,
    *("timeout", "extra_headers", "extra_body", "aresponses", "arerank"),
} - _OUTPUT_AFFECTING_PARAMS
_INTERNAL_PREFIXES = ("_", "litellm_", "aws_", "vertex_", "azure_")
_FILE_PARAMS = ("file", "image", "mask", "input_reference", "document", "websocket")
# The names of the output limit in the formats between which LiteLLM translates.
OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# LiteLLM forwards these provider fields, which override `n`.
_PROVIDER_CHOICE_FIELDS = ("candidate_count", "candidateCount", "num_generations")
# Above this many values, a body takes several milliseconds to copy and analyze.
_LARGE_VALUE_COUNT = 6000


def select_body_fields(call_type: str, kwargs: Kwargs) -> Kwargs:
    """Return the body fields of an uncacheable call, without its files."""
    if call_type == "llm_passthrough_route":
        return as_dict(kwargs.get("json") or kwargs.get("data"))
    fields = {name: value for name, value in kwargs.items() if name not in _FILE_PARAMS}
    if call_type.startswith("generate_content"):
        fields["generationConfig"] = fields.pop("config", None) or fields.get("generationConfig")
    return fields


def remove_internal_params(kwargs: Kwargs) -> Json:
    """Return the arguments that form the request body."""
    fields = {
        name: value
        for name, value in kwargs.items()
        if value is not None
        and name not in _INTERNAL_PARAMS
        and (name in _OUTPUT_AFFECTING_PARAMS or not name.startswith(_INTERNAL_PREFIXES))
        and not (callable(value) and inspect.isroutine(value))
    }
    # LiteLLM merges `extra_body` last, so it takes precedence here too.
    return fields | as_dict(kwargs.get("extra_body"))


def apply_body_changes(kwargs: Kwargs, before: Json, after: Json) -> Kwargs:
    """Return the arguments that send `after`. Unchanged fields keep the caller's objects."""
    if after is before:
        return kwargs
    kwargs = dict(kwargs)
    extra = dict(as_dict(kwargs.get("extra_body")))
    for name in before.keys() - after.keys():
        kwargs.pop(name, None)
        extra.pop(name, None)
    for name, value in after.items():
        if before.get(name) == value:
            continue
        if name in extra:
            extra[name] = value
        else:
            kwargs[name] = value
    if kwargs.get("extra_body"):
        kwargs["extra_body"] = extra or None
    return kwargs


def copy_size_fields(kwargs: Kwargs, api_format: ApiFormat) -> Kwargs:
    """Copy prompt and limit fields out of `extra_body`, which some providers ignore."""
    extra = as_dict(kwargs.get("extra_body"))
    if not extra:
        return kwargs
    sizes = (*api_format.prompt_fields, *api_format.prefix_fields, *api_format.choice_fields)
    names = (*api_format.limit_fields, *(name for name in sizes if name in kwargs))
    return kwargs | {name: extra[name] for name in names if name in extra}


def copy_as_json(fields: Json) -> tuple[Json | None, str | None]:
    """Return a copy (None if impossible) and the error message for the first non-JSON value.

    A body with an error is unusable as a cache key, but can still be priced.
    """
    return _JsonCopier(math.inf).copy_fields(fields)


def copy_if_small(fields: Json) -> tuple[Json | None, str | None] | None:
    """Like `copy_as_json`, but return None if `fields` must be processed in a thread."""
    try:
        return _JsonCopier(_LARGE_VALUE_COUNT).copy_fields(fields)
    except _ValueLimitError:
        return None


class _ValueLimitError(Exception):
    """A body has more values than the `max_value_count` of its `_JsonCopier`."""


class _JsonCopier:
    """Strings are immutable, so they are shared: encoding a long prompt would dominate the cost."""

    def __init__(self, max_value_count: float) -> None:
        self._remaining_count = max_value_count
        self._error: str | None = None

    def copy_fields(self, fields: Json) -> tuple[Json | None, str | None]:
        try:
            return self._copy_value(fields), self._error
        except (TypeError, ValueError, RecursionError) as error:
            return None, str(error)

    def _copy_value(self, value: Any) -> Any:
        value_type = type(value)
        if value_type is str:
            return value if value.isascii() else self._check_text(value)
        if value is None or value_type is int or value_type is bool:
            return value
        if value_type is not dict and value_type is not list:
            return self._convert_to_json(value)
        self._remaining_count -= len(value)
        if self._remaining_count < 0:
            raise _ValueLimitError
        # Iterate over the copy, since a guardrail may resize `value` while this runs in a thread.
        copy = value.copy()
        if value_type is list:
            has_only_token_ids = copy and type(copy[0]) is int and set(map(type, copy)) == {int}
            return copy if has_only_token_ids else [self._copy_value(item) for item in copy]
        for name, item in copy.items():
            if type(name) is not str:
                return self._convert_to_json(copy)
            if not name.isascii():
                # Raises `UnicodeEncodeError` if `name` has an unpaired surrogate.
                name.encode()
            if type(item) is not str or not item.isascii():
                copy[name] = self._copy_value(item)
        return copy

    def _convert_to_json(self, value: object) -> Any:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=self._encode_object))

    def _encode_object(self, value: object) -> object:
        try:
            return to_json_value(value)
        except TypeError as error:
            self._error = self._error or str(error)
            return str(value)

    def _check_text(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            self._error = self._error or "a string has an unpaired surrogate"
            return replace_surrogates(text)
        return text


def to_json_value(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_unset=True, warnings=False)
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if type(value).__name__ in ("NotGiven", "Omit"):
        return None
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")


def build_priced_body(body: Json, api_format: ApiFormat) -> Json:
    """Return `body` with the output limit and the choice count that the provider will receive."""
    choices = [coerce_count(body[name]) or 1 for name in _PROVIDER_CHOICE_FIELDS if name in body]
    if choices and "n" in api_format.choice_fields:
        body = {**body, "n": max(coerce_count(body.get("n")) or 1, *choices)}
    dropped = _find_dropped_limits(body, api_format)
    if dropped:
        body = {name: value for name, value in body.items() if name not in dropped}
    return body


def _find_dropped_limits(body: Json, api_format: ApiFormat) -> list[str]:
    drop_params = body.get("additional_drop_params")
    if not isinstance(drop_params, list):
        return []
    dropped = [name for name in OUTPUT_LIMIT_FIELDS if name in drop_params]
    if any(name not in api_format.limit_fields for name in dropped):
        # LiteLLM renames the limit when it translates the call, and then drops it by that name.
        return list(api_format.limit_fields)
    return dropped
