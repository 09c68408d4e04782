import asyncio
import os
import signal
import sys
import time
import uuid

import pytest

from payonce.config.settings import Settings
from payonce.runtime.provider import close_all
from payonce.testing import Provider
from tests.backends.support import open_ready_store
from tests.offline import start_rejecting_proxy, trust_one_certificate
from tests.redis_server import RedisServer

# Without these, importing LiteLLM makes network requests.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
for name in [name for name in os.environ if name.upper().startswith("PAYONCE_")]:
    del os.environ[name]
# The tests start hundreds of processes, and each would otherwise compile its modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# These tests start LiteLLM proxies. In one xdist worker, they share one fork server.
LITELLM_PROXY_TESTS = (
    "tests/admin/console/test_hosts.py",
    "tests/litellm/proxy/",
    "tests/litellm/versions/",
    "tests/reports/advice/test_litellm_proxy.py",
    "tests/test_examples.py",
)

SECONDS_PER_DAY = 86_400
# Longer than a test file runs, apart from the start of its servers.
MIDNIGHT_MARGIN = 180


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and the tests' child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start_rejecting_proxy()
    config.add_cleanup(trust_one_certificate().close)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """For `--dist loadgroup`: keep each file in one worker, and run the slow files first."""
    yield
    if not config.getoption("loadgroup", False):
        return
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    ranks = {}
    for item in items:
        path = item.nodeid.partition("::")[0]
        starts_proxy = path.startswith(LITELLM_PROXY_TESTS)
        item.add_marker(pytest.mark.xdist_group("litellm-proxy" if starts_proxy else path))
        ranks[item] = (not starts_proxy, item.path not in slow_paths)
    items.sort(key=ranks.get)


@pytest.fixture(scope="session", autouse=True)
def _ignore_finalizers_of_earlier_clients():
    """An SDK client that is garbage collected closes itself in a task on the running event loop.

    That fails if its connections belong to an earlier test's loop, which would fail a random test.
    """
    call_exception_handler = asyncio.BaseEventLoop.call_exception_handler

    def filter_exception(loop, context):
        task = context.get("future")
        is_closing = isinstance(task, asyncio.Task) and "close" in repr(task.get_coro())
        if not (is_closing and str(context.get("exception")) == "Event loop is closed"):
            call_exception_handler(loop, context)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio.BaseEventLoop, "call_exception_handler", filter_exception)
        yield


@pytest.fixture(scope="module", autouse=True)
def _avoid_midnight_in_module():
    wait_for_next_day_if_near()


@pytest.fixture(autouse=True)
def _avoid_midnight_in_test():
    wait_for_next_day_if_near()


def wait_for_next_day_if_near():
    """Servers run on the system clock, and daily budgets and reports start again at 00:00 UTC."""
    remaining_seconds = SECONDS_PER_DAY - time.time() % SECONDS_PER_DAY
    if remaining_seconds < MIDNIGHT_MARGIN:
        time.sleep(remaining_seconds + 1)


@pytest.fixture(scope="session")
def served_provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def provider(served_provider):
    """The mock provider on a loopback port, with no calls and no scripts."""
    served_provider.reset()
    yield served_provider
    served_provider.release()


@pytest.fixture(scope="module", params=["disk", "redis"])
def redis(request, tmp_path_factory):
    """Parametrize a test over both stores. The value is None for the disk store."""
    if request.param == "disk":
        yield None
    else:
        with RedisServer(tmp_path_factory.mktemp("redis")) as server:
            yield server


@pytest.fixture(scope="module")
def redis_url(redis):
    return redis.url if redis else None


@pytest.fixture
def settings(redis_url, tmp_path):
    return Settings(dir=tmp_path, redis_url=redis_url, redis_prefix=uuid.uuid4().hex)


@pytest.fixture
def store(settings):
    with open_ready_store(settings) as store:
        yield store


@pytest.fixture
def disk_store(tmp_path):
    with open_ready_store(Settings(dir=tmp_path)) as store:
        yield store


@pytest.fixture(autouse=True)
def _stop_workers():
    yield
    close_all()
