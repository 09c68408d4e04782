"""Handles requests that poll, cancel or delete a response that the provider stores."""

import re

from starlette.types import Message, Send

from payonce.cache.headers import get_header
from payonce.cache.store import CacheStore
from payonce.formats import API_FORMATS
from payonce.formats.base import ApiFormat
from payonce.formats.batches import BatchResults
from payonce.formats.meter import ResponseMeter
from payonce.pipeline.jobs import settle_job
from payonce.pipeline.plan import AttemptServices
from payonce.pipeline.request import get_services
from payonce.pricing.price import PriceSource
from payonce.runtime.runtime import Runtime
from payonce.telemetry.counters import MetricCounters
from payonce.utils.errors import StoreError

_PATH = re.compile(
    r"/(?P<kind>responses|interactions|batches)/(?P<id>[^/:]+)"
    r"(?:[/:]cancel|(?P<results>/results))?/?$"
)
_FORMAT_NAMES = {
    "responses": "openai_responses",
    "interactions": "gemini_interactions",
    "batches": "batches",
}


def may_be_stored_response_path(path: str) -> bool:
    """A substring check that is cheap enough for every request."""
    return "/responses/" in path or "/interactions/" in path or "/batches/" in path


async def wrap_send(
    runtime: Runtime, method: str, path: str, send: Send, host_prices: PriceSource | None = None
) -> Send:
    """Return a `send` that observes the response, or `send` itself for any other route."""
    match = _PATH.search(path)
    if match is None:
        return send
    if method == "DELETE" and match["kind"] != "batches":
        return _DeletionHandler(runtime.store.cache, runtime.counters, match["id"], send).send
    services = get_services(runtime).attempts
    if not await services.metadata.has_job(match["id"]):
        return send
    api_format = API_FORMATS[_FORMAT_NAMES[match["kind"]]]
    if match["results"]:
        api_format = BatchResults()
    return _PollHandler(services, api_format, match["id"], send, host_prices).send


class _DeletionHandler:
    """Removes the cache entries that contain the deleted response's id."""

    def __init__(
        self, store: CacheStore, counters: MetricCounters, response_id: str, send: Send
    ) -> None:
        self._store = store
        self._counters = counters
        self._response_id = response_id
        self._send = send

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and 200 <= message["status"] < 300:
            try:
                await self._store.invalidate_response(self._response_id)
            except StoreError as error:
                self._counters.record_error(error.error_code, error)
        await self._send(message)


class _PollHandler:
    def __init__(
        self,
        services: AttemptServices,
        api_format: ApiFormat,
        response_id: str,
        send: Send,
        host_prices: PriceSource | None,
    ) -> None:
        self._host_prices = host_prices
        self._services = services
        self._api_format = api_format
        self._response_id = response_id
        self._send = send
        self._meter: ResponseMeter | None = None

    async def send(self, message: Message) -> None:
        meter = self._meter
        if message["type"] == "http.response.start" and message["status"] == 200:
            encoding = get_header(message.get("headers", ()), b"content-encoding")
            self._meter = ResponseMeter(self._api_format, encoding)
        elif message["type"] == "http.response.body" and meter is not None:
            meter.feed(bytes(message.get("body", b"")))
            if not message.get("more_body"):
                meter.end()
            if meter.finished:
                self._meter = None
                await settle_job(self._services, self._response_id, meter, self._host_prices)
        await self._send(message)
