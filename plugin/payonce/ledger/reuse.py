"""The `reuse` field of a request record, from which `payonce advise` simulates other rules.

The format is stored: add fields, but never rename or redefine one. Every digest is keyed, and
differs between tenants.
"""

from msgspec import Struct, field

MAX_LABELS = 16
MAX_INPUTS = 128
SHORT_DIGEST = 8


class ReuseInfo(Struct, omit_defaults=True, kw_only=True, gc=False):
    # Why no cache rule could make the request a hit. If set, the digests are omitted.
    bypass_reason: str | None = field(default=None, name="barred")
    # `disabled` or `observe`, if the cache was serving no requests.
    off: str | None = None
    # A digest of everything in the cache key except `labels` and `inputs`.
    request: str | None = None
    # Fields and headers that may be only labels: the value's digest by the name's digest. The name
    # store maps the latter to names.
    labels: dict[str, str] = {}
    # Embeddings: the concatenated input digests. Above `MAX_INPUTS`, a deterministic sample.
    inputs: str | None = None
    # The disabled cache flags that the request needs for a lookup, and for storing its response.
    to_read: tuple[str, ...] = ()
    to_store: tuple[str, ...] = ()
    # The request asks for a random sample, so a repeat is not meant to get the same response.
    sampled: bool = False
    # Why no cache rule could have stored the response.
    unstorable: str | None = None
    # In seconds: the client's maximum response age, and the maximum TTL of its response.
    max_age: float | None = None
    lifetime: float | None = None
    bytes: int | None = None
    # The share of the prompt that is tools and instructions, from 0 to 1.
    prefix_share: float | None = None
