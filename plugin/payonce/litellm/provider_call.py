"""The state of one LiteLLM call to one deployment, from cache lookup and admission to its end."""

from asyncio import CancelledError
from contextvars import ContextVar, Token
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

from payonce.cache.controls import remove_salt
from payonce.cache.entry import CacheEntry
from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter
from payonce.formats.values import Json, as_dict
from payonce.litellm import call_types, request_body, serialization, streams
from payonce.litellm.arguments import Kwargs
from payonce.litellm.attempt_tracker import AttemptTracker, ResultMeter
from payonce.litellm.embeddings import PartialEmbeddingCall
from payonce.litellm.prices import LiteLLMCost, calculate_litellm_cost
from payonce.litellm.refusal import LiteLLMRefusal, RefusalSignal
from payonce.litellm.routed_request import RoutedRequest
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.disconnects import STREAM_USAGE_TIMEOUT, has_finish_reason
from payonce.pipeline.failures import DISCONNECTED
from payonce.pipeline.plan import AdmissionOptions
from payonce.runtime.runtime import Runtime
from payonce.utils.concurrency import run_in_thread

_CHAT_MOCK_PARAMS = ("mock_response", "mock_tool_calls", "mock_timeout")
# The key of the `ProviderCall` in `model_call_details`, which LiteLLM passes to its logging hooks.
_DETAILS_KEY = "payonce_call"

current_call: ContextVar["ProviderCall | None"] = ContextVar("payonce_call", default=None)


def get_call_details(kwargs: Kwargs) -> Json:
    return getattr(kwargs.get("litellm_logging_obj"), "model_call_details", {})


def get_logged_call(details: Json) -> "ProviderCall | None":
    call = details.get(_DETAILS_KEY)
    return call if isinstance(call, ProviderCall) else None


class ProviderCall:
    """Has one attempt, and another for each retry inside the provider's SDK.

    `parent` is the running call that made this one, for example to execute a tool.
    """

    def __init__(
        self,
        request: RoutedRequest,
        call_type: str,
        api_format: ApiFormat,
        kwargs: Kwargs,
        parent: "ProviderCall | None" = None,
    ) -> None:
        self.request = request
        self.call_type = call_type
        self.api_format = api_format
        self.kwargs = kwargs
        self.tracker = AttemptTracker()
        self.is_cacheable = call_types.is_cacheable(call_type)
        self.is_open = True
        self.is_admitted = False
        # True while LiteLLM's function for this call is executing.
        self.is_running = False
        # True if a patch will report the end of the call, so the logging hooks must not.
        self.is_observed = False
        # True if LiteLLM has converted the call to another call type for its provider.
        self.is_translated = False
        # The cache hit, until it has been served or rejected.
        self.entry: CacheEntry | None = None
        self.partial_embeddings: PartialEmbeddingCall | None = None
        self._parent = parent
        self._started = perf_counter()
        self._details = get_call_details(kwargs)
        self._result_meter: ResponseMeter | None = None
        self._may_need_result_meter = self.is_cacheable
        self._body: Json | None = None

    def __del__(self) -> None:
        """LiteLLM has no hook for a stream that is garbage-collected before its end."""
        attempt = self.tracker.attempt
        if attempt and attempt.is_open:
            self.request.defer_callback(partial(attempt.abandon, DISCONNECTED))

    def __deepcopy__(self, memo: object) -> "ProviderCall":
        """Some loggers deep-copy `model_call_details`, which refers to this object."""
        return self

    async def open(self, runtime: Runtime) -> None:
        fields = self.kwargs
        if not self.is_cacheable:
            fields = request_body.select_body_fields(self.call_type, fields)
        fields = request_body.remove_internal_params(fields)
        small_copy = request_body.copy_if_small(fields)
        is_large = small_copy is None
        self._body, body_error = small_copy or await run_in_thread(
            request_body.copy_as_json, fields, pool=runtime.large_body_executor
        )
        self._details[_DETAILS_KEY] = self
        current_call.set(self)
        body = body_error or self._body or {}
        try:
            await self.request.open(
                runtime, self.call_type, self.api_format, self.kwargs, body, is_large=is_large
            )
        except CancelledError:
            self._close()
            raise
        if self._body and self.is_cacheable:
            # Only after `open`, because the cache key uses the caller's own values.
            self._body = request_body.build_priced_body(self._body, self.api_format)

    def matches_details(self, details: Json) -> bool:
        """Whether `details` belong to this call.

        Older releases create the logging object after the deployment hook, so it is attached here.
        """
        is_unattached = "litellm_call_id" not in self._details and self.is_open
        call_id = self.kwargs.get("litellm_call_id")
        if is_unattached and details.get("litellm_call_id", "") == call_id:
            self._details = details
            details[_DETAILS_KEY] = self
        # Concurrent calls of one proxy request share their details.
        return details is self._details or get_logged_call(details) is self

    def activate(self) -> Token[Any]:
        """Make this the current call until `deactivate` receives the returned token."""
        self.is_running = True
        return current_call.set(self)

    def deactivate(self, token: Token[Any]) -> None:
        self.is_running = False
        current_call.reset(token)

    async def look_up_cache(self) -> None:
        try:
            self.entry = await self.request.look_up_cache(can_serve=True)
        except BaseException as error:
            await self.on_end(error)
            raise

    async def reject_entry(self) -> None:
        self.entry = None
        await self.request.context.reject_entry()

    async def admit(self, *, is_wrapped: bool) -> Kwargs:
        """Return the arguments to send. `is_wrapped` means that the `calls` patch runs the call."""
        self.is_admitted = True
        mock_params = _CHAT_MOCK_PARAMS if self.call_type == "completion" else ("mock_response",)
        try:
            if self.entry is not None:
                await self.reject_entry()
            await self.request.look_up_cache(can_serve=False)
            if self._body and self._parent is None and self.partial_embeddings is None:
                self.partial_embeddings = self.request.split_embeddings(
                    self.kwargs, self._body, is_wrapped=is_wrapped
                )
            if self.partial_embeddings:
                self._body = self.partial_embeddings.body
            if self.is_cacheable and any(map(self.kwargs.get, mock_params)):
                # If LiteLLM ignores the mock, the call is admitted when it is sent.
                outgoing_body = self._body and remove_salt(self._body)
            else:
                attempt = await self.admit_attempt(may_clamp=self._can_set_output_limit())
                outgoing_body = attempt.take_body()
                if attempt.hides_usage and not is_wrapped and self._body is not None:
                    outgoing_body = self.restore_stream_options(outgoing_body)
        except BaseException as error:
            await self.raise_failure(error)
        self.request.record_latency(self._started)
        kwargs = self.kwargs
        clamped_attempt = self.tracker.attempt
        if self._is_native_gemini and clamped_attempt and clamped_attempt.record.output_limit:
            name = "config" if kwargs.get("config") else "generationConfig"
            return kwargs | {name: as_dict(outgoing_body)["generationConfig"]}
        if self.request.is_observe_mode or not self.is_cacheable:
            return kwargs
        if self._body is not None and outgoing_body is not None:
            kwargs = request_body.apply_body_changes(kwargs, self._body, outgoing_body)
        return request_body.copy_size_fields(kwargs, self.api_format)

    @property
    def _is_native_gemini(self) -> bool:
        return self.call_type.startswith("generate_content")

    def _can_set_output_limit(self) -> bool:
        """With `additional_drop_params`, LiteLLM may drop a limit by its translated name."""
        if self._is_native_gemini:
            return self.kwargs.keys().isdisjoint(
                ("extra_body", "generation_config", "additional_drop_params")
            )
        return self.is_cacheable and not self.kwargs.get("additional_drop_params")

    async def admit_attempt(self, *, enforce: bool = True, may_clamp: bool = False) -> Attempt:
        """Reserve the budget for a new attempt, or raise `Refused`."""
        previous = self.tracker.attempt
        self.tracker.set_attempt(None)
        options = AdmissionOptions(
            enforce=enforce,
            needs_price=self.is_cacheable,
            ends_itself=not self.kwargs.get("stream") and "stream" not in self.call_type,
            may_clamp=may_clamp,
            output_limit=previous.record.output_limit if previous else None,
        )
        attempt = await self.request.admit_attempt(
            self.api_format, self.kwargs, self._body, options
        )
        self.tracker.set_attempt(attempt)
        return attempt

    def restore_stream_options(self, fields: Json) -> Json:
        """Return `fields` with the caller's `stream_options` in place of payonce's."""
        fields = {name: value for name, value in fields.items() if name != "stream_options"}
        if self._body and "stream_options" in self._body:
            fields["stream_options"] = self._body["stream_options"]
        return fields

    def get_drain_timeout(self) -> float:
        meter = self.tracker.meter if self.is_open else None
        if meter is None or meter.finished or not has_finish_reason(meter):
            return 0
        return STREAM_USAGE_TIMEOUT if self.request.context.may_detach else 0

    def on_cache_hit(self) -> None:
        self.entry = None
        self._close()
        self.request.on_cache_hit(self._started)

    async def on_result(self, result: Any, kwargs: Kwargs | None = None) -> Any:
        """End the call, or if `result` is a stream, observe it. Return the caller's result."""
        if not self.is_open:
            return result
        attempt = self.tracker.attempt
        if streams.is_stream(result):
            self.is_observed = True
            self._reset_current_call()
            if attempt and attempt.hides_usage:
                streams.hide_usage(result)
            stream = streams.observe_stream(result, self)
            if self._parent is None:
                self.request.close_with_stream(stream, is_routed=False)
            return stream
        kwargs = kwargs or self.kwargs
        cost = None
        if attempt and attempt.is_open:
            self.tracker.read_logged_response(self._details)
            if not self.is_cacheable:
                cost = calculate_litellm_cost(kwargs.get("litellm_logging_obj"), result)
        if meter := self._get_result_meter():
            if self.call_type == "responses":
                serialization.add_cost(result, kwargs)
            meter.feed(serialization.serialize_result(result))
        await self.on_end(None, cost)
        return result

    def on_chunk(self, chunk: object) -> None:
        if meter := self._get_result_meter():
            meter.feed(serialization.serialize_chunk(chunk))

    async def on_end(self, error: BaseException | None, cost: LiteLLMCost | None = None) -> None:
        if not self.is_open:
            return
        kwargs, result_meter, embeddings = self.kwargs, self._result_meter, self.partial_embeddings
        tracker = self.tracker
        is_litellm_cache_hit = self._details.get("cache_hit") is True
        self._close()
        if result_meter and error is None:
            if result_meter.is_stream and self.api_format.requires_include_usage:
                result_meter.feed(serialization.DONE_EVENT)
            result_meter.end()
        if tracker.observer and error is None:
            tracker.observer.close_reader()
        try:
            if tracker.attempt and tracker.attempt.is_open:
                if error is not None:
                    await tracker.record_failure(error)
                elif is_litellm_cache_hit and not tracker.is_sent:
                    await tracker.attempt.withdraw()
                else:
                    await tracker.record_success(result_meter, cost)
            if self._parent is None:
                await self.request.on_call_end(
                    kwargs, error, result_meter, tracker.meter, embeddings
                )
        except CancelledError:
            if self._parent is None:
                self.request.on_call_cancelled()
            raise

    async def raise_failure(self, error: BaseException) -> NoReturn:
        """End the call and raise `error`, or the refusal that caused it."""
        await self.on_end(error)
        refusal = self.request.refusal
        if isinstance(error, RefusalSignal):
            raise error.refusal from None
        if refusal and isinstance(error, Exception) and not isinstance(error, LiteLLMRefusal):
            raise self.request.build_refusal(refusal) from None
        raise error

    def _get_result_meter(self) -> ResponseMeter | None:
        """Meter LiteLLM's result only if it may be stored or is the only source of usage."""
        if self._result_meter is not None or not self._may_need_result_meter:
            return self._result_meter
        buffer_limit = 0 if self._parent else self.request.get_buffer_limit(self.kwargs)
        if not buffer_limit and self.tracker.meter:
            self._may_need_result_meter = False
            return None
        # LiteLLM returns a Messages response unchanged, unless it translated the call.
        is_original = self.call_type == "anthropic_messages" and not self.is_translated
        meter_class = ResponseMeter if is_original else ResultMeter
        self._result_meter = meter_class(self.api_format, buffer_limit=buffer_limit)
        self.tracker.set_fallback_meter(self._result_meter)
        return self._result_meter

    def _reset_current_call(self) -> None:
        if current_call.get() is self:
            current_call.set(self._parent)

    def _close(self) -> None:
        """Release the request body, since `model_call_details` keeps this object alive."""
        self.is_open = False
        self.kwargs = {}
        self._details = {}
        self._body = self.partial_embeddings = self._result_meter = None
        self._reset_current_call()
