"""The state that an `ApiFormat` accumulates while it parses one response."""

from typing import Any, Literal

from msgspec import Struct

from payonce.formats.tokens import ENCRYPTED_CHARS_PER_TOKEN, ENCRYPTED_FIELDS, estimate_token_count
from payonce.formats.values import Json

FinishReason = Literal[
    "complete", "truncated", "refused", "tool_call", "media", "incomplete", "error"
]

RUNNING_STATUSES = ("queued", "in_progress")

# Bounds the memory that one stream can use for each kind of occurrence.
_MAX_OCCURRENCES = 10_000
# These fields also appear in events without output.
_METADATA_FIELDS = frozenset({"role", "type", "index", "id", "status", "mimeType", "mime_type"})
_MEDIA_FIELDS = frozenset({"data", "bytes", "url", "result", "b64_json", "partial_image_b64"})
# The base64 prefixes of PNG, JPEG and WebP, and that of a data URL.
_IMAGE_PREFIXES = ("iVBOR", "/9j/", "UklGR", "data:image/")
_IMAGE_TOKENS = 6_500
_MEDIA_CHARS_PER_TOKEN = 200
_MIN_MEDIA_LENGTH = 1_000


class ResponseParseState(Struct):
    raw_usage: Json | None = None
    finish_reasons: set[FinishReason] = set()
    has_content: bool = False
    # The format's terminal event has arrived.
    terminal: bool = False
    unfinished_choices: set[int] = set()
    service_tier: str | None = None
    model: str = ""
    response_id: str = ""
    # The response describes a background job that is queued or in progress.
    is_running: bool = False
    # The provider passed the request to another model.
    fell_back: bool = False
    # Texts and JSON values of output that `count_output_tokens` has not consumed yet.
    output: list[object] = []
    counted_output_tokens: int = 0
    # Cost-related fields outside the usage object. Each format chooses its own keys.
    billing: dict[str, Any] = {}
    # The result of `parse_billing_headers`.
    billing_headers: dict[str, str] = {}
    occurrences: dict[str, set[int]] = {}

    def record_occurrence(self, kind: str, identity: object = None) -> None:
        """Count `identity` once, even if a stream repeats it."""
        identities = self.occurrences.setdefault(kind, set())
        if len(identities) < _MAX_OCCURRENCES:
            identities.add(hash(str(identity)))

    def count_occurrences(self, kind: str) -> int:
        return len(self.occurrences.get(kind, ()))

    @property
    def counts(self) -> dict[str, int]:
        return {kind: len(identities) for kind, identities in self.occurrences.items()}

    def count_output_tokens(self) -> int:
        """Return an upper estimate of all output so far, and empty `output`."""
        nodes = self.output
        self.output = []
        self.counted_output_tokens += _estimate_output_tokens(nodes)
        return self.counted_output_tokens


def _estimate_output_tokens(stack: list[object]) -> int:
    texts: list[str] = []
    tokens = 0
    while stack:
        node = stack.pop()
        if isinstance(node, str):
            texts.append(node)
        elif isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            for key, value in node.items():
                if not value or key in _METADATA_FIELDS:
                    continue
                if type(value) is not str:
                    texts.append(key)
                    stack.append(value)
                elif key in ENCRYPTED_FIELDS:
                    tokens += len(value) // ENCRYPTED_CHARS_PER_TOKEN
                elif key in _MEDIA_FIELDS and len(value) >= _MIN_MEDIA_LENGTH:
                    is_image = value.startswith(_IMAGE_PREFIXES)
                    tokens += _IMAGE_TOKENS if is_image else len(value) // _MEDIA_CHARS_PER_TOKEN
                else:
                    texts.append(value)
                    # In tool arguments, the keys are output too.
                    if key not in ("content", "text"):
                        tokens += 1
        elif node is not None:
            texts.append(str(node))
    # Every non-empty stream delta is at least one token.
    delta_count = len(texts) - texts.count("")
    text_tokens = estimate_token_count("".join(texts).encode(errors="replace")).likely
    return tokens + max(text_tokens, delta_count)
