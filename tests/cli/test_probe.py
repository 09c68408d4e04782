import json
import re
import socket
import subprocess
import sys

import httpx
import pytest
from click.testing import CliRunner
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from payonce.cli import main
from payonce.testing import serve
from tests.redis_server import HOST, find_free_ports, wait_until
from tests.support import ROOT

pytestmark = pytest.mark.slow

KEY = "sk-very-secret"
CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
GEMINI = "/v1beta/models/m:generateContent"
CONVERSE = "/model/m/converse"
ENDPOINTS = [
    (CHAT, "prompt_cache_key", {"authorization": f"Bearer {KEY}"}),
    ("/v1/responses", "prompt_cache_key", {"authorization": f"Bearer {KEY}"}),
    (MESSAGES, "cache_control", {"x-api-key": KEY, "anthropic-version": "2023-06-01"}),
    (GEMINI, None, {"x-goog-api-key": KEY}),
    (CONVERSE, "cachePoint", {"authorization": f"Bearer {KEY}"}),
]


def invoke_probe(url, *options, key=KEY):
    arguments = ["probe", url, "--model", "m", "--key-env", "THE_KEY", "--wait", "0", *options]
    result = CliRunner().invoke(main, arguments, env={"THE_KEY": key}, catch_exceptions=False)
    assert KEY not in result.output
    return result


def run_probe_json(url, *options):
    result = invoke_probe(url, "--json", *options)
    return result.exit_code, json.loads(result.stdout)


def serve_gateway(provider, edit):
    """Serve a proxy whose response is `edit(request body, provider's response)`."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            body = await Request(scope, receive).json()
            async with httpx.AsyncClient() as client:
                upstream = await client.post(provider.url + scope["path"], json=body)
            await edit(body, upstream)(scope, receive, send)

    return serve(app)


@pytest.mark.parametrize(("path", "hint", "headers"), ENDPOINTS)
def test_cache_read_of_repeated_prefix_is_confirmed(provider, path, hint, headers):
    provider.script(prompt_cache=4096)
    status, result = run_probe_json(provider.url + path)
    assert (status, result["verdict"], result["hint"]) == (0, "confirmed", hint)
    assert [step["name"] for step in result["steps"]] == ["baseline", "write", "read"]
    assert [bool(step["cache_read_tokens"]) for step in result["steps"]] == [False, False, True]
    if hint:
        assert [hint.encode() in call.raw for call in provider.calls] == [False, True, True]
    for call in provider.calls:
        assert headers.items() <= call.headers.items()
        assert call.headers["cache-control"] == "no-cache, no-store"
        assert call.body.keys().isdisjoint({"tools", "toolConfig", "cache", "cacheSalt"})


def test_prefix_is_shared_only_within_one_run(provider):
    run_probe_json(provider.url + CHAT)
    run_probe_json(provider.url + CHAT)
    prefixes, questions = (
        [call.body["messages"][index]["content"] for call in provider.calls] for index in (0, 1)
    )
    assert prefixes[1] == prefixes[2]
    assert len({prefix[:40] for prefix in prefixes}) == 4
    assert len(set(questions)) == 6


@pytest.mark.parametrize(
    ("script", "options", "status", "reason"),
    [
        ({"prompt_cache": 10**6}, [], 3, "read nothing"),
        ({"prompt_cache": 1024}, ["--prefix-tokens", "300"], 4, "starts at 1024"),
        ({"prompt_cache": 8000}, ["--min-tokens", "8000"], 4, "starts at 8000"),
        ({"prompt_cache": 4096}, ["--prefix-tokens", "2000"], 5, "some models need 4096"),
        ({"prompt_cache": 100}, ["--prefix-tokens", "300"], 0, "came from the prompt cache"),
        ({"prompt_cache": 100, "finish": "length"}, [], 0, "came from the prompt cache"),
        ({"prompt_cache": 100, "gzip": True}, [], 0, "came from the prompt cache"),
        ({"prompt_cache": 100, "finish": "refusal"}, [], 5, "refused"),
        ({"usage": False}, [], 5, "no input tokens"),
        ({"input_tokens": 6000}, [], 5, "no cache-read counter"),
        ({"input_tokens": 6000, "cache_write_tokens": 5900}, [], 5, "not read back"),
        ({"input_tokens": 6000, "cache_read_tokens": 5900}, [], 5, "too small a gain"),
        ({"status": 401}, [], 6, "credential"),
        ({"status": 503}, [], 6, "status 503"),
        ({"error_after": 0}, [], 6, "status 200"),
        ({"cut_after": 0}, [], 6, "no response"),
        ({"hang": True}, ["--timeout", "0.2"], 6, "Timeout"),
    ],
)
def test_exit_code_matches_outcome(provider, script, options, status, reason):
    provider.script(**script)
    exit_code, result = run_probe_json(provider.url + CHAT, *options)
    assert exit_code == status
    assert reason in result["reason"]


def test_cache_read_of_hidden_prompt_is_unknown(provider):
    provider.script(times=2, input_tokens=6000, cache_read_tokens=0)
    provider.script(input_tokens=6000, cache_read_tokens=128)
    assert run_probe_json(provider.url + CHAT)[1]["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("path", "options", "remove"),
    [
        (CHAT, [], lambda body: body.pop("prompt_cache_key")),
        (
            CHAT,
            ["--hint", "cache_control"],
            lambda body: body["messages"][0]["content"][0].pop("cache_control"),
        ),
        (MESSAGES, [], lambda body: body["system"][0].pop("cache_control")),
        (CONVERSE, [], lambda body: body["system"].pop()),
    ],
)
def test_rejected_hint_is_retried_once_without_only_that_field(provider, path, options, remove):
    provider.script(reject_hints=True)
    status, result = run_probe_json(provider.url + path, *options)
    assert (status, result["verdict"]) == (3, "unsupported")
    _, rejected, retry = (call.body for call in provider.calls)
    remove(rejected)
    assert retry == rejected


def test_implicit_caching_is_probed_with_hint_none(provider):
    provider.script(reject_hints=True, prompt_cache=1024)
    assert run_probe_json(provider.url + CHAT, "--hint", "none")[0] == 0


@pytest.mark.parametrize(("failure", "calls"), [(400, 3), (429, 2)])
def test_unrelated_error_is_not_attributed_to_hint(provider, failure, calls):
    provider.script(times=1)
    provider.script(status=failure)
    assert run_probe_json(provider.url + CHAT)[0] == 6
    assert provider.count() == calls


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"cache-status": "payonce; hit; ttl=60"}, 5),
        ({"cache-status": "payonce; fwd=miss; collapsed"}, 5),
        ({"x-litellm-cache-key": "abc"}, 5),
        ({"x-cache": "TCP_HIT"}, 5),
        ({"age": "4"}, 5),
        ({"cache-status": "payonce; fwd=bypass; detail=no_store"}, 0),
    ],
)
def test_cache_hit_header_makes_outcome_unknown(provider, headers, status):
    provider.script(prompt_cache=1024)
    with serve_gateway(
        provider, lambda _, upstream: Response(upstream.content, headers=headers)
    ) as url:
        assert run_probe_json(url + CHAT)[0] == status


def test_replay_is_detected_by_response_id(provider):
    provider.script(prompt_cache=1024)
    with serve_gateway(
        provider, lambda _, upstream: JSONResponse(upstream.json() | {"id": "same"})
    ) as url:
        status, result = run_probe_json(url + CHAT)
    assert (status, result["steps"][-1]["replayed"]) == (5, True)


def test_probe_falls_back_to_max_tokens(provider):
    def reject_new_field(body, upstream):
        if "max_completion_tokens" in body:
            return JSONResponse({"detail": "max_completion_tokens: not permitted"}, 422)
        return Response(upstream.content)

    provider.script(prompt_cache=1024)
    with serve_gateway(provider, reject_new_field) as url:
        assert run_probe_json(url + CHAT)[0] == 0
    assert all("max_tokens" in call.body for call in provider.calls[1:])


@pytest.mark.parametrize("status", [200, 307, 403])
def test_key_that_the_server_echoes_is_not_printed(provider, status):
    response = Response(f"<p>bad key {KEY}", status, headers={"location": provider.url + CHAT})
    with serve_gateway(provider, lambda *_: response) as url:
        assert invoke_probe(f"{url}{CHAT}?key={KEY}").exit_code == 6
    assert provider.count() == 1


def test_text_output_lists_steps_before_outcome(provider, tmp_path):
    provider.script(prompt_cache=1024)
    (tmp_path / "prompt.txt").write_text("Be brief. " * 500)
    options = ["--prefix-file", str(tmp_path / "prompt.txt"), "--key-header", "api-key"]
    result = invoke_probe(provider.url + CHAT, *options)
    starts = [line.split()[0] for line in result.stdout.splitlines() if line]
    assert starts == ["m", "request", "baseline", "write", "read", "Confirmed."]
    assert b"Be brief." in provider.calls[0].raw
    assert provider.calls[0].headers["api-key"] == KEY


@pytest.mark.parametrize(
    ("path", "options", "key", "message"),
    [
        ("/v1", [], KEY, "must end in"),
        ("/v1/embeddings", [], KEY, "must end in"),
        (CONVERSE + "-stream", [], KEY, "must end in"),
        (":port" + CHAT, [], KEY, "valid http"),
        (CHAT, ["--model", ""], KEY, "--model is needed"),
        (GEMINI, ["--model", "other"], KEY, "the URL names m"),
        (GEMINI, ["--hint", "cache_control"], KEY, "does not support"),
        (MESSAGES, ["--hint", "prompt_cache_key"], KEY, "does not support"),
        (CHAT, ["--key-env", KEY], KEY, "that is set"),
        (CHAT, [], f"{KEY}\nmore", "invalid in a header"),
    ],
)
def test_usage_error_sends_no_request(provider, path, options, key, message):
    result = invoke_probe(provider.url + path, *options, key=key)
    assert (result.exit_code, provider.count()) == (2, 0)
    assert message in result.output


def test_the_manuals_commands_probe_the_mock_provider():
    page = (ROOT / "docs" / "probe.md").read_text()
    commands, expected = re.search(
        r"```sh\n(python -m .*?)```\s+```text\n(.*?)```", page, re.S
    ).groups()
    [port] = find_free_ports(1)
    server_command, probe_command = commands.replace("9000", str(port)).splitlines()
    with subprocess.Popen([sys.executable, *server_command.split()[1:-1]]) as server:
        try:
            wait_until(lambda: is_listening(port))
            result = CliRunner().invoke(main, probe_command.split()[1:])
        finally:
            server.terminate()
    assert result.exit_code == 0, result.output
    # The last column is a latency.
    assert re.sub(r" +\d+\n", "\n", expected) in re.sub(r" +\d+\n", "\n", result.output)


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex((HOST, port)) == 0
