"""Cache rules and controls through `payonce serve`."""

import pytest

from payonce.testing import Provider
from tests import shared_server
from tests.asgi.harness import write_policy
from tests.asgi.test_cache_status import GROQ_HEADERS
from tests.support import build_chat_body

pytestmark = pytest.mark.slow


def test_the_shared_server_checks_pass(open_gateway, tmp_path):
    provider = Provider()
    policy_file = write_policy(tmp_path, {"cache": [shared_server.RULE]})
    client = open_gateway(provider, policy_file=policy_file)
    for check in shared_server.CHECKS:
        provider.reset()
        check(client, provider)


def test_override_no_store_applies_to_its_model(open_gateway, tmp_path):
    provider = Provider()
    provider.script(headers=GROQ_HEADERS)
    rule = {"model": "llama-*", "override_no_store": True}
    client = open_gateway(provider, policy_file=write_policy(tmp_path, {"cache": [rule]}))
    bodies = [build_chat_body(model=model) for model in ("gemma", "llama-4", "llama-4")]
    assert [shared_server.post(client, body).headers["cache-status"] for body in bodies] == [
        "payonce; fwd=miss; detail=host_no_store",
        "payonce; fwd=miss",
        "payonce; hit; ttl=3600",
    ]
