"""Passes the caller and the deployment that LiteLLM resolved to a metered WebSocket session."""

from typing import Any

from payonce.asgi.sockets.admission import SocketDeployment
from payonce.asgi.sockets.session import current_session
from payonce.budget.refusal import Refused
from payonce.fallback.target import UpstreamTarget
from payonce.formats.values import as_str
from payonce.litellm import arguments, deployments
from payonce.litellm.arguments import Kwargs
from payonce.litellm.base import BaseCallback, get_proxy_server
from payonce.litellm.prices import LIVE_TABLE
from payonce.litellm.proxy import callers
from payonce.litellm.refusal import LiteLLMRefusal
from payonce.pipeline.context import current_request

_SOCKET_CALL_TYPES = frozenset({"_arealtime", "_aresponses_websocket", "pass_through_endpoint"})


def is_metered(call_type: str) -> bool:
    """Whether this call is a WebSocket whose responses `SocketSession` records."""
    session = current_session.get()
    return session is not None and session.is_metered and call_type in _SOCKET_CALL_TYPES


async def attach_call(
    callback: BaseCallback, call_type: str, kwargs: Kwargs, auth: Any = None
) -> bool:
    """Return True if the call needs no attempt of its own. Raise LiteLLMRefusal on no budget."""
    session = current_session.get()
    if session is None:
        return False
    if call_type == "responses" and kwargs.get("stream") and session.latest_request:
        # For a provider without WebSockets, LiteLLM makes this HTTP call for each
        # `response.create`. Its attempt replaces the session's reservation.
        current_request.set(session.latest_request)
    if call_type not in _SOCKET_CALL_TYPES:
        return False
    caller = deployment = None
    if get_proxy_server():
        auth = auth or callers.get_auth(kwargs) or kwargs.get("user_api_key_dict")
        caller = callers.resolve_auxiliary_caller(
            await callback.runtime_provider.get_runtime(), auth, kwargs
        )
    if call_type != "pass_through_endpoint":
        group = as_str(arguments.get_metadata(kwargs).get("model_group"))
        target = deployments.build_target(deployments.get_proxy_router(), kwargs)
        deployment = SocketDeployment(group or as_str(kwargs.get("model")), target, _find_target)
    try:
        await session.attach(caller, deployment)
    except Refused as refusal:
        raise LiteLLMRefusal(refusal, as_str(kwargs.get("model")), in_router=True) from None
    return session.is_metered


def _find_target(session_target: UpstreamTarget, model: str) -> UpstreamTarget:
    """`model` is another group of the proxy, or another model at the session's provider."""
    router = deployments.get_proxy_router()
    for deployment in deployments.list_deployments(router, model):
        kwargs = {**deployment["litellm_params"], "model_info": deployment["model_info"]}
        return deployments.build_target(router, kwargs)
    return UpstreamTarget(
        model, session_target.provider, region=session_target.region, table=LIVE_TABLE
    )
