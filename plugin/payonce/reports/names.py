"""Maps ledger digests to the names in the name store."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress

from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests, compute_secret_checksum
from payonce.runtime.secret import list_secrets
from payonce.runtime.stores import open_store
from payonce.tenants.names import StoredName, get_name_digests
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError
from payonce.utils.identifiers import LEVELS

CALLER_LEVELS = (*LEVELS, "session")
NAMED_LEVELS = (*CALLER_LEVELS, "tag")
SHORT_DIGEST_LENGTH = 12
# An end user that a client names is stored with a prefix of its tenant's digest.
_TENANT_SUFFIX = re.compile(r"@[0-9a-f]{12}$")


class NameDirectory:
    """`secrets` lists every secret that the ledger may have been written with."""

    def __init__(
        self, names_by_digest: Mapping[str, StoredName] | None = None, secrets: Sequence[bytes] = ()
    ) -> None:
        self._names_by_digest = names_by_digest or {}
        self._secrets = secrets
        self._ids: dict[tuple[str, str], set[str]] = defaultdict(set)
        for name in self._names_by_digest.values():
            self._ids[name.level, name.display_name].add(name.id)

    def get_display_name(self, group: str, value: str | None) -> str | None:
        """Return the name for `value` if `group` is in `NAMED_LEVELS`, and otherwise `value`."""
        if value is None or group not in NAMED_LEVELS:
            return value
        name = self._names_by_digest.get(value)
        if name is None:
            return shorten_digest(value)
        # Aliases are not unique.
        if name.alias and len(self._ids[name.level, name.display_name]) > 1:
            return f"{name.alias} ({name.id})"
        return name.display_name

    def get_id(self, group: str, value: str | None) -> str | None:
        """Return the stored id for the digest `value`. A session or a tag has only a name."""
        name = self._names_by_digest.get(value or "")
        return name.id if name and name.level == group and group in LEVELS else None

    def get_scope_name(self, digest: str) -> str | None:
        """Return the name for a budget's digest, whose level may be one of the host's."""
        name = self._names_by_digest.get(digest)
        return name.display_name if name else shorten_digest(digest)

    def get_level_names(self, level: str) -> dict[str, StoredName]:
        return {
            digest: name for digest, name in self._names_by_digest.items() if name.level == level
        }

    def compute_digests(self, level: str, user_input: str) -> list[str]:
        """Return the digest of `user_input` under each secret, even if no name is stored."""
        return [
            digest
            for secret in self._secrets
            for digest in get_name_digests(KeyedDigests(secret), level, user_input)
        ]

    def get_secret_checksums(self) -> set[str]:
        return {compute_secret_checksum(secret).hex() for secret in self._secrets}

    def list_equivalent_digests(self, level: str) -> list[list[str]]:
        """Return each name's digests under all secrets, starting with a stored digest."""
        if len(self._secrets) < 2:
            return []
        by_id = defaultdict(list)
        for digest, name in self.get_level_names(level).items():
            by_id[name.id].append(digest)
        return [
            list(dict.fromkeys([*digests, *self.compute_digests(level, id_)]))
            for id_, digests in by_id.items()
        ]


def format_name(name: str | None, id_: str | None) -> str | None:
    """Return `name (id)`, unless the display name already shows the id."""
    if not name or not id_ or name.endswith(f"({id_})") or name == _TENANT_SUFFIX.sub("", id_):
        return name
    return f"{name} ({id_})"


def read_stored_names(settings: Settings) -> dict[str, StoredName]:
    """Raises StoreError if the store cannot be reached."""
    with closing(open_store(settings)) as store:
        return run_sync(store.names.get_all())


def read_name_directory(settings: Settings) -> NameDirectory:
    """Read the names and secrets that are available. Digests replace missing names."""
    stored_names = {}
    secrets = []
    with suppress(StoreError):
        stored_names = read_stored_names(settings)
    with suppress(ValueError, OSError):
        secrets = list_secrets(settings.secret, [settings.dir])
    return NameDirectory(stored_names, secrets)


def shorten_digest(digest: str) -> str:
    # The dots also keep a spreadsheet from reading 1234e56 as a number.
    if len(digest) > SHORT_DIGEST_LENGTH:
        return digest[:SHORT_DIGEST_LENGTH] + "..."
    return digest
