"""How a request's session and end user are named."""

import json

import pytest

from tests.asgi.harness import get_outcome
from tests.support import build_chat_body


def build_claude_code_body(session_id, device_id="laptop"):
    user_id = json.dumps({"device_id": device_id, "account_uuid": "", "session_id": session_id})
    return build_chat_body(model="metered", max_tokens=1000, metadata={"user_id": user_id})


@pytest.mark.parametrize(
    "header",
    ["X-PayOnce-Session", "x-claude-code-session-id", "session-id", "x-litellm-session-id"],
)
async def test_each_hit_records_its_own_session_and_shares_the_entry(create_harness, header):
    harness = create_harness()
    headers = [{header: "a"}, {header: "b"}, {}, {header: "a"}]
    outcomes = [get_outcome(await harness.post(headers=each)) for each in headers]
    assert outcomes[1:] == ["hit"] * 3
    first, second, absent, repeated = harness.read_column("delivery", "session")
    assert first == repeated == harness.attempt["session"]
    assert absent is None and second not in (None, first)


async def test_x_payonce_session_overrides_the_client_session_id(create_harness):
    harness = create_harness()
    await harness.post(headers={"session-id": "a", "X-PayOnce-Session": "run"})
    await harness.post(headers={"session-id": "run", "X-PayOnce-Session": " "})
    assert len(set(harness.read_column("delivery", "session")) - {None}) == 1


async def test_equal_session_names_of_two_tenants_have_different_digests(create_harness):
    harness = create_harness()
    for key in ("sk-alice", "sk-bob"):
        await harness.post(key=key, headers={"X-PayOnce-Session": "nightly"})
    assert len(set(harness.read_column("attempt", "session"))) == 2
    assert "nightly" not in json.dumps(harness.read_records())


async def test_a_session_header_in_cache_key_headers_splits_the_key(create_harness):
    harness = create_harness(cache_key_headers="x-payonce-session")
    for name in "ab":
        await harness.post(headers={"X-PayOnce-Session": name})
    assert len(set(harness.read_column("attempt", "session"))) == 2


async def test_claude_code_end_user_excludes_the_session_id(create_harness):
    harness = create_harness()
    for session_id, device_id in (("1", "laptop"), ("2", "laptop"), ("1", "desktop")):
        await harness.post(build_claude_code_body(session_id, device_id), "/v1/messages")
    first, second, other = harness.read_column("delivery", "end_user")
    assert first == second and other not in (None, first)


async def test_metadata_user_id_names_no_end_user_in_chat_completions(create_harness):
    harness = create_harness()
    await harness.post(build_chat_body(metadata={"user_id": "ann"}))
    assert harness.attempt["end_user"] is None
