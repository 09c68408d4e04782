import json

import pytest

from tests.asgi.sample_requests import GENERATIONS
from tests.support import build_chat_body

SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
GEMINI_CONFIG = {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA}
CONVERSE_FORMAT = {
    "type": "json_schema",
    "structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}},
}
FORMAT_FIELDS = {
    "completions": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "responses": {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    "enerateContent": {"generationConfig": {"temperature": 0, **GEMINI_CONFIG}},
    "interactions": {
        "response_format": {"type": "text", "mime_type": "application/json", "schema": SCHEMA}
    },
    "converse": {"outputConfig": {"textFormat": CONVERSE_FORMAT}},
}


@pytest.mark.parametrize("name", GENERATIONS)
async def test_only_a_response_that_satisfies_the_schema_is_stored(create_harness, name):
    harness = create_harness(cache_skip_streaming=False)
    body, path = GENERATIONS[name]
    body = body | next(fields for suffix, fields in FORMAT_FIELDS.items() if suffix in path)
    for text in ("Here is the age: 7", '{"age": "seven"}', '{"age": 7, "name": "A B"}'):
        harness.provider.script(text=text, times=1)
    assert await harness.post_each(*[body] * 4, path=path) == ["miss", "miss", "miss", "hit"]
    assert harness.read_column("delivery", "reason") == ["invalid_json", "invalid_json", None, None]


@pytest.mark.parametrize(("text", "expected"), [("```json\n{}\n```", "miss"), (" {}\n", "hit")])
async def test_json_object_requires_valid_json(harness, text, expected):
    harness.provider.script(text=text)
    assert await harness.post_twice(build_chat_body(response_format={"type": "json_object"})) == [
        "miss",
        expected,
    ]


def build_exponential_schema(levels=40, leaf=None):
    definitions = {
        f"d{depth}": {"allOf": [{"$ref": f"#/$defs/d{depth + 1}"}] * 2} for depth in range(levels)
    }
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {
        "$schema": dialect,
        "$defs": {**definitions, f"d{levels}": leaf or {}},
        "$ref": "#/$defs/d0",
    }


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "tuple"},
        {"$ref": "#"},
        {"$ref": "urn:missing"},
        build_exponential_schema(),
        build_exponential_schema(15, {"enum": [*range(50_000), {}]}),
    ],
)
async def test_a_schema_that_cannot_be_evaluated_is_a_miss(harness, schema):
    harness.provider.script(text="{}")
    response = await harness.post(
        build_chat_body(response_format={"type": "json_schema", "schema": schema})
    )
    assert (response.status_code, harness.read_column("delivery", "reason")) == (
        200,
        ["invalid_json"],
    )
