from functools import partial

import pytest

from tests.asgi.harness import AppHarness


@pytest.fixture(autouse=True)
def anyio_backend():
    return "asyncio"


@pytest.fixture
def create_harness(tmp_path):
    return partial(AppHarness, tmp_path)


@pytest.fixture
def harness(create_harness):
    return create_harness()
