import litellm
import pytest

from tests.agent_workload import EXPLICIT_POLICY, MODEL, assert_policy_follows_prefix
from tests.asgi.harness import write_policy
from tests.litellm.sdk.calls import CLAUDE, build_deployment, run_function
from tests.support import read_records

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["completion", "aanthropic_messages"])
def test_an_explicit_policy_follows_the_prefix(enable_callback, provider, tmp_path, name):
    enable_callback(policy_file=write_policy(tmp_path, EXPLICIT_POLICY))
    router = litellm.Router([build_deployment(MODEL, CLAUDE, provider)])
    assert_policy_follows_prefix(
        provider,
        lambda body: run_function(router, name, **body),
        lambda: read_records(tmp_path, "attempt", at_least=6),
        is_chat=name == "completion",
    )
    last_block = provider.calls[0].body["messages"][-1]["content"][-1]
    assert (last_block["type"], "cache_control" in last_block) == ("tool_result", True)
