"""The environment variables with which clients record and replay reproducibly."""

from collections.abc import Iterable, Mapping, Set

from payonce.cache.entry import Headers
from payonce.cache.headers import get_header
from payonce.formats.clients import CLAUDE_CODE
from payonce.sidecar.cassette.file import KeyType, Recording

# Otherwise Claude Code's prompt has the git status, which recording a cassette changes.
CLIENT_VARIABLES = {"CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1"}

_PLACEHOLDER = "payonce-replay-placeholder"
_OAUTH_PREFIX = "sk-ant-oat"
_ANTHROPIC_KEYS = {
    "api_key": ("ANTHROPIC_API_KEY", f"sk-ant-api03-{_PLACEHOLDER}"),
    "auth_token": ("ANTHROPIC_AUTH_TOKEN", _PLACEHOLDER),
    "oauth": ("CLAUDE_CODE_OAUTH_TOKEN", f"{_OAUTH_PREFIX}01-{_PLACEHOLDER}"),
}
_GEMINI_VARIABLES = ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY")


def get_key_type(headers: Headers, environment: Mapping[str, str]) -> KeyType:
    """Anthropic's SDK sends an API key as a bearer token too, so only its source tells the type."""
    token = get_header(headers, b"authorization").partition(" ")[2]
    if token and token == environment.get("ANTHROPIC_AUTH_TOKEN"):
        return "auth_token"
    return "oauth" if token.startswith(_OAUTH_PREFIX) else "api_key"


def build_model_variables(recordings: Iterable[Recording]) -> dict[str, str]:
    """Claude Code's default model depends on the subscription's plan, which a placeholder lacks."""
    for recording in recordings:
        request, body = recording.request, recording.request.body or {}
        if (
            recording.key_type == "oauth"
            and request.client == CLAUDE_CODE.name
            and body.get("tools")
        ):
            return {"ANTHROPIC_DEFAULT_MODEL": str(body.get("model"))}
    return {}


def build_placeholder_keys(anthropic_key_types: Set[KeyType]) -> dict[str, str]:
    """Clients refuse to start without a key, although a replay checks none."""
    keys = dict(_ANTHROPIC_KEYS[each] for each in anthropic_key_types or {"api_key"})
    return keys | dict.fromkeys(("OPENAI_API_KEY", *_GEMINI_VARIABLES), f"sk-{_PLACEHOLDER}")
