import pytest

from tests.asgi.harness import get_fields, get_outcome
from tests.support import build_chat_body


@pytest.mark.parametrize("host_attempts", [False, True])
@pytest.mark.parametrize(
    ("sent", "forwarded"),
    [
        ({"cacheSalt": "x"}, {}),
        ({"options": {"cacheSalt": "x"}}, {}),
        ({"options": {"cacheSalt": 7, "num_ctx": 1}}, {"options": {"num_ctx": 1}}),
    ],
)
async def test_cache_salt_bypasses_the_cache_without_being_forwarded(
    create_harness, host_attempts, sent, forwarded
):
    harness = create_harness(host_attempts=host_attempts)
    salted, unsalted = build_chat_body(**sent), build_chat_body(**forwarded)
    assert await harness.post_each(salted, unsalted, salted) == ["cache_salt", "miss", "cache_salt"]
    call = harness.provider.calls[0]
    assert call.body == unsalted
    assert call.headers["content-length"] == str(len(call.raw))


async def test_blank_salt_is_ignored(harness):
    assert await harness.post_each(
        build_chat_body(options={"cacheSalt": " "}), build_chat_body()
    ) == [
        "miss",
        "hit",
    ]
    assert harness.provider.calls[0].body == build_chat_body()


async def test_salt_is_removed_while_the_cache_is_disabled(create_harness):
    harness = create_harness(cache_enabled=False)
    await harness.post(build_chat_body(cacheSalt="x"))
    assert harness.provider.calls[0].body == build_chat_body()


async def test_body_without_a_salt_is_forwarded_unchanged(harness):
    raw = b'{ "temperature":0.0, "cache_salt":"\\u0041", "model":"gpt-4o-mini", "messages":[] }'
    await harness.post(raw)
    assert harness.provider.calls[0].raw == raw


def parametrize_control(header, field):
    return pytest.mark.parametrize(
        "control", [{"headers": {"cache-control": header}}, {"body": build_chat_body(cache=field)}]
    )


@parametrize_control("No-Store", {"no-store": True})
async def test_no_store_prevents_storing(harness, control):
    assert get_outcome(await harness.post(**control)) == "no_store"
    assert get_outcome(await harness.post()) == "miss"


@parametrize_control("max-age=60, no-cache", {"no-cache": True})
async def test_no_cache_replaces_the_cached_response(harness, control):
    old, refreshed, hit = await harness.post(), await harness.post(**control), await harness.post()
    assert (get_outcome(refreshed), get_outcome(hit)) == ("no_cache", "hit")
    assert old.content != refreshed.content == hit.content


@parametrize_control("max-age=60", {"s-maxage": 60})
async def test_max_age_rejects_an_older_entry(harness, control):
    await harness.post()
    harness.clock.advance(60)
    assert get_outcome(await harness.post(**control)) == "hit"
    harness.clock.advance(1)
    assert get_outcome(await harness.post(**control)) == "miss"


@pytest.mark.parametrize("value", ["max-age=0", "max-age=soon", "max-age", "max-age=9, max-age=0"])
async def test_zero_or_invalid_max_age_prevents_reuse(harness, value):
    assert await harness.post_twice(headers={"cache-control": value}) == ["miss", "miss"]


@pytest.mark.parametrize(("requested_ttl", "expected_ttl"), [(10, 10), (10**9, 3600)])
async def test_request_ttl_is_capped_by_the_configured_ttl(harness, requested_ttl, expected_ttl):
    await harness.post(build_chat_body(cache={"ttl": requested_ttl}))
    assert (await harness.post()).headers["cache-status"] == f"payonce; hit; ttl={expected_ttl}"


async def test_version_headers_are_recorded_in_the_ledger(harness):
    names = ("prompt-version", "prefix-revision", "builder-revision", "revision")
    await harness.post(headers={f"x-payonce-{name}": str(n) for n, name in enumerate(names)})
    recorded = ("prompt_version", "stable_prefix_revision", "prompt_builder_revision")
    assert get_fields(harness.attempt, *recorded) == ("0", "1", "2")
    assert harness.read_column("entry", "revision") == ["3"]
