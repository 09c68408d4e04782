"""Reports with PAYONCE_TIMEZONE."""

import pytest

from payonce.reports.selection import parse_bound, parse_month, parse_period
from tests.reports.support import DataDirectoryBuilder, run_csv_report, run_json_report, run_report

KOLKATA = {"PAYONCE_TIMEZONE": "Asia/Kolkata"}


@pytest.fixture
def builder(tmp_path):
    return DataDirectoryBuilder(tmp_path / "one")


def read_costs(builder, by, *options, env):
    rows = run_csv_report(builder.directory, "--by", by, *options, env=env)
    return [(row[by], row["cost_usd"]) for row in rows]


def test_month_and_days_follow_a_half_hour_offset(builder):
    times = "2026-12-31T18:29:59.999Z", "2026-12-31T18:30:00.000Z", "2027-01-31T18:29:59.999Z"
    for cost, time in zip("1248", [*times, "2027-01-31T18:30:00.000Z"], strict=True):
        builder.add_request("miss", cost, time=time)
    options = "--month", "2027-01"
    assert read_costs(builder, "day", *options, env=KOLKATA) == [
        ("2027-01-01", "2"),
        ("2027-01-31", "4"),
    ]
    # The cached sums of one time zone must not serve another.
    assert read_costs(builder, "day", *options, env={}) == [("2027-01-31", "12")]


def test_repeated_hour_is_two_rows_in_order(builder):
    builder.add_request("miss", "1", time="2026-10-25T00:10:00.000Z")
    builder.add_request("miss", "2", time="2026-10-25T01:10:00.000Z")
    assert read_costs(builder, "hour", env={"PAYONCE_TIMEZONE": "Europe/Paris"}) == [
        ("2026-10-25T02+02:00", "1"),
        ("2026-10-25T02+01:00", "2"),
    ]


def test_full_report_uses_local_hours(builder):
    builder.add_request("miss", "1", time="2027-01-15T03:29:00.000Z")
    builder.add_request("miss", "2", time="2027-01-15T03:31:00.000Z")
    timeline = run_json_report(builder.directory, env=KOLKATA)["timeline"]
    assert [(period["start"], period["settled_cost_usd"]) for period in timeline] == [
        ("2027-01-15T08:00:00+05:30", "1"),
        ("2027-01-15T09:00:00+05:30", "2"),
    ]
    text = run_report(builder.directory, env=KOLKATA).stdout
    assert "2027-01-15 08:59 to 2027-01-15 09:01 Asia/Kolkata" in text


@pytest.mark.parametrize(
    ("label", "timezone", "expected"),
    [
        ("2027-03-14", "America/New_York", ("2027-03-14T05:00", "2027-03-15T04:00")),
        ("2026-11-01", "America/New_York", ("2026-11-01T04:00", "2026-11-02T05:00")),
        # This day has no 00:00.
        ("2026-09-06", "America/Santiago", ("2026-09-06T04:00", "2026-09-07T03:00")),
        ("2026-10-25T02+01:00", "Europe/Paris", ("2026-10-25T01:00", "2026-10-25T02:00")),
        ("2027-01-04T09", "Asia/Kathmandu", ("2027-01-04T03:15", "2027-01-04T04:15")),
    ],
)
def test_period_bounds_follow_the_local_clock(label, timezone, expected):
    assert parse_period(label, timezone) == tuple(f"{time}:00.000" for time in expected)


def test_month_spans_a_daylight_saving_change():
    expected = "2027-02-28T23:00:00.000", "2027-03-31T22:00:00.000"
    assert parse_month("2027-03", "Europe/Paris") == expected


def test_explicit_offset_overrides_the_time_zone():
    assert parse_bound("2027-01-04T09:00Z", timezone="Asia/Kolkata") == "2027-01-04T09:00:00.000"
