import json

import pytest

from payonce.pipeline.parsing import is_large_body
from tests.support import build_chat_body


@pytest.mark.parametrize(
    ("block_count", "text_length", "expected"),
    [(15_000, 39, True), (15_000, 1, True), (1, 2 << 20, True), (250, 1000, False), (1, 1, False)],
)
def test_a_body_is_large_by_its_size_or_its_object_count(block_count, text_length, expected):
    blocks = [{"type": "text", "text": "a" * text_length}] * block_count
    assert is_large_body(json.dumps(build_chat_body(blocks)).encode()) is expected


def test_braces_in_a_string_do_not_make_a_body_large():
    code = 'if (done) { return {"count": 1}; }\n' * 5000
    assert not is_large_body(json.dumps(build_chat_body(code)).encode())


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("block", [{}, {"text": "a"}])
def test_empty_and_indented_objects_make_a_body_large(block, indent):
    assert is_large_body(json.dumps(build_chat_body([block] * 5000), indent=indent).encode())


def test_embeddings_have_a_lower_size_threshold():
    raw = json.dumps({"input": ["a" * 800] * 1000}).encode()
    assert is_large_body(raw, "embedding")
    assert not is_large_body(raw, "chat")
