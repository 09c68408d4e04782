import json
import shutil
from decimal import Decimal

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from payonce import Settings
from payonce.cache.label_fields import may_identify_user
from payonce.cli import main
from payonce.ledger.reader import LedgerReader
from payonce.reports.advice import compute_advice
from payonce.reports.advice.bounded_cache import CacheCapacity
from payonce.reports.advice.replay import CacheSimulator, ReplayConfig
from payonce.reports.advice.traffic import collect_traffic
from tests.pricing.tables import load_litellm_table
from tests.reports.advice.support import (
    count_hits,
    get_advice_items,
    get_total_cost,
    parse_suggested_config,
    run_advise,
    send_traffic,
)
from tests.reports.advice.workloads import HOUR, WorkloadStep
from tests.support import build_chat_body

pytestmark = pytest.mark.anyio

KEY = "sk-live-0123456789abcdefghij"


def build_steps(*bodies, tenant="acme", pause=1, **step_fields):
    return [WorkloadStep(pause, tenant, None, body, **step_fields) for body in bodies]


@pytest.fixture
def record_traffic(tmp_path):
    async def record_traffic(steps, policy=None, *, name="before", cache_enabled=False, **settings):
        return await send_traffic(
            tmp_path / name, steps, policy, cache_enabled=cache_enabled, **settings
        )

    return record_traffic


async def test_json_output_starts_with_the_total_item(record_traffic):
    harness = await record_traffic(
        build_steps(
            build_chat_body(),
            build_chat_body(),
            build_chat_body(stream=True),
            build_chat_body(stream=True),
            build_chat_body("new"),
        )
    )
    one_call = get_total_cost(harness) / 5
    together, cache_on, streams = get_advice_items(harness)
    assert together.keys() == cache_on.keys() == {"change", "hits", "saving_usd"}
    assert (together["hits"], Decimal(together["saving_usd"])) == (2, 2 * one_call)
    assert "Turn the cache on" in cache_on["change"]
    assert (streams["hits"], Decimal(streams["saving_usd"])) == (1, one_call)
    rules = {"cache": [{"tenant": "acme", "streams": True}]}
    assert parse_suggested_config(run_advise(harness)) == (rules, {"cache_enabled": "true"})


async def test_uncacheable_requests_get_no_advice(record_traffic):
    steps = (
        build_steps(
            build_chat_body(web_search_options={}),
            build_chat_body(n=2),
            build_chat_body(cacheSalt="x"),
        )
        * 2
    )
    steps += build_steps(
        build_chat_body("a"), build_chat_body("a"), headers={"cache-control": "no-cache"}
    )
    steps += build_steps(build_chat_body("b"), build_chat_body("b"), behaviour={"finish": "length"})
    steps += build_steps(
        build_chat_body("c"),
        build_chat_body("c"),
        behaviour={"headers": {"cache-control": "private"}},
    )
    steps += build_steps(
        build_chat_body("d", seed=1),
        build_chat_body("d", seed=2),
        build_chat_body("d", max_tokens=9),
    )
    steps += build_steps(build_chat_body("e"), tenant="one") + build_steps(
        build_chat_body("e"), tenant="other"
    )
    harness = await record_traffic(steps)
    assert get_advice_items(harness) == [
        {"change": "All the advice together", "hits": 0, "saving_usd": "0"}
    ]
    assert parse_suggested_config(run_advise(harness)) == ({}, {})
    assert "server_tools 2" in run_advise(harness)


@pytest.mark.parametrize(
    ("header", "values", "is_advised"),
    [("x-colour", 2, False), ("x-colour", 25, True), ("x-user-id", 25, False), ("x-run", 2, True)],
)
async def test_only_label_like_headers_are_advised_as_ignored(
    record_traffic, header, values, is_advised
):
    steps = [
        WorkloadStep(1, "acme", None, build_chat_body(), headers={header: str(n)})
        for n in range(values)
    ]
    assert (f"header:{header}" in run_advise(await record_traffic(steps))) == is_advised


@pytest.mark.parametrize(
    "name",
    [
        *("user", "safety_identifier", "prompt_cache_key", "metadata.user_id", "user_id"),
        *("metadata", "requestMetadata", "requestMetadata.userId", "labels.customer"),
        *("extra_body.user", "metadata.trace_user_id", "metadata.patientId", "metadata.driver_id"),
        *("header:x-litellm-end-user-id", "header:x-uid", "header:x-session-owner"),
    ],
)
def test_a_name_that_may_identify_an_end_user_is_recognized(name):
    assert may_identify_user(name)


@pytest.mark.parametrize("user_count", [2, 21])
@pytest.mark.parametrize(
    ("path", "build_fields"),
    [
        ("/v1/chat/completions", lambda name: {"user": name}),
        ("/v1/messages", lambda name: {"max_tokens": 9, "metadata": {"user_id": name}}),
    ],
)
async def test_an_end_user_id_is_never_ignored(record_traffic, user_count, path, build_fields):
    bodies = [build_chat_body(**build_fields(f"person-{n}")) for n in range(user_count)]
    harness = await record_traffic(build_steps(*bodies, path=path))
    assert parse_suggested_config(run_advise(harness)) == ({}, {})


@pytest.mark.parametrize(
    ("rule", "temperature", "is_merged"),
    [
        ({}, 1, True),
        ({"any_temperature": True}, 1, True),
        ({"any_temperature": True}, 0, False),
        ({"samples": 2}, 1, False),
    ],
)
async def test_a_change_that_merges_samples_offers_the_samples_rule(
    record_traffic, rule, temperature, is_merged
):
    bodies = [build_chat_body(temperature=temperature, metadata={"run": n}) for n in range(5)]
    harness = await record_traffic(build_steps(*bodies), {"cache": [rule]}, cache_enabled=True)
    total, *changes = compute_advice(harness.settings).items
    assert any(item.change.startswith("Ignore metadata.run") for item in changes)
    assert {"`samples: N`" in item.risk for item in changes} == {is_merged}
    assert total.hits == 5 - rule.get("samples", 1)
    assert ("# This merges samples" in run_advise(harness)) == is_merged


async def test_the_replay_of_a_cyclic_workload_matches_the_real_cache(record_traffic):
    steps = build_steps(*[build_chat_body(str(number)) for number in range(110)]) * 5
    harness = await record_traffic(steps, cache_enabled=True, cache_max_size=100)
    requests = collect_traffic(LedgerReader([harness.directory]).iter_records()).requests
    config = ReplayConfig(frozenset(), HOUR, frozenset())
    score = CacheSimulator(lambda source: config, CacheCapacity(100)).replay_requests(requests)
    assert score.hits == pytest.approx(count_hits(harness), rel=0.03)
    assert score.hits > 300


async def test_the_ledger_has_neither_the_names_nor_the_values_of_labels(record_traffic):
    bodies = [build_chat_body(metadata={"ann@example.run": f"secret-{n}"}) for n in range(2)]
    harness = await record_traffic(build_steps(*bodies, headers={"x-private-run": "secret"}))
    written = json.dumps(harness.read_records())
    assert not any(word in written for word in ("ann@", "secret", "private", "acme"))
    assert parse_suggested_config(run_advise(harness))[0]["cache"][0]["ignore"] == [
        "metadata.ann@example.run"
    ]


async def test_the_reuse_field_has_a_bounded_size(record_traffic):
    many = build_chat_body(**{f"f{n}": n for n in range(50)})
    batch = {"model": "text-embedding-3-small", "input": [*map(str, range(999))], "dimensions": 2}
    steps = build_steps(many, many) + build_steps(batch, path="/v1/embeddings")
    miss, hit, embedded = (await record_traffic(steps, cache_enabled=True)).read_column(
        "delivery", "reuse"
    )
    assert hit is None
    assert max(len(json.dumps(miss)), len(json.dumps(embedded))) < 1200


async def test_a_rule_for_an_api_key_tenant_matches_without_printing_the_key(record_traffic):
    by_key = {"authorize": None, "auth": "trusted"}
    steps = build_steps(build_chat_body(stream=True), build_chat_body(stream=True), tenant=KEY)
    steps += build_steps(
        build_chat_body(temperature=1), build_chat_body(temperature=1), tenant=KEY[:-1]
    )
    harness = await record_traffic(steps, {"cache": [{"tenant": KEY, "ttl": "2h"}]}, **by_key)
    printed = run_advise(harness)
    assert KEY[:-4] not in printed
    policy, settings = parse_suggested_config(printed)
    assert [rule.get("ttl") for rule in policy["cache"]] == ["2h", None]
    assert count_hits(await record_traffic(steps, policy, name="after", **by_key | settings)) == 2


@pytest.mark.parametrize("tenant", ["007", "null", "a: b # c", "'", "x" * 300])
async def test_an_advised_rule_matches_only_its_tenant(record_traffic, tenant):
    steps = build_steps(build_chat_body(stream=True), build_chat_body(stream=True), tenant=tenant)
    # A name that cannot be used is replaced by its digest, which depends on the secret.
    policy, settings = parse_suggested_config(
        run_advise(await record_traffic(steps, secret=KEY * 2))
    )
    settings["secret"] = KEY * 2
    steps += build_steps(
        build_chat_body(stream=True), build_chat_body(stream=True), tenant="x" * 200
    )
    assert count_hits(await record_traffic(steps, policy, name="after", **settings)) == 1


async def test_existing_rules_are_preserved(record_traffic):
    strict = {"model": "gpt-4o", "streams": False}
    general = {"tool_calls": True, "ignore": ["user"]}
    steps = build_steps(
        *[build_chat_body(stream=True, model="gpt-4o"), build_chat_body(stream=True)] * 2
    )
    harness = await record_traffic(steps, {"cache": [strict, general]}, cache_enabled=True)
    narrower = {"tenant": "acme", "streams": True, **general}
    assert "# Replace your `cache:` section" in compute_advice(harness.settings).policy
    assert parse_suggested_config(run_advise(harness)) == (
        {"cache": [strict, narrower, general]},
        {},
    )


async def test_many_tenants_are_grouped_by_team(record_traffic):
    steps = []
    for number in range(22):
        steps += build_steps(
            build_chat_body(stream=True), build_chat_body(stream=True), tenant=f"t{number}/search"
        )
    policy, _ = parse_suggested_config(run_advise(await record_traffic(steps)))
    assert policy == {"cache": [{"team": "search", "streams": True}]}


async def test_recorded_hits_are_excluded_from_the_gain(record_traffic):
    steps = build_steps(*[build_chat_body()] * 6, pause=0.6 * HOUR)
    harness = await record_traffic(steps, cache_enabled=True)
    assert count_hits(harness) == 3
    assert get_advice_items(harness)[0]["hits"] == 2
    assert parse_suggested_config(run_advise(harness))[0] == {
        "cache": [{"tenant": "acme", "ttl": "6h"}]
    }


async def test_an_undersized_cache_gets_a_sufficient_max_size(record_traffic):
    steps = build_steps(*[build_chat_body(str(number)) for number in range(12)]) * 2
    harness = await record_traffic(steps, cache_enabled=True, cache_max_size=3)
    estimate = get_advice_items(harness, PAYONCE_CACHE_MAX_SIZE=3)[0]["hits"]
    _, settings = parse_suggested_config(run_advise(harness, PAYONCE_CACHE_MAX_SIZE=3))
    assert settings == {"cache_max_size": "15"}
    after = await record_traffic(steps, name="after", cache_enabled=True, **settings)
    assert count_hits(after) == 12 == count_hits(harness) + estimate


async def test_the_prompt_cache_saving_matches_its_estimate(record_traffic):
    system = "Follow the house style. " * 400
    fields = {"model": "claude-sonnet-4-5", "max_tokens": 50, "system": system}
    bodies = [build_chat_body(f"Question {number}. " * 200, **fields) for number in range(10)]
    steps = build_steps(*bodies, path="/v1/messages", behaviour={"prompt_cache": 1024})
    harness = await record_traffic(steps)
    policy, settings = parse_suggested_config(run_advise(harness))
    assert policy == {"prompt_cache": [{"model": fields["model"], "mode": "explicit", "ttl": "5m"}]}
    assert settings == {}
    saving = get_total_cost(harness) - get_total_cost(
        await record_traffic(steps, policy, name="after")
    )
    assert saving == pytest.approx(
        Decimal(get_advice_items(harness)[0]["saving_usd"]), rel=Decimal("0.1")
    )
    rare = await record_traffic([replace(step, delay=2 * HOUR) for step in steps], name="rare")
    assert len(get_advice_items(rare)) == 1


async def test_a_scheduled_price_increase_does_not_change_the_saving(record_traffic, tmp_path):
    fields = {"model": "claude-sonnet-4-5", "max_tokens": 50, "system": "House style. " * 900}
    bodies = [build_chat_body(f"Question {number}.", **fields) for number in range(10)]
    harness = await record_traffic(
        build_steps(*bodies, path="/v1/messages", behaviour={"prompt_cache": 1024})
    )
    listed = dict(load_litellm_table()[fields["model"]])
    rise = {"effective_at": "2999-01-01T00:00:00Z", "input_cost_per_token": 1}
    savings = []
    for entry in (listed, listed | {"scheduled_pricing": [rise]}):
        (tmp_path / "table.json").write_text(json.dumps({fields["model"]: entry}))
        settings = Settings(dir=harness.directory, price_table=tmp_path / "table.json")
        savings.append(compute_advice(settings).items[0].saving_usd)
    assert 0 < Decimal(savings[0]) == Decimal(savings[1])


async def test_a_saving_with_no_price_is_null(record_traffic):
    harness = await record_traffic(
        build_steps(build_chat_body(model="homemade"), build_chat_body(model="homemade"))
    )
    assert get_advice_items(harness)[0] == {
        "change": "All the advice together",
        "hits": 1,
        "saving_usd": None,
    }


async def test_records_without_a_reuse_field_are_not_replayed(record_traffic):
    steps = build_steps(
        *[build_chat_body(stream=True, temperature=1)] * 3, behaviour={"finish": "tool_call"}
    )
    harness = await record_traffic(steps, cache_enabled=True)
    old = [
        {name: item[name] for name in item.keys() - {"reuse"}} for item in harness.read_records()
    ]
    shutil.rmtree(harness.directory / "ledger")
    (harness.directory / "old.jsonl").write_text("".join(json.dumps(item) + "\n" for item in old))
    assert "no_reuse_field 3" in " ".join(run_advise(harness).split())
    advice = compute_advice(harness.settings)
    assert (advice.requests, advice.items[0].hits) == (3, 0)
    assert Decimal(advice.spent_usd) > 0


async def test_duplicate_records_count_once_in_any_time_range(record_traffic):
    harness = await record_traffic(
        build_steps(build_chat_body(), build_chat_body(), build_chat_body(), pause=60)
    )
    for path in list(harness.directory.glob("ledger/*")):
        shutil.copy(path, path.with_name(f"copy-{path.name}"))
    assert get_advice_items(harness)[0]["hits"] == 2
    assert "with 1 more hit." in run_advise(harness, "--since", "2031-03-14T12:01:30")


def test_a_directory_without_a_ledger_gives_no_advice(tmp_path):
    advice = compute_advice(Settings(dir=tmp_path / "none"))
    assert (len(advice.items), advice.requests, advice.spent_usd) == (1, 0, None)
    result = CliRunner().invoke(main, ["advise", str(tmp_path)])
    assert result.exit_code == 1
    assert "no ledger files" in result.output


async def test_advice_is_independent_of_record_order(record_traffic):
    steps = [
        WorkloadStep(0, "acme", None, build_chat_body(), behaviour={"output_tokens": tokens})
        for tokens in (5, 500)
    ]
    harness = await record_traffic(steps)
    records = list(LedgerReader([harness.directory]).scan())
    forwards = compute_advice(harness.settings, sources=[records])
    assert forwards.items[0].hits == 1
    assert compute_advice(harness.settings, sources=[records[::-1]]) == forwards
