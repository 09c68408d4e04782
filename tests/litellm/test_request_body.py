import pytest
from pydantic import BaseModel

from payonce.litellm.request_body import copy_as_json, copy_if_small


class PydanticMessage(BaseModel):
    role: str


def test_copy_as_json_shares_only_strings():
    prompt = "\u00e9" * 2000
    fields = {
        "messages": [{"content": prompt}, PydanticMessage(role="user")],
        "stop": ("a",),
        "b": {1: []},
    }
    copy, error = copy_as_json(fields)
    fields["messages"][0]["content"] = "Changed"
    expected = {"messages": [{"content": prompt}, {"role": "user"}], "stop": ["a"], "b": {"1": []}}
    assert (copy, error) == (expected, None)
    assert copy["messages"][0]["content"] is prompt


def test_copy_as_json_reports_a_non_json_value():
    copy, error = copy_as_json({"max_tokens": 5, "odd": [object()]})
    assert (copy["max_tokens"], error) == (5, "a value of type object is not JSON")


def test_copy_as_json_returns_none_for_a_cycle_or_invalid_key():
    cycle = []
    cycle.append(cycle)
    assert copy_as_json({"messages": cycle})[0] is None
    assert copy_as_json({"\ud800": "name"})[0] is None


def test_copy_as_json_replaces_an_unpaired_surrogate():
    copy, error = copy_as_json({"user": "\ud800"})
    assert (copy, error) == ({"user": "\ufffd"}, "a string has an unpaired surrogate")


@pytest.mark.parametrize(
    "build_fields",
    [
        lambda values: {"input": values},
        lambda values: {"input": [1, values]},
        lambda values: {"\u00e9": {"input": values}},
        lambda values: {"messages": [{"index": index} for index in values]},
    ],
)
def test_copy_if_small_counts_nested_values(build_fields):
    small_fields, large_fields = (build_fields(list(range(count))) for count in (10, 10_000))
    assert copy_if_small(small_fields) == (small_fields, None)
    assert copy_if_small(large_fields) is None
    assert copy_as_json(large_fields) == (large_fields, None)
