"""Settled spend as a FinOps FOCUS 1.2 dataset, with a row for each day, model and caller."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from payonce.reports.ledger import LedgerView
from payonce.reports.local_time import join_local_period
from payonce.reports.names import NameDirectory
from payonce.reports.pages.csv_output import render_csv
from payonce.reports.pages.shared_text import describe_estimates, describe_skipped_lines
from payonce.reports.selection import RecordFilter
from payonce.utils.formatting import format_count
from payonce.utils.money import to_usd

_COLUMNS = (
    *("BillingPeriodStart", "BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd"),
    *("BilledCost", "EffectiveCost", "ContractedCost", "ListCost", "BillingCurrency"),
    *("ProviderName", "PublisherName", "InvoiceIssuerName", "InvoiceId"),
    *("BillingAccountId", "BillingAccountName", "SubAccountId", "SubAccountName"),
    *("ServiceName", "ServiceCategory", "ServiceSubcategory"),
    *("ChargeCategory", "ChargeClass", "ChargeFrequency", "ChargeDescription"),
    *("PricingQuantity", "PricingUnit", "Tags"),
    *("x_Model", "x_InputTokens", "x_OutputTokens", "x_CostWithMargin", "x_IsEstimate"),
)
_TAGGED_LEVELS = ("key", "user", "team", "org")


class FocusExport(NamedTuple):
    csv: str
    warnings: list[str]


def export_focus(ledger: LedgerView, selection: RecordFilter, names: NameDirectory) -> FocusExport:
    """FOCUS requires a cost in each row, so pending and unpriced attempts are only counted."""
    sql = ledger.sql
    selected = f"state IN ('settled', 'pending') AND {selection.build_condition(sql)}"
    day, join = join_local_period(sql, f"ledger WHERE {selected}", "day", selection.timezone)
    levels = ", ".join(f'"{level}"' for level in _TAGGED_LEVELS)
    tokens = ", ".join(
        f"CASE WHEN count({name}) = count(*) THEN sum({name}) END AS {name}"
        for name in ("input_tokens", "output_tokens")
    )
    groups = sql.fetch_rows(
        dict,
        f"""
        SELECT {day} AS "day", provider, coalesce(model_id, model_alias) AS model,
            estimated IS NOT NULL AS is_estimate, settled IS NOT NULL AS has_cost,
            state, tenant, tags, {levels}, {tokens},
            count(*) AS attempts, sum(provider_cost) AS provider_cost, sum(settled) AS cost
        FROM ledger {join} WHERE {selected}
        GROUP BY 1, 2, 3, 4, 5, state, tenant, tags, {levels}
        """,
    )
    zone = ZoneInfo(selection.timezone)
    rows = []
    excluded_counts: dict[str, int] = {}
    for group in groups:
        if group["has_cost"] and group["day"]:
            row = _build_row(group, zone, names)
            rows.append([row[column] for column in _COLUMNS])
            continue
        reason = "no valid time" if group["has_cost"] else "no price"
        if group["state"] == "pending":
            reason = "a pending cost"
        excluded_counts[reason] = excluded_counts.get(reason, 0) + group["attempts"]
    warnings = [
        f"The export leaves out {format_count(count, 'attempt')} with {reason}."
        for reason, count in sorted(excluded_counts.items())
    ]
    warnings += describe_estimates(to_usd(sum(g["cost"] for g in groups if g["is_estimate"])))
    warnings += describe_skipped_lines(ledger.stats)
    return FocusExport(render_csv(_COLUMNS, sorted(rows, key=repr)), warnings)


def _build_row(group: dict[str, Any], zone: ZoneInfo, names: NameDirectory) -> dict[str, object]:
    day = date.fromisoformat(group["day"])
    month = day.replace(day=1)
    provider, model = group["provider"] or "unknown", group["model"] or "unknown"
    cost = _to_decimal(group["provider_cost"] or 0)
    tags: dict[str, object] = {
        names.get_display_name("tag", digest) or "": True
        for digest in json.loads(group["tags"] or "[]")
    }
    for level in _TAGGED_LEVELS:
        if group[level]:
            tags[f"payonce/{level}"] = names.get_display_name(level, group[level])
    return {
        "BillingPeriodStart": _format_midnight(month, zone),
        "BillingPeriodEnd": _format_midnight((month + timedelta(days=31)).replace(day=1), zone),
        "ChargePeriodStart": _format_midnight(day, zone),
        "ChargePeriodEnd": _format_midnight(day + timedelta(days=1), zone),
        # The ledger has one provider price for a call, and no commitments to amortize.
        **dict.fromkeys(("BilledCost", "EffectiveCost", "ContractedCost", "ListCost"), cost),
        "BillingCurrency": "USD",
        **dict.fromkeys(("ProviderName", "PublisherName", "InvoiceIssuerName"), provider),
        **dict.fromkeys(("BillingAccountId", "BillingAccountName"), provider),
        "InvoiceId": None,
        "SubAccountId": group["tenant"],
        "SubAccountName": names.get_display_name("tenant", group["tenant"]),
        "ServiceName": model,
        "ServiceCategory": "AI and Machine Learning",
        "ServiceSubcategory": "Generative AI",
        "ChargeCategory": "Usage",
        "ChargeClass": None,
        "ChargeFrequency": "Usage-Based",
        "ChargeDescription": f"Calls to {model}" + (" (estimate)" if group["is_estimate"] else ""),
        "PricingQuantity": Decimal(f"{group['attempts']}.0"),
        "PricingUnit": "Requests",
        "Tags": json.dumps(tags, sort_keys=True) if tags else None,
        "x_Model": group["model"],
        "x_InputTokens": group["input_tokens"],
        "x_OutputTokens": group["output_tokens"],
        "x_CostWithMargin": _to_decimal(group["cost"]),
        "x_IsEstimate": str(group["is_estimate"]).lower(),
    }


def _to_decimal(nanos: int) -> Decimal:
    """Keep nine decimals, so that no reader infers an integer column."""
    return Decimal(nanos).scaleb(-9)


@lru_cache
def _format_midnight(day: date, zone: ZoneInfo) -> str:
    return f"{datetime.combine(day, time(), zone).astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
