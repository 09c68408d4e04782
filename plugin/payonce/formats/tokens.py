"""Upper estimates of the token count of text and prompts, computed without a tokenizer."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from zlib import adler32

import msgspec
from blake3 import blake3

from payonce.formats.blocks import STRUCTURAL_FIELDS, list_passthrough_objects
from payonce.formats.message_batches import LazyList, analyze_tools, split_conversation
from payonce.formats.values import Json, as_dict, as_dict_list, as_str
from payonce.utils.lru import ThreadSafeLRUCache

# Encrypted reasoning, which is billed as the text that it encodes.
ENCRYPTED_FIELDS = frozenset(
    {"signature", "thoughtSignature", "thought_signature", "encrypted_content"}
)
ENCRYPTED_CHARS_PER_TOKEN = 3
IMAGE_TOKENS = 5_000

# Byte weights, in sixteenths of a token. One table serves every language: `a`, `k`, `w` and `y`
# are heavy enough to cover the languages with the fewest long tokens, such as Welsh and Maori.
_TOKEN_WEIGHT = 16
_MIN_WORD_WEIGHT = 17
# No other byte has these two weights, so translated text can be searched for pairs of them.
_SPACE_WEIGHT = 2
_DIGIT_WEIGHT = 17
_WEIGHTS = (
    (b"etoinsrhl", 3),
    (b"cmup", 5),
    (b"d", 6),
    (b'b"{}[]_\\', 9),
    (b"fgETAOINSRHLCDMUP", 11),
    (b".:-/()=*#'", 13),
    (b"a", 14),
    (b"FGWYBVKJXQZ", 18),
    (b"wy", 23),
    (b"vjxqz", 25),
    (b"k", 32),
    (b"0123456789", _DIGIT_WEIGHT),
    (b" ", _SPACE_WEIGHT),
    # UTF-8 continuation bytes, then lead bytes, which identify the script.
    (range(0x80, 0xC0), 8),
    (range(0xC0, 0x100), 32),
    (range(0xC2, 0xCE), 24),  # accented Latin
    (b"\xce\xcf\xd7\xd8\xd9", 15),  # Greek, Hebrew, Arabic
    (b"\xd0\xd1", 10),  # Cyrillic
    (b"\xe3", 9),  # kana
    (range(0xE4, 0xEA), 23),  # Chinese
    (range(0xEA, 0xEE), 27),  # Korean
)
_WEIGHT_BY_BYTE = {byte: weight for group, weight in _WEIGHTS for byte in group}
_WEIGHT_TABLE = bytes(_WEIGHT_BY_BYTE.get(byte, _TOKEN_WEIGHT) for byte in range(256))
# Tokenizers merge a space into the following word, but not into a number.
_SPACED_DIGIT = bytes((_SPACE_WEIGHT, _DIGIT_WEIGHT))
_TWO_SPACES = bytes((_SPACE_WEIGHT, _SPACE_WEIGHT))
# These translate a space or a digit to 1, and any other byte to 0.
_SPACE_TABLE = bytes(weight == _SPACE_WEIGHT for weight in _WEIGHT_TABLE)
_DIGIT_TABLE = bytes(weight == _DIGIT_WEIGHT for weight in _WEIGHT_TABLE)
# Below one digit in this many bytes, every digit is assumed to follow a space.
_SPARSE_DIGIT_RATIO = 100
# The low half of Adler-32 is the sum of its input bytes while that sum is below 65,521.
_CHECKSUM_BYTES = 65_519 // max(_WEIGHT_TABLE)
_BLOCK_BYTES = 32 * _CHECKSUM_BYTES

# Text that repeats a few short lower-case words has a lower `likely` count.
_REPETITIVE_BYTES_PER_TOKEN = 3.5
_REPETITIVE_WORD_WEIGHT = 18
_LOWERCASE_BYTES = b"abcdefghijklmnopqrstuvwxyz .,\n"
_SAMPLE_BYTES = 256
_MIN_SAMPLE_BYTES = 64

# Provider overhead: the chat template, and the instructions for tool use.
_TEMPLATE_TOKENS = 200
_MESSAGE_TOKENS = 4
_TOOL_USE_TOKENS = 600
_BUILT_IN_TOOL_TOKENS = 2_000
# OpenAI's pro mode reads the prompt several times and adds its own instructions.
_PRO_PASSES = 4
_PRO_TOKENS = 1_500
# The start and end markers of a text to embed or rerank.
_MARKER_TOKENS = 4
_DOCUMENTS_PER_SEARCH = 100
_TOKENS_PER_DOCUMENT = 500
_AUDIO_BYTES_PER_TOKEN = 50
_VIDEO_BYTES_PER_TOKEN = 40
_MIN_FILE_TOKENS = 5_000

_SLICE_LENGTH = 1 << 16
_MIN_CACHED_LENGTH = 1 << 12
_DIGEST_BYTES = 16
# Raised for a lone surrogate, an unsupported key type or deep nesting.
_ENCODE_ERRORS = (ValueError, TypeError, RecursionError, OverflowError)

_TOOL_FIELDS = frozenset({"tools", "functions", "toolConfig", "tool_config"})
_SCHEMA_FIELDS = frozenset(
    {
        *("response_format", "text", "output_config", "output_format", "outputConfig"),
        *("generationConfig", "generation_config"),
    }
)
_TEXT_FIELDS = frozenset({"system", "instructions", "suffix", "documents", "prediction"})
_DATA_URL = re.compile(r"data:\w{1,20}/[\w.+-]{1,80};base64,")
# Keyed by a block's `type`, or by the field that wraps its payload.
_MEDIA_TYPES = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    "image_generation_call": "image",
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("document", "document_url", "file", "input_file"), "file"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "file"),
}
_WRAPPER_FIELDS = frozenset(_MEDIA_TYPES)
_INLINE_FIELDS = ("data", "bytes", "file_data")
_PAYLOAD_FIELDS = (*_INLINE_FIELDS, "url", "image_url", "audio_url", "video_url", "result")
_REFERENCE_FIELDS = (
    *("file_id", "file_url", "fileUri", "file_uri", "uri", "s3Location", "document_url", "id"),
)
_MEDIA_FIELDS = frozenset({*_MEDIA_TYPES, *_PAYLOAD_FIELDS, *_REFERENCE_FIELDS, "source"})
_MIME_TYPE_FIELDS = ("mimeType", "mime_type", "media_type", "format")
_IGNORED_FIELDS = frozenset({"role", "type", "cache_control", "cachePoint", "status"})
_NON_TEXT_FIELDS = _IGNORED_FIELDS | ENCRYPTED_FIELDS
_NESTED_FIELDS = STRUCTURAL_FIELDS - {"tools", "tool", "definition", "environment"} | {
    *("thinking_blocks", "reasoning_details", "reasoningContent", "reasoningText"),
    *("images", "result", "guardContent"),
}
_encode_json = msgspec.json.Encoder(enc_hook=str).encode


class TokenEstimate(NamedTuple):
    at_most: int
    # Below `at_most` only for repetitive text.
    likely: int


class PromptSize(msgspec.Struct, gc=False):
    """In tokens, except `image_count`."""

    text: int = 0
    # The part of `text` above the likely count.
    excess: int = 0
    image_count: int = 0
    audio: int = 0
    # Video and documents.
    files: int = 0
    # Media that is sent by URL or file id, so its size is unknown.
    reference_count: int = 0
    audio_reference_count: int = 0


# The sizes of long texts by digest, because hashing a text is much cheaper than measuring it.
_size_cache: ThreadSafeLRUCache[PromptSize] = ThreadSafeLRUCache(8_192)


def estimate_token_count(data: bytes) -> TokenEstimate:
    size = _measure_bytes(data)
    return TokenEstimate(size.text, size.text - size.excess)


def _measure_bytes(data: bytes) -> PromptSize:
    max_weight = 0
    likely_weight = 0
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        weight, word_count = _sum_weights(block)
        max_weight += weight
        if len(block) >= _MIN_SAMPLE_BYTES and _is_repetitive(block):
            by_length = int(len(block) * _TOKEN_WEIGHT / _REPETITIVE_BYTES_PER_TOKEN)
            weight = min(weight, max(by_length, word_count * _REPETITIVE_WORD_WEIGHT))
        likely_weight += weight
    at_most, likely = -(-max_weight // _TOKEN_WEIGHT), -(-likely_weight // _TOKEN_WEIGHT)
    return PromptSize(at_most, at_most - likely)


def estimate_text_tokens(text: str) -> int:
    return estimate_token_count(text.encode(errors="replace")).at_most


def _sum_weights(block: bytes) -> tuple[int, int]:
    """Return the weight and the word count of `block`."""
    weights = block.translate(_WEIGHT_TABLE)
    # `bytes.count` branches on each byte, so it is slower than a sum if matches are frequent.
    number_count = adler32(block.translate(_DIGIT_TABLE), 0) & 0xFFFF
    if number_count * _SPARSE_DIGIT_RATIO > len(block):
        number_count = weights.count(_SPACED_DIGIT)
    weight = number_count * (_TOKEN_WEIGHT - _SPACE_WEIGHT)
    for start in range(0, len(weights), _CHECKSUM_BYTES):
        weight += adler32(weights[start : start + _CHECKSUM_BYTES], 0) & 0xFFFF
    # Every word is at least one token. Consecutive spaces are indentation, not word separators.
    word_count = adler32(block.translate(_SPACE_TABLE), 0) & 0xFFFF
    if word_count * _MIN_WORD_WEIGHT > weight:
        weight = max(weight, (word_count - 2 * weights.count(_TWO_SPACES)) * _MIN_WORD_WEIGHT)
    return weight, word_count


def _is_repetitive(block: bytes) -> bool:
    """Whether each of up to four samples of `block` repeats a few short lower-case words."""
    step = -(-len(block) // min(len(block) // 2_048 + 1, 4))
    for start in range(max(step - _SAMPLE_BYTES, 0) // 2, len(block), step):
        sample = block[start : start + _SAMPLE_BYTES]
        if len(sample.translate(None, _LOWERCASE_BYTES)) * 20 > len(sample):
            return False
        words = sample.split()
        if len(set(words)) * 6 > len(words) or len(words) * 12 < len(sample):
            return False
    return block.isascii()


def measure_text_request(texts: list[str]) -> PromptSize:
    """Equivalent to `measure_request` for a body whose only input is these message texts."""
    overhead = _TEMPLATE_TOKENS + len(texts) * (_MESSAGE_TOKENS + 1)
    return _sum_sizes(_measure_texts(texts, _measure_bytes_cached), overhead)


def measure_request(body: Json, content_fields: tuple[str, ...]) -> PromptSize:
    """`content_fields` are the format's prompt and prefix fields."""
    content: list[Any] = []
    sizes = []
    overhead = _TEMPLATE_TOKENS
    for part in list_passthrough_objects(body):
        for name, value in part.items():
            if not value:
                continue
            if name in _TOOL_FIELDS:
                is_lazy = type(value) is LazyList
                tools_size, tools_overhead = (
                    analyze_tools(value, _measure_tools) if is_lazy else _measure_tools(value)
                )
                sizes.append(tools_size)
                overhead += tools_overhead
            elif name in content_fields or name in _TEXT_FIELDS:
                content.append(value)
            elif name in _SCHEMA_FIELDS:
                sizes.append(_measure_json(value))
                # For some models, a gateway converts the schema into a tool.
                if name == "response_format":
                    overhead += _TOOL_USE_TOKENS
    size = _sum_sizes([*sizes, _measure_content(content)])
    if as_dict(body.get("reasoning")).get("mode") == "pro":
        overhead += size.text * (_PRO_PASSES - 1) + _PRO_TOKENS
    return _sum_sizes([size], overhead)


def _measure_tools(tools: object) -> tuple[PromptSize, int]:
    """Return the size of the definitions, and the tokens that the provider adds for them."""
    types = [tool.get("type") for tool in as_dict_list(tools)]
    built_in_count = sum(name not in (None, "function", "custom") for name in types)
    return _measure_json(tools), _TOOL_USE_TOKENS + built_in_count * _BUILT_IN_TOOL_TOKENS


def measure_embedding_input(value: object) -> PromptSize:
    items = value if isinstance(value, list) else [value]
    if items and isinstance(items[0], int):
        items = [items]
    # Multimodal models accept a data URL instead of a text.
    items = [
        {"type": "file", "url": item} if _DATA_URL.match(as_str(item)) else item for item in items
    ]
    return _sum_sizes([_measure_content([items])], len(items) * _MARKER_TOKENS)


def measure_rerank_request(body: Json) -> tuple[int, int]:
    """Return the tokens and the search units. The query is counted once for each document."""
    overhead = _measure_content([body.get("query")]).text + 2 * _MARKER_TOKENS
    documents = body.get("documents")
    total_tokens = 0
    chunk_count = 0
    for document in documents if isinstance(documents, list) else [documents]:
        size = _measure_content([document])
        tokens = overhead + size.text + size.image_count * IMAGE_TOKENS + size.files
        total_tokens += tokens
        chunk_count += -(-tokens // _TOKENS_PER_DOCUMENT)
    return total_tokens, max(-(-chunk_count // _DOCUMENTS_PER_SEARCH), 1)


def _sum_sizes(sizes: list[PromptSize], text_tokens: int = 0) -> PromptSize:
    total = PromptSize(text_tokens)
    for size in sizes:
        total.text += size.text
        total.excess += size.excess
        total.image_count += size.image_count
        total.audio += size.audio
        total.files += size.files
        total.reference_count += size.reference_count
        total.audio_reference_count += size.audio_reference_count
    return total


def _measure_content(content: list[Any]) -> PromptSize:
    """Each item of `content` is a text, a block, or a list of messages or blocks."""
    sizes = []
    remainder: list[Any] = []
    for value in content:
        if isinstance(value, list):
            batches, value = split_conversation(value)
            sizes += [batch.analyze(_measure_messages) for batch in batches]
        remainder.append(value)
    if remainder:
        sizes.append(_measure_nodes(remainder, _measure_bytes_cached))
    return _sum_sizes(sizes)


def _measure_messages(messages: list[Any]) -> PromptSize:
    return _measure_nodes([messages], _measure_bytes)


def _measure_nodes(stack: list[Any], measure_bytes: Callable[[bytes], PromptSize]) -> PromptSize:
    sizes: list[PromptSize] = []
    texts: list[str] = []
    json_values: list[Any] = []
    tokens = 0
    while stack:
        node = stack.pop()
        if isinstance(node, str):
            texts.append(node)
        elif isinstance(node, dict):
            tokens += _MESSAGE_TOKENS
            type_name = node.get("type")
            has_media_type = type(type_name) is str and type_name in _MEDIA_TYPES
            may_be_media = has_media_type or not _WRAPPER_FIELDS.isdisjoint(node)
            if may_be_media and (media_size := _measure_media(node)):
                sizes.append(media_size)
                node = {key: value for key, value in node.items() if key not in _MEDIA_FIELDS}
            for key, value in node.items():
                if type(value) is str:
                    if key not in _NON_TEXT_FIELDS:
                        texts.append(value)
                    elif key in ENCRYPTED_FIELDS:
                        tokens += len(value) // ENCRYPTED_CHARS_PER_TOKEN
                elif key in _NESTED_FIELDS:
                    stack.append(value)
                elif value and key not in _IGNORED_FIELDS:
                    json_values.append(value)
        elif isinstance(node, (list, tuple)):
            tokens += len(node)
            are_token_ids = node and type(node[0]) is int and set(map(type, node)) == {int}
            if not are_token_ids:
                stack += node
        elif node is not None:
            json_values.append(node)
    if json_values:
        sizes.append(_measure_json(json_values))
    return _sum_sizes(sizes + _measure_texts(texts, measure_bytes), tokens)


def _measure_media(block: Json) -> PromptSize | None:
    """Return None unless `block` is an image, audio, video or an encoded document."""
    wrapper = next((key for key in _MEDIA_TYPES if block.get(key)), "")
    media_type = _MEDIA_TYPES.get(as_str(block.get("type"))) or _MEDIA_TYPES.get(wrapper)
    outer = as_dict(block.get(wrapper)) or block
    source = as_dict(outer.get("source")) or outer
    values = (*map(source.get, _PAYLOAD_FIELDS), block.get("image"))
    payload = next((value for value in values if value and isinstance(value, str | bytes)), None)
    if not media_type or source.get("type") in ("text", "content"):
        return None
    if payload is None and not any(map(source.get, _REFERENCE_FIELDS)):
        return None
    prefix = as_str(payload)[:64]
    for label in (prefix.removeprefix("data:"), *map(as_str, map(source.get, _MIME_TYPE_FIELDS))):
        if label.startswith(("image/", "audio/", "video/")):
            media_type = label[:5]
    if media_type == "image":
        return PromptSize(image_count=1)
    is_inline = prefix.startswith("data:") or any(
        source.get(key) is payload for key in _INLINE_FIELDS
    )
    if payload is None or not is_inline or "://" in prefix:
        return PromptSize(reference_count=1, audio_reference_count=int(media_type != "file"))
    byte_count = len(payload) if isinstance(payload, bytes) else len(payload) * 3 // 4
    if media_type == "audio":
        return PromptSize(audio=byte_count // _AUDIO_BYTES_PER_TOKEN + 100)
    bytes_per_token = _VIDEO_BYTES_PER_TOKEN if media_type == "video" else 1
    return PromptSize(files=max(byte_count // bytes_per_token, _MIN_FILE_TOKENS))


def _measure_texts(
    texts: list[str], measure_bytes: Callable[[bytes], PromptSize]
) -> list[PromptSize]:
    """Encode `texts` in slices of about `_SLICE_LENGTH`, so that no large text is copied."""
    if sum(map(len, texts)) <= _SLICE_LENGTH:
        return [measure_bytes("".join(texts).encode(errors="replace"))]
    sizes = []
    batch: list[str] = []
    batch_length = 0
    for text in texts:
        if len(text) >= _MIN_CACHED_LENGTH:
            for start in range(0, len(text), _SLICE_LENGTH):
                encoded = text[start : start + _SLICE_LENGTH].encode(errors="replace")
                sizes.append(measure_bytes(encoded))
            continue
        batch.append(text)
        batch_length += len(text)
        if batch_length > _SLICE_LENGTH:
            sizes.append(measure_bytes("".join(batch).encode(errors="replace")))
            batch = []
            batch_length = 0
    return [*sizes, measure_bytes("".join(batch).encode(errors="replace"))]


def _measure_bytes_cached(data: bytes) -> PromptSize:
    if len(data) < _MIN_CACHED_LENGTH:
        return _measure_bytes(data)
    digest = blake3(data).digest(_DIGEST_BYTES)
    size = _size_cache.get(digest)
    if size is None:
        size = _measure_bytes(data)
        _size_cache.put(digest, size)
    return size


def _measure_json(value: object) -> PromptSize:
    try:
        return _measure_bytes_cached(_encode_json(value))
    except _ENCODE_ERRORS:
        texts = []
        stack = [value]
        while stack:
            node = stack.pop()
            if isinstance(node, dict | list | tuple):
                stack += node.items() if isinstance(node, dict) else node
                texts.append("{}")
            else:
                texts.append(f"{node},")
        return _sum_sizes(_measure_texts(texts, _measure_bytes))
