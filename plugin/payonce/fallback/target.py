"""The target of an attempt, and the conversion of a body for another provider or account."""

import re
from collections.abc import Callable, Mapping, Set
from typing import Any

from msgspec import Struct

from payonce.formats.base import ApiFormat
from payonce.formats.block_filter import (
    INJECTED_HINTS,
    PROVIDER_SPECIFIC_FIELDS,
    REASONING_BLOCKS,
    SIGNATURE_SEPARATOR,
    BlockFilter,
)
from payonce.formats.blocks import PASSTHROUGH_FIELDS, list_passthrough_objects
from payonce.formats.models import is_claude, is_gemini
from payonce.formats.values import Json
from payonce.pricing.price import PriceSource
from payonce.pricing.prices import PriceResolver

# Returns the full conversation that a request's pointers refer to, including the request's input.
Transcript = Callable[[Json], list[Any] | None]

_OPAQUE_BEDROCK_MODEL = re.compile(r":(application-inference-profile|provisioned-model)/")
# Claude accepts these in any account, region or cloud, and ignores thinking it cannot decrypt.
_CLAUDE_PORTABLE_FIELDS = frozenset(
    {
        *(REASONING_BLOCKS, "signature", "thinking_blocks", "encrypted_content", "encrypted_index"),
        *("cache_control", "cachePoint", INJECTED_HINTS),
    }
)
# Gemini rejects a tool turn without these, and accepts those of other Gemini models.
_GEMINI_PORTABLE_FIELDS = frozenset(
    {
        *(REASONING_BLOCKS, SIGNATURE_SEPARATOR, "signature", "thinking_blocks"),
        *("thoughtSignature", "thought_signature", "thought_signatures"),
    }
)


class UpstreamTarget(Struct, frozen=True):
    model: str
    provider: str | None = None
    # Distinguishes accounts of one provider. It is only compared, never stored or logged.
    account: object = None
    prices: Mapping[str, object] | None = None
    # `model` is not the requested model.
    is_fallback: bool = False
    # Set if the region affects the price.
    region: str | None = None
    # The host's price table, if it has one.
    table: PriceSource | None = None


def get_portable_fields(
    target: UpstreamTarget, origin: UpstreamTarget, prices: PriceResolver
) -> Set[str]:
    """Return the hints and encrypted fields created for `origin` that `target` accepts."""
    models = [
        prices.bind_table(each.table).resolve_price(each.model, each.provider).model
        for each in (target, origin)
    ]
    is_same_provider = target.provider == origin.provider
    # An ARN hides the model, so the operator's choice of it as a fallback is trusted.
    if all(is_claude(model) or _OPAQUE_BEDROCK_MODEL.search(model) for model in models):
        if is_same_provider:
            return _CLAUDE_PORTABLE_FIELDS | {"reasoning_details"}
        return _CLAUDE_PORTABLE_FIELDS
    if is_same_provider and all(map(is_gemini, models)):
        return _GEMINI_PORTABLE_FIELDS
    return frozenset()


def adapt_body_for_target(
    api_format: ApiFormat,
    body: Json,
    portable_fields: Set[str] = frozenset(),
    transcript: Transcript | None = None,
) -> Json:
    """Return a copy of `body` without provider-specific fields, except `portable_fields`.

    Pointers that `transcript` does not replace remain, and the caller refuses the attempt.
    """
    has_history = any(
        part.get(name)
        for part in list_passthrough_objects(body)
        for name in api_format.history_fields
    )
    conversation = transcript(body) if transcript and has_history else None
    if conversation is not None:
        body = {**_remove_history(api_format, body), api_format.prompt_fields[0]: conversation}
    removed_fields = PROVIDER_SPECIFIC_FIELDS - portable_fields
    return BlockFilter(api_format.block_fields, removed_fields).filter_body(body)


def _remove_history(api_format: ApiFormat, body: Json) -> Json:
    copy = {name: value for name, value in body.items() if name not in api_format.history_fields}
    for name in PASSTHROUGH_FIELDS:
        if isinstance(copy.get(name), dict):
            copy[name] = _remove_history(api_format, copy[name])
    return copy
