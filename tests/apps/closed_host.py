"""An app that rejects every request with 401, in a process limited to 1.5 GB of memory."""

import resource

from starlette.responses import Response

from payonce import PayOnceMiddleware

resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))


async def reject_request(scope, receive, send):
    if scope["type"] == "http":
        await Response(status_code=401)(scope, receive, send)


app = PayOnceMiddleware(reject_request)
