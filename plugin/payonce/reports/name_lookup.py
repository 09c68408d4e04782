"""Resolves the names in filter options to digests, models and providers."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import get_args

from msgspec.structs import replace

from payonce.ledger.records import RequestOutcome
from payonce.reports.local_time import PERIODS
from payonce.reports.names import NAMED_LEVELS, SHORT_DIGEST_LENGTH, NameDirectory
from payonce.reports.selection import NO_NAME, RecordFilter, build_digest_condition, parse_period
from payonce.reports.sql import SqlSession, quote_literal
from payonce.tenants.names import API_KEY_LEVELS
from payonce.utils.formatting import sanitize_text

_TARGET_COLUMNS = {
    "model": ("model_alias", "model_id"),
    "provider": ("provider",),
    "reason": ("reason",),
}
FILTERS = (*NAMED_LEVELS, *_TARGET_COLUMNS, "outcome", *PERIODS)
_DIGEST = re.compile(rf"([0-9a-f]{{{SHORT_DIGEST_LENGTH},32}})(?:\.\.\.|…)?")


class UnknownNameError(Exception):
    """A filter matches nothing in the ledger. The message suggests the nearest name."""


def apply_filters(
    selection: RecordFilter, filters: Mapping[str, str], sql: SqlSession, names: NameDirectory
) -> RecordFilter:
    """`filters` maps any of `FILTERS` to the user's input. A record must match all of them."""
    targets = {}
    digests = {}
    labels = {}
    for level, user_input in filters.items():
        _check_choice("filter", level, FILTERS)
        # Neither database accepts a NUL or an unpaired surrogate.
        user_input = user_input.encode(errors="replace").decode().replace("\0", "\ufffd")
        if level in PERIODS:
            selection = _narrow_period(selection, user_input)
        elif level == "outcome":
            targets[level] = _check_choice(level, user_input.lower(), get_args(RequestOutcome))
        elif (level, user_input) == ("reason", NO_NAME):
            targets[level] = NO_NAME
        elif level in _TARGET_COLUMNS:
            targets[level] = _resolve_target(sql, level, user_input)
        else:
            digests[level] = tuple(sorted(_resolve_digests(sql, names, level, user_input)))
            if level not in API_KEY_LEVELS:
                labels[level] = f"{_format_level(level)} {sanitize_text(user_input)}"
    tenant_digests = digests.pop("tenant", None)
    return replace(
        selection, tenant_digests=tenant_digests, digests=digests, labels=labels, **targets
    )


def _check_choice(kind: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise UnknownNameError(
            f'no {kind} is named "{sanitize_text(value)}"; use {", ".join(choices)}'
        )
    return value


def _narrow_period(selection: RecordFilter, label: str) -> RecordFilter:
    try:
        since, until = parse_period(label, selection.timezone)
    except ValueError as error:
        raise UnknownNameError(str(error)) from None
    return replace(
        selection,
        since=max(since, selection.since or since),
        until=min(until, selection.until or until),
    )


def _resolve_target(sql: SqlSession, kind: str, user_input: str) -> str:
    columns = _TARGET_COLUMNS[kind]
    if _has_record(sql, f"{quote_literal(user_input)} IN ({', '.join(columns)})"):
        return user_input
    query = " UNION ".join(f"SELECT {name} FROM records WHERE {name} <> ''" for name in columns)
    known: list[str] = sql.fetch_column(query)
    matches = [name for name in known if name.casefold() == user_input.casefold()]
    if len(matches) == 1:
        return matches[0]
    raise _build_unknown_name_error(kind, user_input, known)


def _resolve_digests(
    sql: SqlSession, names: NameDirectory, level: str, user_input: str
) -> set[str]:
    if user_input == NO_NAME:
        return {NO_NAME}
    stored_names = names.get_level_names(level)
    name_variants = {
        digest: {digest, name.id, name.display_name, names.get_display_name(level, digest) or ""}
        for digest, name in stored_names.items()
    }
    matched = {digest for digest in stored_names if user_input in name_variants[digest]}
    computed = names.compute_digests(level, user_input)
    if not matched and not _has_record(sql, build_digest_condition(level, computed)):
        folded = user_input.casefold()
        matched = {
            digest for digest in stored_names if folded in map(str.casefold, name_variants[digest])
        }
        # Ambiguous: `Ops` and `OPS` may be two teams.
        if len({stored_names[digest].id for digest in matched}) > 1:
            matched = set()
        matched = matched or _find_digests_by_prefix(sql, level, user_input)
        if not matched:
            known = (name for digest, item in name_variants.items() for name in item - {digest})
            raise _build_unknown_name_error(level, user_input, known)
    for name in [stored_names[digest] for digest in matched if digest in stored_names]:
        computed += names.compute_digests(level, name.id)
    return matched.union(computed)


def _find_digests_by_prefix(sql: SqlSession, level: str, user_input: str) -> set[str]:
    """Match a shortened digest, which reports display when the name is unknown."""
    prefix_match = _DIGEST.fullmatch(user_input)
    if not prefix_match:
        return set()
    column = f'"{level}"'
    if level == "tag":
        column = "tags"
    values = sql.fetch_column(
        f"SELECT DISTINCT {column} FROM records WHERE {column} LIKE '%{prefix_match[1]}%'"
    )
    return set(re.findall(rf"\b{prefix_match[1]}[0-9a-f]*", " ".join(values)))


def _has_record(sql: SqlSession, condition: str) -> bool:
    return bool(sql.fetch_column(f"SELECT 1 FROM records WHERE {condition} LIMIT 1"))


def _build_unknown_name_error(
    level: str, user_input: str, known: Iterable[str]
) -> UnknownNameError:
    message = f'no {_format_level(level)} named "{sanitize_text(user_input)}" is in the ledger'
    if level in API_KEY_LEVELS:
        message = f"no {level} of that name is in the ledger"
    by_folded = {name.casefold(): name for name in sorted(known)}
    nearest = difflib.get_close_matches(user_input.casefold(), by_folded, n=1, cutoff=0.4)
    if nearest:
        return UnknownNameError(
            f'{message}; did you mean "{sanitize_text(by_folded[nearest[0]])}"?'
        )
    option = "" if level == "reason" else f" --by {level}"
    return UnknownNameError(f"{message}; `payonce report{option}` lists them")


def _format_level(level: str) -> str:
    return level.replace("_", " ")
