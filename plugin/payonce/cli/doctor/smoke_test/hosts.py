"""Adapters that give LiteLLM's proxy and Router the same `send_request` method."""

import io
import os
import secrets
import sys
import wave
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import litellm
import yaml

from payonce.cli.doctor.smoke_test.routes import ROUTES, WITHOUT_PASS_THROUGH, SmokeTestRoute
from payonce.formats.values import Json
from payonce.testing.server import serve

# The key of a team that has spent its budget in LiteLLM.
EXHAUSTED_TEAM_KEY = "sk-exhausted-team"

_TEAM_BUDGET = 1000
_DUMMY_KEY = "mock"
_TIMEOUT_SECONDS = 60


class SmokeRequestError(Exception):
    pass


class MissingRouteError(Exception):
    """The installed LiteLLM does not have the route."""


class SmokeTestProxy:
    """`urls` maps each model group to its mock provider. The proxy runs until `stack` closes."""

    def __init__(self, urls: Mapping[str, str], stack: ExitStack) -> None:
        from litellm.proxy.proxy_server import app

        pass_through_endpoints = [
            {"path": route.path, "target": f"{urls[route.group]}/v1/messages", "auth": True}
            for route in ROUTES
            if route.method is None and WITHOUT_PASS_THROUGH not in sys.argv
        ]
        config = {
            "model_list": _build_deployments(urls),
            "router_settings": _build_router_settings(),
            "litellm_settings": {"callbacks": _get_callback_name()},
            "general_settings": {
                "master_key": f"sk-{secrets.token_hex(24)}",
                "custom_auth": "keys.accept_any_key",
                "pass_through_endpoints": pass_through_endpoints,
            },
        }
        Path("keys.py").write_text(f"from {__name__} import accept_any_key\n")
        Path("own.py").write_text("from payonce.litellm import callback\n")
        path = Path("config.yaml").absolute()
        path.write_text(yaml.safe_dump(config))
        os.environ["CONFIG_FILE_PATH"] = str(path)
        self._client = httpx.AsyncClient(
            base_url=stack.enter_context(serve(app)), timeout=_TIMEOUT_SECONDS
        )

    async def send_request(self, route: SmokeTestRoute, group: str, tenant: str) -> None:
        path = route.path.format(model=group)
        headers = {"authorization": f"Bearer {tenant}"}
        body = {"model": group, **route.body}
        try:
            if route.is_upload:
                files = {"file": _build_silent_wav()}
                response = await self._client.post(path, headers=headers, data=body, files=files)
            else:
                response = await self._client.post(path, headers=headers, json=body)
        except httpx.HTTPError as error:
            raise SmokeRequestError(repr(error)) from None
        # FastAPI's default error body. LiteLLM's errors have a different format.
        if response.status_code in (404, 405) and response.text.startswith('{"detail":"'):
            raise MissingRouteError
        if not response.is_success:
            raise SmokeRequestError(f"status {response.status_code}: {response.text}")


class SmokeTestRouter:
    def __init__(self, urls: Mapping[str, str]) -> None:
        from payonce.litellm import PayOnceCallback

        litellm.callbacks = [PayOnceCallback()]
        self._router = litellm.Router(
            _build_deployments(urls), timeout=_TIMEOUT_SECONDS, **_build_router_settings()
        )

    async def send_request(self, route: SmokeTestRoute, group: str, tenant: str) -> None:
        method = getattr(self._router, route.method or "", None)
        if method is None:
            raise MissingRouteError
        arguments = {**route.body, _get_metadata_parameter(route): {"payonce_tenant": tenant}}
        if route.is_upload:
            arguments["file"] = _build_silent_wav()
        try:
            response = await method(model=group, **arguments)
            if route.body.get("stream"):
                async for _ in response:
                    pass
        except Exception as error:
            raise SmokeRequestError(f"{type(error).__name__}: {error}") from None


async def accept_any_key(request: Any, api_key: str) -> Any:
    """Give each key its own team and user, so that it is a tenant at every tenant level."""
    from litellm.proxy._types import UserAPIKeyAuth

    return UserAPIKeyAuth(
        api_key=api_key,
        user_id=api_key,
        team_id=api_key,
        team_max_budget=_TEAM_BUDGET,
        team_spend=_TEAM_BUDGET if api_key == EXHAUSTED_TEAM_KEY else 0,
    )


def requires_callback_file() -> bool:
    """Whether the proxy loads callbacks only from its config's directory, as older releases do."""
    from litellm.proxy.types_utils.utils import get_instance_fn

    try:
        get_instance_fn("json.loads", config_file_path="config.yaml")
    except ImportError:
        return True
    return False


def _get_callback_name() -> str:
    if requires_callback_file():
        return "own.callback"
    return "payonce.litellm.callback"


def _build_deployments(urls: Mapping[str, str]) -> list[Json]:
    deployments = []
    for route in ROUTES:
        base = urls[route.group]
        if not route.model.startswith(("anthropic/", "cohere/")):
            base += "/v1"
        for group in (route.group, route.failing_group):
            params = {"model": route.model, "api_base": base, "api_key": f"{_DUMMY_KEY}-{group}"}
            deployments.append({"model_name": group, "litellm_params": params})
    return deployments


def _build_router_settings() -> Json:
    fallbacks = [{route.failing_group: [route.group]} for route in ROUTES]
    return {"num_retries": 0, "disable_cooldowns": True, "fallbacks": fallbacks}


def _get_metadata_parameter(route: SmokeTestRoute) -> str:
    """Return `litellm_metadata` on routes where `metadata` is a field of the provider's API."""
    if route.path.startswith(("/v1/responses", "/v1/messages", "/v1beta/")):
        return "litellm_metadata"
    return "metadata"


def _build_silent_wav() -> tuple[str, bytes, str]:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(16000))
    return ("silence.wav", buffer.getvalue(), "audio/wav")
