"""Decompression of request bodies, with a limit on the decompressed size."""

import gzip
import zlib
from collections.abc import Callable
from io import BytesIO

import brotli

from payonce.formats.values import InvalidBodyError
from payonce.utils.compression import zstd

_MAX_CODINGS = 4


def decompress_body(body: bytes, content_encoding: str, max_bytes: int) -> bytes | None:
    """Return `body` without the codings in `content_encoding`, or None if it exceeds `max_bytes`.

    Raises InvalidBodyError for an unknown coding or invalid data.
    """
    codings = content_encoding.lower().replace(",", " ").split()
    if len(codings) > _MAX_CODINGS or not _DECOMPRESSORS.keys() >= set(codings):
        supported = ", ".join(_DECOMPRESSORS)
        raise InvalidBodyError(
            f"Content-Encoding {content_encoding[:40]!r} is not one of {supported}"
        )
    for coding in reversed(codings):
        try:
            body = _DECOMPRESSORS[coding](body, max_bytes + 1)
        except (OSError, EOFError, zlib.error, zstd.ZstdError, brotli.error) as error:
            raise InvalidBodyError(f"the body is not valid {coding} data ({error})") from None
        if len(body) > max_bytes:
            return None
    return body


def _decompress_gzip(data: bytes, max_length: int) -> bytes:
    with gzip.GzipFile(fileobj=BytesIO(data)) as file:
        return file.read(max_length)


def _decompress_zstd(data: bytes, max_length: int) -> bytes:
    with zstd.ZstdFile(BytesIO(data)) as file:
        return file.read(max_length)


def _decompress_deflate(data: bytes, max_length: int) -> bytes:
    """Also accept raw deflate, which has no zlib header."""
    try:
        return zlib.decompressobj().decompress(data, max_length)
    except zlib.error:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        output = decompressor.decompress(data, max_length)
        # Raw deflate has no checksum, and a prefix of uncompressed JSON can be a valid block.
        if len(output) < max_length and (decompressor.unused_data or not decompressor.eof):
            raise
        return output


def _decompress_brotli(data: bytes, max_length: int) -> bytes:
    output: bytes = brotli.Decompressor().process(data, output_buffer_limit=max_length)
    return output


_DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": _decompress_gzip,
    "x-gzip": _decompress_gzip,
    "zstd": _decompress_zstd,
    "deflate": _decompress_deflate,
    "br": _decompress_brotli,
    "identity": lambda data, _: data,
}
