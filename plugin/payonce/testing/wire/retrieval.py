"""Embeddings and rerank. Vectors and scores depend on the input alone."""

import base64
import hashlib
import struct

from msgspec.json import encode

from ..calls import Json
from ..mock_response import MockResponse


def build_embeddings(response: MockResponse) -> Json:
    inputs = response.request.get("input")
    # A list of integers is one input, already tokenised.
    if not isinstance(inputs, list) or (inputs and isinstance(inputs[0], int)):
        inputs = [inputs]
    size = response.request.get("dimensions")
    size = size if isinstance(size, int) and 0 < size <= 65536 else 8
    is_base64 = response.request.get("encoding_format") == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": _build_vector(item, size, is_base64)}
        for index, item in enumerate(inputs)
    ]
    usage = response.build_usage(
        {"prompt_tokens": response.input_tokens, "total_tokens": response.input_tokens}
    )
    common_fields = {"id": f"embd-{response.serial}", "object": "list", "model": response.model}
    return {**common_fields, "data": data, **usage}


def build_rerank(response: MockResponse) -> Json:
    query, documents, top_n = map(response.request.get, ("query", "documents", "top_n"))
    results = [
        {"index": index, "relevance_score": _derive_bytes([query, document], 1)[0] / 256}
        for index, document in enumerate(documents if isinstance(documents, list) else ())
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    usage = response.build_usage({"total_tokens": response.input_tokens})
    if usage and response.behaviour.raw_usage is None:
        # Cohere bills search units and other providers bill tokens, on the same path.
        usage["meta"] = {"billed_units": {"search_units": 1}}
    top = results[:top_n] if isinstance(top_n, int) else results
    return {"id": f"rerank-{response.serial}", "results": top, **usage}


def build_rerank_error(status: int, message: str) -> Json:
    return {"message": message}


def _build_vector(item: object, size: int, is_base64: bool) -> list[float] | str:
    # Multiples of 1/128 are exact in float32, so both encodings give the same numbers.
    vector = [(byte - 128) / 128 for byte in _derive_bytes(item, size)]
    return base64.b64encode(struct.pack(f"<{size}f", *vector)).decode() if is_base64 else vector


def _derive_bytes(seed: object, size: int) -> bytes:
    return hashlib.shake_128(encode(seed)).digest(size)
