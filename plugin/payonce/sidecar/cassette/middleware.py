"""The ASGI layer that replays a cassette's responses, and records those of the app behind it."""

import re

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.connection import ClientConnection
from payonce.asgi.decompression import decompress_body
from payonce.asgi.encodings import replace_accept_encoding
from payonce.asgi.forwarding import RELAYED
from payonce.asgi.responses import send_bytes, send_refusal
from payonce.budget.refusal import Refused
from payonce.cache.entry import Headers
from payonce.cache.headers import get_header
from payonce.formats import resolve_endpoint
from payonce.formats.meter import MAX_RESPONSE_BYTES, ResponseMeter
from payonce.formats.values import InvalidBodyError
from payonce.runtime.body_limiter import BodyMemoryLimiter
from payonce.sidecar.cassette.cassette import Cassette, CassetteLookup
from payonce.sidecar.cassette.environment import get_key_type
from payonce.sidecar.cassette.file import FORMAT_VERSION, RecordedResponse, Recording
from payonce.sidecar.cassette.requests import (
    UNKNOWN_FORMAT,
    IncomingRequest,
    find_secrets,
    get_api_format,
)
from payonce.sidecar.cassette.responses import build_recorded_response
from payonce.sidecar.cassette.substitution import substitute_text
from payonce.sidecar.run.providers import UPLOAD_URL_HEADER, get_upload_path
from payonce.sidecar.run.summary import RunSummary
from payonce.utils.concurrency import run_in_thread

# Other errors depend on the credential, the load or the time, not on the request.
_RECORDED_ERROR_STATUSES = (400, 404, 405, 410, 413, 415, 422)
# The requests or responses of these routes contain credentials, or the names of an account.
_CREDENTIAL_PATH = re.compile(
    r"/(client_secrets|(realtime|live|chatkit)/\w*sessions|auth_tokens|oauth|me|keys?|api_keys"
    r"|organizations?|vaults|credentials|tunnels|webhooks|webhook_endpoints|payonce)(/|$)"
)
_HIT_HEADER = (b"cache-status", b"payonce; hit; detail=cassette")


class CassetteMiddleware:
    """`provider` names the API that `app` serves. A replay never calls `app`."""

    def __init__(
        self, app: ASGIApp, cassette: Cassette, provider: str, summary: RunSummary
    ) -> None:
        self._app = app
        self._cassette = cassette
        self._provider = provider
        self._summary = summary
        self._limiter = BodyMemoryLimiter(cassette.max_request_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await self._handle_socket(scope, receive, send)
        if scope["method"] in ("HEAD", "OPTIONS"):
            # Clients send these only to open or check a connection.
            if self._cassette.options.is_replay:
                return await send_bytes(send, 200, b"", [])
            return await self._app(scope, receive, send)
        if _CREDENTIAL_PATH.search(scope["path"]) and not resolve_endpoint(scope["path"]):
            return await self._bypass(scope, receive, send, "the route carries credentials")
        client = ClientConnection(receive, self._cassette.max_request_bytes, self._limiter)
        try:
            length = get_header(scope["headers"], b"content-length").encode()
            await client.read_body(length, is_authenticated=True)
            if client.read_status == "complete":
                return await self._handle_request(scope, client, send)
            reason = "the request body exceeds PAYONCE_MAX_REQUEST_BYTES"
            return await self._bypass(scope, client.receive, send, reason)
        except ClientDisconnect:
            return None
        finally:
            client.close()

    async def _handle_request(self, scope: Scope, client: ClientConnection, send: Send) -> None:
        cassette = self._cassette
        target = (self._provider, scope["method"], scope["path"], scope["query_string"])
        lookup = await cassette.look_up(
            IncomingRequest(*target, scope["headers"], client.get_body())
        )
        if recording := await cassette.take_recording(lookup):
            if (
                recording.response.status < 300
                and get_api_format(lookup.request) is not UNKNOWN_FORMAT
            ):
                self._summary.add_saving(recording.cost_usd)
            body = await run_in_thread(cassette.build_body, lookup, recording)
            return await _send_response(send, recording.response, body)
        if cassette.options.is_replay:
            return await self._send_miss(scope, send, await cassette.record_miss(lookup))
        recorder = ResponseRecorder(cassette, lookup, scope, send, self._summary)
        scope["headers"] = replace_accept_encoding(scope["headers"], b"identity")
        client.watch(recorder.handle_disconnect, immediately=True)
        try:
            return await self._app(scope, client.receive, recorder.send_message)
        finally:
            recorder.discard_response("it was incomplete")

    async def _handle_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self._cassette.options.is_replay or scope["path"].endswith("/responses")):
            self._cassette.unrecorded_reasons["a WebSocket"] += 1
            return await self._app(scope, receive, send)
        message = "A cassette records only HTTP."
        if not scope["path"].endswith("/responses"):
            message = self._cassette.add_miss(f"the WebSocket {scope['path']}", message)
        # With this status, a client of the Responses API falls back to HTTP.
        body = UNKNOWN_FORMAT.build_error_body(426, "http_required", message, {})
        return await JSONResponse(body, 426)(scope, receive, send)

    async def _bypass(self, scope: Scope, receive: Receive, send: Send, reason: str) -> None:
        if not self._cassette.options.is_replay:
            self._cassette.unrecorded_reasons[reason] += 1
            return await self._app(scope, receive, send)
        target = f"{scope['method']} {scope['path']}"
        message = self._cassette.add_miss(target, f"It is never recorded: {reason}.")
        return await self._send_miss(scope, send, message)

    async def _send_miss(self, scope: Scope, send: Send, message: str) -> None:
        """Codex retries a 424, and Claude Code a 400."""
        endpoint = resolve_endpoint(scope["path"])
        api_format = endpoint.api_format if endpoint else UNKNOWN_FORMAT
        family = api_format.provider_family if endpoint else self._provider
        refusal = Refused(message, code="replay_miss", status=400 if "openai" in family else 424)
        await send_refusal(send, api_format, refusal, [])


class ResponseRecorder:
    """Records one response before its last bytes reach the client, which may then exit."""

    def __init__(
        self,
        cassette: Cassette,
        lookup: CassetteLookup,
        scope: Scope,
        send: Send,
        summary: RunSummary,
    ) -> None:
        self._cassette = cassette
        self._lookup = lookup
        self._scope = scope
        self._send = send
        self._summary = summary
        self._sample = lookup.sequence.start_sample()
        self._meter = ResponseMeter(get_api_format(lookup.request))
        self._is_open = True
        self._status = 0
        self._headers: Headers = []
        self._body = bytearray()

    async def handle_disconnect(self) -> None:
        self.discard_response("the client disconnected")

    def discard_response(self, reason: str) -> None:
        if self._is_open:
            self._is_open = False
            self._cassette.unrecorded_reasons[reason] += 1
        self._lookup.sequence.end_sample(self._sample)

    async def send_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = status = message["status"]
            self._headers = list(message.get("headers", ()))
            is_upstream_error = status in _RECORDED_ERROR_STATUSES and RELAYED in self._scope
            if not (status < 300 or is_upstream_error):
                self.discard_response(f"status {status}")
        elif self._is_open and message["type"] == "http.response.body":
            await self._read_chunk(message.get("body", b""), is_last=not message.get("more_body"))
        await self._send(message)

    async def _read_chunk(self, chunk: bytes, *, is_last: bool) -> None:
        meter, headers = self._meter, self._headers
        self._body += chunk
        if len(self._body) > MAX_RESPONSE_BYTES:
            return self.discard_response(f"it exceeds {MAX_RESPONSE_BYTES} bytes")
        is_last = is_last or get_header(headers, b"content-length") == str(len(self._body))
        is_metered = self._status < 300 and meter.api_format is not UNKNOWN_FORMAT
        encoding = get_header(headers, b"content-encoding")
        if is_metered and not encoding:
            meter.feed(chunk)
        # A client may disconnect at a stream's terminal event.
        if not (is_last or meter.finished):
            return None
        self._is_open = False
        response = await run_in_thread(self._build_response, encoding, is_metered)
        if isinstance(response, str):
            self._cassette.unrecorded_reasons[response] += 1
            return None
        lookup = self._lookup
        recording = Recording(
            *(FORMAT_VERSION, lookup.request, response, self._sample, lookup.dates),
            key_type=get_key_type(self._scope["headers"], self._cassette.environment),
            cost_usd=self._summary.get_request_cost(get_header(headers, b"x-payonce-request-id")),
        )
        return await self._cassette.add_recording(lookup, recording)

    def _build_response(self, encoding: str, is_metered: bool) -> RecordedResponse | str:
        """Return the recorded form of the response, or the reason why it is not recorded."""
        meter, headers = self._meter, self._headers
        try:
            body = decompress_body(bytes(self._body), encoding, MAX_RESPONSE_BYTES)
        except InvalidBodyError as error:
            return str(error)
        if body is None:
            return f"it exceeds {MAX_RESPONSE_BYTES} bytes"
        if is_metered:
            if encoding:
                meter.feed(body)
            meter.end()
            reasons = meter.state.finish_reasons
            if "error" in reasons:
                return "it contains an error"
            if meter.is_stream and not (meter.finished or meter.state.is_running):
                return "it was incomplete"
            if "truncated" in reasons and get_header(headers, b"x-payonce-output-limit"):
                return "the budget's output limit truncated it"
        substitutions = [*find_secrets(headers), *self._lookup.substitutions]
        content_type = get_header(headers, b"content-type")
        try:
            response = build_recorded_response(self._status, content_type, body, substitutions)
        except RecursionError:
            return "its JSON is nested too deeply"
        if path := get_upload_path(get_header(headers, UPLOAD_URL_HEADER)):
            response.headers["x-goog-upload-url"] = substitute_text(path, substitutions)
        if status := get_header(headers, b"x-goog-upload-status"):
            response.headers["x-goog-upload-status"] = status
        return response


async def _send_response(send: Send, response: RecordedResponse, body: bytes) -> None:
    fields = [("content-type", response.content_type), *response.headers.items()]
    headers = [(name.encode(), value.encode()) for name, value in fields if value]
    await send_bytes(send, response.status, body, [_HIT_HEADER, *headers])
