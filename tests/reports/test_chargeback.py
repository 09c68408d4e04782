from hashlib import sha256

import pytest

from payonce.config.settings import Settings
from payonce.reports.ledger import open_ledger
from payonce.reports.names import read_name_directory
from payonce.reports.overview import build_overview
from payonce.reports.selection import RecordFilter
from tests.reports.support import (
    DataDirectoryBuilder,
    run_csv_report,
    run_json_report,
    run_report,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def builder(tmp_path):
    return DataDirectoryBuilder(tmp_path / "one")


@pytest.fixture
def teams(builder):
    search, legal = builder.add_name("team", "t1", "search"), builder.add_name("team", "legal")
    builder.add_request("miss", "2", team=search, store="e", time="2026-12-31T23:59:59.999Z")
    builder.add_request(
        "hit", team=search, request_fields={"entry_id": "e"}, time="2027-01-01T00:00:00.000Z"
    )
    pending = {"settlement_state": "pending", "estimated_cost_usd": "9", "exposure_usd": "0.5"}
    builder.add_request("miss", pending, "0.000000001", team=search)
    builder.add_request("miss", "3", team=legal, model_alias="big")
    builder.add_request("miss", "1")
    builder.add_request("miss", "7", team=legal, time="2027-02-01T00:00:00.000Z")
    return builder


def test_csv_groups_a_month_by_team_and_model(teams):
    result = run_report(teams.directory, "--by", "team,model", "--month", "2027-01", "--csv")
    assert result.stdout.splitlines() == [
        "team,model,requests,hits,input_tokens,output_tokens,cost_usd,pending_usd,saved_usd,"
        "team_id",
        "legal,big,1,0,100,10,3,0,0,legal",
        ",chat,1,0,100,10,1,0,0,",
        "search,chat,2,1,100,10,0.000000001,0.5,2,t1",
    ]
    assert "leave out 1 attempt with no reported usage" in result.stderr


@pytest.mark.parametrize("format_options", [(), ("--by", "team")])
@pytest.mark.parametrize("page", [(), ("--html",)])
def test_amounts_precede_steps_and_tables(teams, format_options, page):
    text = teams.render_text(*format_options, *page)
    parts = "$13.00", "$0.50 is pending, and at worst $9.00", "$2.00", "payonce reconcile", "legal"
    indexes = [text.index(part) for part in parts]
    assert indexes == sorted(indexes)


def test_json_output_includes_a_total(teams):
    report = run_json_report(teams.directory, "--by", " Team, DAY ", "--team", "legal")
    assert [(row["team"], row["day"], row["cost_usd"]) for row in report["rows"]] == [
        ("legal", "2027-01-15", "3"),
        ("legal", "2027-02-01", "7"),
    ]
    assert report["total"]["cost_usd"] == "10"


def test_unknown_values_are_empty_csv_cells(builder):
    builder.add_request("miss", {}, model_alias="unpriced")
    builder.add_request("miss", {"settlement_state": "pending"}, model_alias="open")
    builder.add_request("hit", model_alias="reused", request_fields={"entry_id": "gone"})
    builder.add_request("refused", {"settlement_state": "refused"}, model_alias="refused")
    assert sorted(builder.render_csv("model")) == [
        "open,1,0,,,,,0",
        "refused,1,0,0,0,0,0,0",
        "reused,1,1,0,0,0,0,",
        "unpriced,1,0,,,,0,0",
    ]
    assert "Spent: unknown" in builder.render_text()
    builder.add_request("miss", "1", model_alias="unpriced")
    assert "≥ $1.00" in builder.render_text("--by", "model")


def test_multi_tag_requests_produce_a_warning(builder):
    a, b = builder.add_name("tag", "a"), builder.add_name("tag", "b")
    builder.add_request("miss", "1", tags=(a, b, a))
    builder.add_request("miss", "2", tags=(a,))
    builder.add_request("miss", "4", tags=())
    builder.add_request("miss", "8")
    rows = run_csv_report(builder.directory, "--by", "tag")
    assert [(row["tag"], row["cost_usd"]) for row in rows] == [("", "12"), ("a", "3"), ("b", "1")]
    for format_options in ((), ("--csv",), ("--json",), ("--html",)):
        assert "more than the total of $15.00" in builder.render_text(
            "--by", "tag", *format_options
        )
    assert builder.render_csv("day", "--tag", "a") == ["2027-01-15,2,0,200,20,3,0,0"]


def test_a_request_is_grouped_under_its_last_provider(builder):
    builder.add_request("miss", "1", {"provider": "azure", "cost_usd": "2"}, store="e")
    builder.add_request("hit", request_fields={"entry_id": "e"})
    assert builder.render_csv("provider") == ["azure,2,1,,,2,0,2", "openai,0,0,100,10,1,0,0"]


@pytest.mark.parametrize("user_input", ["search", "t1", " SEARCH "])
def test_a_filter_takes_an_id_or_an_alias(teams, user_input):
    report = run_json_report(teams.directory, "--team", user_input)
    assert (report["total"]["requests"], report["entries"][0]["stored"]) == (3, 1)


@pytest.mark.parametrize(
    ("option", "user_input", "nearest"),
    [("--team", "serach", "search"), ("--model", "chta", "chat"), ("--provider", "open", "openai")],
)
def test_an_unknown_name_error_suggests_the_nearest_name(teams, option, user_input, nearest):
    assert f'did you mean "{nearest}"?' in teams.render_text(option, user_input, status=1)


def test_a_copied_ledger_finds_its_names_by_a_relative_path(teams, tmp_path):
    (teams.directory / "ledger").rename(tmp_path / "copied")
    assert "search" not in run_report("copied", "--by", "team").stdout
    assert "search" in run_report("copied", "--by", "team", "--secret-dir", "one").stdout


def test_digests_replace_names_if_the_store_is_unreachable(teams, tmp_path):
    environment = {"PAYONCE_REDIS_URL": f"unix://{tmp_path}/stopped.sock"}
    pytest.importorskip("redis")
    (teams.directory / "names.db").unlink()
    result = run_report(teams.directory, "--by", "team", "--csv", env=environment)
    assert teams.digests.hash_name("team", "legal")[:12] + "...,2," in result.stdout
    assert "the names cannot be read" in result.stderr


def test_a_known_name_with_no_records_gives_an_empty_report(teams):
    assert teams.render_csv("team", "--team", "search", "--month", "2026-01") == []


def test_a_key_filter_never_prints_the_key(builder):
    hashed = sha256(b"sk-secret").hexdigest()
    builder.add_request(
        "miss", "1", key=builder.add_name("key", "..." + hashed[-8:], hashed_id=hashed)
    )
    for format_options in ((), ("--json",), ("--html",), ("--by", "key")):
        assert "sk-secret" not in builder.render_text("--key", "sk-secret", *format_options)
    assert builder.render_csv("key", "--key", "sk-secret")[0].startswith(f"...{hashed[-8:]},1,")
    assert "sk-secre" not in builder.render_text("--key", "sk-secreT", status=1)


def test_a_shortened_digest_works_as_a_filter(builder):
    digest = builder.digests.hash_name("user", "forgotten")
    builder.add_request("miss", "1", user=digest)
    builder.add_request("miss", "2")
    displayed = digest[:12] + "..."
    for user_input in (displayed, "forgotten"):
        assert builder.render_csv("user", "--user", user_input) == [
            f"{displayed},1,0,100,10,1,0,0,"
        ]


def test_rows_from_two_machines_merge_by_team_id(builder, tmp_path):
    other = DataDirectoryBuilder(tmp_path / "two")
    builder.add_request("miss", "1", team=builder.add_name("team", "t1", "ops"))
    other.add_request("miss", "2", team=other.add_name("team", "t1", "ops"))
    other.add_request("miss", "4", team=other.add_name("team", "t2", "ops"))
    rows = run_csv_report(builder.directory, other.directory, "--by", "team")
    assert [(row["team"], row["cost_usd"]) for row in rows] == [
        ("ops (t2)", "4"),
        ("ops (t1)", "3"),
    ]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ('Q&A, "Zürich"\n2', 'Q&A, "Zürich"\n2'),
        ("<b>[red]{{ 7 * 7 }}\x1b[2J", "<b>[red]{{ 7 * 7 }}\\x1b[2J"),
        ("O'Brien'); --", "O'Brien'); --"),
    ],
)
def test_names_are_escaped_in_every_format(builder, name, cell):
    builder.add_request("miss", "1", team=builder.add_name("team", name), model_alias=name.strip())
    options = "--by", "team", "--model", name
    assert run_csv_report(builder.directory, *options)[0]["team"] == cell
    assert run_json_report(builder.directory, *options)["rows"][0]["team"] == name
    assert "<b>" not in builder.render_text(*options, "--html")
    assert "\x1b" not in builder.render_text(*options)


def test_embeddings_save_what_their_reused_inputs_cost(builder):
    builder.add_request(
        "miss", "10", store="batch", request_fields={"inputs": 10, "inputs_reused": 0}
    )
    hit = {"entry_id": "batch", "inputs": 2, "inputs_reused": 2}
    builder.add_request("hit", request_fields=hit | {"reused_usd": "2"})
    builder.add_request("hit", request_fields=hit)
    builder.add_request(
        "partial", "1", request_fields={"inputs": 4, "inputs_reused": 3, "reused_usd": "3"}
    )
    assert builder.render_csv("model") == ["chat,4,2,200,20,11,0,5"]
    report = run_json_report(builder.directory)
    saving, total = report["saving"], report["total"]
    assert (saving["net_usd"], saving["avoided_by_partial_hits_usd"]) == ("5", "3")
    assert (saving["uncounted_reuses"], total["inputs_reused"], total["hit_rate"]) == (1, 7, 0.5)


def test_the_report_includes_observe_mode_predictions(builder):
    builder.add_request("miss", "1", request_fields={"would_hit": False})
    builder.add_request("miss", "2", "4", request_fields={"would_hit": True})
    builder.add_request("miss", {"settlement_state": "pending"}, request_fields={"would_hit": True})
    in_part = {"would_hit": False, "inputs_reused": 1, "reused_usd": "0.5"}
    refusal = {"cost_usd": "8", "would_refuse": "budget_exceeded"}
    builder.add_request("miss", refusal, refusal, request_fields=in_part)
    report = run_json_report(builder.directory)
    assert report["observed"] == {
        "would_hit": 2,
        "would_hit_in_part": 1,
        "would_save_usd": "6.5",
        "uncounted_attempts": 1,
        "would_refuse_requests": 1,
        "would_refuse": [
            {"reason": "budget_exceeded", "requests": 1, "attempts": 2, "cost_usd": "16"}
        ],
    }
    assert report["saving"]["net_usd"] == "0"
    text = builder.render_text()
    assert "Would have saved: $6.50" in text
    assert "Would have refused: 1 request" in text


def test_build_overview_returns_each_grouping(teams, tmp_path):
    def read_overview(directory, until):
        settings = Settings(dir=directory)
        with open_ledger(settings) as ledger:
            selection = RecordFilter("2027-01-01", until)
            return build_overview(ledger, selection, ["team"], read_name_directory(settings))

    found = read_overview(teams.directory, "2027-03-01")
    assert found.total.cost_usd == "11.000000001"
    days = [row.group[0] for row in found.timeline]
    assert days == ["2027-01-01", "2027-01-15", "2027-02-01"] and len(found.periods) == 59
    assert read_overview(teams.directory, "9999-01-01").periods == days
    assert read_overview(teams.directory, "2027-01-02").timeline[0].group == ("2027-01-01T00",)
    assert [row.group[0] for row in found.by["team"]] == ["legal", None, "search"]
    assert [row.requests for row in found.misses if row.outcome == "miss" and not row.reason] == [4]
    assert read_overview(tmp_path / "new", "2027-03-01").timeline == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--by", "teams"), "did you mean team?"),
        (("--by", ","), "cannot group by"),
        (("--month", "2027-13"), "is not a month"),
        (("--month", "2027-01", "--since", "1d"), "either --month"),
        (("--csv", "--json"), "either --csv"),
        (("--team", "a", "--team", "b"), "give it once"),
        (("--by", "team", "--operating-cost", "1"), "cannot be grouped"),
    ],
)
def test_bad_options_are_explained(teams, options, message):
    assert message in teams.render_text(*options, status=2)
