"""Returns a cache entry as a hit in LiteLLM's own cache, which LiteLLM logs at zero cost."""

import datetime
import inspect
from collections.abc import AsyncIterator
from typing import Any

import litellm.utils
from litellm.types.utils import CallTypes

from payonce.cache.entry import CacheEntry
from payonce.formats.base import ApiFormat
from payonce.litellm import arguments, serialization, streams
from payonce.litellm.arguments import Kwargs
from payonce.litellm.provider_call import ProviderCall
from payonce.utils.log import log

# The private methods of LiteLLM's cache handler that a replay uses.
HANDLER_METHODS = (
    "_update_litellm_logging_obj_environment",
    "_convert_cached_result_to_model_response",
    "_async_log_cache_hit_on_callbacks",
)


async def replay_cached_response(call: ProviderCall, function: Any, kwargs: Kwargs) -> object:
    """Return `call.entry` as the result of LiteLLM's `function`, or None if it is unusable."""
    if call.entry is None:
        return None
    try:
        response = await _HitReplayer(call.api_format, kwargs, function).build_result(call.entry)
    except Exception:
        log.debug("payonce: a cache entry could not be replayed", exc_info=True)
        # The entry failed LiteLLM's validation, or another LiteLLM version wrote it.
        await call.reject_entry()
        return None
    call.on_cache_hit()
    return response


class _HitReplayer:
    def __init__(self, api_format: ApiFormat, kwargs: Kwargs, function: Any) -> None:
        from litellm.caching.caching_handler import LLMCachingHandler

        self._api_format = api_format
        self._kwargs = kwargs
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._logging_obj = kwargs["litellm_logging_obj"]
        self._handler: Any = LLMCachingHandler(function, {}, self._logging_obj.start_time)

    async def build_result(self, entry: CacheEntry) -> Any:
        is_stream = self._kwargs.get("stream") is True and not entry.body.startswith(b"{")
        cached_result, chunks = serialization.deserialize_result(
            self._api_format, entry.body, is_stream
        )
        if self._kwargs.get("complete_response") is True:
            # With `complete_response`, LiteLLM consumes the stream and returns the assembled
            # response.
            is_stream = False
        kwargs = {**self._kwargs, "stream": is_stream}
        model, provider = arguments.resolve_model(kwargs)
        is_embedding = self._api_format.service == "embedding"
        self._handler._update_litellm_logging_obj_environment(
            self._logging_obj, model, kwargs, entry.id, self._is_async, is_embedding, provider
        )
        stored_cost = getattr(getattr(cached_result, "usage", None), "cost", None)
        result = self._handler._convert_cached_result_to_model_response(
            cached_result, self._function.__name__, kwargs, self._logging_obj, model, ()
        )
        if stored_cost is not None:
            # LiteLLM has overwritten `usage.cost` with the cost of the hit.
            result.usage.cost = stored_cost
        if not is_stream:
            result = await self._run_post_call_hooks(result, kwargs)
            self._log_hit(result)
            return result
        if not streams.is_stream(result):
            # Older releases cannot replay every stream. Only a Messages stream is plain bytes.
            if self._api_format.name != "anthropic_messages":
                raise TypeError("this LiteLLM cannot replay such a stream")
            self._logging_obj.stream = self._logging_obj.model_call_details["stream"] = False
            self._log_hit(litellm.ModelResponse(model=model))
            return _yield_body(entry.body)
        if chunks is None:
            return result
        if self._api_format.name == "openai_completions":
            result = _wrap_text_stream(result, model)
        return streams.replace_chunks(result, chunks, serialization.is_final_chunk)

    async def _run_post_call_hooks(self, result: Any, kwargs: Kwargs) -> Any:
        """Run LiteLLM's rules and hooks, which it skips on a hit. The entry predates them."""
        from litellm.litellm_core_utils.rules import Rules

        utils: Any = litellm.utils
        utils.post_call_processing(result, kwargs.get("model"), kwargs, self._function, Rules())
        if not self._is_async:
            return result
        call_type = CallTypes(self._function.__name__)
        run_hooks = utils.async_post_call_success_deployment_hook
        # In releases that have `CustomLoggerV2`, its hooks run only with `include_v2`.
        has_v2_hooks = "include_v2" in (run_hooks.__kwdefaults__ or ())
        options = {"include_v2": True} if has_v2_hooks else {}
        return await run_hooks(kwargs, result, call_type, **options)

    def _log_hit(self, result: Any) -> None:
        logging_obj = self._logging_obj
        # For a result that is a plain dict, the proxy's cost header comes from here.
        logging_obj.model_call_details["response_cost"] = 0.0
        now = datetime.datetime.now()
        if self._is_async:
            self._handler._async_log_cache_hit_on_callbacks(
                logging_obj, result, logging_obj.start_time, now, True
            )
            return
        log_hit = getattr(
            logging_obj, "handle_sync_cache_hit_success_callbacks", logging_obj.success_handler
        )
        log_hit(result=result, start_time=logging_obj.start_time, end_time=now, cache_hit=True)


def _wrap_text_stream(chat_stream: Any, model: str) -> Any:
    """Prevent LiteLLM from converting replayed chunks, which are already text completions."""
    wrapper = litellm.TextCompletionStreamWrapper
    if "cached_stream" not in inspect.signature(wrapper).parameters:
        return chat_stream
    return wrapper(chat_stream, model, cached_stream=chat_stream)


async def _yield_body(body: bytes) -> AsyncIterator[bytes]:
    yield body
