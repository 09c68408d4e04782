import secrets
from hashlib import sha256

import pytest

from tests.litellm.sdk.calls import build_deployment
from tests.litellm.versions.hosts import (
    ZERO_BUDGET_KEY,
    ProxyHost,
    RouterHost,
    SdkHost,
    build_router_config,
)
from tests.support import ROOT, create_litellm_server

SETTINGS = {"cache_enabled": True, "cache_skip_streaming": False, "budget_per_tenant": 100}


def write_policy(directory):
    """On the proxy a tenant's name is its key's hash."""
    names = (ZERO_BUDGET_KEY, sha256(ZERO_BUDGET_KEY.encode()).hexdigest())
    path = directory / "policy.yaml"
    path.write_text("tenants:\n" + "".join(f"  '{name}': {{budget: 0}}\n" for name in names))
    return path


@pytest.fixture(scope="session")
def server(served_provider, tmp_path_factory):
    directory = tmp_path_factory.mktemp("versions")
    models, options = build_router_config(served_provider)
    models += [
        build_deployment("image", "openai/gpt-image-1", served_provider),
        build_deployment("voice", "openai/tts-1", served_provider),
        build_deployment("ears", "openai/whisper-1", served_provider),
        build_deployment("judge", "gemini/gemini-decision-2", served_provider),
        build_deployment(
            "free", "openai/local", served_provider, input_cost_per_token=0, output_cost_per_token=0
        ),
    ]
    options["fallbacks"].append({"free": ["chat_to_anthropic"]})
    # Older releases load only modules in the config file's directory.
    (directory / "hooks_module.py").write_text(
        "from payonce.litellm import callback\nfrom tests.litellm.proxy.host import authenticate\n"
    )
    config = {
        "model_list": models,
        "router_settings": options,
        "litellm_settings": {
            "callbacks": ["hooks_module.callback"],
            "budget_exceeded_throttle_percentage": 0.5,
        },
        "general_settings": {
            "master_key": f"sk-{secrets.token_hex(24)}",
            "custom_auth": "hooks_module.authenticate",
        },
    }
    settings = {**SETTINGS, "policy_file": write_policy(directory), "budget_source": "litellm"}
    env = {f"PAYONCE_{name.upper()}": value for name, value in settings.items()}
    env["PYTHONPATH"] = f"{ROOT}:{ROOT / 'plugin'}"
    # The upstream of the pass-through routes.
    env |= {"ANTHROPIC_API_BASE": served_provider.url, "ANTHROPIC_API_KEY": "dummy"}
    env |= {"OPENAI_API_BASE": served_provider.url, "OPENAI_API_KEY": "dummy"}
    env["PAYONCE_STREAM_USAGE"] = "true"
    with create_litellm_server(directory, config, env) as server:
        yield server


@pytest.fixture
def host(request, provider, enable_callback, tmp_path):
    """Parametrized with `sdk-sync`, `sdk-async`, `router-sync`, `router-async` or `proxy`."""
    if request.param == "proxy":
        return ProxyHost(request.getfixturevalue("server"), provider)
    enable_callback(**SETTINGS, policy_file=write_policy(tmp_path))
    host_kind, mode = request.param.split("-")
    return (SdkHost if host_kind == "sdk" else RouterHost)(tmp_path, provider, mode)
