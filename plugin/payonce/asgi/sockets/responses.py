"""Tracks the responses of one format on a WebSocket. Each is a request with one attempt."""

from dataclasses import dataclass

import msgspec

from payonce.asgi.sockets.admission import SocketAdmission, SocketReservation
from payonce.budget.refusal import Refused
from payonce.formats.meter import ResponseMeter
from payonce.formats.sockets import SocketFormat
from payonce.formats.values import Json, as_dict, as_str
from payonce.pipeline.failures import DISCONNECTED
from payonce.pipeline.request import RequestContext

# Bounds memory if the server never starts the responses that the client requests.
MAX_QUEUED_RESPONSES = 1000


@dataclass(eq=False)
class _TrackedResponse:
    reservation: SocketReservation
    meter: ResponseMeter
    stream_id: str
    # The `event_id` of the client's request, which an error event repeats.
    event_id: str = ""
    response_id: str = ""
    # The latest event on its stream, if that was an error.
    error_event: bytes = b""


class ResponseTracker:
    def __init__(self, admission: SocketAdmission, api_format: SocketFormat, model: str) -> None:
        self._admission = admission
        self._api_format = api_format
        self._model = model
        self._has_client_message = False
        # A relay's task for one direction may run on after the app has returned.
        self._is_closed = False
        # Reserved, and not yet started by the server.
        self._queued: list[_TrackedResponse] = []
        self._running: list[_TrackedResponse] = []

    @property
    def is_idle(self) -> bool:
        return not self._queued and all(response.error_event for response in self._running)

    async def on_client_message(self, message: Json) -> RequestContext | None:
        """Return the request that `message` opens. Raise Refused if it must not be forwarded."""
        if not self._has_client_message:
            self._has_client_message = True
            self._model = self._api_format.get_requested_model(message) or self._model
        body = self._api_format.parse_client_request(message)
        if body is None or self._is_billed_by_duration():
            return None
        if len(self._queued) >= MAX_QUEUED_RESPONSES:
            reason = f"{MAX_QUEUED_RESPONSES} responses are already queued on this WebSocket."
            raise Refused(reason, code="too_many_responses", status=429)
        reservation = await self._admission.reserve(self._api_format, self._model, body)
        if self._is_closed:
            await reservation.withdraw()
            return None
        stream_id, event_id = as_str(message.get("stream_id")), as_str(message.get("event_id"))
        self._queued.append(
            _TrackedResponse(reservation, ResponseMeter(self._api_format), stream_id, event_id)
        )
        return reservation.request

    async def on_server_event(self, event: Json, raw: bytes) -> None:
        """Raise Refused if `event` starts a response that does not fit a budget."""
        api_format = self._api_format
        self._model = api_format.get_reported_model(event) or self._model
        unwrapped = api_format.unwrap_event(event)
        if unwrapped is None:
            return
        if unwrapped is not event:
            event, raw = unwrapped, msgspec.json.encode(unwrapped)
        if event.get("type") == "error":
            await self._on_error(event, raw)
            return
        response = None if api_format.is_start_event(event) else self._find_running(event)
        refusal = None
        if response is None:
            is_paid = api_format.is_start_event(event) or api_format.needs_response(event)
            if not is_paid or self._is_billed_by_duration():
                return
            response, refusal = await self._start_response(event)
        response.error_event = b""
        response.meter.feed(raw)
        if response.meter.finished:
            self._admission.mark_authenticated()
            await self._finish_response(response)
        if self._is_closed:
            self.close()
        if refusal:
            raise refusal

    async def withdraw_queued(self) -> None:
        while self._queued:
            await self._queued.pop().reservation.withdraw()

    def close(self) -> None:
        """Leave each response without usage pending."""
        self._is_closed = True
        for response in (*self._queued, *self._running):
            response.meter.feed(response.error_event)
            request, attempt = response.reservation
            attempt.abandon(DISCONNECTED)
            request.close(attempt.status, False)
        self._queued.clear()
        self._running.clear()

    def _is_billed_by_duration(self) -> bool:
        api_format = self._api_format
        return api_format.may_bill_duration and self._admission.is_priced_by_duration(
            api_format, self._model
        )

    def _find_running(self, event: Json) -> _TrackedResponse | None:
        """Match by response id. An event without a known id belongs to its stream's latest."""
        response_id = self._api_format.get_response_id(event)
        for response in self._running:
            if response_id and response.response_id == response_id:
                return response
        in_stream = _filter_stream(self._running, event)
        return in_stream[-1] if in_stream else None

    async def _start_response(self, event: Json) -> tuple[_TrackedResponse, Refused | None]:
        """The server runs a stream's requests in order, and also starts responses by itself."""
        for earlier in _filter_stream(self._running, event):
            if earlier.error_event:
                earlier.meter.feed(earlier.error_event)
                await self._finish_response(earlier)
        api_format, refusal = self._api_format, None
        if queued := _filter_stream(self._queued, event):
            response = queued[0]
            self._queued.remove(response)
        else:
            body = api_format.infer_request(event)
            reservation, refusal = await self._admission.reserve_started(
                api_format, self._model, body
            )
            response = _TrackedResponse(
                reservation, ResponseMeter(api_format), as_str(event.get("stream_id"))
            )
        response.response_id = api_format.get_response_id(event)
        response.reservation.attempt.set_response(200, response.meter)
        self._running.append(response)
        return response, refusal

    async def _finish_response(self, response: _TrackedResponse) -> None:
        if response in self._running:
            self._running.remove(response)
        request, attempt = response.reservation
        try:
            await attempt.finish()
        finally:
            request.close(200, response.meter.uncacheable_reason != "error")

    async def _on_error(self, event: Json, raw: bytes) -> None:
        """A running response may outlive an error, so it ends only when the next one starts.

        A withdrawn request is reserved again if the server starts it after all.
        """
        queued = _filter_stream(self._queued, event)
        if event_id := as_str(as_dict(event.get("error")).get("event_id")):
            queued = [response for response in self._queued if response.event_id == event_id]
        elif self._api_format.is_ended_by_error:
            for response in _filter_stream(self._running, event)[-1:]:
                response.error_event = raw
        if queued:
            self._queued.remove(queued[0])
            await queued[0].reservation.withdraw()


def _filter_stream(responses: list[_TrackedResponse], event: Json) -> list[_TrackedResponse]:
    """A gateway may drop `stream_id`, so an event with none falls back to every stream."""
    stream_id = as_str(event.get("stream_id"))
    in_stream = [response for response in responses if response.stream_id == stream_id]
    return in_stream if in_stream or stream_id else list(responses)
