"""The interfaces of the budget and rule stores, and the values that they exchange."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from msgspec import Struct

from payonce.utils.money import to_usd

# The scope of the total budget. Every attempt is charged to it, in addition to its payers.
TOTAL = "*"
# An additional payer of every attempt by an unauthenticated caller.
UNAUTHENTICATED = "?"
# The lifetime of a waiting attempt's priority claim. Each retry renews it.
CLAIM_SECONDS = 0.5
PENDING_DAYS = 35
# Seconds without a heartbeat after which a worker's reservations become pending.
HEARTBEAT_TIMEOUT = 20

ReservationState = Literal["held", "pending", "settled", "released"]


class Reservation(Struct, frozen=True, array_like=True, gc=False):
    """Serialized as an array, so a new field must be appended."""

    attempt_id: str
    # The UTC date of admission, as YYYY-MM-DD. It selects the day, week and month to charge.
    day: str
    # The scopes that are charged, at every level.
    payers: tuple[str, ...]
    amount: int
    # The id of the worker that made the reservation.
    owner: str = ""
    created_at: float = 0
    # The attempt's ledger record, stored while the state is `held` or `pending`.
    record_json: bytes = b""
    # A result of `build_model_names`.
    models: str = ""


class SettlementUpdate(NamedTuple):
    reservation: Reservation
    state: ReservationState
    # The cost when settled, the exposure when pending, 0 when released.
    amount: int


class BudgetLimit(NamedTuple):
    scope: str
    # YYYY-MM-DD, YYYY-Www or YYYY-MM, or empty for every day.
    period: str
    amount: int
    # Patterns for `matches_model_names`. If not empty, only matching models count.
    model: str = ""


class BudgetTotals(NamedTuple):
    spent: int = 0
    held: int = 0
    pending: int = 0

    def to_usd_dict(self) -> dict[str, str]:
        return {name: to_usd(amount) for name, amount in self._asdict().items()}


class ReserveResult(NamedTuple):
    is_reserved: bool
    # One item for each limit, excluding the new reservation.
    totals: list[BudgetTotals]


class BudgetStore(Protocol):
    """Amounts are nanodollars. States go from `held`, optionally via `pending`, to a final one.

    If the totals were lost and not yet rebuilt, reading them raises a `budget_lost` `StoreError`.
    """

    async def reserve(
        self, reservation: Reservation, limits: Sequence[BudgetLimit], rank: int | None = None
    ) -> ReserveResult:
        """Store `reservation` if it exceeds none of `limits`. Idempotent for each attempt id.

        If only other reservations in the total budget block it, an attempt with a `rank` claims
        its amount for `CLAIM_SECONDS`. Attempts with a greater `rank` cannot use that amount.
        """

    async def settle(
        self, update: SettlementUpdate, only_from: Sequence[ReservationState] | None = None
    ) -> bool:
        """Apply `update` and return whether the state changed. A final state never changes.

        The models of `update` are added to the reserved ones, since another model may have
        responded. An unknown attempt is inserted, unless `only_from` lists the required states.
        Finished attempts are retained for at least an hour, and pending ones for `PENDING_DAYS`.
        """

    async def withdraw(self, attempt_id: str) -> bool:
        """Delete a reservation and any rows that only it needed.

        Return True if another machine's crash recovery made it pending. It then stays pending.
        """

    async def get_totals(self, scope: str, period: str) -> BudgetTotals: ...

    async def get_totals_by_limit(self, limits: Sequence[BudgetLimit]) -> list[BudgetTotals]: ...

    async def list_reservations(self) -> list[Reservation]:
        """Return the reservations in state `held`."""

    async def list_pending(self, cursor: int) -> tuple[int, list[SettlementUpdate]]:
        """Return the next cursor and a page of pending attempts. Pages may overlap.

        The cursor is 0 for the first page and after the last.
        """

    async def set_marker(
        self, name: str, value: int, ttl: int, *, replace: bool = False
    ) -> int | None:
        """Store `value` for `ttl` seconds and return the previous value.

        A greater stored value is overwritten only if `replace` is true.
        """

    async def rebuild(self, updates: Iterable[SettlementUpdate]) -> None:
        """Delete everything except open reservations, then consume `updates` and settle each.

        The totals count as lost until this returns. It raises `budget_lost` if they were lost
        again or a later rebuild started in the meantime.
        """


class WorkerHeartbeat(NamedTuple):
    worker_id: str
    hostname: str
    is_expired: bool


class HeartbeatSnapshot(NamedTuple):
    # Seconds on the store's clock.
    time: float
    # By worker id. An expired heartbeat is listed for an hour.
    heartbeats: dict[str, WorkerHeartbeat]


@runtime_checkable
class HeartbeatStore(Protocol):
    """A budget store that several machines share, so file locks cannot show which workers run."""

    async def send_heartbeat(self, worker_id: str) -> HeartbeatSnapshot:
        """The heartbeat expires after `HEARTBEAT_TIMEOUT`, or when this store is closed."""

    async def read_heartbeats(self) -> HeartbeatSnapshot:
        """Writes nothing, and also works while the totals are lost."""


class RuleSnapshot(NamedTuple):
    # Increases with each change. 0 means that no rule was ever set.
    revision: int
    rules: dict[str, str]


class RuleStore(Protocol):
    """The admin API's rules, as JSON by key. They persist across restarts and rebuilds."""

    def get_last_known(self) -> Mapping[str, str] | None:
        """Return the rules to use until `get_all` succeeds, or None if there is no local copy."""

    async def get_all(self) -> Mapping[str, str]:
        """Return the same object while nothing changes. Every maintenance tick calls this."""

    async def put(self, key: str, rule: str | None) -> None:
        """A `rule` of None deletes `key`."""


@lru_cache(maxsize=16)
def expand_period(period: str) -> tuple[str, ...]:
    """Return the seven days of a week, since weekly totals are not stored, or else `period`."""
    if "W" not in period:
        return (period,)
    monday = date.fromisoformat(period)
    return tuple((monday + timedelta(days=days)).isoformat() for days in range(7))
