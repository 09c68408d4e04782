"""Wraps `send` of httpx's clients. Requests that are not part of an attempt pass unchanged.

No hook reports the retries inside a provider's SDK, or a stream's original usage.
"""

import functools
import importlib
from collections.abc import AsyncIterator, Generator
from contextlib import suppress
from typing import Any

from payonce.asgi import stored_responses
from payonce.budget.refusal import Refused
from payonce.formats.base import ApiFormat
from payonce.formats.cloud_invoke import BedrockInvoke
from payonce.litellm.base import get_active_callback
from payonce.litellm.call_types import PASS_THROUGH
from payonce.litellm.isolation import isolate_hook, isolate_methods
from payonce.litellm.patches.base import LiteLLMPatch
from payonce.litellm.prices import LIVE_TABLE
from payonce.litellm.provider_call import ProviderCall, current_call
from payonce.litellm.refusal import build_refusal_response
from payonce.litellm.response_observer import ResponseObserver, resolve_api_format
from payonce.utils.concurrency import run_sync

_MAX_TRAILING_READS = 3


def _apply_patch() -> None:
    modules: list[Any] = [importlib.import_module("httpx")]
    # The OpenAI SDK's fork of httpx, used when a caller passes its own `client`.
    with suppress(ImportError):
        modules.append(importlib.import_module("httpx2"))
    for httpx in modules:
        httpx.AsyncClient.send = _wrap_async_send(httpx.AsyncClient.send)
        httpx.Client.send = _wrap_sync_send(httpx.Client.send)


@isolate_hook
async def _create_observer(request: Any) -> ResponseObserver | None:
    call = current_call.get()
    if call is None or request.method != "POST" or not PATCH.is_enabled:
        return None
    return isolate_methods(await _admit_post(call, str(request.url), request.url.path))


async def _admit_post(call: ProviderCall, url: str, path: str) -> ResponseObserver | None:
    """Return None if this POST is not `call`'s model request. Raise `Refused` if over budget."""
    tracker = call.tracker
    if tracker.has_response and not call.is_running:
        # Without the `calls` patch, a finished call stays in its caller's context.
        return None
    tracker.has_posted = True
    api_format = resolve_api_format(path)
    if not (call.is_open and _is_model_request(call, url, api_format)):
        return None
    observer = tracker.observer
    if call.api_format.service == "embedding":
        if api_format and not api_format.needs_price:
            api_format = None
        if observer and observer.is_batch_part:
            observer.start_next_part()
            return observer
    if tracker.attempt is None:
        await call.admit_attempt()
    elif observer and not observer.connect_error:
        # The provider's SDK is retrying.
        await tracker.attempt.finish()
        await call.admit_attempt()
    waits_for_cost = not (call.api_format.needs_price or call.call_type in PASS_THROUGH)
    return tracker.create_observer(api_format, waits_for_cost=waits_for_cost)


def _is_model_request(call: ProviderCall, url: str, api_format: ApiFormat | None) -> bool:
    service = call.api_format.service
    if api_format is not None:
        # Bedrock serves embeddings on the same route as text generation.
        is_bedrock_embedding = service == "embedding" and isinstance(api_format, BedrockInvoke)
        if api_format.service == service or is_bedrock_embedding:
            return True
        if call.is_cacheable and service == "chat":
            # A chat call's request to another service is only an auxiliary step.
            return False
    announced_url = call.tracker.announced_url
    return bool(announced_url and url.startswith(announced_url))


@isolate_hook
async def _record_stored_response(request: Any, response: Any) -> None:
    """Record a poll or a deletion by the provider's id, which LiteLLM's result encodes."""
    callback = get_active_callback()
    if callback is None or not PATCH.is_enabled:
        return
    runtime = await callback.runtime_provider.get_runtime()
    send = await stored_responses.wrap_send(
        runtime, request.method, request.url.path, _discard_message, LIVE_TABLE
    )
    await send({"type": "http.response.start", "status": response.status_code})
    await send({"type": "http.response.body", "body": response.content})


async def _discard_message(message: object) -> None:
    pass


@isolate_hook
def _is_stored_response_request(request: Any, options: dict[str, Any]) -> bool:
    return stored_responses.may_be_stored_response_path(request.url.path) and not options.get(
        "stream"
    )


def _wrap_async_send(send: Any) -> Any:
    async def iter_chunks(
        observer: ResponseObserver, source: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[bytes]:
        try:
            async for chunk in source(*args, **kwargs):
                await observer.on_chunk(chunk)
                yield chunk
        except BaseException as error:
            await observer.on_error(error)
            raise
        await observer.on_end()

    @functools.wraps(send)
    async def send_observed(client: Any, request: Any, **options: Any) -> Any:
        try:
            observer = await _create_observer(request)
        except Refused as refusal:
            return build_refusal_response(refusal, request)
        if observer is None:
            response = await send(client, request, **options)
            if _is_stored_response_request(request, options):
                await _record_stored_response(request, response)
            return response
        try:
            response = await send(client, request, **options)
        except BaseException as error:
            await observer.on_error(error)
            raise
        observer.on_headers(response.status_code, response.headers)
        if options.get("stream"):
            response.aiter_bytes = functools.partial(iter_chunks, observer, response.aiter_bytes)
        else:
            await observer.on_chunk(response.content)
            await observer.on_end()
        return response

    return send_observed


def _wrap_sync_send(send: Any) -> Any:
    def iter_chunks(
        observer: ResponseObserver, source: Any, *args: Any, **kwargs: Any
    ) -> Generator[bytes, None, None]:
        source_chunks = source(*args, **kwargs)
        try:
            for chunk in source_chunks:
                run_sync(observer.on_chunk(chunk))
                yield chunk
        except BaseException as error:
            # LiteLLM's sync reader stops at the finish reason, one or two events before the end.
            with suppress(Exception):
                for _ in range(_MAX_TRAILING_READS):
                    if isinstance(error, GeneratorExit) and observer.has_finish_reason:
                        run_sync(observer.on_chunk(next(source_chunks)))
            run_sync(observer.on_error(error))
            raise
        run_sync(observer.on_end())

    def open_reader(observer: ResponseObserver, *args: Any, **kwargs: Any) -> Any:
        generator = iter_chunks(observer, *args, **kwargs)
        observer.set_reader(generator)
        return generator

    @functools.wraps(send)
    def send_observed(client: Any, request: Any, **options: Any) -> Any:
        try:
            observer = run_sync(_create_observer(request))
        except Refused as refusal:
            return build_refusal_response(refusal, request)
        if observer is None:
            response = send(client, request, **options)
            if _is_stored_response_request(request, options):
                run_sync(_record_stored_response(request, response))
            return response
        try:
            response = send(client, request, **options)
        except BaseException as error:
            run_sync(observer.on_error(error))
            raise
        observer.on_headers(response.status_code, response.headers)
        if options.get("stream"):
            response.iter_bytes = functools.partial(open_reader, observer, response.iter_bytes)
        else:
            run_sync(observer.on_chunk(response.content))
            run_sync(observer.on_end())
        return response

    return send_observed


PATCH = LiteLLMPatch(
    "http",
    apply=_apply_patch,
    lost_features="retries inside a provider's SDK count as one attempt; most streams and "
    "all background jobs stay pending",
)
