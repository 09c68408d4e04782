"""Batch APIs. Usage is reported by a later status request or by the results file."""

import re
from decimal import Decimal

from msgspec.structs import replace

from payonce.formats.anthropic_messages import AnthropicMessages
from payonce.formats.base import ApiFormat, SamplingParams
from payonce.formats.framing import JsonObjects, StreamFraming
from payonce.formats.gemini_embed import GeminiEmbed
from payonce.formats.gemini_generate import GeminiGenerateContent
from payonce.formats.openai_chat import OpenAIChat
from payonce.formats.openai_completions import OpenAICompletions
from payonce.formats.openai_embeddings import OpenAIEmbeddings
from payonce.formats.openai_media import ImageGeneration, SpeechSynthesis
from payonce.formats.openai_responses import OpenAIResponses
from payonce.formats.openai_responses_tools import parse_image_usage
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.rerank import RerankFormat
from payonce.formats.uncached import UncachedFormat, mark_complete
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, as_dict_list, as_str, parse_count, sum_counts
from payonce.formats.videos import VideoGeneration

_MESSAGES = AnthropicMessages()
_CHAT = OpenAIChat()
_EMBEDDINGS = OpenAIEmbeddings()
_GEMINI = GeminiGenerateContent()
_GEMINI_EMBED = GeminiEmbed()
_COMPLETIONS = OpenAICompletions()
_IMAGES = ImageGeneration()
_FORMATS_WITH_URL = (
    _CHAT,
    _COMPLETIONS,
    OpenAIResponses(),
    _EMBEDDINGS,
    _IMAGES,
    VideoGeneration(),
    SpeechSynthesis(),
    RerankFormat(),
)
_TIER = "batch"
_RESULTS = {"type": "batch_results"}
MAX_FILES = 100
_TERMINAL_STATUSES = ("completed", "failed", "expired", "cancelled")
_SUMMED_FIELDS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("cache_write_1h_tokens", "web_searches", "calls", "reasoning_tokens"),
    *("audio_input_tokens", "image_input_tokens", "video_input_tokens", "free_input_tokens"),
    *("cached_audio_tokens", "cached_image_tokens", "cached_video_tokens"),
    *("audio_output_tokens", "image_output_tokens", "video_output_tokens"),
)
# Every long-context price starts at a multiple of this.
_CONTEXT_THRESHOLD_STEP = 1_000


def parse_batch_item(item: Json) -> tuple[ApiFormat, Json] | None:
    """Return the format and the body of an input file line or an inline request."""
    api_format: ApiFormat | None
    if body := as_dict(item.get("params")):
        api_format = _MESSAGES
    elif body := as_dict(item.get("request")):
        api_format = _GEMINI_EMBED if "content" in body else _GEMINI
    elif (body := as_dict(item.get("body"))) and "url" in item:
        api_format = next(
            (each for each in _FORMATS_WITH_URL if each.path.search(as_str(item["url"]))), None
        )
    else:
        # Mistral specifies the endpoint on the batch, not on its items.
        api_format = _EMBEDDINGS if "input" in body else _COMPLETIONS if "prompt" in body else _CHAT
    if api_format is None or not body:
        return None
    if not body.get("model") and (model := api_format.get_default_model(body)):
        body = body | {"model": model}
    return api_format, body | {"service_tier": _TIER}


def get_input_file_ids(body: Json) -> list[str]:
    """Return the ids of a batch's input files."""
    config = _get_gemini_input_config(body)
    listed = body.get("input_files")
    ids = [body.get("input_file_id"), config.get("fileName") or config.get("file_name")]
    if isinstance(listed, list):
        ids += listed[: MAX_FILES + 1]
    return [as_str(each).removeprefix("files/") for each in ids if as_str(each)]


def get_inline_requests(body: Json) -> list[Json]:
    return as_dict_list(
        body.get("requests")
        or as_dict(_get_gemini_input_config(body).get("requests")).get("requests")
    )


def _get_gemini_input_config(body: Json) -> Json:
    batch = as_dict(body.get("batch"))
    return as_dict(batch.get("inputConfig") or batch.get("input_config"))


class BatchCreation(UncachedFormat):
    name = "batches"
    provider_family = "batch"
    service = "batch"
    path = re.compile(
        r"/batches$|/batch/jobs$|/batchPredictionJobs$|/model-invocation-job$"
        r"|/models/(?P<model>[^/]+):(batchGenerateContent|asyncBatchEmbedContent)$"
    )
    prompt_fields = ("requests",)
    has_ambiguous_path = True
    identifying_fields = (
        ("input_file_id",),
        ("endpoint", "input_files"),
        ("endpoint", "requests"),
        ("inputconfig", "model"),
        ("inputdataconfig", "modelid"),
    )

    def matches_body(self, body: Json) -> bool:
        requests = body.get("requests")
        first = as_dict(requests[0]) if isinstance(requests, list) and requests else {}
        is_anthropic_batch = "custom_id" in first and "params" in first
        is_gemini_batch = not {"inputConfig", "input_config"}.isdisjoint(as_dict(body.get("batch")))
        return is_anthropic_batch or is_gemini_batch or super().matches_body(body)

    def get_sampling_params(self, body: Json) -> SamplingParams:
        return SamplingParams(None, 1, None)

    def get_batched_requests(self, body: Json) -> list[tuple[ApiFormat, Json]]:
        return list(filter(None, map(parse_batch_item, get_inline_requests(body))))

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        mark_complete(state, as_dict(response.get("usage")))
        state.is_running = response.get("status") not in _TERMINAL_STATUSES
        state.billing["calls"] = parse_count(
            as_dict(response.get("request_counts")).get("completed")
        )
        state.billing["endpoint"] = as_str(response.get("endpoint"))
        if as_str(response.get("name")).startswith("batches/"):
            _read_gemini_operation(response, state)
        elif not state.is_running and state.billing["calls"] == 0 and _has_request_counts(response):
            # No request succeeded, as when the provider found the file malformed.
            is_unused = not as_dict(state.raw_usage).get("input_tokens")
            state.raw_usage = _RESULTS if is_unused else state.raw_usage

    def get_total_usage(self, state: ResponseParseState) -> TokenUsage:
        if state.raw_usage == _RESULTS:
            return _sum_result_usage(state)
        return super().get_total_usage(state)

    def parse_usage(self, raw: Json) -> TokenUsage:
        return TokenUsage(
            input_tokens=parse_count(raw.get("input_tokens")),
            output_tokens=parse_count(raw.get("output_tokens")),
            cache_read_tokens=parse_count(
                as_dict(raw.get("input_tokens_details")).get("cached_tokens")
            ),
            service_tier=_TIER,
        )

    def add_billing_details(self, usage: TokenUsage, state: ResponseParseState) -> TokenUsage:
        calls = state.billing.get("calls")
        if calls and not usage.input_tokens:
            # Requests completed, so a zero token count is a placeholder.
            return TokenUsage()
        if usage.output_tokens and _IMAGES.path.search(state.billing.get("endpoint", "")):
            usage = replace(parse_image_usage(state.raw_usage or {}), service_tier=_TIER)
        return replace(usage, calls=calls or 1)


class BatchResults(UncachedFormat):
    """Anthropic's results: one line for each request, with its own model and usage."""

    name = "batch_results"
    provider_family = "batch"
    service = "batch"
    terminates_on_close = True

    def select_framing(self, first_bytes: bytes) -> StreamFraming | None:
        return JsonObjects()

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        result = as_dict(response.get("result"))
        if not result:
            return
        state.finish_reasons.add("complete")
        state.raw_usage = _RESULTS
        if result.get("type") != "succeeded":
            return
        message = as_dict(result.get("message"))
        model = as_str(message.get("model"))
        state.model = state.model or model
        _read_result(_MESSAGES, message, model, state)

    def get_total_usage(self, state: ResponseParseState) -> TokenUsage:
        return _sum_result_usage(state)


class UploadedFile(UncachedFormat):
    """The response to a file upload, which contains the file id."""

    name = "uploaded_file"
    provider_family = "batch"
    service = "batch"

    def read_response(self, response: Json, state: ResponseParseState) -> None:
        file = as_dict(response.get("file")) or response
        name = as_str(file.get("id") or file.get("name")).removeprefix("files/")
        state.response_id = "" if file.get("object") == "upload.part" else name


def _has_request_counts(batch: Json) -> bool:
    """LiteLLM gives zeros where a provider has sent no counts, even for a batch with results."""
    if any(map(parse_count, as_dict(batch.get("request_counts")).values())):
        return True
    return batch.get("status") != "completed" and not batch.get("output_file_id")


def _read_gemini_operation(operation: Json, state: ResponseParseState) -> None:
    """Only inline results report usage. Results in a file do not."""
    state.response_id = operation["name"].removeprefix("batches/")
    state.is_running = operation.get("done") is not True
    metadata = as_dict(operation.get("metadata"))
    output = as_dict(operation.get("response") or metadata.get("output"))
    results = as_dict_list(as_dict(output.get("inlinedResponses")).get("inlinedResponses"))
    if results or (as_str(metadata.get("state")).endswith("_FAILED") and not output):
        state.raw_usage = _RESULTS
    for result in results:
        if response := as_dict(result.get("response")):
            _read_result(_GEMINI, response, "", state)


def _read_result(
    api_format: ApiFormat, response: Json, model: str, state: ResponseParseState
) -> None:
    result_state = ResponseParseState()
    api_format.read_response(response, result_state)
    usage = replace(api_format.get_total_usage(result_state), service_tier=_TIER)
    if None in (usage.input_tokens, usage.output_tokens):
        state.billing["lacks_usage"] = True
    _add_result_usage(state.billing.setdefault("parts", {}), model, usage)


def _sum_result_usage(state: ResponseParseState) -> TokenUsage:
    if state.billing.get("lacks_usage"):
        return TokenUsage()
    parts = [(key[0], usage) for key, usage in state.billing.get("parts", {}).items()]
    if not parts:
        # Only a request that succeeded is billed.
        return TokenUsage(reported_cost=Decimal(0))
    return TokenUsage(
        input_tokens=sum_counts(*(usage.input_tokens for _, usage in parts)),
        output_tokens=sum_counts(*(usage.output_tokens for _, usage in parts)),
        is_billed_per_unit=True,
        delegated=tuple(parts),
    )


def _add_result_usage(
    parts: dict[tuple[object, ...], TokenUsage], model: str, usage: TokenUsage
) -> None:
    """Calls that have the same rates are summed, since a batch can have 100,000."""
    if usage.delegated or usage.uses or usage.is_waived:
        parts[model, len(parts)] = usage
        return
    size_bucket = -(-(usage.input_tokens or 0) // _CONTEXT_THRESHOLD_STEP)
    key = (model, size_bucket, usage.surcharges)
    previous = parts.get(key)
    if previous is not None:
        sums = {
            name: sum_counts(getattr(previous, name), getattr(usage, name))
            for name in _SUMMED_FIELDS
        }
        usage = replace(usage, total_tokens=None, **sums)
    parts[key] = usage
