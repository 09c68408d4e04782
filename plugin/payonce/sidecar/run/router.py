"""The outermost app of a run: checks the token, and selects a provider's app by path prefix."""

import re
from collections.abc import Mapping
from hmac import compare_digest
from urllib.parse import unquote

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.encodings import replace_accept_encoding
from payonce.cache.headers import get_header, remove_headers
from payonce.formats.clients import CODEX, identify_originator
from payonce.sidecar.run.providers import (
    HEADER_TOKEN_SEGMENT,
    TOKEN_HEADER,
    UPLOAD_URL_HEADER,
    UPSTREAM,
    ProviderRoute,
    get_upload_path,
)
from payonce.sidecar.run.summary import RunSummary
from payonce.utils.errors import ConfigError
from payonce.utils.identifiers import hash_sha256

_BATCH_PATH = re.compile(r"/v1/messages/batches(/[^/]+)?")
_RESULTS_URL_BASE = re.compile(rb'("results_url": ?")[^"]*(?=/v1/messages/batches/)')


class RunRouter:
    """An app gets `/TOKEN/PREFIX/path` as `/path`, so it can never store or log the token."""

    def __init__(
        self,
        token: str,
        apps: Mapping[ProviderRoute, ASGIApp],
        summary: RunSummary,
        *,
        is_replay: bool,
    ) -> None:
        self._summary = summary
        self._token = token.encode()
        self._apps = apps
        self._routes = {route.prefix: route for route in apps}
        self._is_replay = is_replay

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, segment, prefix, rest = (scope["raw_path"].decode("latin-1").split("/", 3) + [""] * 3)[
            :4
        ]
        headers = scope["headers"]
        token = segment
        if segment == HEADER_TOKEN_SEGMENT:
            token = get_header(headers, TOKEN_HEADER.encode())
        if not compare_digest(token.encode(), self._token):
            message = "Only the command that payonce run started may use this address."
            return await _build_error(403, "invalid_run_token", message)(scope, receive, send)
        if prefix not in self._routes:
            message = f"Expected one of these path prefixes: {', '.join(sorted(self._routes))}."
            return await _build_error(404, "unknown_provider", message)(scope, receive, send)

        route = self._routes[prefix]
        try:
            # A replay contacts no upstream, and its keys are placeholders.
            upstream = route if self._is_replay else await route.select_upstream(scope)
        except ConfigError as error:
            self._summary.refusal_reasons["misdirected_key"] += 1
            return await _build_error(400, "misdirected_key", str(error))(scope, receive, send)
        origin = f"http://{get_header(headers, b'host')}".encode("latin-1")
        path = route.provider.insert_version(f"/{rest}")
        is_responses_socket = scope["type"] == "websocket" and path.endswith("/responses")
        if is_responses_socket and identify_originator(headers) is CODEX:
            # Only this status makes Codex fall back to HTTP at once.
            message = "payonce run serves Codex over HTTP."
            return await _build_error(426, "http_required", message)(scope, receive, send)
        # `Host` is part of the cache key, which must depend on the upstream and not on the port.
        headers = [
            (b"host", hash_sha256(str(upstream.url)).encode()),
            *remove_headers(headers, b"host", TOKEN_HEADER.encode()),
        ]
        scope = {**scope, "path": unquote(path), "raw_path": path.encode("latin-1")}
        scope |= {"headers": headers, UPSTREAM: upstream}
        self._summary.request_count += scope.get("method") not in ("GET", "HEAD", "OPTIONS")
        base_path = f"/{segment}/{prefix}".encode()

        async def send_to_client(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": _rewrite_urls(message, origin, base_path)}
            await send(message)

        if _BATCH_PATH.fullmatch(path):
            scope["headers"] = replace_accept_encoding(headers, b"identity")
            send = _rewrite_results_urls(send, origin + base_path)
        return await self._apps[route](scope, receive, send_to_client)


def _rewrite_results_urls(send: Send, base_url: bytes) -> Send:
    """Anthropic's SDKs fetch a batch's results from `results_url`, which would bypass the run."""
    body = bytearray()

    async def send_rewritten(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": remove_headers(message["headers"], b"content-length")}
        elif message["type"] == "http.response.body":
            body.extend(message.get("body", b""))
            if message.get("more_body"):
                return
            rewritten = _RESULTS_URL_BASE.sub(lambda match: match[1] + base_url, bytes(body))
            message = {**message, "body": rewritten}
        await send(message)

    return send_rewritten


def _rewrite_urls(message: Message, origin: bytes, base_path: bytes) -> list[tuple[bytes, bytes]]:
    """Return the response's headers, with `base_path` in each URL that a client will request."""
    headers = []
    for name, value in message.get("headers", ()):
        if name == b"location" and value.startswith(b"/") and not value.startswith(b"//"):
            # The relay rewrites a redirect within the upstream to a path.
            value = base_path + value
        elif name == UPLOAD_URL_HEADER and (path := get_upload_path(value.decode("latin-1"))):
            # Google's SDK sends the upload to the host of its base URL, whatever this one's is.
            value = origin + base_path + path.encode("latin-1")
        headers.append((name, value))
    return headers


def _build_error(status: int, code: str, message: str) -> JSONResponse:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return JSONResponse({"error": error}, status)
