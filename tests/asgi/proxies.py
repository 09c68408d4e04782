"""ASGI apps that run between the middleware and the mock provider."""

import json

import httpx
from starlette.responses import Response

import payonce

KEYS = ("sk-real", "sk-real-1", "sk-real-2", "sk-real-admin")
PRIMARY = {"provider": "openai", "model": "metered"}
HALF_PRICE = {"input_cost_per_token": 0, "output_cost_per_token": 0.0005}
BACKUP = {"provider": "backup", "model": "backup-model", "prices": HALF_PRICE}


def require_api_key(app, statuses_by_key, headers=None):
    """Accept the keys in `KEYS`, unless `statuses_by_key` has an error status for the key."""

    async def check_key(scope, receive, send):
        key = dict(scope["headers"]).get(b"authorization", b"").decode().removeprefix("Bearer ")
        if status := statuses_by_key.get(key, None if key in KEYS else 401):
            await Response(status_code=status)(scope, receive, send)
        elif not scope["path"].endswith("/completions"):
            await Response(headers=headers)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return check_key


def create_provider_client(provider):
    return httpx.AsyncClient(transport=httpx.ASGITransport(provider), base_url="http://provider")


async def send_attempt(provider, body, path="/v1/chat/completions", /, **target):
    """Send `body` to `provider` inside `payonce.attempt`."""
    async with create_provider_client(provider) as client, payonce.attempt(body, **target) as call:
        response = await client.post(path, json=call.body)
        call.finish(response.status_code, response.content)
    return response


async def run_fallback_loop(provider, body, path, targets):
    """Return the first successful response, or the first failure if every target fails."""
    responses = []
    for target in targets:
        try:
            response = await send_attempt(provider, body, path, **target)
        except payonce.Refused as refusal:
            response = httpx.Response(refusal.status)
        if response.is_success and b'"refusal":"' not in response.content:
            return response
        responses.append(response)
    return responses[0]


def create_handler_app(handler):
    """Return a `host` factory whose app sends the response of `handler(provider, body, path)`."""

    def create_app(provider):
        async def app(scope, receive, send):
            body = json.loads((await receive())["body"])
            response = await handler(provider, body, scope["path"])
            await Response(response.content, response.status_code)(scope, receive, send)

        return app

    return create_app


def create_fallback_app(*targets):
    return create_handler_app(lambda *request: run_fallback_loop(*request, targets))
