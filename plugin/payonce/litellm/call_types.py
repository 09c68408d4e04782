"""Classifies LiteLLM's call types as paid or free, and maps them to API formats.

Names are those of the sync functions. The async functions have the prefix `a`.
"""

import re

from payonce.formats import API_FORMATS, resolve_endpoint
from payonce.formats.base import ApiFormat
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_str


class _UnknownFormat(ApiFormat):
    """A paid call in an unknown format. It has no estimate and is recorded at LiteLLM's cost."""

    name = "litellm_other"
    provider_family = "other"
    # As with a batch, the request does not determine its size.
    service = "batch"
    prompt_fields = ()
    needs_price = False

    def parse_usage(self, raw: Json) -> TokenUsage:
        return TokenUsage()


UNKNOWN_FORMAT = _UnknownFormat()

_TOKEN_COUNT_PATH = re.compile(r"count[-_]?tokens|tokenize|input_tokens", re.I)
_FORMATS = {
    "completion": "openai_chat",
    "text_completion": "openai_completions",
    "embedding": "openai_embeddings",
    "responses": "openai_responses",
    "rerank": "rerank",
    "anthropic_messages": "anthropic_messages",
}
# Metered in their own format, but never cached.
_UNCACHED_FORMATS = {
    "generate_content": "gemini_generate",
    "generate_content_stream": "gemini_generate",
    "create_interaction": "gemini_interactions",
    "compact_responses": "openai_compaction",
    "speech": "openai_speech",
    "transcription": "openai_transcription",
    "create_batch": "batches",
    **dict.fromkeys(("image_generation", "image_edit", "image_variation"), "openai_images"),
}
# The request path determines the format of these.
PASS_THROUGH = frozenset({"llm_passthrough_route", "pass_through_endpoint"})
_OTHER_PAID = frozenset(
    {
        *("create_video", "video_generation", "video_remix", "video_edit", "video_extension"),
        *("video_create_character", "ocr", "create_fine_tuning_job"),
        *("search", "vector_store_search", "decisions", "systemone", "extraction", "create_run"),
        *("create_container", "create_sandbox", "run_code", "code_interpreter_tool"),
        *("send_message", "_arealtime", "_aresponses_websocket", "realtime_calls"),
        *("create_realtime_client_secret", "create_realtime_transcription_session"),
        *("create_realtime_translation_client_secret", "realtime_translation_calls"),
    }
)
# These only make other LiteLLM calls, each of which is admitted.
_COMPOSITE = frozenset({"ingest", "query"})
_FREE = frozenset(
    {
        *("moderation", "call_mcp_tool", "list_mcp_tools", "list_input_items"),
        *("get_responses", "delete_responses", "cancel_responses"),
        *("get_interaction", "delete_interaction", "cancel_interaction"),
        *("retrieve_batch", "cancel_batch", "list_batches"),
        *("create_file", "file_retrieve", "file_delete", "file_list", "file_content"),
        *("cancel_fine_tuning_job", "list_fine_tuning_jobs", "retrieve_fine_tuning_job"),
        *("video_retrieve", "video_content", "video_list", "video_retrieve_job", "video_delete"),
        *("video_status", "video_get_character", "vector_store_create"),
        *("vector_store_file_create", "vector_store_file_list", "vector_store_file_retrieve"),
        *("vector_store_file_content", "vector_store_file_update", "vector_store_file_delete"),
        *("list_containers", "retrieve_container", "delete_container", "delete_sandbox"),
        *("list_container_files", "upload_container_file"),
        *("create_skill", "list_skills", "get_skill", "delete_skill"),
        *("create_eval", "list_evals", "get_eval", "update_eval", "delete_eval", "cancel_eval"),
        *("list_runs", "get_run", "cancel_run", "delete_run"),
        *("get", "list", "retrieve", "retrieve_content", "update", "delete", "cancel"),
        "list_versions",
    }
)
# OpenAI has shut down the Assistants API. Older releases still list its calls, which run no hooks.
_DISCONTINUED = frozenset(
    {
        *("create_assistants", "get_assistants", "delete_assistant", "create_thread", "get_thread"),
        *("add_message", "a_add_message", "get_messages", "run_thread", "run_thread_stream"),
    }
)
_UNPAID = _FREE | _COMPOSITE | _DISCONTINUED
_KNOWN = frozenset({*_FORMATS, *_UNCACHED_FORMATS, *PASS_THROUGH, *_OTHER_PAID, *_UNPAID})


def normalize_call_type(call_type: object) -> str:
    """Return the sync function's name for a string or a `CallTypes` member."""
    name = str(getattr(call_type, "value", call_type))
    if name not in _KNOWN and name.removeprefix("a") in _KNOWN:
        return name.removeprefix("a")
    return name


def is_known(name: str) -> bool:
    return name in _KNOWN


def is_free(name: str) -> bool:
    return name in _UNPAID


def is_cacheable(name: str) -> bool:
    return name in _FORMATS


def get_api_format(name: str) -> ApiFormat | None:
    return API_FORMATS.get(_FORMATS.get(name) or _UNCACHED_FORMATS.get(name) or "")


def get_paid_format(name: str, kwargs: Json) -> ApiFormat | None:
    """Return None for a free call. An unknown call type counts as paid if it has a `model`."""
    if name in _UNPAID or not (name in _KNOWN or kwargs.get("model")):
        return None
    if name not in PASS_THROUGH:
        return get_api_format(name) or UNKNOWN_FORMAT
    path = "/" + as_str(kwargs.get("endpoint")).lstrip("/")
    if as_str(kwargs.get("method")).upper() != "POST" or _TOKEN_COUNT_PATH.search(path):
        return None
    endpoint = resolve_endpoint(path)
    return endpoint.api_format if endpoint else UNKNOWN_FORMAT
