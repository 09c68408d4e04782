"""`payonce serve` as a command: its messages, its workers, and how it stops."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from payonce.cli import main
from tests.asgi.harness import CHAT, get_outcome
from tests.redis_server import wait_until
from tests.support import ServerProcess, build_auth_headers, build_chat_body, read_records

UPSTREAM = "http://127.0.0.1:9"
# `python -m` adds the working directory to `sys.path`, and the installed command does not.
AS_INSTALLED = {"PYTHONSAFEPATH": 1}


def create_server(directory, *options, **server_options):
    return ServerProcess(
        directory, ["payonce", "serve", "--port", "{port}", *options], **server_options
    )


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ([], {}, "Give either --upstream URL or --app"),
        (["--upstream", UPSTREAM, "--app", "a:b"], {}, "Give either"),
        (["--upstream", "localhost:8080"], {}, "--upstream: expected a URL that starts with http"),
        (["--upstream", UPSTREAM, "--port", "9"], {}, "the upstream's own port"),
        (["--app", "no_such_module:app"], {}, "--app: cannot load no_such_module:app"),
        (["--app", "json"], {}, "not an ASGI app"),
        (["--upstream", UPSTREAM, "--auth", "none"], {"PAYONCE_AUTH": "trusted"}, "conflicts"),
        (["--upstream", UPSTREAM], {"PAYONCE_CACHE_TTL": "soon"}, "PAYONCE_CACHE_TTL"),
        (["--upstream", UPSTREAM], {"PAYONCE_POLICY_FILE": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_invalid_option_prints_error_message(options, env, message):
    result = CliRunner().invoke(main, ["serve", *options], env=env)
    assert result.exit_code != 0 and message in result.output


@pytest.mark.slow
def test_workers_with_shared_cache_drain_on_sigterm(tmp_path, provider):
    with create_server(tmp_path, "--upstream", provider.url, "--workers", 2) as server:
        server.wait_for_workers(2)
        assert f"http://127.0.0.1:{server.port}" in server.log and "--auth none" in server.log

        def post_chat(body):
            return httpx.post(
                server.url + CHAT, json=body, headers=build_auth_headers("sk-a"), timeout=60
            )

        assert [get_outcome(post_chat(build_chat_body())) for _ in range(10)] == ["miss"] + [
            "hit"
        ] * 9
        provider.script(hang_after=2)
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(post_chat, build_chat_body(stream=True))
            provider.wait_for(2)
            os.kill(server.process.pid, signal.SIGTERM)
            wait_until(lambda: "Waiting for connections to close" in server.log)
            provider.release()
            assert stream.result().text.endswith("data: [DONE]\n\n")
        server.process.wait(60)
    states = [record["settlement_state"] for record in read_records(server.directory, "attempt")]
    assert states == ["settled", "settled"] and "Traceback" not in server.log


@pytest.mark.slow
def test_loopback_server_validates_client_headers(tmp_path, provider):
    options = ("--upstream", provider.url, "--auth", "none", "--allowed-host", "LLM.example:8400")
    with create_server(tmp_path, *options) as server:

        def post_chat(headers):
            return server.client.post(CHAT, json=build_chat_body(), headers=headers)

        rejected = post_chat({"host": "rebound.example"})
        assert rejected.status_code == 403 and "--allowed-host" in rejected.text
        assert provider.count() == 0
        assert get_outcome(post_chat({"host": "localhost", **build_auth_headers("sk-a")})) == "miss"
        assert (
            get_outcome(post_chat({"host": "127.0.0.1:8400", **build_auth_headers("sk-b")}))
            == "hit"
        )
        assert post_chat({"host": "llm.example"}).is_success
        assert get_outcome(post_chat({"x-forwarded-for": "192.0.2.1"})) == "unknown_caller"


@pytest.mark.parametrize(
    ("options", "expected_hosts"),
    [
        ([], ()),
        (["--host", "::1"], ()),
        (["--host", "0.0.0.0"], None),
        (["--host", "0.0.0.0", "--allowed-host", "a", "--allowed-host", "b"], ("a", "b")),
    ],
)
def test_host_is_checked_on_loopback_or_with_allowed_host(monkeypatch, options, expected_hosts):
    targets = []
    monkeypatch.setattr(
        "payonce.sidecar.server.run_server", lambda target, *_: targets.append(target)
    )
    CliRunner().invoke(main, ["serve", "--upstream", UPSTREAM, *options])
    assert [target.allowed_hosts for target in targets] == [expected_hosts]


@pytest.mark.slow
def test_call_exceeding_grace_period_is_recorded_as_pending(tmp_path, provider):
    provider.script(hang=True)
    server = create_server(tmp_path, "--upstream", provider.url, "--grace", 0)
    with server, ThreadPoolExecutor() as pool:
        pool.submit(httpx.post, server.url + CHAT, json=build_chat_body(), timeout=60)
        provider.wait_for(1)
        os.kill(server.process.pid, signal.SIGTERM)
        server.process.wait(60)
    assert [r["settlement_state"] for r in read_records(server.directory, "attempt")] == ["pending"]


@pytest.mark.slow
def test_key_in_websocket_query_is_not_logged(tmp_path, provider):
    server = create_server(tmp_path, "--upstream", provider.url, env={"PAYONCE_BUDGET_TOTAL": 0})
    with server, pytest.raises(InvalidStatus, match="402"):
        connect(server.url.replace("http", "ws") + "/v1/realtime?key=AIza-secret")
    assert "AIza-secret" not in server.log


@pytest.mark.slow
def test_app_is_imported_from_working_directory(tmp_path):
    (tmp_path / "theirs.py").write_text("from payonce.testing import Provider\napp = Provider()\n")
    with create_server(tmp_path, "--app", "theirs:app", cwd=tmp_path, env=AS_INSTALLED) as server:
        responses = [server.client.post(CHAT, json=build_chat_body()) for _ in range(2)]
        assert [get_outcome(response) for response in responses] == ["miss", "hit"]
        assert server.client.get("/v1/models").json()["data"][0]["id"] == "stand-in"


@pytest.mark.slow
def test_auth_function_is_imported_from_working_directory(tmp_path, provider):
    (tmp_path / "callers.py").write_text("def who(connection):\n    return 'acme'\n")
    env = AS_INSTALLED | {"PAYONCE_AUTH": "callers:who"}
    with create_server(tmp_path, "--upstream", provider.url, cwd=tmp_path, env=env) as server:
        responses = [
            server.client.post(CHAT, json=build_chat_body(), headers=build_auth_headers(key))
            for key in "ab"
        ]
        assert [get_outcome(response) for response in responses] == ["miss", "hit"]
