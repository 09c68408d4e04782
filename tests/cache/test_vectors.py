"""Splitting of embedding batches, and the lossless encoding of vectors."""

import base64
import json
import random
from array import array

import pytest

from payonce.cache.embeddings.inputs import parse_embedding_batch, split_cost, split_inputs
from payonce.cache.embeddings.response import (
    MissingVectorsError,
    build_cached_response,
    encode_envelope,
    parse_embeddings_response,
)
from payonce.cache.embeddings.vector import VectorOrigin, pack_vectors, unpack_vectors
from payonce.cache.entry import CacheEntry
from payonce.cache.key import CacheKey
from payonce.formats.openai_embeddings import OpenAIEmbeddings

KEY, OTHER_KEY = (CacheKey(f"rc:embedding:m:{n}", bytes([n]) * 32) for n in (1, 2))
RNG = random.Random(1)
DOUBLES = [RNG.gauss(0, 0.025) for _ in range(1536)]
SINGLES = array("f", DOUBLES).tolist()
# As OpenAI writes them: eight significant digits.
SHORT = [float(f"{number:.8g}") for number in DOUBLES]
BASE64 = base64.b64encode(array("f", DOUBLES)).decode()


def pack_first_vector(response):
    origin = VectorOrigin(CacheEntry("id", 0, 0, 200, [], b""), "", b"")
    return pack_vectors([KEY], response.items, [5], origin)[KEY.name]


def unpack_vector(stored, key):
    return unpack_vectors([key], [stored]).get(key)


def encode_response(*items, **members):
    return json.dumps({"data": items, "model": "m", **members}, indent=1).encode()


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ({"input": "a"}, ["a"]),
        ({"input": [1, 2]}, [[1, 2]]),
        ({"input": [[1], [2]], "dimensions": 8}, [[1], [2]]),
        ({"input": ["a", "b"], "late_chunking": False, "task": "query"}, ["a", "b"]),
        ({"input": ["a"], "extra_body": {"input_type": "query"}}, ["a"]),
        ({"input": ["a", "b"], "late_chunking": True}, None),
        ({"input": ["a", "b"], "extra_body": {"late_chunking": True}}, None),
        ({"input": ["a", "b"], "unknown_field": 0}, None),
        ({"input": ["a", "b"], "model": "voyage/voyage-context-3"}, None),
        ({"input": [["a", "b"]]}, None),
        ({"input": [{"text": "a"}]}, None),
        ({"input": ["a", [1]]}, None),
        ({"input": []}, None),
        ({}, None),
    ],
)
def test_only_independent_inputs_are_split(body, inputs):
    assert split_inputs(body, body.get("model", "m")) == inputs


def test_keys_are_distinct_for_each_input_and_request():
    keys = []
    for inputs in (["[1]", "a", "a "], [[1], [1, 1], [11]]):
        batch = parse_embedding_batch(OpenAIEmbeddings(), {"input": inputs}, "m")
        keys += batch.build_keys(KEY) + batch.build_keys(OTHER_KEY)
    assert len({key.name for key in keys}) == len({key.encryption_key for key in keys}) == 12


def test_split_cost_is_proportional_to_length():
    assert split_cost(100, [1, 2, 0, 4]) == [14, 28, 0, 58]


@pytest.mark.parametrize(
    ("embedding", "max_bytes"),
    [
        (BASE64, 6200),
        (SINGLES, 6200),
        (SHORT, 10_200),
        (DOUBLES, 12_400),
        ([1, -128, 0], 50),
        ([10.5, -0.5, 1e30, 0.0, 2.5e-05], 60),
        ([1e-30, -1e300, 0.12345678901234568], 60),
        ([1.2345678901234567e300, 0.12345678901234568], 60),
        ([[0.5, 1.5], [2.5, 3.5]], 200),
        ({"17": 0.5}, 200),
        ("not base64!", 200),
        ([None, 1.5], 200),
    ],
)
def test_vector_round_trips_within_the_size_limit(embedding, max_bytes):
    item = {"object": "embedding", "index": 0, "embedding": embedding}
    response = parse_embeddings_response(encode_response(item, id="x", meta={"inputs": 1}), 1)
    stored = pack_first_vector(response)
    assert len(stored) <= max_bytes + 64
    assert json.loads(
        build_cached_response(encode_envelope(response), [unpack_vector(stored, KEY)], False)
    ) == {
        "model": "m",
        "id": "x",
        "data": [item],
        "usage": {"prompt_tokens": 0, "total_tokens": 0},
    }
    assert unpack_vector(stored, OTHER_KEY) is None
    assert unpack_vector(stored[:-5] + stored[-4:], KEY) is None


def test_extra_item_members_are_preserved():
    item = {"index": 0, "embedding": [1.5], "sparse": {"7": 0.5}}
    vector = unpack_vector(
        pack_first_vector(parse_embeddings_response(encode_response(item), 1)), KEY
    )
    assert json.loads(build_cached_response(b"{}", [vector], False))["data"] == [item]


@pytest.mark.parametrize(
    ("indexes", "order"),
    [
        ([2, 0, 1], [1, 2, 0]),
        ([None, 1, 2], [0, 1, 2]),
        ([0, 0, 0], [0, 1, 2]),
        ([0, 0, 2], None),
        ([1, 2, 3], None),
        ([0, 1, 2, 3], None),
        (["0", "1", "2"], None),
    ],
)
def test_items_are_ordered_by_valid_indexes(indexes, order):
    items = [{"index": index, "embedding": [position]} for position, index in enumerate(indexes)]
    response = parse_embeddings_response(encode_response(*items), 3)
    assert (
        response and [json.loads(bytes(item["embedding"]))[0] for item in response.items]
    ) == order


@pytest.mark.parametrize("embeddings", [[], [[1]], [[1], None], [[1], []]])
def test_too_few_vectors_raise_an_error(embeddings):
    with pytest.raises(MissingVectorsError, match="for 2 inputs"):
        parse_embeddings_response(
            encode_response(*({"embedding": embedding} for embedding in embeddings)), 2
        )


@pytest.mark.parametrize(
    "items",
    [
        [{"embedding": SHORT}, {"embedding": BASE64}],
        [{"embedding": SHORT}, {"embedding": [1.5]}],
        [{"embedding": [1.5]}, {"embedding": SHORT}],
        [{"embedding": [SHORT, SHORT]}, {"embedding": SHORT}],
        [{"embedding": SHORT, "extra": {"embedding": DOUBLES}}, {"embedding": SINGLES}],
        [{'note"embedding': SHORT, "embedding": DOUBLES}, {"embedding": SINGLES}],
        [{"embedding": BASE64 + '"]'}, {"embedding": [*SHORT, "]"]}],
    ],
)
def test_extracting_vectors_does_not_change_the_parsed_items(items):
    response = parse_embeddings_response(encode_response(*items), len(items))
    parsed = [
        {name: json.loads(bytes(raw)) for name, raw in each.items()} for each in response.items
    ]
    assert parsed == items


def test_a_vector_with_nan_is_not_parsed():
    body = encode_response({"embedding": [*SHORT, float("nan")]})
    assert parse_embeddings_response(body, 1) is None
