"""Lowers the output limit of a request body, and a thinking budget that it no longer exceeds."""

from payonce.formats.base import ApiFormat
from payonce.formats.blocks import PASSTHROUGH_FIELDS
from payonce.formats.values import Json, as_dict, coerce_count

LIMIT_FIELDS = frozenset(
    {
        *("max_tokens", "maxTokens", "max_output_tokens", "maxOutputTokens", "max_new_tokens"),
        *("max_tokens_to_sample", "max_gen_len", "maxTokenCount", "num_predict"),
    }
)
# The top-level objects that may contain one of `LIMIT_FIELDS`.
CONFIG_FIELDS = frozenset(
    {
        *("generationConfig", "generation_config", "inferenceConfig", "textGenerationConfig"),
        *("options", "parameters", *PASSTHROUGH_FIELDS),
    }
)
# In other formats, a body with no limit may have a default below the model's maximum.
_FORMATS_WITH_OPTIONAL_LIMIT = ("openai_chat", "openai_responses", "gemini_generate")
_THINKING_OBJECTS = (
    "thinking",
    "reasoning",
    "reasoning_config",
    "thinkingConfig",
    "thinking_config",
)
_THINKING_BUDGET_FIELDS = ("budget_tokens", "max_tokens", "thinkingBudget", "thinking_budget")


def lower_output_limit(api_format: ApiFormat, body: Json, limit: int) -> Json:
    """Return a copy of `body` whose choices each have at most `limit` tokens, where possible."""
    has_limit = api_format.get_sampling_params(body).output_limit
    if not has_limit and api_format.name in _FORMATS_WITH_OPTIONAL_LIMIT:
        added: Json = {api_format.limit_fields[0]: limit}
        if names := api_format.sampling_fields:
            name = next(filter(body.get, names), names[0])
            added = {name: as_dict(body.get(name)) | added}
        body = body | added
    limit_fields = LIMIT_FIELDS.union(api_format.limit_fields)
    body = _lower_fields(body, limit_fields, limit)
    for name in CONFIG_FIELDS:
        if config := as_dict(body.get(name)):
            body[name] = _lower_fields(config, limit_fields, limit)
    return body


def _lower_fields(fields: Json, limit_fields: frozenset[str], limit: int) -> Json:
    fields = dict(fields)
    for name in limit_fields:
        if (coerce_count(fields.get(name)) or 0) > limit:
            fields[name] = limit
    for name in _THINKING_OBJECTS:
        for budget_field in _THINKING_BUDGET_FIELDS:
            if (coerce_count(as_dict(fields.get(name)).get(budget_field)) or 0) >= limit:
                fields[name] = fields[name] | {budget_field: limit // 2}
    return fields
