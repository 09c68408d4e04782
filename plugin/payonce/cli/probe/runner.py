"""Sends the probe's requests and collects their usage counters."""

import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import cycle

import httpx
import msgspec
from msgspec.structs import replace

from payonce.cli.probe.evaluation import ProbeResult, ProbeStep, evaluate_steps
from payonce.config.policy import PromptCachePolicy
from payonce.fallback.conversations import build_outline
from payonce.fallback.hints import add_breakpoints, select_hint
from payonce.formats.base import ApiFormat
from payonce.formats.meter import ResponseMeter
from payonce.formats.usage import TokenUsage
from payonce.formats.values import Json, as_dict, as_str

# Reasoning tokens count against this limit, even for a one-word response.
_OUTPUT_LIMIT = 1024
_CACHE_HIT_PATTERN = re.compile(r"(?<![a-z])(hit|collapsed)\b", re.I)
_KEY_HEADERS = {"anthropic_messages": "x-api-key", "gemini_generate": "x-goog-api-key"}

# The bodies omit `temperature`: some models reject it, and without it payonce does not cache.
BODY_BUILDERS: dict[str, Callable[[str, str, str], Json]] = {
    "openai_chat": lambda model, prefix, question: {
        "model": model,
        "messages": [{"role": "system", "content": prefix}, {"role": "user", "content": question}],
        "max_completion_tokens": _OUTPUT_LIMIT,
    },
    "openai_responses": lambda model, prefix, question: {
        "model": model,
        "instructions": prefix,
        "input": question,
        "max_output_tokens": _OUTPUT_LIMIT,
        "store": False,
    },
    "anthropic_messages": lambda model, prefix, question: {
        "model": model,
        "system": prefix,
        "messages": [{"role": "user", "content": question}],
        "max_tokens": _OUTPUT_LIMIT,
    },
    "gemini_generate": lambda model, prefix, question: {
        "systemInstruction": {"parts": [{"text": prefix}]},
        "contents": [{"role": "user", "parts": [{"text": question}]}],
        "generationConfig": {"maxOutputTokens": _OUTPUT_LIMIT},
    },
    "bedrock_converse": lambda model, prefix, question: {
        "system": [{"text": prefix}],
        "messages": [{"role": "user", "content": [{"text": question}]}],
        "inferenceConfig": {"maxTokens": _OUTPUT_LIMIT},
    },
}


@dataclass(frozen=True)
class ProbeTarget:
    url: httpx.URL = field(repr=False)
    api_format: ApiFormat
    model: str
    # None sends no hint.
    policy: PromptCachePolicy | None
    key: str | None = field(default=None, repr=False)
    key_header: str | None = None

    @property
    def hint(self) -> str | None:
        """The name of the request field that enables prompt caching on this target."""
        hints = self.api_format.scan_request(self.build_body("prefix", "question", "key")).hints
        return hints[0][0] if hints else None

    @property
    def headers(self) -> dict[str, str]:
        # Response caches are bypassed by header, since providers reject unknown body fields.
        headers = {"cache-control": "no-cache, no-store", "accept-encoding": "gzip"}
        if self.api_format.name == "anthropic_messages":
            headers["anthropic-version"] = "2023-06-01"
        if self.key:
            name = (
                self.key_header or _KEY_HEADERS.get(self.api_format.name, "authorization")
            ).lower()
            headers[name] = f"Bearer {self.key}" if name == "authorization" else self.key
        return headers

    def build_body(self, prefix: str, question: str, cache_key: str) -> Json:
        body = BODY_BUILDERS[self.api_format.name](self.model, prefix, question)
        if self.policy is None:
            return body
        if select_hint(self.api_format, self.policy, self.model) == "prompt_cache_key":
            return {**body, "prompt_cache_key": cache_key}
        outline = build_outline(self.api_format, body)
        positions = [outline.instruction_count - 1]
        return add_breakpoints(self.api_format, body, outline, positions, self.policy, self.model)

    def sanitize_message(self, message: str) -> str:
        """Return one line of at most 300 characters, with echoed credentials redacted."""
        for secret in filter(None, (self.key, self.url.password, self.url.params.get("key"))):
            message = message.replace(secret, "[key]")
        return " ".join("".join(c if c.isprintable() else " " for c in message).split())[:300]


class _ProbeError(Exception):
    pass


def generate_prefix(tokens: int) -> str:
    """Return about `tokens` tokens of plain sentences. Random words could cause a refusal."""
    nouns = cycle(("maps", "letters", "prints", "journals", "drawings", "scores", "almanacs"))
    lines = (f"Shelf {n} of the archive holds the {next(nouns)}.\n" for n in range(1, tokens + 1))
    return "".join(lines)[: tokens * 4]


class ProbeRun:
    """One run of the probe. `steps` has every request that received a response."""

    def __init__(self, client: httpx.Client, target: ProbeTarget, prefix: str) -> None:
        self.steps: list[ProbeStep] = []
        self._client = client
        self._target = target
        self._prefix = prefix
        self._response_ids: set[str | bytes] = set()
        self._uses_max_tokens = False

    def run_probe(self, *, wait: float, min_tokens: int | None) -> ProbeResult:
        try:
            return self._send_requests(wait, min_tokens)
        except _ProbeError as failure:
            return ProbeResult("could_not_probe", str(failure))

    def _send_requests(self, wait: float, min_tokens: int | None) -> ProbeResult:
        api_format = self._target.api_format
        run_id = secrets.token_hex(8)

        baseline = self._send_baseline()
        # Newer OpenAI models need `max_completion_tokens`; some servers accept only `max_tokens`.
        if baseline.status in (400, 422) and "max_completion_tokens" in (baseline.error or ""):
            self._uses_max_tokens = True
            baseline = self._send_baseline()
        _raise_for_error(baseline)

        body = self._build_body(run_id, "two")
        write = self._send_request("write", body)
        if _may_reject_hint(write):
            _raise_for_error(self._send_request("retry", api_format.remove_hints(body)))
            return ProbeResult(
                "unsupported",
                f"The endpoint rejected {self._target.hint} and accepted the same request without "
                "it. To see whether it caches implicitly, use --hint none.",
            )
        _raise_for_error(write)

        time.sleep(wait)
        read = self._send_request("read", self._build_body(run_id, "three"))
        _raise_for_error(read)
        return evaluate_steps(baseline, write, read, min_tokens)

    def _send_baseline(self) -> ProbeStep:
        body = self._build_body(secrets.token_hex(8), "one")
        return self._send_request("baseline", self._target.api_format.remove_hints(body))

    def _build_body(self, run_id: str, word: str) -> Json:
        # `run_id` starts the prefix, so that no earlier run has cached any part of it. The question
        # has it too, for response caches whose key omits the system prompt.
        prefix = f"Reference {run_id}.\n{self._prefix}"
        question = f"Check {run_id}. Reply with only the word {word}."
        return self._target.build_body(prefix, question, f"probe-{run_id}")

    def _send_request(self, name: str, body: Json) -> ProbeStep:
        target = self._target
        if self._uses_max_tokens:
            body = {"max_tokens" if k == "max_completion_tokens" else k: v for k, v in body.items()}
        try:
            response = self._client.post(target.url, json=body, headers=target.headers)
        except httpx.HTTPError as error:
            detail = target.sanitize_message(f"{type(error).__name__}: {error}").rstrip(":")
            raise _ProbeError(f"The {name} request got no response ({detail}).") from None

        step = self._parse_response(
            name, bool(target.api_format.scan_request(body).hints), response
        )
        self.steps.append(step)
        return step

    def _parse_response(self, name: str, hint_sent: bool, response: httpx.Response) -> ProbeStep:
        meter = ResponseMeter(self._target.api_format)
        uncacheable_reason = None
        if response.is_success:
            meter.feed(response.content)
            meter.end()
            uncacheable_reason = meter.uncacheable_reason
        latency_ms = round(response.elapsed.total_seconds() * 1000)
        step = ProbeStep(
            name=name,
            hint_sent=hint_sent,
            status=response.status_code,
            latency_ms=latency_ms,
            uncacheable_reason=uncacheable_reason,
        )
        if not response.is_success or uncacheable_reason in ("error", "unreadable_answer", "cut"):
            return replace(step, error=self._target.sanitize_message(_describe_error(response)))

        usage = meter.usage or TokenUsage()
        response_id = _get_response_id(response.content)
        replayed = response_id in self._response_ids or _has_cache_hit_header(response.headers)
        self._response_ids.add(response_id)
        return replace(
            step,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            replayed=replayed,
        )


def _raise_for_error(step: ProbeStep) -> None:
    if step.error is not None:
        raise _ProbeError(f"The {step.name} request failed with status {step.status}: {step.error}")


def _may_reject_hint(step: ProbeStep) -> bool:
    """Whether the hint may have caused the error. A retry without the hint confirms it."""
    error = (step.error or "").lower()
    # Bedrock returns 403 for a model that has no prompt cache.
    invalid = step.status in (400, 422) or (step.status == 403 and "cach" in error)
    return step.hint_sent and invalid and "budget" not in error


def _describe_error(response: httpx.Response) -> str:
    # A 401 body may quote part of the key, which `sanitize_message` would not match.
    if response.status_code == 401:
        return "the credential is missing or was not accepted (see --key-env and --key-header)"
    if response.is_redirect:
        return "a redirect, which is not followed because that would forward the key"
    return response.text.strip() or "an empty body"


def _get_response_id(content: bytes) -> str | bytes:
    try:
        response = as_dict(msgspec.json.decode(content))
    except ValueError:
        return content
    return as_str(response.get("id") or response.get("responseId")) or content


def _has_cache_hit_header(headers: Mapping[str, str]) -> bool:
    return (
        # LiteLLM sends this header only on a cache hit.
        bool(headers.get("x-litellm-cache-key"))
        or headers.get("age", "0") != "0"
        or any(
            "cache" in name and "prompt" not in name and _CACHE_HIT_PATTERN.search(value)
            for name, value in headers.items()
        )
    )
