"""PAYONCE_MODE=observe changes nothing, and records what payonce would have done."""

import json

import pytest

from payonce.runtime.provider import close_all
from tests.asgi.harness import METERED, build_one_dollar_request, get_fields, get_outcome
from tests.asgi.proxies import BACKUP, PRIMARY, create_fallback_app
from tests.asgi.sample_requests import build_request
from tests.support import build_chat_body

PROMPT_CACHE_POLICY = METERED | {"prompt_cache": [{"mode": "explicit"}]}
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.mark.parametrize(
    "raw",
    [
        json.dumps(build_chat_body(stream=True, cacheSalt="x", messages=SYSTEM), indent=3).encode(),
        json.dumps(build_chat_body(model="mystery")).encode(),
        json.dumps(build_chat_body(temperature="0", cacheSalt="x")).encode(),
        b"not json",
    ],
)
async def test_request_is_forwarded_unchanged_despite_would_refuse(create_harness, raw):
    harness = create_harness(mode="Observe", budget_total=0, policy=PROMPT_CACHE_POLICY)
    response = await harness.post(raw)
    assert harness.provider.calls[0].raw == raw
    assert response.status_code not in (402, 429)
    assert harness.attempt["would_refuse"] in ("budget_exceeded", "no_price", "invalid_request")


@pytest.mark.parametrize("settings", [{}, {"auth": None, "cache_enabled": False}])
async def test_repeated_request_is_forwarded_with_would_hit(create_harness, settings):
    harness = create_harness(mode="observe", **settings)
    responses = [await harness.post(key=key) for key in ("a", "a", "b")]
    harness.clock.advance(3601)
    responses += [
        await harness.post(key="a"),
        await harness.post(build_chat_body(temperature=1), key="a"),
    ]
    assert len({response.content for response in responses}) == 5
    assert harness.read_column("delivery", "would_hit") == [False, True, False, False, None]


async def test_observed_response_is_not_served_from_the_cache(create_harness):
    await create_harness(mode="observe").post_twice()
    close_all()
    harness = create_harness()
    response = await harness.post()
    assert (get_outcome(response), response.json()["model"]) == ("miss", "gpt-4o-mini")
    assert b"Answer" not in b"".join(p.read_bytes() for p in harness.directory.glob("ledger/*"))


async def test_would_refuse_is_set_only_above_the_budget(create_harness):
    harness = create_harness(mode="observe", budget_total="1.007")
    await harness.post_each(*(build_one_dollar_request(str(n)) for n in range(3)))
    assert harness.read_column("attempt", "would_refuse") == [None, None, "budget_exceeded"]
    assert get_fields(await harness.get_budget(), "spent", "held") == ("0.015", "0")


async def test_fallback_body_retains_non_portable_fields(create_harness):
    harness = create_harness(create_fallback_app(PRIMARY, BACKUP), mode="observe")
    harness.provider.script(times=1, status=500)
    body, path = build_request("openai_responses", previous_response_id="r", prompt_cache_key="k")
    await harness.post(body, path)
    assert harness.provider.calls[1].body == body | {"model": "backup-model"}
    assert harness.read_column("attempt", "would_refuse") == [None, "state_not_portable"]
