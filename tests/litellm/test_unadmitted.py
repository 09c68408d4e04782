import asyncio

import pytest
from litellm.proxy._types import UserAPIKeyAuth

from payonce.formats import resolve_endpoint
from payonce.litellm.proxy.request import ProxyRequest
from payonce.litellm.unadmitted import admit_pass_through
from tests.support import build_chat_body


@pytest.mark.parametrize(
    ("settings", "route", "base_url", "is_option_expected"),
    [
        ({}, "openai", "", True),
        ({}, "openai_passthrough", "https://eu.api.openai.com/v1", True),
        ({}, "openai", "http://127.0.0.1:8000", False),
        ({"stream_usage": False}, "openai", "http://127.0.0.1:8000", False),
        ({"stream_usage": True}, "openai", "http://127.0.0.1:8000", True),
        ({"stream_usage": True}, "mistral", "", False),
    ],
)
def test_pass_through_gets_stream_options_only_for_openai_or_an_explicit_setting(
    enable_callback, monkeypatch, settings, route, base_url, is_option_expected
):
    async def admit_request():
        runtime = await callback.runtime_provider.get_runtime()
        scope = {"path": f"/{route}/v1/chat/completions", "headers": []}
        endpoint = resolve_endpoint(scope["path"])
        request = ProxyRequest(runtime, callback.header_classifier, scope, None, endpoint)
        request.set_auth(UserAPIKeyAuth(api_key="sk-test"), None)
        await admit_pass_through(callback, request, body)
        request.close()

    monkeypatch.setenv("OPENAI_API_BASE", base_url)
    callback = enable_callback(budget_total=1, **settings)
    body = build_chat_body(stream=True)
    asyncio.run(admit_request())
    assert ("stream_options" in body) == is_option_expected
