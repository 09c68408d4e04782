import json

import pytest
import yaml
from click.testing import CliRunner

from payonce.cli import main
from tests.litellm.proxy.conftest import build_proxy_config
from tests.redis_server import wait_until
from tests.reports.advice.support import parse_suggested_config
from tests.support import (
    ROOT,
    build_auth_headers,
    build_chat_body,
    create_litellm_server,
    read_records,
)

pytestmark = pytest.mark.slow

IMAGE = [{"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}]
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch={};"


def run_suite(proxy, provider, run_index):
    """Return the provider call count. Each request needs a different cache flag."""
    system = [{"type": "text", "text": BILLING.format(run_index)}]
    agent = build_chat_body(model="claude", max_tokens=50, stream=True, system=system)
    suite = [
        ("/v1/chat/completions", build_chat_body(temperature=1), {}),
        ("/v1/chat/completions", build_chat_body(IMAGE), {}),
        (
            "/v1/chat/completions",
            build_chat_body(max_tokens=1),
            {"finish": "length", "output_tokens": 1},
        ),
        (
            "/v1/messages",
            {
                **agent,
                "metadata": {"user_id": json.dumps({"device_id": "d", "session_id": run_index})},
            },
            {"finish": "tool_call"},
        ),
    ]
    headers = {**build_auth_headers("sk-evals"), "x-session": str(run_index)}
    calls = 0
    for path, body, behaviour in suite:
        provider.reset()
        provider.script(**behaviour)
        assert proxy.client.post(path, json=body, headers=headers).status_code == 200
        calls += provider.count()
    return calls


def test_applied_advice_makes_every_repeat_a_hit_in_a_litellm_proxy(provider, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("{}")
    env = {"PAYONCE_CACHE_ENABLED": "true", "PAYONCE_POLICY_FILE": policy, "PYTHONPATH": ROOT}
    with create_litellm_server(tmp_path, build_proxy_config(provider), env) as proxy:
        assert [run_suite(proxy, provider, run) for run in (1, 2)] == [4, 4]
        read_records(proxy.directory, "delivery", at_least=8)

        def run_advise(*arguments):
            return CliRunner().invoke(main, ["advise", *arguments], env=proxy.env).stdout

        # The names of fields reach the name store in the worker's next maintenance pass.
        wait_until(lambda: json.loads(run_advise("--json"))["advice"][0]["hits"] == 4, 5)
        policy.write_text(yaml.safe_dump(parse_suggested_config(run_advise())[0]))
        wait_until(lambda: "changed policy file" in proxy.log)
        assert [run_suite(proxy, provider, run) for run in (3, 4)] == [4, 0]
