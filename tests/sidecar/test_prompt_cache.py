from payonce.testing import Provider
from tests.agent_workload import EXPLICIT_POLICY, MESSAGES, assert_policy_follows_prefix
from tests.asgi.harness import write_policy
from tests.support import read_records


def test_an_explicit_policy_follows_the_prefix(open_gateway, tmp_path):
    provider = Provider()
    policy_file = write_policy(tmp_path, EXPLICIT_POLICY)
    client = open_gateway(provider, is_keyless=True, policy_file=policy_file)
    assert_policy_follows_prefix(
        provider,
        lambda body: client.post(MESSAGES, json=body),
        lambda: read_records(tmp_path, "attempt", at_least=6),
    )
