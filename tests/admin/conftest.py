from tests.asgi.conftest import anyio_backend, create_harness, harness  # noqa: F401
