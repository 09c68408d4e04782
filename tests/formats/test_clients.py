"""The per-run ids that are removed from a request, and the ids that must stay."""

import json
import uuid

import pytest

from payonce.formats.clients import get_agent_id, get_session_id, remove_per_run_fields

CODEX_FIELDS = {"client_metadata": {"x-codex-window-id": "w:0"}, "prompt_cache_key": "w"}


@pytest.mark.parametrize(
    "body",
    [
        {"metadata": {"user_id": "session_ann"}},
        {"metadata": {"user_id": json.dumps({"session_id": "ann"})}},
        {"metadata": {"user_id": '{"device_id": "d", "session_id"'}},
        {"metadata": "text", "client_metadata": ["x-codex-window-id"]},
        {"prompt_cache_key": "ann", "client_metadata": {"user": "ann"}},
    ],
)
def test_a_body_of_no_known_client_is_unchanged(body):
    assert remove_per_run_fields(body) == body


def test_claude_code_keeps_its_device_and_account():
    user = {"device_id": "d", "account_uuid": "a"}
    body = {"metadata": {"user_id": json.dumps({**user, "session_id": "s"})}}
    assert json.loads(remove_per_run_fields(body)["metadata"]["user_id"]) == user


def test_codex_keeps_the_end_user_and_references():
    kept = {
        "safety_identifier": "ann",
        "input": [{"type": "item_reference", "id": "a"}, {"type": "reasoning", "id": "b"}],
    }
    assert remove_per_run_fields(kept | CODEX_FIELDS) == kept


def test_session_and_agent_ids_come_from_headers():
    headers = [(b"thread-id", b"t"), (b"session-id", b"s")]
    assert (get_session_id(headers), get_agent_id(headers), get_session_id([])) == ("s", "t", None)


@pytest.mark.parametrize("account", ["", "0b1c2d3e-0000-4000-8000-000000000001"])
def test_the_older_claude_code_user_id_loses_only_its_session(account):
    user = f"user_{'ab' * 32}_account_{account}"
    body = {"metadata": {"user_id": f"{user}_session_{uuid.uuid4()}"}}
    assert remove_per_run_fields(body) == {"metadata": {"user_id": user}}


def test_codex_keeps_the_id_of_an_item_with_no_content():
    kept = {"input": [{"type": "image_generation_call", "id": "ig_1"}]}
    assert remove_per_run_fields(kept | CODEX_FIELDS) == kept
