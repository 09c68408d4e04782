"""Price lookup: the policy file overrides the deployment, which overrides the price table."""

import time
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from payonce.config.policy import Policy
from payonce.config.settings import Settings
from payonce.formats.values import Json
from payonce.pricing.entries import PriceEntry, apply_entry, is_price_key
from payonce.pricing.names import find_table_entry, normalize_provider
from payonce.pricing.price import NO_MARKUP, ModelPrice, PriceMarkup, PriceSource
from payonce.utils.errors import ConfigError
from payonce.utils.log import log
from payonce.utils.lru import ThreadSafeLRUCache

_BUNDLED_FILE = "model_prices_and_context_window_backup.json"
_REFRESHED_FILE = "prices.json"
_SECONDS_PER_DAY = 86400
_MAX_NAME_LENGTH = 512
_encode = msgspec.json.Encoder(enc_hook=str, order="deterministic").encode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

# Each entry's pricing fields as compact JSON, a fraction of the size of parsed objects.
PackedEntries = dict[str, bytes]


class TableAge(NamedTuple):
    source: Literal["own", "refreshed", "bundled"]
    path: Path
    # Days since the file was modified. Its prices are at least this old.
    days: int

    def __str__(self) -> str:
        labels = {
            "own": "PAYONCE_PRICE_TABLE, last changed",
            "refreshed": "refreshed",
            "bundled": "bundled with LiteLLM, installed",
        }
        unit = "day" if self.days == 1 else "days"
        return f"{labels[self.source]} {self.days} {unit} ago"


class PriceTable:
    """LiteLLM's bundled table, overridden by the refreshed file or `PAYONCE_PRICE_TABLE`.

    Raises ConfigError if `PAYONCE_PRICE_TABLE` is unreadable or invalid.
    """

    def __init__(self, settings: Settings) -> None:
        self._path = settings.price_table or get_refreshed_table_path(settings)
        self._bundled = _load_bundled_entries()
        self._entries: PackedEntries = {}
        self._version = 0
        self._signature = _get_file_signature(self._path)
        if settings.price_table is None:
            self._reload_file()
            return
        try:
            self._entries = parse_table(self._path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"PAYONCE_PRICE_TABLE: {self._path}: {error}") from None

    def get_entry(self, name: str) -> Json | None:
        packed = self._entries.get(name) or self._bundled.get(name)
        return None if packed is None else msgspec.json.decode(packed, type=Json)

    def get_version(self, names: tuple[str, ...]) -> int:
        return self._version

    def get_markup(self, provider: str, model: str, region: str | None) -> PriceMarkup:
        return NO_MARKUP

    def run_maintenance(self) -> None:
        """Reload the file if it changed. If it is invalid, the current prices remain."""
        signature = _get_file_signature(self._path)
        if signature != self._signature:
            self._signature = signature
            self._reload_file()

    def _reload_file(self) -> None:
        try:
            self._entries = parse_table(self._path.read_bytes())
        except FileNotFoundError:
            if self._entries:
                log.warning("%s is gone; its prices stay in use until a restart", self._path)
        except (OSError, ValueError) as error:
            log.warning("%s is ignored, and the prices in use stay: %s", self._path, error)
        self._version += 1


def get_refreshed_table_path(settings: Settings) -> Path:
    return settings.dir / _REFRESHED_FILE


def get_table_age(settings: Settings) -> TableAge | None:
    """Return None if no table file exists."""
    choices: list[tuple[Literal["own", "refreshed", "bundled"], Path | None]] = [
        ("own", settings.price_table),
        ("refreshed", get_refreshed_table_path(settings)),
        ("bundled", _find_bundled_path()),
    ]
    for source, path in choices:
        if path and path.is_file():
            return TableAge(
                source, path, max(int(time.time() - path.stat().st_mtime), 0) // _SECONDS_PER_DAY
            )
    return None


def parse_table(document: bytes) -> PackedEntries:
    """Raises ValueError if `document` is not a price table."""
    try:
        table = _decode_object(document.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not a JSON object of models in LiteLLM's format ({error})") from None
    entries = {}
    for name, raw in table.items():
        if memoryview(raw)[0] == ord("{"):
            fields = {key: value for key, value in _decode_object(raw).items() if is_price_key(key)}
            entries[name] = msgspec.json.encode(fields)
    if not any(b"_cost_" in entry for entry in entries.values()):
        raise ValueError("no model in it has a price, such as input_cost_per_token")
    return entries


def _get_file_signature(path: Path) -> object:
    try:
        stat = path.stat()
    except OSError:
        return None
    return (stat.st_ino, stat.st_mtime_ns, stat.st_size)


def _find_bundled_path() -> Path | None:
    """Found without importing LiteLLM, which takes seconds."""
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).with_name(_BUNDLED_FILE)


@cache
def _load_bundled_entries() -> PackedEntries:
    path = _find_bundled_path()
    if path is None:
        return {}
    try:
        return parse_table(path.read_bytes())
    except (OSError, ValueError) as error:
        log.warning("LiteLLM's price table is unreadable: %s", error)
        return {}


__all__ = ["ModelPrice", "PriceResolver"]


class _CachedPrice(NamedTuple):
    price: ModelPrice
    # The entry names that were looked up, including missing ones, and their version.
    names: tuple[str, ...]
    version: object


class PriceResolver:
    def __init__(self, policy: Policy, table: PriceSource) -> None:
        self._policy = policy
        self._table = table
        self._policy_entries = {name.lower(): entry for name, entry in policy.prices.items()}
        self._aliases = {name.lower(): model for name, model in policy.aliases.items()}
        self._cache: ThreadSafeLRUCache[_CachedPrice] = ThreadSafeLRUCache(512)
        self._resolvers_by_table: dict[PriceSource, PriceResolver] = {}

    def bind_table(self, table: PriceSource | None) -> "PriceResolver":
        """Return a resolver with the same policy for a host's `table`."""
        if table is None:
            return self
        if table not in self._resolvers_by_table:
            self._resolvers_by_table[table] = PriceResolver(self._policy, table)
        return self._resolvers_by_table[table]

    def find_price(
        self,
        model: str,
        provider: str | None = None,
        own: Mapping[str, object] | None = None,
        region: str | None = None,
    ) -> ModelPrice | None:
        """Return None if `model` has no price. `own` contains the prices of a deployment."""
        price = self.resolve_price(model, provider, own, region)
        return price if price.has_input else None

    def resolve_price(
        self,
        model: str,
        provider: str | None = None,
        own: Mapping[str, object] | None = None,
        region: str | None = None,
    ) -> ModelPrice:
        """Like `find_price`, but the result may have no rates, or only unit fees."""
        deployment = b""
        if own:
            configured = {k: v for k, v in own.items() if v is not None and is_price_key(k)}
            deployment = _encode(configured) if configured else b""
        key = (model[:_MAX_NAME_LENGTH], provider, deployment, region and region[:_MAX_NAME_LENGTH])
        found = self._cache.get(key)
        if found is None or found.version != self._table.get_version(found.names):
            found = self._load_price(*key)
            self._cache.put(key, found)
        return found.price

    def _load_price(
        self, model: str, provider: str | None, own: bytes, region: str | None
    ) -> _CachedPrice:
        requested_names: dict[str, None] = {}

        def get_entry(name: str) -> Json | None:
            requested_names[name] = None
            return self._table.get_entry(name)

        before = deepcopy(self._table.get_version(()))
        name_variants = _list_policy_names(model, provider)
        followed: set[str] = set()
        while (target := self._find_alias(model, provider)) and target not in followed:
            followed.add(target)
            model = target
            name_variants += _list_policy_names(model, provider)

        layers: dict[str, PriceEntry] = {}
        listed = find_table_entry(get_entry, model, provider, region)
        if followed and not listed:
            listed = find_table_entry(get_entry, model, None, region)
        markup_provider = provider
        name = model
        if listed:
            name, layers["litellm"] = listed
            listed_provider = normalize_provider(layers["litellm"].get("litellm_provider"))
            name_variants += _list_policy_names(name, listed_provider)
            markup_provider = provider or listed_provider
        if own:
            layers["deployment"] = msgspec.json.decode(own)
        policy_entries = [
            self._policy_entries[each]
            for each in reversed(name_variants)
            if each in self._policy_entries
        ]
        if policy_entries:
            layers["policy"] = {
                key: value for each in policy_entries for key, value in each.items()
            }

        price = _apply_layers(ModelPrice(name, region=region), layers)
        if not price.revision.startswith("policy"):
            markup = self._table.get_markup(markup_provider or "", model, region)
            if markup != NO_MARKUP:
                source = price.revision.partition(":")[0]
                revision = f"{source}:{_compute_digest([price.revision, markup[:2]])}+markup"
                price = replace(price, markup=markup, revision=revision)
        # A client can supply `region`, and a record with an unpaired surrogate cannot be encoded.
        if region and region.isprintable():
            price = replace(price, revision=f"{price.revision}@{region}")
        names = tuple(requested_names)
        if self._table.get_version(()) != before:
            # The table changed during the lookup, so version None invalidates the cache entry.
            return _CachedPrice(price, names, None)
        return _CachedPrice(price, names, deepcopy(self._table.get_version(names)))

    def _find_alias(self, model: str, provider: str | None) -> str | None:
        names = (f"{provider}/{model}", model, model.removeprefix(f"{provider}/"))
        return next(filter(None, (self._aliases.get(name.lower()) for name in names)), None)


def _apply_layers(price: ModelPrice, layers: dict[str, PriceEntry]) -> ModelPrice:
    source = "litellm"
    has_policy_rates = any("put_cost_per_" in key for key in layers.get("policy", ()))
    price = replace(price, has_policy_rates=has_policy_rates)
    for name, entry in layers.items():
        before = price
        price = apply_entry(price, entry)
        # LiteLLM copies its table into a deployment's settings, so only a difference counts there.
        is_different = (price.rate_table, price.fees) != (before.rate_table, before.fees)
        if is_different or (name == "policy" and has_policy_rates):
            source = name
    revision = f"{source}:{_compute_digest(list(layers.values()))}"
    return replace(price, revision=revision, is_operator_defined=source != "litellm")


def _compute_digest(value: object) -> str:
    return sha256(_encode(value)).hexdigest()[:10]


def _list_policy_names(model: str, provider: str | None) -> list[str]:
    """Return the names that the policy file may use for `model`, most specific first."""
    model = model.lower()
    if provider:
        prefix = f"{provider.lower()}/"
        return [prefix + model, model, model.removeprefix(prefix)]
    return [model, model.split("/", 1)[-1]]
