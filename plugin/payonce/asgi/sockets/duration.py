"""Tracks a session that is billed by time. Each interval is a request with one attempt."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from payonce.asgi.sockets.admission import SocketAdmission, SocketReservation
from payonce.budget.refusal import Refused
from payonce.formats.sockets import INTERVAL_SECONDS, TimedSession
from payonce.formats.usage import TokenUsage, parse_quantities
from payonce.formats.values import Json
from payonce.pipeline.settlement import HostReportedUsage
from payonce.runtime.runtime import Clock

_TIMER_SECONDS = 1


class DurationTracker:
    """The duration is the server's latest cumulative report, plus the time since that report.

    `on_refusal` receives a refusal that the timer encounters between messages.
    """

    # A session has no end of its own for which a refused socket should stay open.
    is_idle = True

    def __init__(
        self,
        admission: SocketAdmission,
        api_format: TimedSession,
        model: str,
        clock: Clock,
        on_refusal: Callable[[Refused], Awaitable[None]],
    ) -> None:
        self._admission = admission
        self._api_format = api_format
        self._model = model
        self._clock = clock
        self._on_refusal = on_refusal
        self._lock = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None
        self._is_closed = False
        self._reservation: SocketReservation | None = None
        # Cumulative amounts, by their names in `TokenUsage.uses`.
        self._reported: dict[str, float] = {}
        self._recorded: dict[str, float] = {}
        # When the latest report arrived or the session started. None while it is not running.
        self._reported_at: float | None = None

    async def on_client_message(self, message: Json) -> None:
        """Raise Refused if `message` starts a session whose first interval does not fit."""
        if self._reservation is not None or not self._api_format.is_start_request(message):
            return
        self._model = self._api_format.get_requested_model(message) or self._model
        async with self._lock:
            self._reservation = await self._admission.reserve(self._api_format, self._model, {})
        if self._is_closed:
            self.close()

    async def on_server_event(self, event: Json, raw: bytes) -> None:
        """Raise Refused if the next interval does not fit a budget."""
        api_format = self._api_format
        self._model = api_format.get_reported_model(event) or self._model
        reported = api_format.get_reported_uses(event)
        is_last = api_format.is_last_event(event)
        if self._reported_at is None:
            if not (api_format.is_start_event(event) or reported) or not self._is_billed():
                return
        elif not (reported or is_last):
            return
        async with self._lock:
            if reported or self._reported_at is None:
                self._reported = reported
                self._reported_at = self._clock()
            if reported:
                self._admission.mark_authenticated()
            if self._timer is None and not self._is_closed:
                self._timer = asyncio.create_task(self._run_timer())
            await self._advance_interval(is_reported=bool(reported), is_last=is_last)

    async def withdraw_queued(self) -> None:
        if self._reservation is not None and self._reported_at is None:
            reservation, self._reservation = self._reservation, None
            await reservation.withdraw()

    def close(self) -> None:
        """Settle the last interval at the duration so far."""
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()
        if self._reservation is not None:
            reservation, usage = self._end_interval(is_reported=False)
            reservation.attempt.abandon(None, usage)
            reservation.request.close(200, self._reported_at is not None)

    def _is_billed(self) -> bool:
        api_format = self._api_format
        return not api_format.may_bill_tokens or self._admission.is_priced_by_duration(
            api_format, self._model
        )

    async def _run_timer(self) -> None:
        """A session is billed while it is silent too."""
        try:
            while True:
                await asyncio.sleep(_TIMER_SECONDS)
                async with self._lock:
                    if self._reported_at is not None:
                        await self._advance_interval(is_reported=False, is_last=False)
        except Refused as refusal:
            # The server raises one of these if the client has already disconnected.
            with suppress(OSError, RuntimeError):
                await self._on_refusal(refusal)

    async def _advance_interval(self, *, is_reported: bool, is_last: bool) -> None:
        """Settle the interval if it has ended, and reserve the next one."""
        admission, refusal = self._admission, None
        if self._reservation is None:
            self._reservation, refusal = await admission.reserve_started(
                self._api_format, self._model, {}
            )
        is_due = self._get_unrecorded_uses().get("second", 0) >= INTERVAL_SECONDS
        if is_due or is_last or self._is_closed:
            reservation, usage = self._end_interval(is_reported=is_reported)
            if is_last:
                self._reported, self._recorded, self._reported_at = {}, {}, None
            try:
                await reservation.attempt.finish(None, usage)
            finally:
                reservation.request.close(200, True)
            if not (is_last or refusal or self._is_closed):
                self._reservation = await admission.reserve(self._api_format, self._model, {})
        if self._is_closed:
            self.close()
        if refusal:
            raise refusal

    def _end_interval(self, *, is_reported: bool) -> tuple[SocketReservation, HostReportedUsage]:
        assert self._reservation is not None, "_end_interval requires a reservation"
        reservation, self._reservation = self._reservation, None
        uses = self._get_unrecorded_uses()
        for name, amount in uses.items():
            self._recorded[name] = self._recorded.get(name, 0) + amount
        reservation.attempt.set_response(200)
        source = "host_response" if is_reported else "measured"
        return reservation, HostReportedUsage(
            TokenUsage(is_billed_per_unit=True, uses=uses), source
        )

    def _get_unrecorded_uses(self) -> dict[str, float]:
        if self._reported_at is None:
            return {}
        seconds = self._reported.get("second", 0) + round(self._clock() - self._reported_at)
        totals = self._reported | {"second": seconds}
        return parse_quantities(
            {name: totals[name] - self._recorded.get(name, 0) for name in totals}
        )
