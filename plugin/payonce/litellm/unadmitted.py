"""Admits or records the calls that skip LiteLLM's deployment hook, such as pass-through routes.

The `http` patch admits most of them when they are sent. A call that also bypasses it is recorded
afterwards, and later calls of the same kind are checked in `log_pre_api_call`.
"""

import json
import os
from contextlib import suppress
from urllib.parse import urlsplit

from cachetools import LRUCache

from payonce.budget.refusal import Refused
from payonce.config.settings import Settings
from payonce.formats import select_endpoint
from payonce.formats.values import Json, as_dict, as_str
from payonce.litellm import call_types, sockets, unadmitted
from payonce.litellm.arguments import Kwargs
from payonce.litellm.base import BaseCallback
from payonce.litellm.provider_call import ProviderCall, current_call, get_logged_call
from payonce.litellm.proxy.request import ProxyRequest, current_proxy_request
from payonce.litellm.refusal import RefusalSignal
from payonce.litellm.response_observer import resolve_api_format
from payonce.litellm.routed_request import RoutedRequest
from payonce.litellm.routing import get_or_create_request
from payonce.utils.log import log

_PASS_THROUGH_CALL_TYPE = "pass_through_endpoint"
_OPENAI_PREFIXES = ("/openai/", "/openai_passthrough/")

_ATTRIBUTION_PARAMS = (
    "metadata",
    "litellm_metadata",
    "model_info",
    "api_key",
    "proxy_server_request",
)
_MAX_KINDS = 1000

# The kinds of call that have reached a provider without a reservation.
_unchecked_kinds: LRUCache[str, bool] = LRUCache(_MAX_KINDS)


class _LoggingStub:
    """Replaces LiteLLM's logging object, of which logging hooks receive only the details."""

    def __init__(self, details: Json) -> None:
        self.model_call_details = details


def was_sent_unchecked(kind: str) -> bool:
    return kind in _unchecked_kinds


def get_call_kind(call_type: str) -> str:
    """Each pass-through path is a separate kind, because each may have a different upstream."""
    proxy_request = current_proxy_request.get()
    if call_type == _PASS_THROUGH_CALL_TYPE and proxy_request:
        return f"{call_type} {proxy_request.path[:200]}"
    return call_type


async def check_outgoing_call(callback: BaseCallback, details: Json, *, check_now: bool) -> None:
    """Handle `log_pre_api_call`. `check_now` means that no patch will see the HTTP request."""
    additional_args = as_dict(details.get("additional_args"))
    # This hook also runs, with nothing to send, for a rejected proxy request and for a mock.
    if not (additional_args.get("api_base") or additional_args.get("complete_input_dict")):
        return
    call_type = call_types.normalize_call_type(details.get("call_type"))
    url = _get_url(additional_args)
    logged_call = get_logged_call(details)
    if (
        logged_call
        and logged_call.is_open
        and logged_call.is_admitted
        and current_call.get() is None
    ):
        # LiteLLM may run the deployment hook in another context than the call.
        current_call.set(logged_call)
    call = current_call.get()
    if call and call.is_open and call.matches_details(details):
        call.tracker.set_announced_url(url)
        if call.is_admitted and call.tracker.attempt is None:
            # LiteLLM has ignored the mock.
            await _admit_or_stop(call)
        return
    if call_types.is_free(call_type) or sockets.is_metered(call_type):
        return
    if call and call.is_open and call.is_running and get_logged_call(details) is None:
        call.tracker.set_announced_url(url)
        return
    kind = get_call_kind(call_type)
    if call_type == _PASS_THROUGH_CALL_TYPE and not was_sent_unchecked(kind):
        # Most are not model calls. A nonzero `response_cost` in the success event identifies one.
        details["payonce_kind"] = kind
        return
    call = await _open_call(callback, details)
    if call and (check_now or was_sent_unchecked(kind)):
        await _admit_or_stop(call)


async def _admit_or_stop(call: ProviderCall) -> None:
    try:
        await call.admit_attempt()
    except Refused as refusal:
        await call.on_end(refusal)
        raise RefusalSignal(call.request.build_refusal(refusal)) from None


async def record_unadmitted_call(callback: BaseCallback, details: Json) -> ProviderCall | None:
    """Return the call of `details`, after adding an attempt if it was sent without one."""
    call = current_call.get()
    if call is None or not call.matches_details(details):
        call = get_logged_call(details)
    kind = details.pop("payonce_kind", None)
    if kind and details.get("response_cost"):
        call = await _open_call(callback, details)
    if call is None or not _is_unadmitted(call):
        return call
    kind = kind or call.call_type
    if not was_sent_unchecked(kind):
        _unchecked_kinds[kind] = True
        log.warning(
            "payonce: a LiteLLM call (%s) reached its provider without a budget check. It is "
            "recorded now, and from now on such calls are refused once a budget is spent.",
            kind,
        )
    call.request.context.runtime.counters.counts["faults", "call_unadmitted"] += 1
    await call.admit_attempt(enforce=False)
    return call


def _is_unadmitted(call: ProviderCall) -> bool:
    is_sent = call.is_open and call.tracker.announced_url is not None
    return is_sent and call.tracker.attempt is None and not call.request.refusal


async def _open_call(callback: BaseCallback, details: Json) -> ProviderCall | None:
    call_type = call_types.normalize_call_type(details.get("call_type"))
    kwargs = _rebuild_kwargs(details)
    api_format = resolve_api_format(urlsplit(kwargs["api_base"]).path)
    if api_format is None and call_type in call_types.PASS_THROUGH:
        api_format = call_types.UNKNOWN_FORMAT
    api_format = api_format or call_types.get_paid_format(call_type, kwargs)
    if api_format is None:
        return None
    previous_call = get_logged_call(details)
    request = get_or_create_request(
        callback, kwargs, previous_call.request if previous_call else None
    )
    call = ProviderCall(request, call_type, api_format, kwargs)
    await call.open(await callback.runtime_provider.get_runtime())
    await request.look_up_cache(can_serve=False)
    call.tracker.set_announced_url(kwargs["api_base"])
    return call


def _rebuild_kwargs(details: Json) -> Kwargs:
    """Return the provider request's body, plus the parameters that identify caller and target."""
    additional_args = as_dict(details.get("additional_args"))
    body = additional_args.get("complete_input_dict")
    if isinstance(body, str | bytes):
        with suppress(ValueError):
            body = json.loads(body)
    params = as_dict(details.get("litellm_params"))
    kwargs = {
        **as_dict(body),
        **{name: params[name] for name in _ATTRIBUTION_PARAMS if params.get(name)},
    }
    return kwargs | {
        "model": as_str(details.get("model")),
        "custom_llm_provider": details.get("custom_llm_provider"),
        "api_base": _get_url(additional_args),
        "fallback_depth": params.get("fallback_depth"),
        "litellm_call_id": details.get("litellm_call_id"),
        "litellm_logging_obj": _LoggingStub(details),
    }


def _get_url(additional_args: Json) -> str:
    return str(additional_args.get("api_base") or "")


def _accepts_stream_options(settings: Settings, path: str) -> bool:
    """Whether the upstream of `path` is known to accept `stream_options`; there is no retry."""
    if not path.startswith(_OPENAI_PREFIXES):
        return False
    base_url = os.environ.get("OPENAI_API_BASE")
    is_openai = not base_url or f".{urlsplit(base_url).hostname}".endswith(".api.openai.com")
    return is_openai or (settings.stream_usage and "stream_usage" in settings.model_fields_set)


async def admit_pass_through(
    callback: BaseCallback, proxy_request: ProxyRequest, data: Json
) -> None:
    """Admit the request if its path has a known format, or LiteLLM has priced that path before."""
    if endpoint := select_endpoint(proxy_request.endpoint, data):
        api_format = endpoint.api_format
        model = endpoint.model or as_str(data.get("model"))
    elif unadmitted.was_sent_unchecked(unadmitted.get_call_kind(_PASS_THROUGH_CALL_TYPE)):
        api_format = call_types.UNKNOWN_FORMAT
        model = as_str(data.get("model"))
    else:
        return
    request = RoutedRequest(callback, proxy_request)
    call = ProviderCall(request, _PASS_THROUGH_CALL_TYPE, api_format, {**data, "model": model})
    await call.open(await callback.runtime_provider.get_runtime())
    await call.admit(is_wrapped=False)
    attempt, settings = call.tracker.attempt, callback.runtime_provider.settings
    if attempt and attempt.hides_usage and _accepts_stream_options(settings, proxy_request.path):
        data["stream_options"] = as_dict(data.get("stream_options")) | {"include_usage": True}
        proxy_request.hide_usage(api_format)
