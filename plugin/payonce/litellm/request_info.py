"""Builds the `RequestInfo` of a request from its first LiteLLM call."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from payonce.cache.controls import NO_CONTROLS, merge_header_controls
from payonce.cache.headers import HeaderClassifier, hash_credentials
from payonce.formats import ApiEndpoint
from payonce.formats.base import ApiFormat
from payonce.formats.values import Json, as_dict, as_str
from payonce.litellm import arguments
from payonce.litellm.arguments import Kwargs
from payonce.litellm.base import get_proxy_server
from payonce.litellm.proxy import callers
from payonce.pipeline.context import resolve_unattributed_caller
from payonce.pipeline.parsing import ParsedRequestBody, analyze_body, build_unreadable_body
from payonce.pipeline.request_info import RequestInfo
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import Identity, ResolvedCaller
from payonce.utils.concurrency import run_in_thread

# In these formats `metadata` is sent to the provider, which may echo it in the response.
_FORMATS_WITH_METADATA = ("openai_responses", "anthropic_messages")
_MAX_CALL_ID_LENGTH = 200


class InitialCall(Struct, frozen=True):
    api_format: ApiFormat
    # The requested name: a Router's model group or a provider's model.
    model: str
    kwargs: Kwargs
    # The parsed body, or an error message if the body cannot be a cache key.
    body: Json | str
    route: object
    is_large: bool

    @property
    def call_id(self) -> str | None:
        return as_str(self.kwargs.get("litellm_call_id"))[:_MAX_CALL_ID_LENGTH] or None

    async def parse_body(self, runtime: Runtime, extra_fields: Json) -> ParsedRequestBody:
        """`extra_fields` are fields outside `body` that may affect the response."""
        endpoint = ApiEndpoint(self.api_format, "", self.model)
        if isinstance(self.body, str):
            return build_unreadable_body(endpoint, self.body)
        body = {**extra_fields, **self.body, "model": arguments.get_model_override(self.kwargs)}
        if self.is_large:
            return await run_in_thread(
                analyze_body,
                endpoint,
                body,
                runtime.settings,
                True,
                pool=runtime.large_body_executor,
            )
        return analyze_body(endpoint, body, runtime.settings)


async def build_request_info(
    runtime: Runtime, header_classifier: HeaderClassifier, call: InitialCall, auth: Any
) -> RequestInfo:
    """For an SDK or Router call, or an auxiliary call that the proxy makes for `auth`."""
    kwargs = call.kwargs
    extra_fields = {}
    if call.api_format.name in _FORMATS_WITH_METADATA:
        metadata = as_dict(kwargs.get("metadata"))
        extra_fields["metadata"] = {k: v for k, v in metadata.items() if isinstance(v, str)}
    parsed_body = await call.parse_body(runtime, extra_fields)
    raw_headers = arguments.get_extra_headers(kwargs)
    headers = header_classifier.classify_headers(raw_headers)
    controls = merge_header_controls(
        NO_CONTROLS if get_proxy_server() else parsed_body.controls, headers.controls
    )
    # A Router (which sets `model_info`) passes `caching=False` by default, so it is ignored there.
    if kwargs.get("caching") is False and "model_info" not in kwargs:
        controls = replace(controls, no_store=True)
    request_target = ("litellm", call.route, hash_credentials(headers.credentials))
    caller = _resolve_caller(runtime, auth, kwargs, as_str(kwargs.get("user")) or parsed_body.user)
    if session_name := headers.session_name or as_str(kwargs.get("litellm_session_id")):
        caller = runtime.callers.assign_session(caller, session_name)
    return RequestInfo(
        parsed_body, caller, controls, headers.keyed, request_target, raw_headers, call.call_id
    )


def _resolve_caller(runtime: Runtime, auth: Any, kwargs: Kwargs, end_user: str) -> ResolvedCaller:
    if get_proxy_server():
        return callers.resolve_auxiliary_caller(runtime, auth, kwargs)
    tenant = arguments.get_tenant(kwargs)
    may_reuse = True
    if tenant is None:
        unattributed_caller = resolve_unattributed_caller(runtime)
        if unattributed_caller is not None:
            return unattributed_caller
        tenant, may_reuse = arguments.hash_credential(kwargs)
    identity = Identity(tenant, end_user=end_user, tags=arguments.get_tags(kwargs))
    return runtime.callers.resolve_caller(identity, may_reuse=may_reuse)
