"""The LiteLLM proxy inside the middleware, as an app for uvicorn."""

from litellm.proxy import proxy_server

from payonce import PayOnceMiddleware

app = PayOnceMiddleware(proxy_server.app)
