"""Converts between ledger records and budget updates, so that the totals match the ledger."""

from collections.abc import Iterator

import msgspec

from payonce.budget.scopes import ExtraPeriods, build_scope
from payonce.budget.store import BudgetStore, Reservation, SettlementUpdate
from payonce.config.budget_rule import ANY_MODEL, NO_PERIOD, build_model_names
from payonce.formats.batches import BatchCreation
from payonce.ledger.records import AttemptRecord
from payonce.ledger.writer import format_timestamp
from payonce.utils.concurrency import run_sync
from payonce.utils.money import to_nanos, to_usd

_CompactRecord = msgspec.defstruct(
    "_CompactRecord",
    [(name, object, None) for name in AttemptRecord.__struct_fields__],
    omit_defaults=True,
    gc=False,
)


def get_payers(record: AttemptRecord, extra_periods: ExtraPeriods = frozenset()) -> tuple[str, ...]:
    """Return the scopes that `record` is charged to, besides the total."""
    tenants = record.payers or (record.tenant,)
    others = (record.key, record.user, record.team, record.org, record.end_user)
    payers = tuple(filter(None, tenants + others + (record.tags or ())))
    if record.session:
        payers += (build_scope(record.session, NO_PERIOD, record.time),)
    for level, period in extra_periods:
        lists = {"tenant": tenants, "tag": record.tags or ()}
        digests = lists[level] if level in lists else (getattr(record, level),)
        payers += tuple(build_scope(digest, period, record.time) for digest in digests if digest)
    return payers


def get_model_names(record: AttemptRecord) -> str:
    if record.endpoint_family == BatchCreation.name and not (record.model_id or record.model_alias):
        return ANY_MODEL
    if record.is_fallback:
        # `model_alias` is the requested model, whose budget does not apply to a fallback.
        return build_model_names(record.model_id)
    return build_model_names(record.model_id, record.model_alias)


def build_settlement_update(
    record: AttemptRecord, extra_periods: ExtraPeriods = frozenset()
) -> SettlementUpdate:
    """`extra_periods` matters only if the store has no reservation for the attempt."""
    state = record.settlement_state
    amount = 0
    record_json = b""
    if state == "settled":
        amount = to_nanos(record.cost_usd or 0)
    elif state == "pending":
        amount = to_nanos(record.exposure_usd or record.estimated_cost_usd or 0)
        record_json = encode_compact_record(record)
    reservation = Reservation(
        record.attempt_id,
        record.time[:10],
        get_payers(record, extra_periods),
        amount,
        record_json=record_json,
        models=get_model_names(record),
    )
    return SettlementUpdate(reservation, "released" if state == "refused" else state, amount)


def iter_pending_attempts(store: BudgetStore) -> Iterator[AttemptRecord]:
    """Yield the pending attempts of every machine, without reading the ledger. It blocks."""
    return map(_decode_record, scan_pending(store))


def scan_pending(store: BudgetStore) -> Iterator[SettlementUpdate]:
    attempt_ids = set()
    cursor = 0
    while True:
        cursor, updates = run_sync(store.list_pending(cursor))
        for update in updates:
            if update.reservation.attempt_id not in attempt_ids:
                attempt_ids.add(update.reservation.attempt_id)
                yield update
        if not cursor:
            return


def encode_compact_record(record: AttemptRecord) -> bytes:
    """Omit the null fields, which are half of the bytes that the store would write."""
    if record.raw_usage:
        record = msgspec.structs.replace(record, raw_usage=None)
    return msgspec.json.encode(_CompactRecord(*msgspec.structs.astuple(record)))


def _decode_record(update: SettlementUpdate) -> AttemptRecord:
    reservation = update.reservation
    if reservation.record_json:
        return msgspec.json.decode(reservation.record_json, type=AttemptRecord)
    # Version 0.1 did not store the record of a pending attempt.
    timestamp = format_timestamp(reservation.created_at)
    if not timestamp.startswith(reservation.day):
        timestamp = f"{reservation.day}T00:00:00.000Z"
    record = AttemptRecord(
        time=timestamp,
        attempt_id=reservation.attempt_id,
        request_id="",
        estimated_cost_usd=to_usd(update.amount),
    )
    if len(reservation.payers) == 1:
        return msgspec.structs.replace(record, tenant=reservation.payers[0])
    return msgspec.structs.replace(record, payers=reservation.payers or None)
