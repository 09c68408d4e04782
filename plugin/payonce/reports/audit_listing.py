"""Selects audit records, replaces their digests with names, and formats them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from payonce.audit.records import AuditRecord
from payonce.budget.rules import ActiveBudgetRule
from payonce.config.policy import Policy
from payonce.formats.values import Json
from payonce.ledger.digests import KeyedDigests
from payonce.reports.names import NAMED_LEVELS, shorten_digest
from payonce.reports.pages.content import PageTable
from payonce.reports.pages.csv_output import render_csv
from payonce.tenants.names import StoredName, mask_key, may_be_api_key
from payonce.utils.formatting import format_count, sanitize_text

_COLUMNS = ("time", "source", "action", "name", "target", "old", "new")
_MAX_CELL_LENGTH = 300


def index_names(
    stored_names: Mapping[str, StoredName],
    rules: Iterable[ActiveBudgetRule],
    policy: Policy,
    digests: KeyedDigests,
) -> dict[str, str]:
    """Return names by digest. A rule may name an alias, or a caller that has sent no request."""
    names = {digest: rule.name for rule in rules if rule.name for digest in rule.digests}
    for rule in policy.cache:
        for level, name in (("tenant", rule.tenant), ("team", rule.team)):
            if name:
                is_key = may_be_api_key(level, name)
                names[digests.hash_name(level, name)] = mask_key(name) if is_key else name
    for digest, stored in stored_names.items():
        if stored.level in NAMED_LEVELS:
            names[digest] = stored.display_name
            if stored.alias:
                names[digests.hash_name(stored.level, stored.alias)] = stored.alias
    return names


def list_changes(
    records: Iterable[AuditRecord], names: Mapping[str, str], since: str | None, until: str | None
) -> list[Json]:
    """Return each record in `since <= time < until` once, oldest first."""
    selected = {
        record.id: record
        for record in records
        if (since is None or since <= record.time) and (until is None or record.time < until)
    }
    rows = []
    for record in sorted(selected.values(), key=lambda record: record.time):
        row = msgspec.to_builtins(record)
        known = [names[digest] for digest in record.digests if digest in names]
        row["name"] = next(iter(known or map(shorten_digest, record.digests)), None)
        for field in ("old", "new"):
            if isinstance(value := row[field], dict):
                # The matchers of a cache rule.
                matchers = value.keys() & {"tenant", "team"}
                value.update({key: names.get(value[key], value[key]) for key in matchers})
        rows.append({column: row[column] for column in _COLUMNS} | row)
    return rows


def render_changes_csv(rows: Sequence[Json]) -> str:
    """A value that is an object or a list is written as JSON."""
    header = [*_COLUMNS, "digests", "host", "service", "id"]
    return render_csv(header, ([_encode_cell(row[column]) for column in header] for row in rows))


def build_changes_table(rows: Sequence[Json]) -> PageTable:
    return PageTable(
        title=format_count(len(rows), "change"),
        header=["Time (UTC)", *map(str.title, _COLUMNS[1:])],
        rows=[
            [
                row["time"][:19].replace("T", " "),
                *(
                    sanitize_text(_format_value(row[name]), _MAX_CELL_LENGTH)
                    for name in _COLUMNS[1:]
                ),
            ]
            for row in rows
        ],
        name_column_count=len(_COLUMNS),
    )


def _encode_cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_format_value(item)}" for key, item in value.items()) or "-"
    return _encode_cell(value) or "-"
