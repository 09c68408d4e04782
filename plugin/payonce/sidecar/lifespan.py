"""Implements the ASGI lifespan for an app that lacks it (Django). The middleware needs it."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class LifespanAdapter:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return (self._run_lifespan if scope["type"] == "lifespan" else self._app)(
            scope, receive, send
        )

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not await self._run_app_lifespan(scope, receive, send):
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await send({"type": "lifespan.shutdown.complete"})

    async def _run_app_lifespan(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Consume the start-up message. Return False if the app ends without responding to it."""
        unread = [await receive()]
        has_responded = False

        async def receive_from_start() -> Message:
            if unread:
                return unread.pop()
            return await receive()

        async def send_and_record(message: Message) -> None:
            nonlocal has_responded
            if not message["type"].startswith("lifespan."):
                raise RuntimeError("the app handled a lifespan scope as a request")
            has_responded = True
            await send(message)

        try:
            await self._app(scope, receive_from_start, send_and_record)
        except Exception:
            if has_responded:
                raise
        return has_responded
