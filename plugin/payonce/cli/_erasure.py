"""Finds a name in every store that this machine can reach, and deletes it."""

import re
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from payonce.audit.records import AuditChange
from payonce.backends.redis_scripts import get_names_backup_path
from payonce.budget.aliases import find_aliases
from payonce.budget.rule_file import FileRuleStore
from payonce.budget.rule_manager import remove_rule_names
from payonce.budget.rules import ActiveBudgetRule
from payonce.budget.store import RuleStore
from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests
from payonce.ledger.sources import get_ledger_database
from payonce.reports.ledger import open_ledger
from payonce.reports.name_lookup import UnknownNameError
from payonce.reports.names import CALLER_LEVELS, NAMED_LEVELS, NameDirectory
from payonce.reports.selection import build_digest_condition
from payonce.runtime.disk_stores import NAMES_FILE, RULES_FILE
from payonce.runtime.erasure_watcher import ERASURE_POLL_INTERVAL
from payonce.runtime.maintenance import TICK_SECONDS
from payonce.runtime.runtime import Runtime
from payonce.runtime.secret import list_secrets
from payonce.tenants.erasures import build_tombstones, find_erased_digests, find_linked_tenants
from payonce.tenants.names import (
    ELLIPSIS,
    NameStore,
    StoredName,
    build_stored_name,
    mask_key,
    may_be_api_key,
)
from payonce.tenants.postgres_store import PostgresNameStore
from payonce.tenants.sqlite_store import SqliteNameStore
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.formatting import format_count, sanitize_text

# The time for a worker to read the tombstones. On Redis it takes as long again to update backups.
WORKER_DELAY_SECONDS = ERASURE_POLL_INTERVAL + TICK_SECONDS

# Clients compose these names, which may therefore contain another name.
_COMPOSITE_LEVELS = ("tag", "session")

_NameCopy = NameStore | PostgresNameStore


@dataclass
class ErasureResult:
    label: str
    name_count: int
    locations: list[str]
    tenant_count: int
    entry_count: int
    rule_count: int
    is_in_policy: bool
    # The levels at which an unrelated caller has the same name.
    remaining_levels: list[str]
    # The tags and sessions that contain the name, but are in none of the caller's ledger records.
    remaining_composite_count: int


def erase_name(runtime: Runtime, level: str, name: str) -> ErasureResult:
    """Every step is idempotent, and the purge precedes the deletion of what selects its tenants."""
    settings = runtime.settings
    stores = _open_name_stores(runtime)
    contents = {location: run_sync(store.get_all()) for location, store in stores.items()}
    names = {digest: each for content in contents.values() for digest, each in content.items()}
    directory = NameDirectory(
        secrets=[runtime.digests.secret, *list_secrets(settings.secret, [settings.dir])]
    )
    label = _format_label(level, name)

    # A backup may have an earlier alias than the primary store.
    entries = {item for content in contents.values() for item in content.items()}
    computed = directory.compute_digests(level, name)
    matched = _match_names(entries, level, name) | (names.keys() & computed)
    texts = {
        name,
        *(text for digest, each in entries if digest in matched for text in each[1:] if text),
    }
    digests = matched.union(computed)
    digests |= {
        digest for digest, alias in find_aliases(names, runtime.digests) if alias in digests
    }
    related = _find_related_digests(settings, level, digests)
    tenants = related["tenant"] | find_linked_tenants(names, digests)
    rule_digests = runtime.budgets.rules.current.named_digests
    if not (matched or tenants or digests & (find_erased_digests(names) | rule_digests)):
        raise UnknownNameError(f"no {label} is stored, and no ledger record has its digest")
    if level == "tenant":
        tenants = set(digests)

    # A user or team that is its own tenant is stored at both levels.
    same_names = {
        digest: each.level
        for digest, each in entries
        if each.level in NAMED_LEVELS
        and any(text in texts and not text.startswith(ELLIPSIS) for text in each[1:] if text)
    }
    digests |= same_names.keys() & tenants.union(*related.values())
    composite_digests = _find_composite_names(entries, runtime.budgets.rules.current.all, texts)
    # Another caller's tag or session may contain the name by coincidence.
    digests |= composite_digests & (related["tag"] | related["session"])
    digests |= _find_alias_digests(names, digests, runtime.digests)

    entry_count = sum(run_sync(runtime.store.cache.purge(None, None, each)) for each in tenants)
    tombstones = build_tombstones(digests)
    for store in stores.values():
        run_sync(store.add(tombstones))
    rule_count = _remove_rule_names(runtime, digests)
    name_count = len(digests & names.keys())
    change = AuditChange(
        action="erase",
        target={"per": level},
        digests=tuple(sorted(digests, key=lambda digest: (digest not in matched, digest))),
        old={"names": name_count, "entries": entry_count},
        new={"names": 0, "entries": 0},
    )
    runtime.audit.record_changes("command", [change])
    time.sleep(WORKER_DELAY_SECONDS * (2 if settings.redis_url else 1))
    if digests - run_sync(runtime.store.names.read_tombstones(0)).keys():
        raise StoreError("names_unavailable", "the name store lost the new tombstones")
    for store in stores.values():
        run_sync(store.delete(digests))
        if isinstance(store, SqliteNameStore):
            store.compact_file()

    policy_digests = {
        digest
        for rule in runtime.budgets.rules.current.all
        if rule.source == "policy"
        for digest in rule.digests
    }
    return ErasureResult(
        label,
        name_count,
        [location for location, content in contents.items() if digests & content.keys()],
        len(tenants & names.keys() or related["tenant"]),
        entry_count,
        rule_count,
        bool(digests & policy_digests)
        or any(texts & {rule.tenant, rule.team} for rule in runtime.policy.cache),
        sorted({each for digest, each in same_names.items() if digest not in digests}),
        len(composite_digests - digests - same_names.keys()),
    )


def describe_erasure(result: ErasureResult, settings: Settings) -> Iterator[str]:
    if result.name_count:
        names = format_count(result.name_count, "stored name")
        yield f"Erased the {result.label}: {names}, from {', '.join(result.locations)}."
    else:
        yield f"No name was stored for the {result.label}."
    entries = format_count(result.entry_count, "cache entry", "cache entries")
    yield f"Purged {entries} of {format_count(result.tenant_count, 'tenant')}. Amounts stay."
    if result.rule_count:
        yield f"Kept {format_count(result.rule_count, 'admin API rule')} in force, by digest."
    yield "Not reached:"
    if result.is_in_policy:
        yield f"- The policy file {settings.policy_file}, which has a rule for this name."
    for level in result.remaining_levels:
        yield f"- Another caller with the same name, at the level {level}."
    if result.remaining_composite_count:
        names = format_count(result.remaining_composite_count, "tag or session", "tags or sessions")
        yield f"- {names} containing the name, but in none of this caller's ledger records."
    if settings.redis_url:
        yield "- A machine that is down. It deletes its copy when a worker next starts there."
        yield "- Redis's snapshot and append-only file, until Redis rewrites them."
    if settings.ledger not in ("files", "stdout"):
        yield "- PostgreSQL's dead rows and WAL, until it overwrites them."
        if not settings.redis_url:
            yield "- Other machines that share this ledger. Run the command on each."
    yield "- Backups, logs, exported reports, cassettes, and the host's own database."


def _open_name_stores(runtime: Runtime) -> dict[str, _NameCopy]:
    """Include the files that remain from before a switch to or from Redis."""
    settings = runtime.settings
    stores: dict[str, _NameCopy] = {
        str(path): SqliteNameStore(path)
        for path in (settings.dir / NAMES_FILE, get_names_backup_path(settings))
        if path.exists()
    }
    if database := get_ledger_database(settings):
        stores["PostgreSQL"] = PostgresNameStore(database)
    stores["Redis" if settings.redis_url else str(settings.dir / NAMES_FILE)] = runtime.store.names
    return stores


def _match_names(entries: Collection[tuple[str, StoredName]], level: str, name: str) -> set[str]:
    """A masked key matches only if it was typed as one: two keys can have the same suffix."""
    truncated = build_stored_name("user", name, None).id
    variants = {truncated, name.replace("...", ELLIPSIS)}
    return {
        digest
        for digest, each in entries
        if each.level == level and (digest == name or not variants.isdisjoint(each[1:]))
    }


def _find_composite_names(
    entries: Collection[tuple[str, StoredName]],
    rules: Collection[ActiveBudgetRule],
    texts: Collection[str],
) -> set[str]:
    """Return the digests of the tags and sessions that contain one of `texts` as a whole word."""
    alternatives = "|".join(map(re.escape, texts))
    pattern = re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])", re.IGNORECASE)
    names = [(digest, each.level, each.display_name) for digest, each in entries]
    names += [(digest, rule.per, rule.name or "") for rule in rules for digest in rule.digests]
    return {
        digest
        for digest, level, text in names
        if level in _COMPOSITE_LEVELS and pattern.search(text)
    }


def _find_related_digests(
    settings: Settings, level: str, digests: Collection[str]
) -> dict[str, set[str]]:
    """Return, by level, the digests in the ledger records of the callers with `digests`."""
    columns = [*(f'"{each}"' for each in CALLER_LEVELS), """translate(tags, '[]" ', '')"""]
    identity = " || ' ' || ".join(f"coalesce({each}, '')" for each in columns)
    query = (
        f"SELECT DISTINCT {identity} FROM records WHERE {build_digest_condition(level, digests)}"
    )
    with open_ledger(settings, is_lookup=True) as ledger:
        rows = [row.split(" ") for row in ledger.sql.fetch_column(query)]
    return {
        each: {digest for row in rows for digest in row[index].split(",") if digest}
        for index, each in enumerate(NAMED_LEVELS)
    }


def _find_alias_digests(
    names: Mapping[str, StoredName], digests: Collection[str], keyed_digests: KeyedDigests
) -> set[str]:
    """Return the digests under which rules refer to current and former aliases."""
    return {alias for digest, alias in find_aliases(names, keyed_digests) if digest in digests}


def _remove_rule_names(runtime: Runtime, digests: Collection[str]) -> int:
    stores: list[RuleStore] = [runtime.store.rules]
    if runtime.durability is not None:
        stores.append(FileRuleStore(runtime.settings.dir / RULES_FILE))
        runtime.durability.sync_rules()
    counts = [run_sync(remove_rule_names(store, digests)) for store in stores]
    # Updates this machine's backup file, and the snapshot that goes to PostgreSQL.
    run_sync(runtime.budgets.rules.reload_rules())
    if runtime.durability is not None:
        runtime.durability.sync_rules()
    return counts[0]


def _format_label(level: str, name: str) -> str:
    shown = mask_key(name) if may_be_api_key(level, name) else sanitize_text(name, 200)
    return f'{level.replace("_", " ")} "{shown}"'
