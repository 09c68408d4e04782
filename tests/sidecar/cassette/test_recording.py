"""What a cassette records, and what it never does."""

import gzip
import json
from decimal import Decimal

import httpx
import pytest
from starlette.responses import JSONResponse
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from payonce.testing import serve
from tests.sidecar.cassette.harness import CHAT, KEY, MESSAGES, RESPONSES, read_lines
from tests.support import build_chat_body

GEMINI = "/gemini/v1beta/models/gemini-2.5-flash"
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
MESSAGE = build_chat_body(model="claude-haiku-4-5", max_tokens=50)
REQUESTS = [
    *((CHAT, build_chat_body(stream=stream)) for stream in (False, True)),
    *((MESSAGES, MESSAGE | {"stream": stream}) for stream in (False, True)),
    *((RESPONSES, {"model": "gpt-5", "input": "Hi", "stream": each}) for each in (False, True)),
    (f"{GEMINI}:generateContent", CONTENTS),
    (f"{GEMINI}:streamGenerateContent?alt=sse", CONTENTS),
    (f"{GEMINI}:streamGenerateContent", CONTENTS),
    ("/openai/v1/embeddings", {"model": "text-embedding-3-small", "input": ["a", "b"]}),
    ("/openai/v1/audio/speech", {"model": "tts-1", "input": "Hello", "voice": "alloy"}),
    ("/openai/v1/images/generations", {"model": "gpt-image-1", "prompt": "A cat"}),
]


def send_requests(run):
    responses = [run.client.post(path, json=body) for path, body in REQUESTS]
    responses.append(run.client.get("/openai/v1/models"))
    assert {response.status_code for response in responses} == {200}
    return [
        (
            each.headers["content-type"],
            each.json() if "json" in each.headers["content-type"] else each.content,
        )
        for each in responses
    ]


@pytest.mark.parametrize("finish", ["stop", "tool_call", "length"])
def test_every_format_is_replayed_without_a_key(open_run, provider, finish):
    provider.script(finish=finish)
    with open_run() as run:
        recorded = send_requests(run)
    with open_run(is_replay=True) as run:
        assert send_requests(run) == recorded
    assert provider.count() == len(REQUESTS)
    assert not run.sidecar.cassette.has_failed


def test_second_run_records_only_new_requests(open_run, provider, cassette_path):
    with open_run() as run:
        first = run.get_text("First")
    before = cassette_path.read_bytes()
    with open_run() as run:
        assert run.get_text("First") == first
        run.get_text("Second")
    assert provider.count() == 2
    assert cassette_path.read_bytes().startswith(before)
    assert "replayed 1, recorded 1" in run.report


def test_replay_reports_its_saving_under_a_spent_budget(open_run, provider):
    provider.script(input_tokens=1_000_000, output_tokens=0)
    with open_run() as run:
        run.get_text()
    with open_run(is_replay=True, budget=Decimal(0)) as run:
        run.get_text()
    assert "saved $0.15" in run.sidecar.summary.format_lines(None)[0]


def test_failures_are_not_recorded(open_run, provider, cassette_path):
    statuses = [401, 403, 429, 500, 503]
    for status in statuses:
        provider.script(times=1, status=status)
    provider.script(times=1, error_after=2)
    provider.script(times=1, cut_after=2)
    with open_run() as run:
        assert [run.post_chat().status_code for _ in statuses] == statuses
        run.post_chat(stream=True)
        with pytest.raises(httpx.RemoteProtocolError):
            run.post_chat(stream=True)
    assert read_lines(cassette_path) == []
    assert "did not record 1 response (status 429)" in run.report


def test_refusal_is_not_recorded(open_run, cassette_path):
    with open_run(budget=Decimal(0)) as run:
        assert run.post_chat().is_client_error
        assert run.client.post(CHAT, content=b"{").is_client_error
    assert read_lines(cassette_path) == []


def test_provider_error_is_replayed_until_a_success_replaces_it(open_run, provider):
    provider.script(times=1, status=400)
    with open_run() as run:
        error = run.post_chat().json()
    with open_run(is_replay=True) as run:
        assert run.post_chat().json() == error
    with open_run() as run:
        text = run.get_text()
    with open_run(is_replay=True) as run:
        assert run.get_text() == text


def test_undelivered_response_is_not_recorded(open_run, provider, cassette_path):
    provider.script(times=1, hang_after=2)
    with open_run(budget=Decimal(5)) as run:
        with run.client.stream("POST", CHAT, json=build_chat_body(stream=True)) as response:
            next(response.iter_bytes())
        retry = run.post_chat(stream=True)
        provider.release()
    (line,) = read_lines(cassette_path)
    assert "".join(line["response"]["chunks"]) == retry.text


def test_stream_is_recorded_if_the_client_leaves_at_its_terminal_event(open_run, cassette_path):
    async def send_unclosed_stream(scope, receive, send):
        if scope["type"] == "http":
            event = {"type": "response.completed", "response": {"status": "completed"}}
            await send({"type": "http.response.start", "status": 200, "headers": []})
            body = f"data: {json.dumps(event)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})
            while (await receive())["type"] != "http.disconnect":
                pass

    with serve(send_unclosed_stream) as url, open_run(upstream=url) as run:
        body = {"model": "gpt-5", "input": "Hi", "stream": True}
        with run.client.stream("POST", RESPONSES, json=body) as response:
            next(response.iter_bytes())
            assert len(read_lines(cassette_path)) == 1


def test_clamped_request_is_matched_as_the_client_sent_it(open_run, provider, cassette_path):
    provider.script(times=1, finish="length")
    fields = {"model": "gpt-5", "max_completion_tokens": 120_000}
    with open_run(budget=Decimal("0.5")) as run:
        assert "x-payonce-output-limit" in run.post_chat(**fields).headers
        assert read_lines(cassette_path) == []
        text = run.get_text(**fields)
    assert provider.calls[1].body["max_completion_tokens"] < 120_000
    with open_run(is_replay=True) as run:
        assert run.get_text(**fields) == text


def test_cassette_contains_no_credential(open_run, provider, cassette_path):
    names = ["query", "cookie", "organization", "environment", "tool", "account"]
    secrets = {name: f"secret-{name}-0123456789" for name in names}
    echo = f"{KEY} {secrets['environment']} {secrets['account']}"
    provider.script(text=echo, events=30, headers={"openai-organization": secrets["account"]})
    with open_run(variables={"GITHUB_TOKEN": secrets["environment"]}) as run:
        base_url = run.sidecar.environment["OPENAI_BASE_URL"]
        tool = {"type": "mcp", "server_label": "a", "headers": {"X-Key": secrets["tool"]}}
        prompt = f"{base_url} {secrets['environment']} {secrets['organization']}"
        for stream in (False, True):
            run.client.post(
                f"{RESPONSES}?key={secrets['query']}",
                json={"model": "gpt-5", "input": prompt, "tools": [tool], "stream": stream},
                headers={
                    "cookie": f"session={secrets['cookie']}",
                    "openai-organization": secrets["organization"],
                },
            ).raise_for_status()
    plain, streamed = read_lines(cassette_path)
    events = [json.loads(chunk.partition("data:")[2]) for chunk in streamed["response"]["chunks"]]
    assert "".join(event.get("delta", "") for event in events) == "*** *** ***"
    assert plain["request"]["body"]["input"].endswith("/***/openai/v1 *** ***")
    for secret in (*secrets.values(), KEY, run.home, "__cf_bm"):
        assert secret not in cassette_path.read_text()


def test_route_that_issues_a_credential_is_not_recorded(open_run, cassette_path):
    with serve(JSONResponse({"value": "ek_1"})) as url, open_run(upstream=url) as run:
        assert run.client.post("/openai/v1/realtime/client_secrets", json={}).status_code == 200
    assert read_lines(cassette_path) == []


def test_polled_resource_is_replayed_in_order(open_run, provider):
    def poll_statuses(run, count):
        body = {"model": "gpt-5", "input": "Hi", "background": True}
        path = f"{RESPONSES}/{run.client.post(RESPONSES, json=body).json()['id']}"
        return [run.client.get(path).json()["status"] for _ in range(count)]

    provider.script(polls=1)
    with open_run() as run:
        assert poll_statuses(run, 2) == ["in_progress", "completed"]
    with open_run(is_replay=True) as run:
        assert poll_statuses(run, 3) == ["in_progress", "completed", "completed"]


def test_multipart_body_is_matched_without_its_boundary(open_run):
    def post_audio(run, audio):
        files = {"file": ("a.wav", audio), "model": (None, "whisper-1")}
        return run.client.post("/openai/v1/audio/transcriptions", files=files)

    with open_run() as run:
        recorded = post_audio(run, b"\xff\0one").json()
    with open_run(is_replay=True) as run:
        assert post_audio(run, b"\xff\0one").json() == recorded
        assert "SHA-256" in post_audio(run, b"\xff\0two").json()["error"]["message"]


def test_compressed_body_matches_its_plain_form(open_run):
    with open_run() as run:
        text = run.get_text()
    with open_run(is_replay=True) as run:
        content = gzip.compress(json.dumps(build_chat_body()).encode())
        response = run.client.post(CHAT, content=content, headers={"content-encoding": "gzip"})
    assert response.json()["choices"][0]["message"]["content"] == text


def test_replay_never_calls_the_upstream(open_run, provider, cassette_path, monkeypatch):
    monkeypatch.setenv("PAYONCE_MAX_REQUEST_BYTES", "100000")
    cassette_path.touch()
    with open_run(is_replay=True) as run:
        assert "is empty" in run.get_miss()
        assert "PAYONCE_MAX_REQUEST_BYTES" in run.get_miss("a" * 100_001)
        for content in (b"{", b"[]", b'{"a":' * 500 + b"1" + b"}" * 500, b'{"a": NaN}'):
            assert run.client.post(CHAT, content=content).status_code == 400
        url = run.sidecar.environment["OPENAI_BASE_URL"].replace("http", "ws")
        with pytest.raises(InvalidStatus, match="426"):
            connect(f"{url}/realtime", proxy=None)
    assert provider.count() == 0


def test_secrets_of_the_environment_and_dotenv_file_are_masked(open_run, cassette_path, tmp_path):
    secrets = {
        "OPENAI_KEY": "sk-0a1b2c3d4e5f6a7b",
        "OPENAI_API_KEY_2": "sk-1a1b2c3d4e5f6a7b",
        "GH_PAT": "ghp_2a1b2c3d4e5f6a7b",
        "DB_PASSWORD": "four short words here",
    }
    other_variables = {"CACHE_KEY": "dependencies-v2", "TOKEN_FILE": "/run/3a1b2c3d4e5f6a7b"}
    variables = secrets | other_variables | {"DATABASE_URL": "postgres://a:4a1b2c3d4e5f@db"}
    (tmp_path / "alice/project").mkdir(parents=True)
    (tmp_path / "alice/project/.env").write_text("STRIPE_SECRET='5a1b2c3d4e5f'\n")
    with open_run(variables=variables) as run:
        body = build_chat_body(
            " ".join([*variables.values(), "5a1b2c3d4e5f"]), aws_secret_access_key="a"
        )
        run.client.post(CHAT, params={"a": secrets["GH_PAT"]}, json=body).raise_for_status()
    request = read_lines(cassette_path)[0]["request"]
    expected = ["***"] * 4 + [*other_variables.values(), "postgres://a:***@db", "***"]
    assert request["body"]["messages"][0]["content"].split() == expected
    assert (request["query"], request["body"]["aws_secret_access_key"]) == ([["a", "***"]], "***")


def test_short_secrets_are_masked_in_requests_and_responses(open_run, provider, cassette_path):
    variables = {
        "SMTP_PASSWORD": "hunter2",
        "DB_PASSWORD": "postgres",
        "DATABASE_URL": "postgres://app:abc@db",
    }
    text = 'sk-1234 hunter2 DB_PASSWORD=postgres {"DB_PASSWORD": "postgres"} postgres://app:abc@db'
    unmasked_text = " Use postgres, abc, hunter22 and task-1234."
    provider.script(text=text + unmasked_text)
    with open_run(variables=variables) as run:
        body = build_chat_body(text + unmasked_text)
        run.client.post(CHAT, json=body, headers={"authorization": "Bearer sk-1234"})
    (line,) = read_lines(cassette_path)
    expected = '*** *** DB_PASSWORD=*** {"DB_PASSWORD": "***"} postgres://app:***@db'
    assert line["request"]["body"]["messages"][0]["content"] == expected + unmasked_text
    assert line["response"]["body"]["choices"][0]["message"]["content"] == expected + unmasked_text


def test_flags_and_text_that_resembles_a_short_secret_are_not_masked(
    open_run, provider, cassette_path
):
    variables = {
        "DATABASE_URL": "postgres://app:admin@db",
        "MAX_TOKEN": "4096",
        "ALLOW_EMPTY_PASSWORD": "true",
    }
    text = '{"MAX_TOKEN": 4096, "ALLOW_EMPTY_PASSWORD": true, "url": "mailto:admin@example.com"}'
    provider.script(text=text)
    with open_run(variables=variables) as run:
        run.client.post(CHAT, json=build_chat_body(text))
    (line,) = read_lines(cassette_path)
    assert line["request"]["body"]["messages"][0]["content"] == text
    assert line["response"]["body"]["choices"][0]["message"]["content"] == text


def test_secret_that_a_dotenv_file_references_is_masked(open_run, cassette_path, tmp_path):
    content = "DB_PW=correct-horse-battery\nDATABASE_URL=postgres://app:${DB_PW}@db\n"
    (tmp_path / "alice/project").mkdir(parents=True)
    (tmp_path / "alice/project/.env").write_text(content)
    with open_run() as run:
        run.client.post(CHAT, json=build_chat_body("postgres://app:correct-horse-battery@db"))
    (line,) = read_lines(cassette_path)
    assert line["request"]["body"]["messages"][0]["content"] == "postgres://app:***@db"


@pytest.mark.parametrize(
    ("variables", "template", "secret"),
    [
        ({"ADMIN_TOKEN": "482913"}, "ADMIN_TOKEN={}", "482913"),
        ({"MINIO_TOKEN": "482913"}, "MINIO_TOKEN={}", "482913"),
        ({"REDIS_URL": "redis://:swordfish@db"}, "redis://default:{}@db", "swordfish"),
        ({"DATABASE_URL": "mysql://app:swordfish@db"}, "app:{}@tcp(db)/shop", "swordfish"),
    ],
)
def test_numeric_token_and_password_in_another_url_are_masked(
    open_run, cassette_path, variables, template, secret
):
    with open_run(variables=variables) as run:
        run.client.post(CHAT, json=build_chat_body(template.format(secret)))
    (line,) = read_lines(cassette_path)
    assert line["request"]["body"]["messages"][0]["content"] == template.format("***")
