"""What is specific to a client program. `CLIENTS` is the only table of such facts."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from payonce.formats.values import Json, as_dict, as_str

_HeaderPairs = Iterable[tuple[bytes, bytes]]

# Claude Code's `metadata.user_id` before it became a JSON object.
_OLD_CLAUDE_CODE_USER = re.compile(r"(user_[0-9a-f]{64}_account_[0-9a-f-]*)_session_[0-9a-f-]{36}")


class ClientProfile(NamedTuple):
    name: str
    # Header names are lowercase.
    session_header: bytes | None = None
    # Distinguishes the conversations of one session, such as those of its subagents.
    agent_header: bytes | None = None
    # Other headers that differ between runs and do not affect the response.
    per_run_headers: tuple[bytes, ...] = ()
    # Recognizes the client's request body by a structured field.
    matches_body: Callable[[Json], bool] | None = None
    # Returns a copy of a matching body without the ids that differ between runs.
    remove_per_run_fields: Callable[[Json], Json] | None = None
    # Does the same for the items of the body's `input`, or for a slice of them.
    remove_item_ids: Callable[[list[Any]], list[Any]] | None = None
    # The prefix of its `Originator` header, and the statuses that replace those of its refusals.
    originator: str | None = None
    refusal_statuses: Mapping[int, int] = {}
    # The rest apply to cassettes only. These fields identify the machine or the account.
    per_machine_fields: tuple[str, ...] = ()
    # Text in prompts and tool results that differs between runs or machines. A client that has
    # this pattern is an agent, whose tool results are matched by call id.
    per_run_text: re.Pattern[str] | None = None
    # The names of its agents, where they can be mistaken for paths in the home directory.
    agent_name: re.Pattern[str] | None = None
    # Identifies an eval framework, whose repetitions are samples at any temperature.
    eval_header: bytes | None = None


def _parse_claude_code_user(body: Json) -> str | None:
    """Return `metadata.user_id` without its session ids, or None if it is not Claude Code's."""
    user_id = as_str(as_dict(body.get("metadata")).get("user_id"))
    if not user_id.startswith("{"):
        match = _OLD_CLAUDE_CODE_USER.fullmatch(user_id)
        return match[1] if match else None
    try:
        user = as_dict(msgspec.json.decode(user_id))
    except (ValueError, RecursionError):
        return None
    # Without `device_id`, `session_id` may be all that distinguishes two end users.
    if not (user.get("device_id") and "session_id" in user):
        return None
    user = _omit_fields(user, "session_id", "parent_session_id")
    return msgspec.json.encode(user, order="sorted").decode()


def _is_claude_code_body(body: Json) -> bool:
    return bool(_parse_claude_code_user(body))


def _remove_claude_code_ids(body: Json) -> Json:
    return body | {"metadata": body["metadata"] | {"user_id": _parse_claude_code_user(body)}}


def _is_codex_body(body: Json) -> bool:
    return any(str(name).startswith("x-codex-") for name in as_dict(body.get("client_metadata")))


def _remove_codex_ids(body: Json) -> Json:
    return _omit_fields(body, "prompt_cache_key", "client_metadata")


def _remove_codex_input_ids(items: list[Any]) -> list[Any]:
    return list(map(_remove_codex_item_ids, items))


def _remove_codex_item_ids(item: object) -> object:
    if not isinstance(item, dict):
        return item
    item = _omit_fields(item, "internal_chat_message_metadata_passthrough")
    # These items have no content of their own: `id` refers to one that the provider stores.
    is_reference = item.keys() <= {"type", "id", "status"} or (
        item.get("type") in (None, "item_reference", "reasoning")
        and not ("role" in item or item.get("encrypted_content"))
    )
    return item if is_reference else _omit_fields(item, "id")


def _omit_fields(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


CLAUDE_CODE = ClientProfile(
    "Claude Code",
    session_header=b"x-claude-code-session-id",
    agent_header=b"x-claude-code-agent-id",
    per_run_headers=(
        b"x-claude-code-parent-agent-id",
        b"x-claude-remote-container-id",
        b"x-claude-remote-session-id",
    ),
    matches_body=_is_claude_code_body,
    remove_per_run_fields=_remove_claude_code_ids,
    per_machine_fields=("metadata",),
    per_run_text=re.compile(
        r"^x-anthropic-billing-header:.*"
        r"|^ ?(- )?(Platform|Shell|OS Version|Is (a|directory a) git repo(sitory)?): .*"
        r"|\bagentId: \w+( \(.*\))?|\bduration_ms: \d+|<duration_ms>\d+",
        re.MULTILINE,
    ),
)
CODEX = ClientProfile(
    "Codex",
    session_header=b"session-id",
    agent_header=b"thread-id",
    per_run_headers=(
        b"conversation_id",
        b"session_id",
        b"thread_id",
        b"x-codex-installation-id",
        b"x-codex-parent-thread-id",
        b"x-codex-turn-metadata",
        b"x-codex-turn-state",
        b"x-codex-window-id",
    ),
    matches_body=_is_codex_body,
    remove_per_run_fields=_remove_codex_ids,
    remove_item_ids=_remove_codex_input_ids,
    originator="codex",
    # It sends a request six times after any other 4xx, and retries a 503 but not a 429.
    refusal_statuses={402: 400, 413: 400, 422: 400, 429: 503},
    per_run_text=re.compile(
        r"^(Chunk ID|Wall time):? .*|<(shell|timezone)>[^<]*"
        r'|"chunk_id":"\w*"|"wall_time_seconds":[\d.e-]+',
        re.MULTILINE,
    ),
    agent_name=re.compile(r"/root(/[a-z0-9_]+)*(?![\w/-]|\.\w)"),
)
CLIENTS = (
    CLAUDE_CODE,
    CODEX,
    ClientProfile("LiteLLM", session_header=b"x-litellm-session-id"),
    ClientProfile("inspect-ai", per_run_headers=(b"x-irid",), eval_header=b"x-irid"),
    ClientProfile("promptfoo", eval_header=b"x-promptfoo-version"),
)

SESSION_HEADERS = tuple(client.session_header for client in CLIENTS if client.session_header)
AGENT_HEADERS = tuple(client.agent_header for client in CLIENTS if client.agent_header)
PER_RUN_HEADERS = frozenset(
    (*SESSION_HEADERS, *AGENT_HEADERS, *(name for each in CLIENTS for name in each.per_run_headers))
)
# No client is recognized in a body that has none of these fields.
CLIENT_BODY_FIELDS = frozenset({"metadata", "client_metadata"})


def identify_client(body: Json) -> ClientProfile | None:
    """Return the client whose structured fields `body` has."""
    return next((each for each in CLIENTS if each.matches_body and each.matches_body(body)), None)


def is_eval_command(command: Iterable[str]) -> bool:
    """Whether `command` names an eval framework. promptfoo sends Anthropic no `eval_header`."""
    return any(each.eval_header and each.name in word for word in command for each in CLIENTS)


def remove_per_run_fields(body: Json) -> Json:
    """Return `body` without its client's per-run ids. An end user's id is kept."""
    client = identify_client(body)
    if client and client.remove_per_run_fields:
        body = client.remove_per_run_fields(body)
    if client and client.remove_item_ids and isinstance(body.get("input"), list):
        body = body | {"input": client.remove_item_ids(body["input"])}
    return body


def parse_metadata_user(metadata: object) -> str:
    """Return the end user in Anthropic's `metadata`, without a session id inside its `user_id`."""
    body = remove_per_run_fields({"metadata": as_dict(metadata)})
    return as_str(body["metadata"].get("user_id"))


def identify_originator(headers: _HeaderPairs) -> ClientProfile | None:
    """Return the client that the `Originator` header names. Header names must be lowercase."""
    name = (_get_first_header(headers, (b"originator",)) or "").lower()
    return next(
        (each for each in CLIENTS if each.originator and name.startswith(each.originator)), None
    )


def get_session_id(headers: _HeaderPairs) -> str | None:
    """Return the client's own session id. Header names must be lowercase."""
    return _get_first_header(headers, SESSION_HEADERS)


def get_agent_id(headers: _HeaderPairs) -> str | None:
    """Return the client's agent or thread id. Header names must be lowercase."""
    return _get_first_header(headers, AGENT_HEADERS)


def _get_first_header(headers: _HeaderPairs, names: tuple[bytes, ...]) -> str | None:
    values = {name: value for name, value in headers if name in names and value}
    return next((values[name].decode("latin-1") for name in names if name in values), None)
