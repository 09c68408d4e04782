"""Checks of the cache that every HTTP host must pass, given the cache rule `RULE`."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from uuid import uuid4

from tests.support import build_auth_headers, build_chat_body

CHAT = "/v1/chat/completions"
KEY = "sk-shared-server"
RULE = {"tenant": KEY, "samples": 5}


def post(client, body, path=CHAT, headers=()):
    return client.post(path, json=body, headers={**build_auth_headers(KEY), **dict(headers)})


def check_samples_are_distinct(client, provider, urls=(CHAT,)):
    body = build_chat_body(uuid4().hex, temperature=1)

    def fetch_sample(url):
        response = post(client, body, url, {"x-irid": uuid4().hex})
        return response.json()["choices"][0]["message"]["content"]

    targets = [url for url, _ in zip(cycle(urls), range(5))]
    provider.script(hang=True, times=5)
    with ThreadPoolExecutor(5) as pool:
        pending = pool.map(fetch_sample, targets)
        provider.wait_for(5)
        provider.release()
        first_run = sorted(pending)
        assert sorted(pool.map(fetch_sample, targets)) == first_run
    # With no per-run header, these can take a host's shortcut for repeated requests.
    responses = [post(client, body, url).json() for url in targets]
    assert sorted(each["choices"][0]["message"]["content"] for each in responses) == first_run
    assert len(set(first_run)) == provider.count() == 5


def check_only_if_cached_makes_no_call(client, provider):
    body, headers = build_chat_body(uuid4().hex), {"cache-control": "only-if-cached"}
    miss = post(client, body, headers=headers)
    assert (miss.status_code, miss.headers["x-should-retry"], provider.count()) == (504, "false", 0)
    assert post(client, body).json() == post(client, body, headers=headers).json()
    assert provider.count() == 1


def check_detail_names_a_tool_call(client, provider):
    provider.script(finish="tool_call")
    response = post(client, build_chat_body(uuid4().hex))
    assert response.headers["cache-status"] == "payonce; fwd=miss; detail=tool_call"


def check_claude_code_runs_share_entries_for_one_user(client, provider):
    text = uuid4().hex
    for device_id, call_count in (("first", 1), ("first", 1), ("second", 2)):
        session_id = str(uuid4())
        user = {"device_id": device_id, "account_uuid": "", "session_id": session_id}
        metadata = {"user_id": json.dumps(user)}
        body = build_chat_body(text, model="claude", max_tokens=50, metadata=metadata)
        response = post(client, body, "/v1/messages", {"x-claude-code-session-id": session_id})
        assert (response.status_code, provider.count()) == (200, call_count)


def check_codex_runs_share_entries(client, provider):
    text = uuid4().hex
    for _ in range(2):
        thread_id = str(uuid4())
        item = {"type": "message", "id": f"msg_{thread_id}", "role": "user", "content": text}
        item["internal_chat_message_metadata_passthrough"] = {"turn_id": thread_id}
        body = {
            "model": "gpt-4o-mini",
            "temperature": 0,
            "input": [item],
            "store": False,
            "prompt_cache_key": thread_id,
            "client_metadata": {"x-codex-window-id": f"{thread_id}:0", "thread_id": thread_id},
        }
        headers = {"session-id": thread_id, "thread-id": thread_id}
        response = post(client, body, "/v1/responses", headers)
        assert (response.status_code, provider.count()) == (200, 1)


CHECKS = (
    check_samples_are_distinct,
    check_only_if_cached_makes_no_call,
    check_detail_names_a_tool_call,
    check_claude_code_runs_share_entries_for_one_user,
    check_codex_runs_share_entries,
)
