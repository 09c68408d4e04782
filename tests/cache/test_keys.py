import json

from hypothesis import given, settings
from hypothesis import strategies as st

from payonce import Settings
from payonce.cache.key import format_cache_key, split_body_parts
from payonce.formats import API_FORMATS, resolve_endpoint
from payonce.pipeline.parsing import parse_body
from tests.support import build_chat_body

DEFAULTS = Settings()
deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=200)

# Few, similar values, so that two draws often differ only in type, whitespace or a boundary.
names = st.sampled_from(["", "a", "b", "ab", "A", "a ", "cache", "cacheSalt", "litellm_call_id"])
scalars = st.sampled_from(
    [None, True, False, 0, 1, 1.5, 2**64, 2**64 + 1, "", "1", "a", " a", "\n"]
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)
)


def compute_digest(body, **json_options):
    request, _ = parse_body(
        resolve_endpoint("/chat/completions"), encode_json(body, **json_options), DEFAULTS
    )
    assert request.parse_error is None
    return request.digest


def encode_json(value, **json_options):
    return json.dumps(value, **{"sort_keys": True} | json_options).encode()


def iter_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for segment in value if isinstance(value, dict) else range(len(value)):
            yield from iter_paths(value[segment], (*path, segment))


def replace_at_path(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replace_at_path(value[path[0]], path[1:], new)
    return copy


@deterministic
@given(values, values, st.data())
def test_any_change_at_any_depth_changes_the_key(value, new, data):
    other = replace_at_path(value, data.draw(st.sampled_from(list(iter_paths(value)))), new)
    for build_body in (
        lambda v: build_chat_body(unknown_field=v),
        lambda v: build_chat_body([{"type": "text", "text": v}]),
    ):
        assert (compute_digest(build_body(value)) == compute_digest(build_body(other))) == (
            encode_json(value) == encode_json(other)
        )


@deterministic
@given(values, st.booleans())
def test_json_formatting_does_not_change_the_key(value, ascii_only):
    body = build_chat_body("é€😀", unknown_field=value)
    assert compute_digest(body) == compute_digest(
        body, sort_keys=False, indent=3, ensure_ascii=ascii_only
    )


@deterministic
@given(st.permutations("abc"), st.permutations("abc"))
def test_schema_property_order_changes_the_key(one, other):
    def hash_with_order(order):
        schema = {"anyOf": [{"items": {"properties": dict.fromkeys(order, True)}}]}
        return compute_digest(
            build_chat_body(tools=[{"function": {"parameters": schema}}]), sort_keys=False
        )

    assert (hash_with_order(one) == hash_with_order(other)) == (one == other)


@deterministic
@given(st.text("a:\0", max_size=4), st.integers(0, 4), st.integers(0, 4))
def test_key_parts_are_unambiguous(text, one, other):
    keys = {format_cache_key("chat", "m", text[:index], text[index:]) for index in (one, other)}
    assert len(keys) == len({text[:one], text[:other]})


def test_key_contains_the_service_and_model():
    prefix, _, sha256 = format_cache_key("chat", "llama3:8b", "tenant").rpartition(":")
    assert (prefix, len(bytes.fromhex(sha256))) == ("rc:chat:llama3:8b", 32)


def test_integers_above_64_bits_have_distinct_digests():
    digests = {
        split_body_parts(API_FORMATS["openai_chat"], {"seed": 2**64 + n}) for n in (-1, 0, 1)
    }
    assert len(digests) == 3


@deterministic
@given(values, values)
def test_options_differ_exactly_when_values_differ(one, other):
    def format_options(value):
        body = build_chat_body(metadata={"a": value, "a.b": 1})
        return repr(split_body_parts(API_FORMATS["openai_chat"], body).get_options())

    assert (format_options(one) == format_options(other)) == (
        encode_json(one) == encode_json(other)
    )


def test_fields_above_the_option_limits_change_the_key():
    fields = {f"field_{number}": number for number in range(200)}
    bodies = [
        build_chat_body(**fields),
        build_chat_body(**fields | {"field_0": 1}),
        build_chat_body(metadata=fields),
        build_chat_body(metadata={}),
    ]
    assert len(set(map(compute_digest, bodies))) == len(bodies)
