"""Embeddings are cached per input through the SDK, a Router and the proxy."""

import uuid

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "host", ["sdk-sync", "sdk-async", "router-sync", "router-async", "proxy"], indirect=True
    ),
]


def generate_tenant():
    return f"sk-{uuid.uuid4().hex}"


def embed(host, tenant, batch, **options):
    response = host.send_call("embeddings", tenant, input=batch, **options)
    # `ProxyHost` returns a list of parsed lines.
    return response[0] if isinstance(response, list) else response


def get_sent_inputs(provider):
    return [call.body["input"] for call in provider.calls]


@pytest.mark.parametrize(
    ("inputs", "options"),
    [("abc", {}), ("abc", {"encoding_format": "base64", "dimensions": 4}), ([[1], [2], [3]], {})],
)
def test_only_uncached_inputs_are_sent(host, provider, inputs, options):
    a, b, c = inputs
    tenant = generate_tenant()
    batches = ([a], [b, a, b, c], [c, a])
    responses = [embed(host, tenant, batch, **options) for batch in batches]
    assert [len(batch) for batch in get_sent_inputs(provider)] == [1, 2]
    assert [response["usage"]["prompt_tokens"] for response in responses] == [10, 10, 0]
    request_records = host.read_new_records("delivery", at_least=3)
    counts = [(record["outcome"], record["inputs_reused"]) for record in request_records]
    assert counts == [("miss", 0), ("partial", 2), ("hit", 2)]
    assert all(record["reused_usd"] for record in request_records[1:])
    for batch, response in zip(batches, responses, strict=True):
        uncached = embed(host, tenant, batch, cache={"no-store": True}, **options)
        assert response["data"] == uncached["data"]
