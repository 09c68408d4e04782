"""A WebSocket that passes both the middleware and the callback is counted once."""

import secrets

import pytest
import yaml

from payonce.testing import serve
from tests.litellm.proxy.conftest import HOST_MODULE
from tests.litellm.proxy.test_socket_budgets import (
    CREATE,
    SocketProvider,
    run_turns,
    wait_until_settled,
)
from tests.support import HOST, ROOT, LiteLLMServerProcess, read_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proxy")
    with serve(SocketProvider().app) as url:
        params = {"model": "openai/gpt-5", "api_base": f"{url}/v1", "api_key": "dummy"}
        config = {
            "model_list": [{"model_name": "smart", "litellm_params": params}],
            "litellm_settings": {"callbacks": ["payonce.litellm.callback"]},
            "general_settings": {
                "master_key": f"sk-{secrets.token_hex(24)}",
                "custom_auth": f"{HOST_MODULE}.authenticate",
            },
        }
        config_path = directory / "config.yaml"
        config_path.write_text(yaml.safe_dump(config))
        env = {
            "CONFIG_FILE_PATH": str(config_path),
            "PAYONCE_BUDGET_PER_TENANT": "0.5",
            "PYTHONPATH": f"{ROOT}:{ROOT / 'plugin'}",
            "HTTP_PROXY": url,
            "HTTPS_PROXY": url,
            "NO_PROXY": HOST,
        }
        app = f"{HOST_MODULE.rpartition('.')[0]}.wrapped_app:app"
        arguments = ["uvicorn", app, "--host", HOST, "--port", "{port}"]
        with LiteLLMServerProcess(directory, arguments, env) as server:
            yield server


def get_admitted_costs(proxy):
    attempts = read_records(proxy.directory, "attempt")
    return [attempt["cost_usd"] for attempt in attempts if attempt["settlement_state"] != "refused"]


@pytest.mark.parametrize("query", ["", "?model=smart"])
def test_each_response_is_recorded_once_with_middleware_and_callback(proxy, query):
    recorded_count = len(get_admitted_costs(proxy))
    message = CREATE | {"model": "smart"}
    result = run_turns(proxy, f"/v1/responses{query}", f"sk-a{len(query)}", message, 100)
    assert result == (8, "budget_exceeded")
    wait_until_settled(proxy)
    assert get_admitted_costs(proxy)[recorded_count:] == ["0.06"] * 8
