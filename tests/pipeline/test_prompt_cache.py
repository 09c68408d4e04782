import httpx

import payonce
from tests.agent_workload import EXPLICIT_POLICY, MESSAGES, assert_policy_follows_prefix
from tests.asgi.harness import write_policy
from tests.support import read_records


def test_an_explicit_policy_follows_the_prefix(provider, tmp_path):
    settings = payonce.Settings(dir=tmp_path, policy_file=write_policy(tmp_path, EXPLICIT_POLICY))

    def send_turn(body):
        with (
            payonce.request(body, family="anthropic_messages", tenant="acme", settings=settings),
            payonce.attempt(body, model=body["model"], provider="anthropic") as call,
        ):
            response = httpx.post(provider.url + MESSAGES, json=call.body)
            call.finish(response.status_code, response.content)

    assert_policy_follows_prefix(provider, send_turn, lambda: read_records(tmp_path, "attempt"))
