import logging
from contextlib import ExitStack

import httpx
import pytest

from payonce import Settings
from payonce.sidecar.address import UpstreamAddress
from payonce.sidecar.gateway import create_gateway
from payonce.sidecar.relay import RelayApp
from payonce.testing import Clock, serve
from tests.support import START_TIME


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def open_relay(stack, tmp_path):
    """Return a factory of gateway clients over real sockets. `upstream` is a URL or an app."""

    def open_gateway(upstream, **settings):
        if not isinstance(upstream, str):
            upstream = stack.enter_context(serve(upstream))
        settings = Settings(dir=tmp_path, admin_token="admin-token", **settings)
        url = stack.enter_context(
            serve(create_gateway(RelayApp(UpstreamAddress(upstream)), settings, upstream))
        )
        return stack.enter_context(httpx.Client(base_url=url, timeout=30))

    return open_gateway


@pytest.fixture
def clock():
    return Clock(START_TIME)


@pytest.fixture(params=["--upstream", "--app"])
def open_gateway(request, stack, tmp_path, clock, caplog):
    """Return a factory of gateway clients. Gateways for one app share their entries."""
    caplog.set_level(logging.INFO, "payonce")

    def create_client(app, *, is_keyless=False, allowed_hosts=None, **settings):
        if request.param == "--upstream":
            app = RelayApp(UpstreamAddress(stack.enter_context(serve(app))))
        options = {"is_keyless": is_keyless, "allowed_hosts": allowed_hosts, "clock": clock}
        app = create_gateway(app, Settings(dir=tmp_path, **settings), "target", **options)
        url = stack.enter_context(serve(app))
        return stack.enter_context(httpx.Client(base_url=url, timeout=30))

    return create_client
