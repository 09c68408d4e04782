"""Measures a batch input file during its upload, so that the batch's cost can be reserved.

Each request is one line of JSON, so the multipart form needs no parsing: any line that does not
start with `{` is skipped.
"""

import re
from base64 import urlsafe_b64decode

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from payonce.asgi.encodings import restrict_accept_encoding
from payonce.cache.headers import get_header
from payonce.formats.batches import UploadedFile
from payonce.formats.meter import ResponseMeter
from payonce.pipeline.plan import AttemptServices
from payonce.pricing.batches import BatchSize
from payonce.runtime.body_limiter import UNCOUNTED_BYTES, BodyMemoryLimiter
from payonce.utils.concurrency import run_in_thread

# A large file goes in parts, to OpenAI's `/uploads` or under Gemini's `upload_id`.
_PATH = re.compile(r"/(?:files(?:/upload)?|uploads/(?P<id>[^/]+)/(?:parts|complete))/?$")
_UPLOAD_ID = re.compile(r"(?:^|&)upload_id=(?P<id>[^&]+)")
_LITELLM_FILE_ID = re.compile(r"(?:litellm:|litellm_proxy:.*?;llm_output_file_id,)(?P<id>[^;]+)")
_LINE_PADDING = b" \t\r\xef\xbb\xbf"
_MAX_RESPONSE_BYTES = 64 << 10
_RESPONSE_FORMAT = UploadedFile()
# Set in the scope, so that an inner layer does not add the same part again.
_MEASURED_SCOPE_KEY = "payonce.upload_measured"


def is_upload(scope: Scope) -> bool:
    path = scope["path"]
    if scope["method"] != "POST" or _PATH.search(path) is None or _MEASURED_SCOPE_KEY in scope:
        return False
    is_form = get_header(scope["headers"], b"content-type").lower().startswith("multipart/")
    return is_form or "/upload" in path


class BatchUpload:
    """Passes the request and response through unchanged, and buffers one line at a time."""

    def __init__(
        self,
        services: AttemptServices,
        limiter: BodyMemoryLimiter,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self._services = services
        self._limiter = limiter
        self._metadata = services.metadata
        self._scope = scope
        self._receive = receive
        self._send = send
        self._upload_id = _get_upload_id(scope)
        self._size = BatchSize()
        # The incomplete line. None while skipping one that is not JSON or is too long.
        self._line: bytearray | None = bytearray()
        self._meter: ResponseMeter | None = None
        self._response_bytes = 0

    async def run(self, app: ASGIApp) -> None:
        if not self._services.is_observe_mode:
            restrict_accept_encoding(self._scope)
        self._scope[_MEASURED_SCOPE_KEY] = True
        try:
            await app(self._scope, self._receive_and_measure, self._record_and_send)
        finally:
            self._limiter.release_memory(self)

    async def _receive_and_measure(self) -> Message:
        message = await self._receive()
        if message["type"] != "http.request":
            return message
        *line_tails, rest = message.get("body", b"").split(b"\n")
        if not message.get("more_body"):
            line_tails.append(rest)
            rest = b""
        lines = [line for line in map(self._end_line, line_tails) if line.startswith(b"{")]
        if lines:
            await run_in_thread(
                self._size.add_lines, lines, self._services.prices, pool=self._services.executor
            )
        if line_tails:
            self._limiter.release_memory(self)
        await self._extend_line(rest)
        return message

    def _end_line(self, tail: bytes) -> bytes:
        start = self._line
        self._line = bytearray()
        if start is None:
            return b""
        return b"".join((start, tail)).lstrip(_LINE_PADDING)

    async def _extend_line(self, chunk: bytes) -> None:
        line = self._line
        if line is None:
            return
        line += chunk if line else chunk.lstrip(_LINE_PADDING)
        if line and not line.startswith(b"{"):
            self._line = None
        elif not await self._reserve_memory(len(line)):
            self._line = None
            self._size.add_unread()
            self._limiter.release_memory(self)

    async def _reserve_memory(self, size: int) -> bool:
        if size > self._services.settings.max_request_bytes:
            return False
        return size <= UNCOUNTED_BYTES or await self._limiter.reserve_memory(
            self, size, is_authenticated=False
        )

    async def _record_and_send(self, message: Message) -> None:
        meter = self._meter
        if message["type"] == "http.response.start" and 200 <= message["status"] < 300:
            self._meter = ResponseMeter(
                _RESPONSE_FORMAT, get_header(message.get("headers", ()), b"content-encoding")
            )
        elif message["type"] == "http.response.body" and meter is not None:
            chunk = bytes(message.get("body", b""))
            self._response_bytes += len(chunk)
            if self._response_bytes <= _MAX_RESPONSE_BYTES:
                meter.feed(chunk)
            # Record before the final body message, because the client may start the batch at once.
            if not message.get("more_body"):
                meter.end()
                await self._record_size(meter.state.response_id)
        await self._send(message)

    async def _record_size(self, file_id: str) -> None:
        """Until its last part arrives, a file's size is recorded under the upload id."""
        size = self._size
        if self._upload_id:
            size = size.add_totals(
                await self._metadata.get_batch_file_size(self._upload_id) or BatchSize()
            )
        name = file_id or self._upload_id
        # The lines of a compressed request body were not read.
        if not name or get_header(self._scope["headers"], b"content-encoding") not in (
            "",
            "identity",
        ):
            return
        await self._metadata.record_batch_file(name, size)
        if provider_file_id := _unwrap_file_id(name):
            await self._metadata.record_batch_file(provider_file_id, size)


def _unwrap_file_id(file_id: str) -> str:
    """Return the provider's file id inside a LiteLLM file id, or "". A batch uses the former."""
    try:
        decoded = urlsafe_b64decode(file_id.removeprefix("file-") + "==").decode()
    except ValueError:
        return ""
    match = _LITELLM_FILE_ID.match(decoded)
    return match["id"] if match else ""


def _get_upload_id(scope: Scope) -> str:
    """Return the id of an upload in several parts, or "" for a single request."""
    query = scope.get("query_string", b"").decode("latin-1")
    match = _UPLOAD_ID.search(query) or _PATH.search(scope["path"])
    return (match and match["id"]) or ""
