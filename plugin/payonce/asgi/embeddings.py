"""Buffering of an embeddings response, until it is validated and merged with cached vectors."""

from msgspec.structs import replace
from starlette.types import Message

from payonce.asgi.forwarding import AppCall
from payonce.asgi.responses import send_bytes, send_refusal
from payonce.cache.entry import Headers
from payonce.cache.headers import remove_headers
from payonce.formats.meter import ResponseMeter
from payonce.pipeline.storing import UpstreamResponse
from payonce.utils.concurrency import run_in_thread

# These describe the app's bytes, so they are removed if the body is replaced.
_BODY_HEADERS = (
    *(b"content-length", b"content-encoding", b"transfer-encoding", b"etag"),
    *(b"content-md5", b"content-digest", b"repr-digest", b"digest"),
)


class EmbeddingsAppCall(AppCall):
    """Sets `must_retry` if the app must be called again with every input."""

    def _must_buffer(self) -> bool:
        return not self._has_started and 200 <= (self.status or 0) < 300

    async def _handle_body(self, message: Message, meter: ResponseMeter) -> None:
        if not self._must_buffer():
            await super()._handle_body(message, meter)
            return
        meter.feed(bytes(message.get("body", b"")))
        self._buffered_messages.append(message)
        if not message.get("more_body"):
            if self._request.info.parsed_body.is_large:
                await run_in_thread(meter.end, pool=self._request.cache.services.executor)
            else:
                meter.end()
            await self._finish_response(None)
            if not self.must_retry:
                self._request.close(self.status, self.is_accepted)
                await self._flush_messages()

    async def _store_response(self, response: UpstreamResponse) -> None:
        request = self._request
        decoded_body = self._meter.decoded_body if self._meter else None
        result = await request.merge_cached_embeddings(response, decoded_body)
        if result.must_resend:
            self.must_retry = True
        elif result.error is not None:
            await request.store(replace(response, uncacheable_reason="incomplete"))
            self.status = result.error.status
            headers = remove_headers(self._replace_response(self.status), b"content-type")
            api_format = request.info.parsed_body.api_format
            await send_refusal(self._send, api_format, result.error, headers)
        else:
            await request.store(response)
            if result.body is not None:
                headers = self._replace_response(response.status)
                await send_bytes(self._send, response.status, result.body, headers)

    def _replace_response(self, status: int) -> Headers:
        """Close the request, and return the headers of the response that replaces the app's."""
        self._is_replaced = self._has_started = True
        self._buffered_messages.clear()
        self._request.close(status, self.is_accepted)
        app_headers = remove_headers(self._headers, *_BODY_HEADERS)
        return app_headers + self._request.build_response_headers(status)
