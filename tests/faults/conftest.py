import pytest

from tests.faults.harness import FaultHarness

pytest.register_assert_rewrite("tests.faults.invariants")


@pytest.fixture(params=["disk", "redis"])
def harness(request, tmp_path):
    with FaultHarness(tmp_path, request.param) as harness:
        yield harness


@pytest.fixture
def disk_harness(tmp_path):
    with FaultHarness(tmp_path, "disk") as harness:
        yield harness


@pytest.fixture
def redis_harness(tmp_path):
    with FaultHarness(tmp_path, "redis") as harness:
        yield harness
