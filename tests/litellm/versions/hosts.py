"""A common interface for calling the SDK, a Router and the proxy."""

import asyncio
import contextlib
import json

import httpx
import litellm

from payonce.litellm.patches import PATCHES
from tests.litellm.sdk.calls import (
    CALL_KINDS,
    TEXT_KINDS,
    build_deployment,
    read_result,
    run_function,
)
from tests.redis_server import wait_until
from tests.support import build_auth_headers, read_records

ZERO_BUDGET_KEY = "sk-broke"
PATHS = {
    "acompletion": "/v1/chat/completions",
    "atext_completion": "/v1/completions",
    "aresponses": "/v1/responses",
    "anthropic_messages": "/v1/messages",
    "aembedding": "/v1/embeddings",
    "arerank": "/v1/rerank",
}
_CONNECTION = ("model", "aws_region_name", "aws_access_key_id", "aws_secret_access_key")


def build_router_config(provider, kinds=CALL_KINDS):
    """For each kind: a single deployment, a group of two for retries, and one with a fallback."""
    models = []
    for kind in kinds:
        _, _, arguments = CALL_KINDS[kind]
        params = {name: arguments[name] for name in _CONNECTION if name in arguments}
        model = params.pop("model")
        models.append(build_deployment(kind, model, provider, **params))
        models.append(build_deployment(f"{kind}-fallback", model, provider, **params))
        for key in ("one", "two"):
            models.append(build_deployment(f"{kind}-retry", model, provider, api_key=key, **params))
    fallbacks = [{f"{kind}-fallback": [kind]} for kind in kinds]
    return models, {"num_retries": 0, "disable_cooldowns": True, "fallbacks": fallbacks}


def build_body(kind, **extra):
    body = {name: value for name, value in CALL_KINDS[kind][2].items() if name not in _CONNECTION}
    if kind in TEXT_KINDS:
        body["temperature"] = 0
    return {**body, **extra}


class BaseHost:
    def __init__(self, directory):
        self.directory = directory
        self._existing_records = {json.dumps(record) for record in read_records(directory)}

    def read_new_records(self, kind, at_least=0):
        """Return the ledger records written since this host was created."""

        def read():
            return [
                r
                for r in read_records(self.directory, kind)
                if json.dumps(r) not in self._existing_records
            ]

        wait_until(lambda: len(read()) >= at_least)
        return read()


class SdkHost(BaseHost):
    def __init__(self, directory, provider, mode):
        super().__init__(directory)
        self._provider = provider
        self._mode = mode

    def send_call(self, kind, tenant, *, on_failure=None, **extra):
        """`on_failure` is "retry" or "fallback"."""
        return run_function(
            self._get_target(kind),
            self._get_function_name(kind),
            **self._build_arguments(kind, tenant, on_failure, extra),
        )

    def send_and_disconnect(self, kind, tenant, *, stream):
        function = getattr(self._get_target(kind), self._get_function_name(kind))
        arguments = self._build_arguments(kind, tenant, None, {"stream": True} if stream else {})

        async def cancel_call():
            task = asyncio.create_task(read_result(function(**arguments)))
            await asyncio.to_thread(self._provider.wait_for, 1)
            await asyncio.sleep(0.1)
            task.cancel()
            await asyncio.wait([task])

        asyncio.run(cancel_call())

    def set_patch_enabled(self, name, is_enabled):
        (patch,) = [patch for patch in PATCHES if patch.name == name]
        if is_enabled:
            patch.enable()
        else:
            patch.disable()

    def _get_target(self, kind):
        return litellm

    def _get_function_name(self, kind):
        return CALL_KINDS[kind][self._mode == "async"]

    def _build_arguments(self, kind, tenant, on_failure, extra):
        is_forwarded = kind.startswith(("responses", "messages"))
        metadata = {"litellm_metadata" if is_forwarded else "metadata": {"payonce_tenant": tenant}}
        return {
            **self._build_routing_params(kind, on_failure),
            **build_body(kind, **extra),
            **metadata,
        }

    def _build_routing_params(self, kind, on_failure):
        arguments = CALL_KINDS[kind][2]
        params = {
            **arguments,
            **build_deployment(kind, arguments["model"], self._provider)["litellm_params"],
        }
        if on_failure == "retry":
            params["num_retries"] = 1
        if on_failure == "fallback":
            params["fallbacks"] = [arguments["model"] + "-2024-07-18"]
        return params


class RouterHost(SdkHost):
    def __init__(self, directory, provider, mode):
        super().__init__(directory, provider, mode)
        self._routers_by_kind = {}

    def _get_target(self, kind):
        """One Router for each kind, because each deployment adds 10 ms to its construction."""
        if kind not in self._routers_by_kind:
            models, options = build_router_config(self._provider, [kind])
            self._routers_by_kind[kind] = litellm.Router(models, **options)
        return self._routers_by_kind[kind]

    def _get_function_name(self, kind):
        return super()._get_function_name(kind).replace("anthropic_messages", "aanthropic_messages")

    def _build_routing_params(self, kind, on_failure):
        return _build_group_params(kind, on_failure)


class ProxyHost(BaseHost):
    def __init__(self, server, provider):
        super().__init__(server.directory)
        self._client = server.client
        self._provider = provider

    def send_call(self, kind, tenant, *, on_failure=None, **extra):
        body = {**_build_group_params(kind, on_failure), **build_body(kind, **extra)}
        response = self._client.post(
            PATHS[CALL_KINDS[kind][1]], json=body, headers=build_auth_headers(tenant)
        )
        if not response.is_success:
            raise RuntimeError(f"{response.status_code} {response.text}")
        return normalize_response(response)

    def send_and_disconnect(self, kind, tenant, *, stream):
        body = {"model": kind, **build_body(kind, stream=stream)}
        path = PATHS[CALL_KINDS[kind][1]]
        with contextlib.suppress(httpx.TimeoutException):
            self._client.post(path, json=body, headers=build_auth_headers(tenant), timeout=1.5)
        self._provider.wait_for(1)

    def set_patch_enabled(self, name, is_enabled):
        self._client.post(
            "/test/patch", params={"name": name, "is_enabled": is_enabled}
        ).raise_for_status()


def _build_group_params(kind, on_failure):
    if on_failure is None:
        return {"model": kind}
    return {"model": f"{kind}-{on_failure}", "num_retries": int(on_failure == "retry")}


def normalize_response(response):
    """Parse the body and remove Responses ids, which the proxy re-encrypts for each response."""
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    parsed = [json.loads(line) if line.startswith("{") else line for line in lines]
    for item in parsed:
        for part in (item, item.get("response", {})) if isinstance(item, dict) else ():
            if part.get("object") == "response":
                part.pop("id")
    return parsed
