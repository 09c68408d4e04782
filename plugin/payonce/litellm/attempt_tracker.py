"""The current attempt of a LiteLLM call, and its settlement if the `http` patch did not end it."""

from urllib.parse import urlsplit

import litellm

from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json
from payonce.litellm.prices import LiteLLMCost
from payonce.litellm.response_observer import ResponseObserver, resolve_api_format
from payonce.pipeline import failures
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.settlement import HostReportedUsage


class ResultMeter(ResponseMeter):
    """Reads LiteLLM's converted response, whose usage may be LiteLLM's own estimate."""

    @property
    def running_usage(self) -> TokenUsage | None:
        return None

    @property
    def claimed_usage(self) -> TokenUsage | None:
        return super().running_usage if self.finished else None


class AttemptTracker:
    """Records the evidence that a call's current attempt was sent, and finishes that attempt."""

    def __init__(self) -> None:
        # The URL that LiteLLM passed to `log_pre_api_call`, without its query string.
        self.announced_url: str | None = None
        self.set_attempt(None)

    @property
    def is_sent(self) -> bool:
        has_evidence = self.observer is not None or self.announced_url is not None
        return self.attempt is not None and has_evidence

    @property
    def has_response(self) -> bool:
        is_batch_part = self.observer is not None and self.observer.is_batch_part
        return self.attempt is not None and self.attempt.status == 200 and not is_batch_part

    @property
    def meter(self) -> ResponseMeter | None:
        return self.attempt.meter if self.attempt else None

    def set_attempt(self, attempt: Attempt | None) -> None:
        self.attempt = attempt
        self.observer: ResponseObserver | None = None
        self.has_posted = False

    def set_announced_url(self, url: str) -> None:
        self.announced_url = url.partition("?")[0]

    def create_observer(
        self, api_format: ApiFormat | None, *, waits_for_cost: bool
    ) -> ResponseObserver:
        assert self.attempt is not None
        if isinstance(self.attempt.meter, ResultMeter):
            # A translated stream can yield its first event before LiteLLM sends the request.
            self.attempt.set_response(None)
        self.observer = ResponseObserver(self.attempt, api_format, waits_for_cost=waits_for_cost)
        return self.observer

    def set_fallback_meter(self, meter: ResponseMeter) -> None:
        """Use `meter` only if the `http` patch did not observe the response."""
        if self.attempt and self.observer is None and self.attempt.status is None:
            self.attempt.set_response(200, meter)

    def read_logged_response(self, details: Json) -> None:
        """Meter `original_response`, the provider's text of a non-streaming response."""
        text = details.get("original_response")
        if self.attempt is None or self.observer is not None or not isinstance(text, str):
            return
        api_format = resolve_api_format(urlsplit(self.announced_url or "").path)
        meter = ResponseMeter(api_format or self.attempt.api_format)
        meter.feed(text.encode(errors="replace"))
        meter.end()
        if meter.usage:
            self.set_fallback_meter(meter)

    async def record_success(
        self, result_meter: ResponseMeter | None, cost: LiteLLMCost | None
    ) -> None:
        attempt, observer = self.attempt, self.observer
        assert attempt is not None
        if observer and observer.connect_error:
            return await attempt.finish(observer.connect_error)
        if observer and attempt.meter and attempt.meter.is_stream:
            attempt.meter.end()
        if attempt.status is None:
            attempt.set_response(200)
        usage = source = None
        if observer and isinstance(result_meter, ResultMeter):
            usage = observer.verify_usage(result_meter.claimed_usage)
        if result_meter and (attempt.meter is None or isinstance(attempt.meter, ResultMeter)):
            source = "host_confirmed" if usage else "host_estimate"
        nanos, margin = cost or (None, 0)
        return await attempt.finish(None, HostReportedUsage(usage, source, nanos, margin))

    async def record_failure(self, error: BaseException) -> None:
        attempt = self.attempt
        if attempt is None:
            return
        if not isinstance(error, Exception):
            attempt.abandon(error)
        elif self._is_local_error(attempt, error):
            await attempt.finish(failures.NEVER_SENT)
        else:
            connect_error = self.observer.connect_error if self.observer else None
            await attempt.finish(connect_error or error)

    def _is_local_error(self, attempt: Attempt, error: Exception) -> bool:
        """LiteLLM reports its own errors, such as a missing credential, as a provider's 500."""
        custom_providers = [entry.get("provider") for entry in litellm.custom_provider_map]
        return (
            getattr(error, "status_code", 500) in (400, 500)
            and not (self.is_sent or self.has_posted)
            and attempt.target.provider not in custom_providers
        )
