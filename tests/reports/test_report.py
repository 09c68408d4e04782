import gzip
import io
import json
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from html.parser import HTMLParser

import msgspec
import pytest
from rich.console import Console

from payonce.ledger.digests import KeyedDigests, load_secret, replace_secret
from payonce.ledger.records import AttemptRecord, ReconciliationRecord, RequestRecord, StoredEntry
from payonce.reports import OperatingCosts, print_report
from payonce.utils.formatting import format_dollars
from tests.reports.support import encode_lines, run_json_report, run_report

pytestmark = pytest.mark.slow

ARTICLE_COSTS = "--operating-cost", "8", "--baseline-operating-cost", "5"


class LedgerBuilder:
    def __init__(self, directory):
        self.directory = directory
        self.file = directory / "ledger" / "2026-03-01-w1-0.jsonl"
        self.file.parent.mkdir(parents=True)
        self.records = []

    def add_request(self, outcome, *attempts, store=None, **fields):
        """Each attempt is a settled cost or a dict of fields. `store` is the entry ID."""
        name = f"{self.directory.name}-{len(self.records)}"
        fields = {"time": "2026-03-01T12:00:00.000Z", "model_alias": "chat"} | fields
        shared = {key: fields.get(key) for key in ("time", "tenant", "model_alias")}
        fields = {"accepted": True, "entry_id": store} | fields
        self.records.append(RequestRecord(request_id=name, outcome=outcome, **fields))
        for number, attempt in enumerate(attempts, 1):
            own = {"cost_usd": attempt} if isinstance(attempt, str) else attempt
            self.records.append(
                AttemptRecord(
                    attempt_id=f"{name}-{number}",
                    request_id=name,
                    route_attempt=number,
                    cohort=fields.get("cohort"),
                    **{"settlement_state": "settled"} | shared | own,
                )
            )
        if store:
            attempt_id = f"{name}-{len(attempts)}"
            self.records.append(
                StoredEntry(entry_id=store, attempt_id=attempt_id, bytes=100, **shared)
            )

    def add_baseline(self, *attempts, **fields):
        self.add_request("bypass", *attempts, reason="baseline", cohort="baseline", **fields)

    def write_file(self):
        self.file.write_bytes(msgspec.json.Encoder().encode_lines(self.records))
        return self.directory

    def render_text(self, *options):
        return " ".join(run_report(self.write_file(), *options).stdout.split())

    def render_json(self, *options):
        return json.loads(run_report(self.write_file(), "--json", *options).stdout)


@pytest.fixture
def ledger(tmp_path):
    return LedgerBuilder(tmp_path / "one")


def build_pending_fields(estimate):
    return {"settlement_state": "pending", "estimated_cost_usd": estimate}


def test_the_articles_example_saves_25_dollars_not_30(ledger):
    for _ in range(10_000):
        ledger.add_baseline("0.005")
    for n in range(4000):
        ledger.add_request("miss", "0.0055", store=f"e{n}", cohort="cache")
    for n in range(6000):
        ledger.add_request("hit", entry_id=f"e{n % 4000}", cohort="cache")

    report = ledger.render_json(*ARTICLE_COSTS)
    saving, cache, baseline = report["saving"], *report["cohorts"].values()
    assert (saving["method"], saving["net_usd"]) == ("cohort", "25")
    assert saving["share_of_baseline"] == pytest.approx(25 / 55)
    assert 24.8 < float(saving["interval_95_usd"][0]) < 25 < float(saving["interval_95_usd"][1])
    assert report["total"]["hit_rate"] == cache["hit_rate"] == 0.6
    assert (cache["attempt_rate"], baseline["attempt_rate"]) == (0.4, 1)
    assert cache["cost_per_accepted_delivery_usd"] == "0.003"
    assert baseline["cost_per_accepted_delivery_usd"] == "0.0055"
    assert "Estimated net saving: $25.00" in ledger.render_text(*ARTICLE_COSTS)
    assert ">$25.00<" in ledger.render_text("--html", *ARTICLE_COSTS)


def test_a_small_baseline_is_scaled_with_its_operating_cost_and_exposure(ledger):
    ledger.add_baseline("1", build_pending_fields("0.5"))
    ledger.add_request("miss", build_pending_fields("2"), "1", store="e", cohort="cache")
    for _ in range(3):
        ledger.add_request("hit", entry_id="e", cohort="cache")
    ledger.add_request("bypass", "100", reason="sampling")
    ledger.add_request("hit", entry_id="e")

    options = "--operating-cost", "1", "--baseline-operating-cost", "0.1"
    saving = ledger.render_json(*options)["saving"]
    assert (saving["net_usd"], saving["pending_range_usd"]) == ("2.4", ["0.4", "4.4"])
    assert (saving["interval_95_usd"], saving["uncounted_reuses"]) == (None, 1)
    text = ledger.render_text(*options)
    assert "from $0.40 to $4.40" in text
    assert "No interval" in text


def test_the_saving_is_modelled_without_a_baseline_cohort(ledger):
    ledger.add_request("miss", "0.25", store="e")
    ledger.add_request("miss", build_pending_fields("3"), store="open")
    for entry in ("e", "e", "open", "gone"):
        ledger.add_request("hit", entry_id=entry)
    ledger.add_request("joined", entry_id="e")

    report = ledger.render_json("--operating-cost", "1")
    saving, total = report["saving"], report["total"]
    assert (saving["method"], saving["net_usd"]) == ("modelled", "-0.25")
    assert (saving["avoided_by_hits_usd"], saving["avoided_by_joins_usd"]) == ("0.5", "0.25")
    assert (saving["uncounted_reuses"], saving["pending_range_usd"]) == (2, ["-0.25", "2.75"])
    assert (total["hit_rate"], total["join_rate"]) == (4 / 7, 1 / 7)
    assert (total["settled_cost_usd"], total["pending_exposure_usd"]) == ("0.25", "3")
    assert "Weaker evidence" in ledger.render_text()


def test_an_omitted_operating_cost_is_not_reported_as_zero(ledger):
    ledger.add_request("miss", "1")
    assert ledger.render_json()["saving"]["operating_cost_with_cache_usd"] is None
    assert "net saving" not in ledger.render_text()
    assert "cache's operating cost is not stated" in ledger.render_text()
    assert "baseline's operating cost is not stated" in ledger.render_text("--operating-cost", "0")
    assert "not stated" not in ledger.render_text(*ARTICLE_COSTS)


def test_an_interval_that_includes_zero_produces_a_caveat(ledger):
    for n in range(20):
        ledger.add_baseline(str(n + 1))
        ledger.add_request("miss", str(n), cohort="cache")
    assert ledger.render_json()["saving"]["net_usd"] == "20"
    assert "interval includes zero" in ledger.render_text()


def test_different_acceptance_rates_produce_a_caveat(ledger):
    for n in range(100):
        ledger.add_baseline("1", accepted=n % 2 == 0)
        ledger.add_request("miss", "1", cohort="cache")
    assert "differ in their share of accepted responses" in ledger.render_text()


def test_a_refused_request_has_no_unit_cost(ledger):
    refused = {"settlement_state": "refused", "estimated_cost_usd": "9"}
    released = {"settlement_state": "released", "estimated_cost_usd": "9"}
    ledger.add_request("refused", released, refused, accepted=False, reason="budget_exceeded")
    total = ledger.render_json()["total"]
    assert (total["dispatched_attempts"], total["refused_attempts"]) == (1, 1)
    assert (total["settled_cost_usd"], total["pending_exposure_usd"]) == ("0", "0")
    assert total["cost_per_accepted_delivery_usd"] is total["hit_rate"] is None
    assert "Cost per accepted delivery undefined" in ledger.render_text()


def test_unpriced_models_are_listed_in_a_caveat(ledger):
    ledger.add_request(
        "miss", build_pending_fields(None), {"model_id": "llama3"}, model_alias="local"
    )
    assert ledger.render_json()["total"]["unpriced_attempts"] == 2
    assert "leaves out 2 attempts with no price: llama3, local" in ledger.render_text()


@pytest.mark.parametrize("arguments", [(), ("--by", "model")])
def test_reprice_is_suggested_only_for_settled_attempts(ledger, arguments):
    ledger.add_request("bypass", build_pending_fields(None))
    assert "--reprice" not in ledger.render_text(*arguments)
    ledger.add_request("miss", {"model_id": "llama3"})
    assert "then price 1 attempt" in ledger.render_text(*arguments)


def test_reconciliation_turns_exposure_into_cost_in_the_attempts_own_period(ledger):
    ledger.add_request("miss", build_pending_fields("3"))
    late = {"time": "2026-04-01T00:00:00.000Z", "source": "invoice", "cost_usd": "1.5"}
    ledger.records.append(
        ReconciliationRecord(attempt_id="one-0-1", settlement_state="settled", **late)
    )
    total = ledger.render_json("--until", "2026-03-01")["total"]
    assert (total["settled_cost_usd"], total["pending_exposure_usd"]) == ("1.5", "0")


def test_sums_are_exact(ledger):
    for cost in ("0.1", "0.2", "90000000.000000001"):
        ledger.add_request("miss", cost)
    assert ledger.render_json()["total"]["settled_cost_usd"] == "90000000.300000001"


def test_entries_of_a_model_with_reused_embeddings_are_not_listed_as_never_reused(tmp_path):
    partial_hit = RequestRecord(request_id="r", outcome="partial", model_alias="a", inputs_reused=1)
    entries = [StoredEntry(entry_id=model, model_alias=model) for model in "ab"]
    path = tmp_path / "embeddings.jsonl"
    path.write_bytes(encode_lines([partial_hit, *entries]))
    rows = run_json_report(path)["entries"]
    assert [(row["model"], row["never_reused"]) for row in rows] == [("b", 1)]


def test_the_report_lists_cache_inefficiencies(ledger):
    ledger.add_request("bypass", "1", reason="sampling")
    ledger.add_request("bypass", "1", reason="sampling")
    ledger.add_request("miss", "1", reason="truncated")
    for entry in ("used", "expired", "live"):
        ledger.add_request("miss", "1", store=entry)
    ledger.records[-1].deadline = "9999-01-01T00:00:00.000Z"
    ledger.add_request("hit", entry_id="used", time="2026-03-02T00:00:00.000Z")

    report = ledger.render_json("--until", "2026-03-01")
    assert report["not_cached"] == [
        {"outcome": "bypass", "reason": "sampling", "requests": 2},
        {"outcome": "miss", "reason": "truncated", "requests": 1},
    ]
    assert report["entries"] == [
        {
            "model": "chat",
            "stored": 3,
            "never_reused": 2,
            "never_reused_bytes": 200,
            "never_reused_still_live": 1,
        }
    ]
    assert ledger.render_json("--since", "2026-03-02")["saving"]["net_usd"] == "1"


def test_prompt_cache_counters_that_were_not_reported_stay_null(ledger):
    claude = {"model_id": "claude", "endpoint_family": "messages"}
    ledger.add_request("miss", claude | {"cache_read_tokens": 0, "cache_write_tokens": 1500})
    ledger.add_request("miss", claude | {"cache_read_tokens": 1400, "cache_write_tokens": 0})
    ledger.add_request("miss", claude | {"endpoint_family": "chat"})
    native, compatible = ledger.render_json()["prompt_cache"]
    assert (native["reads"], native["writes"], native["unknown"]) == (1, 1, 0)
    assert (native["cache_read_tokens"], native["cache_write_tokens"]) == (1400, 1500)
    assert (compatible["unknown"], compatible["cache_read_tokens"]) == (1, None)


def test_only_prefixes_that_keep_changing_are_listed(ledger):
    for n in range(20):
        for version, tenant, prefix in (
            ("timestamped", "t", n),
            ("released-once", "t", n // 10),
            ("one-a-tenant", str(n), n),
        ):
            attempt = {"prompt_version": version, "stable_prefix_digest": str(prefix)}
            ledger.add_request("bypass", attempt, tenant=tenant)
    [row] = ledger.render_json()["changing_prefixes"]
    assert (row["prompt_version"], row["calls"], row["prefixes"]) == ("timestamped", 20, 20)


@pytest.mark.parametrize(
    ("options", "cost"),
    [
        (("--since", "2026-01-02"), "14"),
        (("--until", "2026-01-02"), "7"),
        (("--until", "2026-01-02T00:00"), "1"),
        (("--since", "2026-01-02T01:00+01:00", "--until", "2026-01-02T00:00:00.001Z"), "2"),
        (("--since", "2h"), "8"),
        (("--since", "30m"), "0"),
    ],
)
def test_since_and_until_select_records(ledger, options, cost):
    recently = (datetime.now(UTC) - timedelta(hours=1)).isoformat(timespec="milliseconds")
    ledger.add_request("miss", "1", time="2026-01-01T23:59:59.999Z")
    ledger.add_request("miss", "2", time="2026-01-02T00:00:00.000Z")
    ledger.add_request("miss", "4", time="2026-01-02T23:59:59.999Z")
    ledger.add_request("miss", "8", time=recently)
    assert ledger.render_json(*options)["total"]["settled_cost_usd"] == cost


@pytest.mark.parametrize(
    ("model", "requests", "cost"), [("chat", 3, "7"), ("gpt", 3, "7"), ("claude", 1, "6")]
)
def test_a_model_filter_keeps_a_request_with_all_its_attempts(ledger, model, requests, cost):
    fallback = {"model_alias": "backup", "model_id": "claude", "cost_usd": "4"}
    ledger.add_request("miss", {"model_id": "gpt", "cost_usd": "1"}, store="e")
    ledger.add_request("hit", entry_id="e")
    ledger.add_request("miss", {"model_id": "gpt", "cost_usd": "2"}, fallback)
    ledger.add_request("miss", "8", model_alias="chat:8b")
    ledger.records.reverse()
    total = ledger.render_json("--model", model)["total"]
    assert (total["requests"], total["settled_cost_usd"]) == (requests, cost)


def test_a_tenant_filter_tries_every_known_secret(ledger, tmp_path):
    other = LedgerBuilder(tmp_path / "two")
    old, new = load_secret(ledger.directory), b"n" * 32
    replace_secret(ledger.directory, old, new)
    ledger.add_request("miss", "1", tenant=KeyedDigests(old).hash_tenant("acme"))
    ledger.add_request("miss", "2", tenant=KeyedDigests(new).hash_tenant("acme"))
    other.add_request(
        "miss", "4", tenant=KeyedDigests(load_secret(other.directory)).hash_tenant("acme")
    )
    ledger.add_request(
        "miss", "8", tenant=KeyedDigests(new).hash_tenant(sha256(b"sk-123").hexdigest())
    )
    other.write_file()

    assert ledger.render_json(other.file, "--tenant", "acme")["total"]["settled_cost_usd"] == "7"
    assert ledger.render_json("--tenant", "sk-123")["total"]["settled_cost_usd"] == "8"
    for format_options in ((), ("--json",), ("--html",)):
        assert "sk-123" not in ledger.render_text("--tenant", "sk-123", *format_options)


def test_a_tenant_filter_needs_the_secret(ledger, tmp_path):
    (keys := tmp_path / "keys").mkdir()
    ledger.add_request("miss", "1", tenant=KeyedDigests(load_secret(keys)).hash_tenant("acme"))
    assert "--secret-dir" in run_report(ledger.write_file(), "--tenant", "acme", status=1).output
    assert ledger.render_json("--tenant", "acme", "--secret-dir", keys)["total"]["requests"] == 1


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_stdin_may_contain_non_record_lines(ledger, encode):
    ledger.add_request("miss", {"model_id": "gpt", "cost_usd": "1.25"})
    ledger.write_file()
    captured = b"INFO: started\n" + ledger.file.read_bytes() * 2 + b'{"record":"deli'
    text = " ".join(run_report("-", "--model", "gpt", input=encode(captured)).stdout.split())
    assert "Settled cost $1.25" in text
    assert "Ignored 2 duplicates. Skipped 1 line of other output." in text
    assert "Skipped 1 truncated last line, at stdin:6" in text


def test_the_default_ledger_is_in_payonce_dir(ledger):
    ledger.add_request("miss", "1")
    assert "set PAYONCE_DIR" in run_report(status=1).output
    assert "Read 2 records" in run_report(env={"PAYONCE_DIR": str(ledger.write_file())}).stdout


def test_an_empty_ledger_reports_no_records(ledger):
    assert "No records" in ledger.render_text()
    assert "No records" in ledger.render_text("--html")
    assert ledger.render_json()["first_record"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--since", "yesterday"), "is not a date"),
        (("--since", "99999999999d"), "is not a date"),
        (("--since", "1d", "--until", "2d"), "earlier than"),
        (("--operating-cost", "-1"), "not an amount"),
        (("--baseline-operating-cost", "NaN"), "not an amount"),
        (("--model", ""), "must not be empty"),
        (("--json", "--html"), "needs a file"),
        (("--html", "one/ledger/2026-03-01-w1-0.jsonl"), "not overwriting"),
    ],
)
def test_bad_options_are_explained(ledger, options, message):
    assert message in run_report(ledger.write_file(), *options, status=2).output


def test_unusable_sources_and_destinations_are_explained(ledger, tmp_path):
    assert "no ledger files in" in run_report(ledger.write_file(), tmp_path, status=1).output
    assert (
        "No such file"
        in run_report(ledger.write_file(), "--html", "none/page.html", status=1).output
    )
    ledger.records.append(RequestRecord(schema=2, request_id="r", outcome="hit"))
    assert "upgrade payonce" in run_report(ledger.write_file(), status=1).output


HOSTILE = '<img src=//x>"[/red]:cat:\x1b[2J\x9b\u202e\n'


@pytest.fixture
def hostile(ledger):
    names = {"model_id": HOSTILE, "endpoint_family": HOSTILE, "prompt_version": HOSTILE}
    for n in range(30):
        time = f"2026-03-{n + 1:02}T12:00:00.000Z"
        attempt = names | {"stable_prefix_digest": str(n)}
        model = HOSTILE + "m" * n * 10
        ledger.add_request("bypass", attempt, reason=HOSTILE, model_alias=model, time=time)
        ledger.add_request("miss", "1", store=str(n), model_alias=model, time=time, cohort="cache")
        ledger.add_baseline("2", time=time)
    ledger.add_request("hit", time=HOSTILE)
    return ledger


def test_terminal_output_escapes_client_strings(hostile):
    output = run_report(hostile.write_file()).stdout
    assert r'<img src=//x>"[/red]:cat:\x1b[2J\x9b\u202e\n' in output
    assert all(line.isprintable() and len(line) <= 80 for line in output.split("\n"))
    assert "And 19 more" in output
    assert hostile.render_text("--json").isascii()
    assert hostile.render_json()["not_cached"][0]["reason"] == HOSTILE


def test_the_html_page_loads_no_external_resource(hostile, tmp_path):
    run_report(hostile.write_file(), "--html", "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    tags, attributes, texts = [], set(), []

    class TagCollector(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append(tag)
            attributes.update(dict(attrs))

        def handle_data(self, data):
            texts.append(data)

    TagCollector().feed(page)
    assert tags.count("svg") >= 4
    assert not {"img", "script", "link"} & set(tags)
    assert not {"src", "href"} & attributes
    assert "url(" not in page
    assert any(text.startswith('<img src=//x>"') for text in texts)
    assert page.replace("\n", "").isprintable()


def test_the_timeline_has_a_bounded_number_of_contiguous_periods(ledger):
    ledger.add_request("miss", "1", time="2026-03-01T01:00:00.000Z")
    ledger.add_request("miss", "2", time="2026-03-01T03:59:00.000Z")
    assert [period["settled_cost_usd"] for period in ledger.render_json()["timeline"]] == [
        "1",
        "0",
        "2",
    ]
    ledger.add_request("miss", "4", time="1970-01-01T00:00:00.000Z")
    timeline = ledger.render_json()["timeline"]
    assert len(timeline) < 80
    assert sum(period["outcomes"]["miss"] for period in timeline) == 3


def test_print_report_renders_a_directory(ledger):
    ledger.add_request("miss", "1", store="e")
    ledger.add_request("hit", entry_id="e")
    output = io.StringIO()
    print_report(ledger.write_file(), OperatingCosts(cache=250_000_000), Console(file=output))
    assert "Modelled net saving: $0.75" in output.getvalue()


@pytest.mark.parametrize(
    ("usd", "displayed"),
    [("0", "$0.00"), ("1234.5", "$1,234.50"), ("-0.0055", "-$0.0055"), ("1e-9", "$0.000000001")],
)
def test_small_amounts_are_not_shown_as_zero(usd, displayed):
    assert format_dollars(usd) == displayed
