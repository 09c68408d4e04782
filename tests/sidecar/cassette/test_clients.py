"""The request shapes of real clients, recorded and then replayed on another machine."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from io import BytesIO
from uuid import uuid4

import anthropic
import pytest
from google import genai
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from payonce.testing import serve
from tests.sidecar.cassette.harness import CHAT, KEY, MESSAGES, RESPONSES

LATER_DAY = date(2028, 2, 29)
QUESTION = [{"role": "user", "content": "Name a colour"}]
DSPY_INPUT = [{"role": "user", "content": [{"type": "input_text", "text": "Name a colour"}]}]
# The path, the body, the headers and the number of repetitions.
EVALS = {
    "inspect-ai 0.3.299": (CHAT, {"messages": QUESTION}, lambda: {"x-irid": uuid4().hex}, 5),
    "promptfoo 0.126": (
        CHAT,
        {"messages": QUESTION, "max_tokens": 1024, "temperature": 0},
        lambda: {"x-promptfoo-version": "0.126.0"},
        4,
    ),
    # `rollout_id` is not sent.
    "DSPy 3.5": (RESPONSES, {"input": DSPY_INPUT, "stream": False, "temperature": 1.0}, dict, 3),
}


@pytest.mark.parametrize("client", EVALS)
def test_eval_samples_stay_distinct(open_run, provider, client):
    path, body, build_headers, count = EVALS[client]

    def draw_samples(**options):
        def draw_sample(_):
            response = run.client.post(
                path, json={"model": "gpt-4o", **body}, headers=build_headers()
            )
            return response.raise_for_status().json()["id"]

        with open_run(**options) as run, ThreadPoolExecutor(count) as pool:
            return set(pool.map(draw_sample, range(count)))

    recorded = draw_samples()
    assert len(recorded) == count
    assert draw_samples() == draw_samples(is_replay=True) == recorded
    assert provider.count() == count


def post_claude_code_turn(run, results, system="Linux 7.3.0"):
    """Claude Code 2.1.361. `results` has the content of each tool result by its call id."""
    session_id = str(uuid4())
    environment = (
        f"# Environment\n - Primary working directory: {run.directory}\n - OS Version: {system}\n"
        f" - Scratchpad: /scratch/{session_id}\n\nToday's date is {run.today}."
    )
    slug = "".join(each if each.isalnum() else "-" for each in run.directory)
    instructions = [
        f"x-anthropic-billing-header: cc_version=2.1.361.{session_id[:3]}; cc_entrypoint=sdk-cli;",
        f"You have a memory at `{run.home}/.claude/projects/{slug}/memory/`.",
    ]
    calls = [
        {"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": run.directory}}
        for call_id in sorted(results)
    ]
    blocks = [
        {"tool_use_id": call_id, "type": "tool_result", "content": content}
        for call_id, content in results.items()
    ]
    blocks[-1]["cache_control"] = {"type": "ephemeral"}
    user = {"device_id": f"device of {system}", "account_uuid": "", "session_id": session_id}
    body = {
        "model": "claude-opus-4-5",
        "messages": [
            {"role": "user", "content": "fix it"},
            {"role": "system", "content": environment},
            {"role": "assistant", "content": calls},
            {"role": "user", "content": blocks},
        ],
        "system": [{"type": "text", "text": text} for text in instructions],
        "metadata": {"user_id": json.dumps(user)},
        "max_tokens": 32000,
        "stream": True,
    }
    headers = {"x-claude-code-session-id": session_id, "anthropic-beta": "claude-code-20250219"}
    return run.client.post(f"{MESSAGES}?beta=true", json=body, headers=headers)


def test_claude_code_tool_results_match_by_call_id(open_run, provider, cassette_path):
    provider.script(finish="tool_call")
    with open_run() as run:
        results = {"toolu_1": "1 passed", "toolu_2": "Done\nagentId: a1b2\nduration_ms: 310"}
        recorded = post_claude_code_turn(run, results).raise_for_status()
    assert "device" not in cassette_path.read_text()
    with open_run(is_replay=True, today=LATER_DAY) as run:
        results = {"toolu_2": "Done\nagentId: c3d4\nduration_ms: 7", "toolu_1": "1 failed"}
        assert post_claude_code_turn(run, results, "Darwin 26.1").text == recorded.text
        assert post_claude_code_turn(run, {"toolu_3": "1 passed"}).status_code == 424
    assert "1 tool result differed" in run.report
    assert 'toolu_1: recorded "1 passed", got "1 failed"' in run.report


def post_codex_turn(run, timezone):
    """Codex 0.183. It calls its main agent `/root`, whatever the home directory is."""
    session_id = str(uuid4())
    context = (
        f"<cwd>{run.directory}</cwd>\n<shell>bash</shell>\n"
        f"<current_date>{run.today}</current_date>\n<timezone>{timezone}</timezone>"
    )
    home = run.sidecar.environment["HOME"]
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        for text in (f"You are `/root`. Skills are in {home}/.codex/skills.", context, "fix it")
    ]
    arguments = json.dumps({"cmd": f"cat {run.directory}/a.py"})
    output = f"Chunk ID: {session_id[:6]}\nWall time: 0.{uuid4().int} seconds\nOutput:\nok\n"
    items += [
        {"type": "function_call", "name": "exec_command", "arguments": arguments, "call_id": "c1"},
        {"type": "function_call_output", "call_id": "c1", "output": output},
    ]
    passthrough = {"internal_chat_message_metadata_passthrough": {"turn_id": session_id}}
    body = {
        "model": "gpt-5",
        "stream": True,
        "input": [item | passthrough | {"id": f"msg_{uuid4()}"} for item in items],
        "store": False,
        "prompt_cache_key": session_id,
        "client_metadata": {"x-codex-window-id": f"{session_id}:0", "thread_id": session_id},
    }
    headers = {"session-id": session_id, "thread-id": session_id, "originator": "codex_exec"}
    return run.client.post(RESPONSES, json=body, headers=headers).raise_for_status()


@pytest.mark.parametrize("homes", [("/root", "/home/ci"), ("/home/ci", "/root")])
def test_codex_turn_is_replayed_on_another_day(open_run, homes):
    with open_run(variables={"HOME": homes[0]}) as run:
        recorded = post_codex_turn(run, "Etc/UTC")
    with open_run(is_replay=True, today=LATER_DAY, variables={"HOME": homes[1]}) as run:
        assert post_codex_turn(run, "Europe/Paris").text == recorded.text
    assert "differed" not in run.report


def test_tool_results_of_other_clients_must_be_equal(open_run):
    def post_result(run, content):
        blocks = [{"type": "tool_result", "tool_use_id": "toolu_1", "content": content}]
        body = {"model": "claude-haiku-4-5", "max_tokens": 9}
        return run.client.post(
            MESSAGES, json=body | {"messages": [{"role": "user", "content": blocks}]}
        )

    with open_run() as run:
        post_result(run, "1 passed").raise_for_status()
    with open_run(is_replay=True) as run:
        assert "messages[0].content[0].content" in post_result(run, "1 failed").text


@pytest.mark.parametrize(
    ("variable", "prefix"),
    [
        ("ANTHROPIC_API_KEY", "sk-ant-api"),
        ("ANTHROPIC_AUTH_TOKEN", ""),
        ("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat"),
    ],
)
def test_placeholder_key_has_the_type_of_the_recording(open_run, variable, prefix):
    key = f"{prefix}01-key-of-the-recording"
    body = {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": QUESTION}
    with open_run(variables={variable: key}) as run:
        run.client.post(MESSAGES, json=body, headers={"authorization": f"Bearer {key}"})
    with open_run(is_replay=True, variables={"OPENAI_API_KEY": "own"}) as run:
        environment = run.sidecar.environment
    names = [name for name in environment if name.endswith(("_KEY", "_TOKEN"))]
    assert [name for name in names if name.startswith(("ANTHROPIC", "CLAUDE"))] == [variable]
    assert environment[variable].startswith(prefix)
    assert environment["OPENAI_API_KEY"] == "own"


def test_codex_agent_names_are_not_replaced_as_the_home_directory(open_run, provider):
    provider.script(text="/root asks /root/fix_tests for /root/.profile", events=1)
    with open_run(variables={"HOME": "/root"}) as run:
        post_codex_turn(run, "Etc/UTC")
    with open_run(is_replay=True, variables={"HOME": "/home/ci"}) as run:
        text = post_codex_turn(run, "Etc/UTC").text
    assert "/root asks /root/fix_tests for /home/ci/.profile" in text


def test_promptfoo_samples_from_anthropic_stay_distinct(open_run):
    """These requests have no header that identifies promptfoo."""
    body = {"model": "claude-haiku-4-5", "max_tokens": 1024, "temperature": 0, "messages": QUESTION}

    def draw_samples(**options):
        with open_run(**options) as run:
            return [run.client.post(MESSAGES, json=body).json()["id"] for _ in range(4)]

    recorded = draw_samples(command=["npx", "promptfoo@latest", "eval", "--repeat", "4"])
    assert len(set(recorded)) == 4
    assert draw_samples(command=["npm", "test"], is_replay=True) == recorded


def test_gemini_sdk_upload_is_recorded_and_replayed(open_run, cassette_path):
    async def accept_upload(request):
        if "upload_id" not in request.query_params:
            url = request.url.include_query_params(upload_id=1, key=KEY)
            return Response(headers={"x-goog-upload-url": str(url)})
        file = {"name": f"files/{(await request.body()).decode()}"}
        return JSONResponse({"file": file}, headers={"x-goog-upload-status": "final"})

    def upload_file(**options):
        with open_run(upstream=url, budget=Decimal(1), **options) as run:
            http_options = {"base_url": run.sidecar.environment["GOOGLE_GEMINI_BASE_URL"]}
            with genai.Client(api_key=KEY, http_options=http_options) as client:
                return client.files.upload(file=BytesIO(b"abc"), config={"mime_type": "text/plain"})

    app = Starlette(routes=[Route("/upload/{version}/files", accept_upload, methods=["POST"])])
    with serve(app) as url:
        assert upload_file().name == "files/abc"
    assert upload_file(is_replay=True).name == "files/abc"
    assert KEY not in cassette_path.read_text()


def test_anthropic_sdk_batch_results_are_recorded_and_replayed(open_run):
    async def get_batch(request):
        return JSONResponse({"id": "b1", "results_url": f"{request.url}/results"})

    def list_result_ids(**options):
        with open_run(upstream=url, **options) as run:
            base_url = run.sidecar.environment["ANTHROPIC_BASE_URL"]
            with anthropic.Anthropic(api_key=KEY, base_url=base_url) as client:
                return [each.custom_id for each in client.messages.batches.results("b1")]

    results = Response('{"custom_id": "a", "result": {"type": "expired"}}\n' * 2)
    path = "/v1/messages/batches/b1"
    with serve(
        Starlette(routes=[Route(path, get_batch), Route(f"{path}/results", results)])
    ) as url:
        assert list_result_ids() == ["a", "a"]
    assert list_result_ids(is_replay=True) == ["a", "a"]
