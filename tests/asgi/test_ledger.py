import json
from hashlib import sha256

from payonce.runtime.provider import close_all
from tests.asgi.harness import CHAT, AppHarness, get_fields
from tests.support import build_chat_body

DOCUMENTED_FIELDS = {
    "delivery": "request_id request_fingerprint tenant outcome reason accepted entry_id entry_age "
    "cohort status latency_ms",
    "entry": "entry_id attempt_id bytes deadline revision",
    "attempt": "attempt_id request_id request_fingerprint tenant route_attempt fallback_reason "
    "provider provider_family endpoint_family model_alias model_id prompt_version "
    "prompt_builder_revision stable_prefix_revision status error_class latency_ms cache_requested "
    "cache_hint_sent cache_state cache_outcome previous_state_present state_pointer_forwarded "
    "usage_state usage_source input_tokens output_tokens cache_read_tokens cache_write_tokens "
    "total_tokens raw_usage input_budget output_budget estimated_cost_usd cost_usd "
    "pricing_revision settlement_state",
}


async def test_each_record_has_its_documented_fields_and_a_request_record_has_no_cost(harness):
    await harness.post()
    for kind, names in DOCUMENTED_FIELDS.items():
        (record,) = harness.read_records(kind)
        assert {"schema", "time", "record", *names.split()} <= record.keys()
    assert not [
        name for name in harness.read_records("delivery")[0] if "token" in name or "cost" in name
    ]


async def test_the_ledger_contains_no_prompt_response_credential_name_or_cache_key(create_harness):
    harness = create_harness(auth_header="x-tenant", budget_total=1)
    harness.provider.script(text="secret response")
    body = build_chat_body("secret prompt", user="secret-user", prompt_cache_key="secret-hint")
    body["messages"].insert(0, {"role": "system", "content": "secret rules"})
    for headers in ({"x-tenant": "secret-customer"}, {}):
        for sent in (body, body, body | {"model": "metered"}, b'{"secret prompt'):
            await harness.post(sent, f"{CHAT}?key=secret-key", key="secret-token", headers=headers)

    assert set(harness.read_column("delivery", "outcome")) == {"miss", "hit", "refused"}
    written = json.dumps(harness.read_records())
    unkeyed = [sha256(b"secret-" + name).hexdigest()[:32] for name in (b"token", b"customer")]
    assert not [word for word in ("secret", "rc:", *unkeyed) if word in written]


async def test_digests_are_keyed_by_a_secret_in_a_private_directory(harness, tmp_path_factory):
    other = AppHarness(tmp_path_factory.mktemp("other"))
    await harness.post()
    await other.post()
    first_digests, second_digests = (
        get_fields(s.attempt, "tenant", "request_fingerprint") for s in (harness, other)
    )
    assert set(first_digests).isdisjoint(second_digests)
    assert harness.directory.stat().st_mode & 0o777 == 0o700


async def test_the_ledger_can_go_to_standard_output(create_harness, capfd):
    harness = create_harness(ledger="stdout")
    await harness.post_twice()
    close_all()
    kinds = [json.loads(line)["record"] for line in capfd.readouterr().out.splitlines()]
    assert (kinds, harness.read_records()) == (["attempt", "entry", "delivery", "delivery"], [])
