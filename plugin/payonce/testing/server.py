"""Serves an ASGI app on loopback for a test."""

import logging
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager


class ConnectionCut(ConnectionError):
    """Raised for `cut_after`. An ASGI app drops a connection by raising during the response."""


def _is_unscripted(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], ConnectionCut))


@contextmanager
def serve(app: Callable[..., Awaitable[None]]) -> Iterator[str]:
    """Serve an ASGI app from a thread, on a free port of 127.0.0.1, and yield its URL."""
    import uvicorn

    logging.getLogger("uvicorn.error").addFilter(_is_unscripted)
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            # Closing an idle connection races with a client that reuses it.
            timeout_keep_alive=600,
            timeout_graceful_shutdown=1,
        )
    )
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise RuntimeError("the app failed to start; uvicorn has logged why")
                time.sleep(0.005)
            yield url
        finally:
            server.should_exit = True
            thread.join(30)
