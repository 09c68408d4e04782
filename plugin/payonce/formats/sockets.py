"""WebSockets that run a model. One socket carries many responses, each with its own usage."""

import re
from typing import ClassVar

from msgspec.structs import replace

from payonce.formats import as_forwarded, resolve_endpoint
from payonce.formats.base import ApiFormat
from payonce.formats.framing import JsonObjects, StreamFraming
from payonce.formats.gemini_generate import GeminiGenerateContent
from payonce.formats.generic import UnknownRoute, find_usage
from payonce.formats.openai_media import AudioTranscription, MediaRoute
from payonce.formats.openai_responses import OpenAIResponses
from payonce.formats.parse_state import ResponseParseState
from payonce.formats.uncached import mark_complete, select_fields
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json, as_dict, as_str, parse_count

_REALTIME = re.compile(r"/realtime(/|$)", re.IGNORECASE)
# Unrelated apps may use `/realtime`. A provider's path has a version prefix or a `model`.
_PROVIDER_REALTIME = re.compile(r"/(v1|openai)/realtime(/|$)", re.IGNORECASE)
_GEMINI_LIVE = re.compile(r"[./]BidiGenerate\w+$|/vertex_ai/live$", re.IGNORECASE)
_OPENAI_LIVE = re.compile(r"/live/sessions(/[^/]+/fork)?$", re.IGNORECASE)
_TRANSCRIPT_EVENTS = "conversation.item.input_audio_transcription."

# The duration that a session which is billed by time reserves at once.
INTERVAL_SECONDS = 30


class SocketFormat(ApiFormat):
    """Its meter is fed the server's messages, one JSON object after another."""

    needs_price = False
    # False for work that a second model does, such as transcription.
    uses_session_model: ClassVar[bool] = True
    # A `TimedSession` on the same socket records this work if the model is priced by duration.
    may_bill_duration: ClassVar[bool] = False
    # An `error` event can be a response's last event.
    is_ended_by_error: ClassVar[bool] = False

    def select_framing(self, first_bytes: bytes) -> StreamFraming | None:
        return JsonObjects()

    def parse_client_request(self, client_message: Json) -> Json | None:
        """Return the request body if `client_message` requests a response."""
        return None

    def get_requested_model(self, client_message: Json) -> str:
        """Return the model that `client_message` sets for the session."""
        return ""

    def get_reported_model(self, event: Json) -> str:
        return ""

    def unwrap_event(self, event: Json) -> Json | None:
        """Return the event of this format that a server's message carries, or None."""
        return event

    def get_response_id(self, event: Json) -> str:
        return as_str(event.get("response_id") or as_dict(event.get("response")).get("id"))

    def infer_request(self, event: Json) -> Json:
        """Return the body to estimate for a response that the server starts with `event`."""
        return {}

    def is_start_event(self, event: Json) -> bool:
        """Whether `event` starts a response, even while another is in progress."""
        return False

    def needs_response(self, event: Json) -> bool:
        """Whether `event` reports billed work, which starts a response if none is in progress."""
        raise NotImplementedError


class ResponsesSocket(SocketFormat, OpenAIResponses):
    name = "openai_responses_socket"
    is_ended_by_error = True

    def parse_client_request(self, client_message: Json) -> Json | None:
        return client_message if client_message.get("type") == "response.create" else None

    def infer_request(self, event: Json) -> Json:
        response = as_dict(event.get("response"))
        limit = parse_count(response.get("max_output_tokens"))
        return {"model": as_str(response.get("model")) or None, "max_output_tokens": limit}

    def is_start_event(self, event: Json) -> bool:
        return event.get("type") == "response.created"

    def needs_response(self, event: Json) -> bool:
        return bool(as_dict(event.get("response")).get("usage"))


class OpenAIRealtime(ResponsesSocket):
    name = "openai_realtime"
    stores_responses = False
    may_bill_duration = True
    is_ended_by_error = False

    def parse_client_request(self, client_message: Json) -> Json | None:
        if super().parse_client_request(client_message) is None:
            return None
        body = as_dict(client_message.get("response"))
        # The limit may be "inf", and the session alone chooses the model.
        limit = parse_count(body.get("max_output_tokens"))
        return body | {"model": None, "max_output_tokens": limit}

    def get_reported_model(self, event: Json) -> str:
        return as_str(as_dict(event.get("session")).get("model"))

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        if event.get("type") == "response.done":
            mark_complete(state, as_dict(as_dict(event.get("response")).get("usage")))
        elif as_str(event.get("type")).startswith("response."):
            super().read_event(event, state)

    def parse_usage(self, raw: Json) -> TokenUsage:
        inputs = as_dict(raw.get("input_token_details"))
        cached = as_dict(inputs.get("cached_tokens_details"))
        return replace(
            super().parse_usage(raw),
            cache_read_tokens=parse_count(inputs.get("cached_tokens")),
            audio_input_tokens=parse_count(inputs.get("audio_tokens")),
            image_input_tokens=parse_count(inputs.get("image_tokens")),
            cached_audio_tokens=parse_count(cached.get("audio_tokens")),
            cached_image_tokens=parse_count(cached.get("image_tokens")),
            audio_output_tokens=parse_count(
                as_dict(raw.get("output_token_details")).get("audio_tokens")
            ),
        )


class RealtimeTranscription(SocketFormat, AudioTranscription):
    """Transcription of the client's audio by a second model, which is billed separately."""

    uses_session_model = False
    may_bill_duration = True

    def get_reported_model(self, event: Json) -> str:
        return _get_transcription_model(event)

    def needs_response(self, event: Json) -> bool:
        return event.get("type") == f"{_TRANSCRIPT_EVENTS}completed"

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        mark_complete(state, as_dict(event.get("usage")))


class LiveDelegation(ResponsesSocket):
    """Responses and decisions that a Live session delegates to a model priced by the token."""

    stores_responses = False
    uses_session_model = False

    def parse_client_request(self, client_message: Json) -> Json | None:
        return None

    def get_reported_model(self, event: Json) -> str:
        delegation = as_dict(as_dict(event.get("session")).get("delegation"))
        return as_str(
            as_dict(delegation.get("responses") or delegation.get("decisions")).get("model")
        )

    def unwrap_event(self, event: Json) -> Json | None:
        inner = as_dict(event.get("event"))
        if event.get("type") == "response.event":
            return inner | {"stream_id": event.get("delegation_id")}
        if event.get("type") != "decision.event":
            return None
        decision = select_fields(as_dict(inner.get("decision")), "model", "usage")
        response = decision | {"status": "completed", "max_output_tokens": 1}
        return {"type": "response.completed", "stream_id": "decisions", "response": response}


class TimedSession(SocketFormat, MediaRoute):
    """OpenAI's Live API, which is billed by the second."""

    name = "openai_live"
    # If set, the session is billed by time only on a model that is priced by duration.
    may_bill_tokens: ClassVar[bool] = False

    def get_worst_case_usages(self, body: Json) -> list[TokenUsage]:
        return [TokenUsage(is_billed_per_unit=True, uses={"second": INTERVAL_SECONDS})]

    def is_start_request(self, client_message: Json) -> bool:
        return client_message.get("type") == "session.start"

    def get_requested_model(self, client_message: Json) -> str:
        return as_str(as_dict(client_message.get("session")).get("model"))

    def get_reported_model(self, event: Json) -> str:
        return as_str(as_dict(event.get("session")).get("model"))

    def is_start_event(self, event: Json) -> bool:
        return event.get("type") in ("session.started", "session.created")

    def is_last_event(self, event: Json) -> bool:
        return event.get("type") == "session.closed"

    def get_reported_uses(self, event: Json) -> dict[str, float]:
        """Return the cumulative durations in `event`, by their names in `TokenUsage.uses`."""
        if event.get("type") != "session.usage.updated" and not self.is_last_event(event):
            return {}
        usage = as_dict(event.get("usage"))
        seconds = usage.get("seconds") or usage.get("input_seconds")
        return parse_quantities({"second": seconds, "video_second": usage.get("video_seconds")})


class TimedTranslation(TimedSession):
    name = "openai_realtime"

    def is_start_request(self, client_message: Json) -> bool:
        return False


class TimedRealtime(TimedTranslation):
    may_bill_tokens = True

    def is_start_event(self, event: Json) -> bool:
        is_transcription = as_dict(event.get("session")).get("type") == "transcription"
        model = _get_transcription_model(event)
        is_same_model = model and model == self.get_reported_model(event)
        return super().is_start_event(event) and not (is_transcription or is_same_model)


class TimedTranscription(TimedTranslation):
    """Each item is timed from its first delta, since a client may never commit its audio."""

    name = "openai_transcription"
    may_bill_tokens = True
    uses_session_model = False

    def get_reported_model(self, event: Json) -> str:
        return _get_transcription_model(event)

    def is_start_event(self, event: Json) -> bool:
        return event.get("type") in (f"{_TRANSCRIPT_EVENTS}delta", f"{_TRANSCRIPT_EVENTS}completed")

    def is_last_event(self, event: Json) -> bool:
        return event.get("type") in (
            f"{_TRANSCRIPT_EVENTS}completed",
            f"{_TRANSCRIPT_EVENTS}failed",
        )


def _get_transcription_model(event: Json) -> str:
    session = as_dict(event.get("session"))
    settings = as_dict(as_dict(session.get("audio")).get("input")).get("transcription")
    return as_str(as_dict(settings or session.get("input_audio_transcription")).get("model"))


class GeminiLive(SocketFormat, GeminiGenerateContent):
    name = "gemini_live"

    def get_requested_model(self, client_message: Json) -> str:
        return as_str(as_dict(client_message.get("setup")).get("model")).rpartition("/")[2]

    def needs_response(self, event: Json) -> bool:
        has_output = "toolCall" in event or "modelTurn" in as_dict(event.get("serverContent"))
        return has_output or bool(as_dict(event.get("usageMetadata")))

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        state.output.append(as_dict(event.get("serverContent")).get("modelTurn"))
        if usage := as_dict(event.get("usageMetadata")):
            mark_complete(state, usage)

    def parse_usage(self, raw: Json) -> TokenUsage:
        # The Gemini API names these fields `response*`, and Vertex AI `candidates*`.
        outputs = {
            "candidatesTokenCount": raw.get("responseTokenCount"),
            "candidatesTokensDetails": raw.get("responseTokensDetails"),
        }
        return super().parse_usage(outputs | raw)


class UnknownSocket(SocketFormat, UnknownRoute):
    """Each server message that reports usage is recorded as one response."""

    def needs_response(self, event: Json) -> bool:
        return not self.parse_usage(find_usage(event)).is_empty

    def read_event(self, event: Json, state: ResponseParseState) -> None:
        self.read_response(event, state)


def resolve_socket_formats(path: str, *, names_a_model: bool) -> tuple[SocketFormat, ...]:
    """Return the formats of billed work on a socket at `path`, the primary one first."""
    forwarded = as_forwarded(path)
    if (_REALTIME if names_a_model else _PROVIDER_REALTIME).search(forwarded):
        if forwarded.lower().endswith("/translations"):
            return (TimedTranslation(),)
        return OpenAIRealtime(), RealtimeTranscription(), TimedRealtime(), TimedTranscription()
    if _OPENAI_LIVE.search(forwarded):
        return TimedSession(), LiveDelegation()
    if _GEMINI_LIVE.search(forwarded):
        return (GeminiLive(),)
    endpoint = resolve_endpoint(path)
    if endpoint is None or endpoint.api_format.has_ambiguous_path:
        return ()
    return (ResponsesSocket(),)
