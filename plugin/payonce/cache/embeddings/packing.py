"""Lossless compact encodings of an embedding vector."""

import struct
from binascii import b2a_base64
from contextlib import suppress
from typing import Literal

import msgspec

from payonce.utils.compression import zstd

# base64: the decoded bytes of a string. f and d: an array of float32 or float64.
# zstd: the compressed JSON of any other value.
VectorEncoding = Literal["base64", "f", "d", "zstd"]

# Digits have no useful repetitions, so these options leave little but Huffman coding.
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.hash_log: 6,
}
# Up to this average length of a number, float32 saves too little to justify parsing the list.
_MAX_SHORT_NUMBER_LENGTH = 14
_SAMPLE_BYTES = 512

_decode_base64 = msgspec.json.Decoder(bytes).decode
_decode_numbers = msgspec.json.Decoder(tuple[float, ...]).decode


def create_compressor() -> zstd.ZstdCompressor:
    """Share one between vectors: allocating its state costs as much as compressing a vector."""
    return zstd.ZstdCompressor(options=_ZSTD_OPTIONS)


def pack_embedding(
    embedding: memoryview, compressor: zstd.ZstdCompressor
) -> tuple[VectorEncoding, bytes]:
    """`embedding` is the raw JSON of an item's `embedding` field."""
    with suppress(ValueError):
        if bytes(embedding[:1]) == b'"':
            return "base64", _decode_base64(embedding)
        sample = bytes(embedding[:_SAMPLE_BYTES]).translate(None, b" \t\r\n")
        if len(sample) > _MAX_SHORT_NUMBER_LENGTH * (sample.count(b",") + 1):
            return _pack_numbers(_decode_numbers(embedding))
    return "zstd", compressor.compress(embedding, compressor.FLUSH_FRAME)


def _pack_numbers(numbers: tuple[float, ...]) -> tuple[VectorEncoding, bytes]:
    float32_format = f"{len(numbers)}f"
    with suppress(OverflowError):
        packed = struct.pack(float32_format, *numbers)
        if struct.unpack(float32_format, packed) == numbers:
            return "f", packed
    return "d", struct.pack(f"{len(numbers)}d", *numbers)


def unpack_embedding(encoding: VectorEncoding, data: memoryview) -> msgspec.Raw:
    """Return JSON that is equivalent to the argument of `pack_embedding`."""
    if encoding == "base64":
        return msgspec.Raw(b'"%b"' % b2a_base64(data, newline=False))
    if encoding == "zstd":
        return msgspec.Raw(zstd.decompress(data))
    return msgspec.Raw(msgspec.json.encode(data.cast(encoding).tolist()))
