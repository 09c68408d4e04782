"""The `Identity` of a caller, and its resolution to the digests in the stores and the ledger."""

import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple
from uuid import UUID

from msgspec import Struct, structs

from payonce.config.budget_rule import BudgetPeriod
from payonce.ledger.digests import KeyedDigests
from payonce.tenants.erasures import build_tenant_links
from payonce.tenants.names import (
    REFRESH_INTERVAL,
    NameStore,
    NameWriter,
    StoredName,
    build_stored_name,
)
from payonce.utils.identifiers import LEVELS, Level, hash_sha256
from payonce.utils.lru import estimate_size, memoize

MAX_TAGS = 16
MAX_TAG_LENGTH = 200

EntityId = str | int | UUID


class Identity:
    """A return value of `authorize`. Only `tenant` scopes the cache.

    The other ids select budgets and group reports. `key` is the SHA-256 of the caller's API key.
    `aliases` maps a level to the display name of its id. Tags beyond `MAX_TAGS` are dropped.
    """

    __slots__ = ("_fields", "aliases", "end_user", "key", "org", "tags", "team", "tenant", "user")

    def __init__(
        self,
        tenant: EntityId,
        *,
        team: EntityId | None = None,
        user: EntityId | None = None,
        org: EntityId | None = None,
        tags: Iterable[str] | None = None,
        key: str | None = None,
        end_user: EntityId | None = None,
        aliases: Mapping[Level, str | None] | None = None,
    ) -> None:
        self.tenant = _normalize_id("tenant", tenant) or ""
        self.team = _normalize_id("team", team)
        self.user = _normalize_id("user", user)
        self.org = _normalize_id("org", org)
        self.key = _normalize_id("key", key)
        self.end_user = _normalize_id("end_user", end_user)
        self.tags = _normalize_tags(tags) if tags else ()
        self.aliases = {level: alias for level, alias in (aliases or {}).items() if alias}
        names = (self.tenant, self.team, self.user, self.org, self.key, self.end_user)
        self._fields = (*names, self.tags, *self.aliases.items())

    def copy_with(self, **changes: Any) -> "Identity":
        """Return a copy with the constructor arguments in `changes` replaced."""
        arguments = {name: getattr(self, name) for name in (*LEVELS, "tags", "aliases")}
        return Identity(**arguments | changes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __sizeof__(self) -> int:
        return estimate_size(self._fields)

    def __repr__(self) -> str:
        return f"Identity({self.tenant!r}, team={self.team!r}, user={self.user!r})"


@memoize(4096)
def add_end_user(identity: Identity, end_user: str) -> Identity:
    """Add the end user that a body names, scoped to the tenant, unless `identity` has one."""
    if identity.end_user or not end_user:
        return identity
    tenant = hash_sha256(identity.tenant)[:12]
    aliases = {**identity.aliases, "end_user": end_user}
    return identity.copy_with(end_user=f"{end_user}@{tenant}", aliases=aliases)


def _normalize_id(level: str, name: object) -> str | None:
    if name is None:
        return None
    # `True`, or an object with the default repr, could give unrelated callers the same id.
    if type(name) is bool or not isinstance(name, EntityId):
        raise TypeError(f"a {level} id must be a string, not {type(name).__name__}")
    return str(name) or None


def _normalize_tags(tags: Iterable[str]) -> tuple[str, ...]:
    if isinstance(tags, str):
        tags = [tags]
    trimmed = (str(tag).strip()[:MAX_TAG_LENGTH] for tag in tags)
    return tuple(dict.fromkeys(filter(None, trimmed)))[:MAX_TAGS]


_MAX_CACHED_CALLERS = 16_384


class HostLimit(Struct, frozen=True, eq=False):
    """A budget of the host, as read once for a request or a WebSocket. Amounts are nanodollars."""

    # A level of `Identity`, or one of the host's own, such as `tag` or `team_member`.
    level: str
    id: str
    limit: int
    spent: int
    # How long a pending attempt counts against it.
    period: BudgetPeriod = "month"
    # Any text that changes when the host resets `spent`.
    window: str = ""
    # Distinguishes several budgets of one id, such as `1h` and `7d`.
    duration: str = ""
    # False if the host throttles the caller at the limit. The budget is then only listed.
    is_enforced: bool = True
    # By period: `spent` minus the store's total at the first attempt. `spent` is never refreshed.
    offsets: dict[str, int] = {}


class BudgetAccount(NamedTuple):
    """One of the names that a caller's attempts are charged to."""

    level: str
    digest: str
    # A rule may name the alias instead of the id.
    alias_digest: str | None
    display_name: str


class ResolvedCaller(Struct, frozen=True, kw_only=True):
    # None for a call without a request context, which counts only against the total budget.
    tenant: str | None
    # The digests of the tenants to charge, plus the scopes of host budgets with no account.
    payers: tuple[str, ...]
    key: str | None
    user: str | None
    team: str | None
    org: str | None
    end_user: str | None
    tags: tuple[str, ...] | None
    # The host has authorized the tenant, or will do so before a cached response is served.
    may_reuse: bool
    # False until payonce or the host has authenticated the caller.
    is_accepted: bool
    identity: Identity
    accounts: tuple[BudgetAccount, ...]
    limits: tuple[HostLimit, ...] = ()
    # Not in `accounts`, which is a cache key: a client may start a session with each request.
    session: BudgetAccount | None = None


def get_limit_scope(caller: ResolvedCaller, limit: HostLimit, digests: KeyedDigests) -> str:
    """Return the digest under which the budget store totals the spend that `limit` covers."""
    digest = digests.hash_name(limit.level, limit.id)
    if limit.level in LEVELS and getattr(caller, limit.level) == digest:
        return digest
    return digests.hash_name(f"+{limit.level}", limit.id)


class CallerResolver:
    """Caches resolved callers, and saves the names of authenticated ones to the name store."""

    def __init__(self, digests: KeyedDigests, name_store: NameStore) -> None:
        self._digests = digests
        self._writer = NameWriter(name_store)
        # Two caches, so that requests with invalid keys cannot evict authenticated callers.
        self._get_authenticated = memoize(_MAX_CACHED_CALLERS)(self._build_caller)
        self._get_unauthenticated = memoize(_MAX_CACHED_CALLERS // 16)(self._build_caller)
        self._next_refresh_time = time.monotonic() + REFRESH_INTERVAL

    def resolve_caller(
        self,
        identity: Identity | str,
        *,
        may_reuse: bool = True,
        is_accepted: bool = True,
        payers: tuple[str, ...] = (),
        limits: tuple[HostLimit, ...] = (),
    ) -> ResolvedCaller:
        """`payers` are the names of the tenants to charge, by default the caller's own."""
        get_caller = self._get_authenticated if is_accepted else self._get_unauthenticated
        caller = get_caller(identity, may_reuse, is_accepted, payers)
        if not limits:
            return caller
        account_digests = {account.digest for account in caller.accounts}
        scopes = (get_limit_scope(caller, limit, self._digests) for limit in limits)
        payers = (*caller.payers, *(scope for scope in scopes if scope not in account_digests))
        return structs.replace(caller, limits=limits, payers=tuple(dict.fromkeys(payers)))

    def assign_session(self, caller: ResolvedCaller, name: str) -> ResolvedCaller:
        """Return `caller` in its tenant's session `name`, or in no session if `name` is empty."""
        if not name:
            return structs.replace(caller, session=None) if caller.session else caller
        session_id = f"{name}@{caller.tenant}"
        digest = self._digests.hash_name("session", session_id)
        stored_name = build_stored_name("session", session_id, name)
        if caller.is_accepted:
            self._writer.add_if_changed(digest, stored_name)
        alias_digest = self._digests.hash_name("session", name)
        account = BudgetAccount("session", digest, alias_digest, stored_name.display_name)
        return structs.replace(caller, session=account)

    def discard_names(self, digests: Collection[str]) -> None:
        """Only a new request of one of these callers saves its name again."""
        self._writer.discard_names(digests)
        self._get_authenticated = memoize(_MAX_CACHED_CALLERS)(self._build_caller)
        self._get_unauthenticated = memoize(_MAX_CACHED_CALLERS // 16)(self._build_caller)

    def run_maintenance(self) -> None:
        if time.monotonic() > self._next_refresh_time:
            self._next_refresh_time = time.monotonic() + REFRESH_INTERVAL
            self._get_authenticated = memoize(_MAX_CACHED_CALLERS)(self._build_caller)
        self._writer.flush()

    def _build_caller(
        self, identity: Identity | str, may_reuse: bool, is_accepted: bool, payers: tuple[str, ...]
    ) -> ResolvedCaller:
        if isinstance(identity, str):
            identity = Identity(identity)
        hash_name = self._digests.hash_name
        names: dict[str, StoredName] = {}
        digests: dict[str, str] = {}
        accounts = []
        for level in LEVELS:
            entity_id = getattr(identity, level)
            if not entity_id:
                continue
            alias = identity.aliases.get(level)
            digests[level] = hash_name(level, entity_id)
            names[digests[level]] = build_stored_name(level, entity_id, alias)
            charged_ids = payers if level == "tenant" and payers else (entity_id,)
            for charged_id in dict.fromkeys(charged_ids):
                digest = hash_name(level, charged_id)
                name = names.setdefault(digest, build_stored_name(level, charged_id, None))
                alias_digest = hash_name(level, alias) if alias else None
                accounts.append(BudgetAccount(level, digest, alias_digest, name.display_name))
        tags = {hash_name("tag", tag): build_stored_name("tag", tag, None) for tag in identity.tags}
        accounts += [BudgetAccount("tag", digest, None, tag.id) for digest, tag in tags.items()]
        if is_accepted:
            self._writer.add_names(names | tags | build_tenant_links(digests))
        return ResolvedCaller(
            tenant=digests.get("tenant"),
            payers=tuple(account.digest for account in accounts if account.level == "tenant"),
            key=digests.get("key"),
            user=digests.get("user"),
            team=digests.get("team"),
            org=digests.get("org"),
            end_user=digests.get("end_user"),
            tags=tuple(tags) or None,
            may_reuse=may_reuse,
            is_accepted=is_accepted,
            identity=identity,
            accounts=tuple(accounts),
        )
