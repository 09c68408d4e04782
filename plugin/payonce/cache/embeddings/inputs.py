"""Splitting an embeddings request into inputs, each with its own cache key."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

import msgspec

from payonce.cache.key import CacheKey, derive_cache_key
from payonce.formats.base import ApiFormat
from payonce.formats.openai_embeddings import OpenAIEmbeddings
from payonce.formats.values import Json

# A string or a list of token ids.
Input = str | list[int]

# A larger batch is not split. OpenAI's limit is 2,048.
MAX_INPUTS = 20_000

# Fields that apply to each input independently. Any other, such as Jina's `late_chunking`, may
# make a vector depend on the other inputs.
_INDEPENDENT_FIELDS = frozenset(
    {
        *("model", "input", "user", "dimensions", "encoding_format", "metadata", "cache"),
        *("input_type", "task", "task_type", "taskType", "instruction", "prompt_name", "modality"),
        *("truncate", "truncation", "truncate_prompt_tokens", "truncation_side", "auto_truncate"),
        *("normalize", "normalized", "embd_normalize", "add_special_tokens", "priority"),
        *("output_dimension", "output_dimensionality", "output_dtype", "embedding_type"),
        *("keep_alive", "provider", "request_id", "timeout", "max_retries", "num_retries"),
        *("litellm_call_id", "litellm_trace_id", "litellm_session_id", "litellm_metadata"),
        *("tags", "guardrails"),
    }
)
# More inputs take several milliseconds to hash and estimate, and so do their vectors to scan.
_LARGE_INPUT_COUNT = 200
_DIGEST_BYTES = 32
# The digest is truncated to 160 bits, because a store keeps several copies of each key.
_NAME_BYTES = 20

_encode = msgspec.msgpack.Encoder().encode


class EmbeddingBatch(NamedTuple):
    """A request's inputs, without their content."""

    # The concatenated SHA-256 digests of the inputs.
    input_digests: bytes
    lengths: Sequence[int]

    @property
    def is_large(self) -> bool:
        return len(self.lengths) > _LARGE_INPUT_COUNT

    def build_keys(self, shared_key: CacheKey) -> list[CacheKey]:
        """`shared_key` is the cache key of the request without its inputs."""
        digests = self.input_digests
        return [
            derive_cache_key(*shared_key, digests[start : start + _DIGEST_BYTES], _NAME_BYTES)
            for start in range(0, len(digests), _DIGEST_BYTES)
        ]


def split_inputs(body: Json, model: str) -> list[Input] | None:
    """Return None if the request cannot be split."""
    # Models such as voyage-context-3 treat a batch as the chunks of one document.
    if "context" in model.lower() or not _has_only_independent_fields(body):
        return None
    inputs = body.get("input")
    if isinstance(inputs, str) or _is_token_list(inputs):
        inputs = [inputs]
    if not isinstance(inputs, list) or not 0 < len(inputs) <= MAX_INPUTS:
        return None
    if all(type(item) is str for item in inputs) or all(map(_is_token_list, inputs)):
        return inputs
    return None


def parse_embedding_batch(api_format: ApiFormat, body: Json, model: str) -> EmbeddingBatch | None:
    """Return None unless `body` is an embeddings request that can be cached per input."""
    if api_format.name != OpenAIEmbeddings.name:
        return None
    inputs = split_inputs(body, model)
    if inputs is None:
        return None
    try:
        digests = [sha256(_encode(item)).digest() for item in inputs]
    except (TypeError, OverflowError):
        return None
    return EmbeddingBatch(b"".join(digests), array("Q", map(len, inputs)))


def select_inputs(body: Json, indexes: Iterable[int]) -> Json:
    """Return a copy of `body` with only the inputs at `indexes`."""
    return {**body, "input": [body["input"][index] for index in indexes]}


def split_cost(cost: int, lengths: Sequence[int]) -> list[int]:
    """Allocate the batch's `cost` to its inputs in proportion to their `lengths`."""
    total_length = sum(lengths) or 1
    shares = []
    allocated_cost = 0
    for cumulative_length in accumulate(lengths):
        share = cost * cumulative_length // total_length - allocated_cost
        shares.append(share)
        allocated_cost += share
    return shares


def _has_only_independent_fields(fields: Json) -> bool:
    for name, value in fields.items():
        is_disabled = value is None or value is False or value == {}
        if is_disabled or name in _INDEPENDENT_FIELDS:
            continue
        # LiteLLM's SDK carries a provider's own fields in `extra_body`.
        if name != "extra_body" or not isinstance(value, dict):
            return False
        if "input" in value or "extra_body" in value or not _has_only_independent_fields(value):
            return False
    return True


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int
