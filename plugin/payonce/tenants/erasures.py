"""The entries of the name store that `payonce erase` needs. They contain only digests."""

from collections.abc import Collection, Iterable, Mapping

from payonce.tenants.names import StoredName

# A tombstone tells every worker to delete its copies of a name, and a rebuild not to restore it.
TOMBSTONE_LEVEL = "erased"
# A link records that a caller has used a tenant, which only another machine's ledger may show.
_LINK_LEVEL = "tenant_link"
_LINKED_LEVELS = ("user", "team", "end_user")


def build_tombstones(digests: Iterable[str]) -> dict[str, StoredName]:
    return {f"{TOMBSTONE_LEVEL}:{each}": StoredName(TOMBSTONE_LEVEL, each) for each in digests}


def find_erased_digests(names: Mapping[str, StoredName]) -> set[str]:
    return {name.id for name in names.values() if name.level == TOMBSTONE_LEVEL}


def build_tenant_links(digests_by_level: Mapping[str, str]) -> dict[str, StoredName]:
    tenant = digests_by_level.get("tenant")
    return {
        f"{digest}:{tenant}": StoredName(_LINK_LEVEL, digest)
        for level in _LINKED_LEVELS
        if tenant and (digest := digests_by_level.get(level))
    }


def find_linked_tenants(names: Mapping[str, StoredName], digests: Collection[str]) -> set[str]:
    return {
        key.partition(":")[2]
        for key, name in names.items()
        if name.level == _LINK_LEVEL and name.id in digests
    }
