"""A run's listener: its token, its path prefixes, and the variables that point at it."""

import json
import os
from base64 import urlsafe_b64encode
from contextlib import suppress
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from starlette.responses import RedirectResponse
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from payonce.sidecar.run.dotenv_files import read_dotenv_files
from payonce.sidecar.run.providers import ANTHROPIC, OPENAI, TOKEN_HEADER, TOKEN_VARIABLE
from payonce.sidecar.run.routes import build_routes
from payonce.testing import Provider, serve
from payonce.utils.errors import ConfigError
from tests.redis_server import HOST, find_free_ports
from tests.sidecar.run.support import (
    build_environment,
    post_chat,
    resolve_url,
    send_request,
    serve_run,
)
from tests.support import build_chat_body, read_records

MESSAGES = [{"role": "user", "content": "Hello"}]
GEMINI_PATH = "/models/gemini-2.5-flash:generateContent"


def resolve_upstream_url(environment, variable, path, headers=None):
    routes = build_routes(environment, read_dotenv_files(["true"], environment))
    (route,) = [route for route in routes if variable in route.variables]
    path = route.provider.insert_version(route.base_path.removeprefix(f"/{route.prefix}") + path)
    pairs = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
    return str(resolve_url(route, path, pairs))


@pytest.mark.parametrize(
    ("variable", "path", "expected"),
    [
        ("OPENAI_API_BASE", "/responses", "https://api.openai.com/v1/responses"),
        ("ANTHROPIC_BASE_URL", "/v1/messages", "https://api.anthropic.com/v1/messages"),
        ("ANTHROPIC_API_BASE", "/messages", "https://api.anthropic.com/v1/messages"),
        ("ANTHROPIC_BASE_URL", "/api/hello", "https://api.anthropic.com/api/hello"),
        ("GEMINI_API_BASE", "/models", "https://generativelanguage.googleapis.com/v1beta/models"),
        ("GEMINI_API_BASE", "/v1/models", "https://generativelanguage.googleapis.com/v1/models"),
    ],
)
def test_default_upstream_is_the_providers_address(variable, path, expected):
    assert resolve_upstream_url({variable: " "}, variable, path) == expected


@pytest.mark.parametrize(
    ("variable", "configured", "path", "expected"),
    [
        ("OPENAI_BASE_URL", "/v1/", "/responses", "/v1/responses"),
        ("OPENAI_BASE_URL", "/api/v4", "/responses", "/api/v4/responses"),
        ("OPENAI_BASE_URL", "", "/responses", "/responses"),
        ("ANTHROPIC_BASE_URL", "/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("ANTHROPIC_BASE_URL", "/anthropic/v1", "/messages", "/anthropic/v1/messages"),
        ("ANTHROPIC_API_BASE", "/v1/messages", "/v1/messages", "/v1/messages"),
        ("GEMINI_API_BASE", "/v1beta", "/models", "/v1beta/models"),
    ],
)
def test_configured_upstream_gets_the_same_path_as_before(variable, configured, path, expected):
    origin = f"http://{HOST}:8080"
    assert (
        resolve_upstream_url({variable: origin + configured}, variable, path) == origin + expected
    )


def test_variables_of_one_provider_keep_different_upstreams():
    environment = {"OPENAI_BASE_URL": f"http://{HOST}:1", "OPENAI_API_BASE": f"http://{HOST}:2"}
    for variable, url in environment.items():
        assert resolve_upstream_url(environment, variable, "/models") == f"{url}/models"


def test_invalid_upstream_error_names_its_variable():
    with pytest.raises(ConfigError, match="ANTHROPIC_API_BASE: expected a URL"):
        build_routes({"ANTHROPIC_API_BASE": "localhost:8080"}, [])


def test_each_provider_is_served_under_its_prefix(environment, provider, data_directory):
    with serve_run(environment) as sidecar:
        urls = sidecar.environment
        with openai.OpenAI(base_url=urls["OPENAI_BASE_URL"], api_key="sk-one") as client:
            assert list(client.chat.completions.create(**build_chat_body(), stream=True))
        with anthropic.Anthropic(base_url=urls["ANTHROPIC_BASE_URL"], api_key="sk-two") as client:
            client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=MESSAGES)
        body = {"contents": [{"parts": [{"text": "Hello"}]}]}
        url = urls["GOOGLE_GEMINI_BASE_URL"] + GEMINI_PATH
        send_request("POST", url, json=body).raise_for_status()
    paths = [call.path for call in provider.calls]
    assert paths == ["/v1/chat/completions", "/v1/messages", f"/v1beta{GEMINI_PATH}"]
    states = [record["settlement_state"] for record in read_records(data_directory, "attempt")]
    assert states == ["settled"] * 3


def test_upstream_gets_only_the_commands_requests():
    paths = []

    async def record_path(scope, receive, send):
        if scope["type"] == "http":
            paths.append(scope["path"])
            await RedirectResponse("/v1/moved")(scope, receive, send)

    with serve(record_path) as url, serve_run(build_environment(url)) as sidecar:
        base_url = sidecar.environment["OPENAI_BASE_URL"]
        response = send_request("GET", f"{base_url}/files")
    assert paths == ["/v1/files"]
    assert response.next_request.url == f"{base_url}/moved"


def test_request_without_the_token_is_rejected(environment, provider):
    with serve_run(environment) as sidecar:
        token, base_url = map(sidecar.environment.get, (TOKEN_VARIABLE, "OPENAI_BASE_URL"))
        origin = base_url.partition(f"/{token}")[0]
        for prefix in ("", "/openai", f"/{token[:-1]}/openai", "/-/openai", "//openai", "/é"):
            url = f"{origin}{prefix}/v1/chat/completions"
            assert send_request("POST", url, json=build_chat_body()).status_code == 403
        assert send_request("GET", f"{origin}/{token}/unknown").status_code == 404
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws{origin.removeprefix('http')}/openai/v1/realtime", proxy=None)
    assert provider.count() == sidecar.summary.request_count == 0


def test_token_is_neither_forwarded_nor_stored(environment, provider, data_directory, monkeypatch):
    monkeypatch.setenv("PAYONCE_CACHE_ENABLED", "true")
    with serve_run(environment) as sidecar:
        token = sidecar.environment[TOKEN_VARIABLE]
        post_chat(sidecar, headers={TOKEN_HEADER: token}).raise_for_status()
    assert token not in repr((provider.calls[0].path, provider.calls[0].headers))
    contents = [path.read_bytes() for path in data_directory.rglob("*") if path.is_file()]
    assert contents
    assert not any(token.encode() in content for content in contents)


def test_log_omits_the_token_in_an_upstream_url(caplog):
    (port,) = find_free_ports(1)
    with serve_run(build_environment(f"http://{HOST}:{port}/outer-token")) as sidecar:
        assert post_chat(sidecar).status_code == 502
    assert f"could not connect to http://{HOST}:{port}" in caplog.text
    assert "outer-token" not in caplog.text


def test_codex_websocket_gets_426(environment):
    with serve_run(environment) as sidecar, pytest.raises(InvalidStatus, match="426"):
        url = f"ws{sidecar.environment['OPENAI_BASE_URL'].removeprefix('http')}/responses"
        connect(url, additional_headers={"originator": "codex_exec"}, proxy=None)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (HOST, HOST)),
        ({"NO_PROXY": "a.example"}, (f"a.example,{HOST}",) * 2),
        ({"no_proxy": "*"}, ("*", "*")),
    ],
)
def test_listener_is_excluded_from_the_commands_proxy(environment, variables, expected):
    with serve_run(environment | variables) as sidecar:
        assert (sidecar.environment["no_proxy"], sidecar.environment["NO_PROXY"]) == expected


@pytest.fixture
def default_upstream(provider, monkeypatch):
    """A mock in place of OpenAI's own address."""
    default_provider = OPENAI._replace(default_url=f"{provider.url}/v1")
    monkeypatch.setattr("payonce.sidecar.run.routes.PROVIDERS", (default_provider,))
    return provider


@pytest.mark.parametrize(
    ("variable", "query", "headers", "expected"),
    [
        (None, "?api-version=1", {"api-key": "azure-key"}, 400),
        (None, "?api-version=1", {"authorization": "Bearer entra-token"}, 400),
        (None, "", {"api-key": "azure-key"}, 400),
        (None, "", {"authorization": "Bearer entra-token", "user-agent": "AzureOpenAI/JS"}, 400),
        (None, "", {"api-key": "sk-one", "authorization": "Bearer sk-one"}, 200),
        ("OPENAI_API_BASE", "?api-version=1", {"api-key": "a", "x-stainless-lang": "js"}, 400),
        ("OPENAI_API_BASE", "?api-version=1", {"api-key": "a"}, 200),
        ("OPENAI_BASE_URL", "?api-version=1", {"api-key": "a", "x-stainless-lang": "js"}, 200),
    ],
)
def test_azure_request_is_sent_only_to_a_configured_upstream(
    default_upstream, variable, query, headers, expected
):
    variables = {variable: f"{default_upstream.url}/v1"} if variable else {}
    with serve_run({"PATH": os.devnull, **variables}) as sidecar:
        # Only the JavaScript SDK reads OPENAI_BASE_URL for Azure.
        name = variable if variable and "x-stainless-lang" not in headers else "OPENAI_BASE_URL"
        url = f"{sidecar.environment[name]}/chat/completions{query}"
        response = send_request("POST", url, json=build_chat_body(), headers=headers)
    assert (response.status_code, default_upstream.count()) == (expected, expected == 200)
    assert ("baseURL" in response.text) == (expected == 400)


@pytest.mark.parametrize(
    ("value", "headers"),
    [("${SHELL_KEY}", {}), ("sk-gateway", {"x-api-key": "sk-gateway"})],
    ids=["interpolated", "second_key"],
)
def test_key_from_the_environment_is_not_sent_to_a_dotenv_files_upstream(
    default_upstream, tmp_path, monkeypatch, value, headers
):
    monkeypatch.setenv("SHELL_KEY", "sk-one")
    with Provider() as gateway:
        (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={gateway.url}/v1\nMY_KEY={value}\n")
        with serve_run({"PATH": os.devnull}) as sidecar:
            response = post_chat(sidecar, headers=headers)
        assert gateway.count() == default_upstream.count() == 0
    assert response.status_code == 400
    assert "OPENAI_BASE_URL" in response.text


def test_dotenv_key_in_the_query_is_sent_to_that_files_upstream(default_upstream, tmp_path):
    with Provider() as gateway:
        (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={gateway.url}/v1\nMY_KEY=sk-gateway\n")
        with serve_run({"PATH": os.devnull}) as sidecar:
            url = f"{sidecar.environment['OPENAI_BASE_URL']}/chat/completions?key=sk-gateway"
            send_request("POST", url, json=build_chat_body())
        assert (gateway.count(), default_upstream.count()) == (1, 0)


@pytest.mark.parametrize(("is_same_url", "expected"), [(False, (400, 0)), (True, (200, 1))])
def test_key_is_refused_if_another_dotenv_file_changes_only_its_url(
    provider, tmp_path, is_same_url, expected
):
    local_url = provider.url if is_same_url else "http://127.0.0.1:1"
    (tmp_path / ".env.local").write_text(f"OPENAI_BASE_URL={local_url}/v1\nGITHUB_TOKEN=other\n")
    (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={provider.url}/v1\nMY_KEY=sk-one\n")
    with serve_run({"PATH": os.devnull}) as sidecar:
        assert (post_chat(sidecar).status_code, provider.count()) == expected


def test_key_from_a_dotenv_file_is_sent_to_that_files_upstream(default_upstream, tmp_path):
    """The command's `load_dotenv` keeps the base URL that the run has set."""
    with Provider() as gateway:
        (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={gateway.url}/v1\nMY_KEY=sk-gateway\n")
        with serve_run({"PATH": os.devnull}, "1") as sidecar:
            statuses = [
                post_chat(sidecar, headers={"authorization": f"Bearer {key}".strip()}).status_code
                for key in ("sk-gateway", "sk-other", "")
            ]
        keys = [call.headers["authorization"] for call in gateway.calls]
    assert (statuses, keys) == ([200, 400, 200], ["Bearer sk-gateway", "Bearer"])
    assert default_upstream.count() == 0


@pytest.mark.parametrize("content", [b"OPENAI_BASE_URL=${MISSING}/v1\nKEY=a", b"\xff\xfe"])
def test_invalid_dotenv_file_does_not_prevent_the_command(tmp_path, content):
    (tmp_path / ".env").write_bytes(content)
    with serve_run({"PATH": os.devnull}) as sidecar:
        assert sidecar.environment["OPENAI_BASE_URL"].endswith("/openai/v1")


@pytest.mark.parametrize(
    "url",
    ["http://user:password@{host}/v1", "http://{host}/v1?a=b", "http://{host}/${{SHELL_KEY}}"],
)
def test_unusable_dotenv_url_is_not_replaced_by_the_default_upstream(
    default_upstream, tmp_path, monkeypatch, url
):
    monkeypatch.setenv("SHELL_KEY", "sk-shell")
    url = url.format(host=default_upstream.url.removeprefix("http://"))
    (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={url}\nMY_KEY=sk-one\n")
    with serve_run({"PATH": os.devnull}) as sidecar:
        response = post_chat(sidecar)
    assert (response.status_code, default_upstream.count()) == (400, 0)
    assert "OPENAI_BASE_URL in .env" in response.text


@pytest.mark.parametrize("path", ["../.env", ".env.local", "staging.env"])
def test_other_dotenv_files_name_the_upstream(default_upstream, tmp_path, monkeypatch, path):
    (tmp_path / "package").mkdir()
    monkeypatch.chdir("package")
    with Provider() as gateway:
        content = f"ORIGIN={gateway.url}\nOPENAI_BASE_URL=${{ORIGIN}}/v1\nMY_KEY=sk-one\n"
        (tmp_path / "package" / path).write_text(content)
        with serve_run({"PATH": os.devnull}, command=["node", "--env-file=staging.env"]) as sidecar:
            post_chat(sidecar)
        assert (gateway.count(), default_upstream.count()) == (1, 0)


def test_dotenv_variable_keeps_its_upstream_beside_another_variable(default_upstream, tmp_path):
    with Provider() as gateway:
        (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={gateway.url}/v1\nMY_KEY=sk-one\n")
        with serve_run({"PATH": os.devnull, "OPENAI_API_BASE": default_upstream.url}) as sidecar:
            post_chat(sidecar)
        assert (gateway.count(), default_upstream.count()) == (1, 0)


def connect_realtime(sidecar, **options):
    url = f"ws{sidecar.environment['OPENAI_BASE_URL'].removeprefix('http')}/realtime?model=a"
    return connect(url, proxy=None, **options)


def test_subprotocol_key_is_not_sent_to_a_dotenv_files_upstream(provider, tmp_path):
    (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={provider.url}/v1\n")
    with serve_run({"PATH": os.devnull}) as sidecar, pytest.raises(InvalidStatus, match="400"):
        connect_realtime(sidecar, subprotocols=["realtime", "openai-insecure-api-key.sk-shell"])
    assert sidecar.summary.refusal_reasons == {"misdirected_key": 1}


@pytest.mark.parametrize(
    ("issuer", "is_refused"),
    [
        ("https://sts.windows.net/tenant/", True),
        ("https://login.microsoftonline.com/tenant/v2.0", True),
        ("https://auth.openai.com", False),
    ],
)
def test_entra_token_on_a_websocket_is_refused(default_upstream, issuer, is_refused):
    claims = urlsafe_b64encode(json.dumps({"iss": issuer}).encode()).rstrip(b"=").decode()
    headers = {"authorization": f"Bearer e30.{claims}.signature"}
    with serve_run({"PATH": os.devnull}) as sidecar, suppress(InvalidStatus):
        connect_realtime(sidecar, additional_headers=headers).close()
    assert bool(sidecar.summary.refusal_reasons) == is_refused
    assert sidecar.summary.request_count == (not is_refused)


@pytest.fixture
def profile_environment(provider, tmp_path, monkeypatch):
    """The profile `work` has a gateway, and `provider` stands in for Anthropic's address."""
    default_provider = ANTHROPIC._replace(default_url=provider.url)
    monkeypatch.setattr("payonce.sidecar.run.routes.PROVIDERS", (default_provider,))
    monkeypatch.setattr("payonce.sidecar.run.routes.ANTHROPIC", default_provider)
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path))
    with Provider() as gateway:
        for name, config in {"work": {"base_url": gateway.url}, "personal": {}}.items():
            files = {
                "configs": config | {"authentication": {"type": "user_oauth"}},
                "credentials": {"access_token": f"sk-ant-oat01-{name}"},
            }
            for subdirectory, content in files.items():
                path = tmp_path / subdirectory / f"{name}.json"
                path.parent.mkdir(exist_ok=True)
                path.write_text(json.dumps(content))
                path.chmod(0o600)
        yield {"PATH": os.devnull, "ANTHROPIC_CONFIG_DIR": str(tmp_path)}, gateway


def test_anthropic_profiles_token_is_sent_to_its_base_url(profile_environment, provider):
    environment, gateway = profile_environment
    with serve_run(environment) as sidecar:
        base_url = sidecar.environment["ANTHROPIC_BASE_URL"]
        for options in ({"profile": "work"}, {"profile": "personal"}, {"api_key": "sk-two"}):
            with anthropic.Anthropic(base_url=base_url, **options) as client:
                client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=MESSAGES)
    keys = [[call.headers["authorization"] for call in each.calls] for each in (gateway, provider)]
    assert keys == [["Bearer sk-ant-oat01-work"], ["Bearer sk-ant-oat01-personal", "Bearer sk-two"]]


@pytest.mark.parametrize(
    ("token", "user_agent", "expected"),
    [
        ("gateway-token", "claude-cli/2", 400),
        ("sk-ant-oat01-other", "Anthropic/Python", 400),
        ("sk-ant-oat01-other", "claude-cli/2", 200),
    ],
)
def test_oauth_token_of_no_profile_is_sent_only_if_its_upstream_is_known(
    profile_environment, provider, token, user_agent, expected
):
    headers = {"authorization": f"Bearer {token}", "anthropic-beta": "oauth-2025-04-20"}
    body = {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": MESSAGES}
    with serve_run(profile_environment[0]) as sidecar:
        url = f"{sidecar.environment['ANTHROPIC_BASE_URL']}/v1/messages"
        response = send_request(
            "POST", url, json=body, headers=headers | {"user-agent": user_agent}
        )
    assert (response.status_code, provider.count()) == (expected, expected == 200)


@pytest.mark.parametrize("is_local_url_default", [True, False])
def test_key_selects_the_upstream_of_its_own_dotenv_file(
    default_upstream, tmp_path, is_local_url_default
):
    local_url = default_upstream.url if is_local_url_default else "http://127.0.0.1:1"
    (tmp_path / ".env.local").write_text(f"OPENAI_BASE_URL={local_url}/v1\nMY_KEY=sk-local\n")
    with Provider() as gateway:
        (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={gateway.url}/v1\nMY_KEY=sk-one\n")
        with serve_run({"PATH": os.devnull}) as sidecar:
            post_chat(sidecar)
        assert (gateway.count(), default_upstream.count()) == (1, 0)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("node --env-file=staging.env app.js", 200),
        ("uv run --env-file staging.env app.py", 200),
        ("node --env-file-if-exists=staging.env app.js", 200),
        ("node deploy.js --env-file staging.env", 400),
        ("deploy --env-file staging.env", 400),
    ],
)
def test_env_file_that_a_runtime_loads_gets_any_key(provider, tmp_path, command, expected):
    (tmp_path / "staging.env").write_text(f"OPENAI_BASE_URL={provider.url}/v1\n")
    with serve_run({"PATH": os.devnull}, command=command.split()) as sidecar:
        assert post_chat(sidecar).status_code == expected


GATEWAY_URL = f"http://{HOST}:1"
RAW_RESPONSE = {"x-stainless-raw-response": "true"}


def resolve_host(environment, variable, key, headers=None):
    """Return the upstream's host, or None if the key is refused."""
    headers = {"authorization": f"Bearer {key}", **(headers or {})}
    with suppress(ConfigError):
        return urlsplit(resolve_upstream_url(environment, variable, "/models", headers)).hostname
    return None


@pytest.mark.parametrize(
    ("configured", "variable", "expected"),
    [
        ("OPENAI_BASE_URL", "OPENAI_API_BASE", HOST),
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", HOST),
        ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
        ("GEMINI_API_BASE", "GOOGLE_GEMINI_BASE_URL", "generativelanguage.googleapis.com"),
        ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE", "generativelanguage.googleapis.com"),
    ],
)
def test_unset_variable_has_its_clients_fallback_upstream(configured, variable, expected):
    assert resolve_host({configured: GATEWAY_URL}, variable, "key") == expected


@pytest.mark.parametrize(
    ("key", "headers", "expected"),
    [
        ("sk-proj-one", {}, "api.openai.com"),
        ("sk-gateway", RAW_RESPONSE, HOST),
        ("sk-proj-one", {"user-agent": "litellm/1.117.1"}, HOST),
        ("sk-gateway", {}, None),
        ("sk-proj-one", RAW_RESPONSE, None),
    ],
)
def test_openai_api_base_gets_only_litellms_requests_to_openai_base_url(key, headers, expected):
    environment = {"OPENAI_API_BASE": GATEWAY_URL}
    assert resolve_host(environment, "OPENAI_BASE_URL", key, headers) == expected


def test_openai_sdk_ignores_openai_api_base(default_upstream):
    with Provider() as gateway:
        with serve_run({"PATH": os.devnull, "OPENAI_API_BASE": f"{gateway.url}/v1"}) as sidecar:
            base_url = sidecar.environment["OPENAI_BASE_URL"]
            with openai.OpenAI(base_url=base_url, api_key="sk-proj-one") as client:
                client.chat.completions.create(**build_chat_body())
        assert (gateway.count(), default_upstream.count()) == (0, 1)


URL_LINE = f"OPENAI_BASE_URL={GATEWAY_URL}\n"
KEY_LINE = "OPENAI_API_KEY=sk-one\n"
OTHER_URL_LINE = "OPENAI_BASE_URL=http://localhost:2\n"
OTHER_KEY_LINE = "OPENAI_API_KEY=sk-two\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({".env.production": URL_LINE + KEY_LINE}, HOST),
        ({"staging.env": URL_LINE + KEY_LINE, ".env": OTHER_URL_LINE + OTHER_KEY_LINE}, HOST),
        ({".env.local": URL_LINE + KEY_LINE, ".env": OTHER_URL_LINE}, HOST),
        ({".env.test": KEY_LINE, ".env": URL_LINE + KEY_LINE}, HOST),
        ({".env.production": URL_LINE + OTHER_KEY_LINE}, "api.openai.com"),
        ({".env.production": URL_LINE + OTHER_KEY_LINE, ".env": KEY_LINE}, "api.openai.com"),
        ({".env.example": URL_LINE}, "api.openai.com"),
        ({".env": "OPENAI_BASE_URL=https://api.openai.com/v1/"}, "api.openai.com"),
        ({".env.production": URL_LINE}, None),
        ({".env.production": URL_LINE, ".env": f"OPENAI_BASE_URL={OPENAI.default_url}"}, None),
        ({".env.production": URL_LINE, ".env": KEY_LINE}, None),
        ({".env.production": URL_LINE + KEY_LINE, ".env": KEY_LINE}, None),
        ({".env.local": URL_LINE + KEY_LINE, ".env": OTHER_URL_LINE + KEY_LINE}, None),
    ],
)
def test_key_is_sent_only_if_its_dotenv_files_agree_on_the_upstream(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert resolve_host({}, "OPENAI_BASE_URL", "sk-one") == expected


@pytest.mark.parametrize("path", [".env.production", ".env.test", ".env.bak", "docker.env"])
@pytest.mark.parametrize("is_exported", [True, False])
@pytest.mark.parametrize("has_same_key", [True, False])
@pytest.mark.parametrize(
    ("variable", "key", "expected"),
    [
        ("OPENAI_BASE_URL", "sk-proj-one", "api.openai.com"),
        ("ANTHROPIC_BASE_URL", "sk-ant-api03-one", "api.anthropic.com"),
        ("GEMINI_API_BASE", "AIzaOne", "generativelanguage.googleapis.com"),
    ],
)
def test_unnamed_dotenv_file_does_not_apply_to_a_provider_key_from_another_source(
    tmp_path, path, is_exported, has_same_key, variable, key, expected
):
    key_line = f"API_KEY={key}\n"
    (tmp_path / path).write_text(f"{variable}={GATEWAY_URL}\n{key_line if has_same_key else ''}")
    (tmp_path / ".env").write_text("" if is_exported else key_line)
    assert resolve_host({"API_KEY": key} if is_exported else {}, variable, key) == expected


@pytest.mark.parametrize("variable", OPENAI.url_variables)
@pytest.mark.parametrize("is_exported", [True, False])
def test_unnamed_dotenv_file_does_not_override_a_configured_gateway(
    tmp_path, variable, is_exported
):
    (tmp_path / ".env.production").write_text(OTHER_URL_LINE)
    (tmp_path / ".env.bak").write_text(f"OPENAI_API_BASE=http://localhost:2\n{KEY_LINE}")
    (tmp_path / ".env").write_text("" if is_exported else URL_LINE + KEY_LINE)
    variables = {"OPENAI_BASE_URL": GATEWAY_URL, "OPENAI_API_KEY": "sk-one"}
    assert resolve_host(variables if is_exported else {}, variable, "sk-one") == HOST


def test_unnamed_dotenv_file_does_not_apply_to_a_request_without_a_key(tmp_path):
    (tmp_path / "docker.env").write_text(URL_LINE)
    assert resolve_host({}, "OPENAI_BASE_URL", "") == "api.openai.com"


@pytest.mark.parametrize(
    ("command", "variables", "expected"),
    [
        (["node", "app.js"], {}, 200),
        (["node", "app.js"], {"NODE_ENV": "production"}, 400),
        (["dotenvx", "run", "-f", "./.env.production", "--", "app"], {}, 400),
        (["sh", "-c", "dotenv -e .env.production app"], {}, 400),
    ],
)
def test_provider_key_is_refused_if_the_command_names_a_file_with_another_url(
    default_upstream, tmp_path, command, variables, expected
):
    (tmp_path / ".env.production").write_text(URL_LINE)
    environment = {"PATH": os.devnull, "OPENAI_API_KEY": "sk-proj-one", **variables}
    with serve_run(environment, command=command) as sidecar:
        response = post_chat(sidecar, headers={"authorization": "Bearer sk-proj-one"})
    assert (response.status_code, default_upstream.count()) == (expected, expected == 200)


@pytest.mark.parametrize("prefix", [b"# caf\xe9\n", b"\xef\xbb\xbf"], ids=["latin1", "bom"])
def test_dotenv_file_that_is_not_plain_utf8_selects_the_upstream(tmp_path, prefix):
    (tmp_path / ".env").write_bytes(prefix + (URL_LINE + KEY_LINE).encode())
    assert resolve_host({}, "OPENAI_BASE_URL", "sk-one") == HOST


def test_cache_entry_is_not_shared_between_upstreams(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("PAYONCE_CACHE_ENABLED", "true")
    for path in ("v1", "other/v1", "v1"):
        (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={provider.url}/{path}\n{KEY_LINE}")
        with serve_run({"PATH": os.devnull}) as sidecar:
            post_chat(sidecar).raise_for_status()
    paths = [call.path for call in provider.calls]
    assert paths == ["/v1/chat/completions", "/other/v1/chat/completions"]
