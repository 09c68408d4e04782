import secrets

import pytest

from tests.litellm.sdk.calls import CLAUDE, GPT, build_deployment
from tests.support import ROOT, create_litellm_server

HOST_MODULE = "tests.litellm.proxy.host"
GUARDRAIL_STAGES = ("pre_call", "during_call", "post_call")


def build_proxy_config(provider):
    free = {"input_cost_per_token": 0, "output_cost_per_token": 0}
    guardrail = {"guardrail": f"{HOST_MODULE}.SignatureGuardrail", "mode": "post_call"}
    blocklist = {"guardrail": f"{HOST_MODULE}.BlocklistGuardrail"}
    return {
        "model_list": [
            build_deployment("gpt-4o-mini", GPT, provider),
            build_deployment("guarded", GPT, provider, guardrails=["signature"]),
            build_deployment("claude", CLAUDE, provider),
            build_deployment("instruct", "text-completion-openai/gpt-3.5-turbo-instruct", provider),
            build_deployment("embed", "openai/text-embedding-3-small", provider),
            build_deployment("rerank", "cohere/rerank-v3.5", provider),
            build_deployment("gemini", "gemini/gemini-2.5-flash", provider),
            build_deployment("azure", "azure/gpt-4o-mini", provider, api_base=provider.url),
            build_deployment("primary", "openai/gpt-4o", provider, timeout=2),
            build_deployment("free", "openai/local", provider, **free),
        ],
        "router_settings": {
            "num_retries": 0,
            "disable_cooldowns": True,
            "fallbacks": [{"primary": ["claude"]}, {"free": ["claude"]}],
        },
        "litellm_settings": {"callbacks": ["payonce.litellm.callback", f"{HOST_MODULE}.spend"]},
        "guardrails": [
            {"guardrail_name": "signature", "litellm_params": guardrail},
            *(
                {"guardrail_name": stage, "litellm_params": blocklist | {"mode": stage}}
                for stage in GUARDRAIL_STAGES
            ),
        ],
        "general_settings": {
            "master_key": f"sk-{secrets.token_hex(24)}",
            "custom_auth": f"{HOST_MODULE}.authenticate",
        },
    }


@pytest.fixture(scope="session")
def start_proxy(served_provider):
    def start_proxy(directory, *, workers=1, **settings):
        env = {f"PAYONCE_{name.upper()}": value for name, value in settings.items()}
        env |= {"PYTHONPATH": f"{ROOT}:{ROOT / 'plugin'}"}
        # Under load, uvicorn would otherwise kill a worker that is still importing LiteLLM.
        env["TIMEOUT_WORKER_HEALTHCHECK"] = "400"
        return create_litellm_server(
            directory, build_proxy_config(served_provider), env, workers=workers
        )

    return start_proxy
