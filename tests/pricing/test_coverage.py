"""Nothing that LiteLLM's table or a provider's SDK can report is overlooked."""

import re
import typing

import pydantic
import pytest

from payonce.formats import API_FORMATS
from payonce.formats.parse_state import ResponseParseState
from payonce.pricing.entries import is_price_key
from payonce.pricing.rates import is_rate_key
from tests.pricing.tables import load_litellm_table

ABOUT_MONEY = re.compile("cost|pric|multipl|uplift|fee|bill|credit|discount|surcharge|free_|_rate")
NOT_READ = {
    "the same charge in another unit or spelling": (
        r"(input|output)_dbu_cost_per_token.*|input_cost_per_token_batch_requests"
        r"|(input|output)_cost_per_character(_above_128k_tokens)?"
    ),
    "no charge, and an allowance that only the account's bill can apply": "search_free_requests",
    "by time, which no response reveals": "cost_per_second",
    "a response with that work and no other price stays pending": (
        r"(input|output)_cost_per_(pixel|image_.*|billable_unit|video|video_clip|second_.*)"
        r"|input_cost_per_(audio|video)_per_second_.*"
    ),
    "a discount that no response confirms": (
        r"background_completion_window_discount_multiplier_\d+h"
    ),
    "realtime sessions, OCR and search APIs, which only LiteLLM's own cost covers": (
        r"cache_creation_input_audio_token_cost|input_cost_per_text_message"
        r"|cost_per_additional_result"
        r"|(annotation|ocr)_cost_per_(page|credit)(_batches)?"
    ),
}


def test_every_price_key_is_parsed_or_explicitly_ignored():
    keys = {
        key
        for name, entry in load_litellm_table().items()
        if name != "sample_spec"
        for key in entry
    }
    about_money = {
        key for key in keys if ABOUT_MONEY.search(key) and not key.startswith("supports")
    }
    assert len(about_money) > 50
    unread_keys = {key for key in about_money if not is_price_key(key)}
    assert {
        key for key in unread_keys if not re.fullmatch("|".join(NOT_READ.values()), key)
    } == set()


def test_every_price_that_the_table_schedules_is_read():
    changes = [
        each
        for entry in load_litellm_table().values()
        for each in entry.get("scheduled_pricing", ())
    ]
    unread_keys = {key for change in changes for key in change if not is_rate_key(key)}
    known = r"effective_at|source|output_cost_per_second(_\w+)?"
    assert {key for key in unread_keys if not re.fullmatch(known, key)} == set()


@pytest.mark.slow
def test_sdk_response_has_no_completion_window_field():
    """Once one does, the window's discount can be applied."""
    response = pytest.importorskip("openai.types.responses").Response
    assert not {"background_options", "completion_window"} & response.model_fields.keys()


# Sums or splits of other counters, with no price of their own.
NO_PRICE = re.compile(
    r".*\.(text_tokens|\w+_prediction_tokens|ttl_30m_tokens|ephemeral_5m_input_tokens)"
    r"|initial_input_tokens|server_tool_use\.web_fetch_requests"
)


def list_counter_paths(kind, path=""):
    """Each number in an SDK's usage type that is not inside a list."""
    if kind in (int, float):
        yield path
    elif isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        for name, field in kind.model_fields.items():
            yield from list_counter_paths(
                field.annotation, f"{path}.{field.alias or name}".lstrip(".")
            )
    elif typing.get_origin(kind) not in (list, typing.Literal):
        for option in typing.get_args(kind):
            yield from list_counter_paths(option, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("api_format", "module", "name"),
    [
        ("openai_chat", "openai.types", "CompletionUsage"),
        ("openai_responses", "openai.types.responses", "ResponseUsage"),
        ("anthropic_messages", "anthropic.types.beta", "BetaUsage"),
        ("gemini_generate", "google.genai.types", "GenerateContentResponseUsageMetadata"),
        ("gemini_interactions", "google.genai.interactions", "Usage"),
    ],
)
def test_every_counter_in_an_sdks_usage_is_read_or_has_no_price(api_format, module, name):
    paths = set(list_counter_paths(getattr(pytest.importorskip(module), name)))
    assert len(paths) > 3
    unread = []
    for path in paths:
        raw = 7
        for key in reversed(path.split(".")):
            raw = {key: raw}
        read = API_FORMATS[api_format].get_total_usage
        if read(ResponseParseState(raw_usage=raw)) == read(
            ResponseParseState()
        ) and not NO_PRICE.fullmatch(path):
            unread.append(path)
    assert unread == []
