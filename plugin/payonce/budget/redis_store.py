"""The Redis budget store. A local file records its version, to detect data loss in Redis."""

import base64
import itertools
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from payonce.backends.redis_client import RedisPipelineClient
from payonce.backends.redis_node import ExecuteCommands
from payonce.backends.redis_scripts import (
    BUDGET_KEYS,
    LuaScript,
    ScriptArgument,
    ScriptCall,
    load_script,
)
from payonce.budget.redis_checkpoints import MAX_TRACKED_WRITERS, REPLAY_TIMEOUT, CheckpointTracker
from payonce.budget.redis_journal import RETENTION_MS, JournaledWrite, WriteJournal, WritePosition
from payonce.budget.store import (
    CLAIM_SECONDS,
    HEARTBEAT_TIMEOUT,
    BudgetLimit,
    BudgetTotals,
    HeartbeatSnapshot,
    Reservation,
    ReservationState,
    ReserveResult,
    SettlementUpdate,
    WorkerHeartbeat,
    expand_period,
)
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import build_budget_lost_error
from payonce.utils.files import SharedJsonFile
from payonce.utils.log import log


def _load_state_script(name: str) -> LuaScript:
    return load_script("backends/now", "budget/budget_state", f"budget/{name}")


_RESERVE = _load_state_script("reserve")
_SETTLE = _load_state_script("settle")
_WITHDRAW = _load_state_script("withdraw")
_GET_TOTALS = _load_state_script("totals")
_LIST_RESERVATIONS = _load_state_script("list_reservations")
_LIST_PENDING = _load_state_script("list_pending")
_START_REBUILD = _load_state_script("start_rebuild")
_FINISH_REBUILD = _load_state_script("finish_rebuild")
_RESUME = _load_state_script("resume")
_MAINTENANCE = _load_state_script("maintenance")
_VERIFY = _load_state_script("verify")
_SET_MARKER = load_script("budget/set_marker")
_HEARTBEAT = load_script("backends/now", "budget/heartbeat")

_LOST = b"lost"
_ANY_STATE = b"any"
_BATCH_SIZE = 100
# Seconds that running workers have to reach a new primary and replay their writes.
_REPLAY_GRACE_PERIOD = 10
_SAVE_INTERVAL = 1
_GLOB_TOKEN = re.compile(r"\[!?+.[^\]]*\]|.", re.DOTALL)

_decode_reservation = msgspec.json.Decoder(tuple[str, Reservation]).decode


class RedisBudgetStore:
    def __init__(
        self, client: RedisPipelineClient, position_file: Path, checkpoint_file: Path
    ) -> None:
        self._client = client
        self._keys = client.build_keys(*BUDGET_KEYS)
        self._heartbeat_keys = client.build_keys("heartbeats")
        self._heartbeat_member = ""
        self._position_file = SharedJsonFile(position_file, WritePosition, WritePosition)
        self._saved_position = WritePosition()
        self._next_save_time = 0.0
        with suppress(OSError):
            self._saved_position = self._position_file.read()
        # Positions observed by other processes, not yet compared with the server's.
        self._unverified_positions = [self._saved_position]
        self._verification_deadline: float | None = None
        self._writer_id = os.urandom(8).hex()
        self._journal = WriteJournal(WritePosition(self._saved_position.epoch))
        self._checkpoints = CheckpointTracker(checkpoint_file, self._writer_id)
        # The position at which the checkpoints were last read.
        self._polled_position = WritePosition()
        self._resume_deadline = 0.0
        client.set_connect_hook(self._replay_lost_writes)

    async def reserve(
        self, reservation: Reservation, limits: Sequence[BudgetLimit], rank: int | None = None
    ) -> ReserveResult:
        record = _encode_reservation(reservation, reservation.amount)
        # A replay has no limits, since the call has already started.
        write = JournaledWrite(
            _RESERVE, (record, b"[]"), reservation.attempt_id, is_reservation=True
        )
        is_reserved, totals = await self._run_script(
            _RESERVE,
            self._writer_id,
            record,
            _encode_limits(limits),
            "" if rank is None else rank,
            int(CLAIM_SECONDS * 1000),
            get_write=lambda result: write if result != _LOST and result[0] else None,
        )
        return ReserveResult(bool(is_reserved), _sum_accounts(totals))

    async def settle(
        self, update: SettlementUpdate, only_from: Sequence[ReservationState] | None = None
    ) -> bool:
        condition = _ANY_STATE if only_from is None else " ".join(only_from)
        fields = _encode_update(update)
        # A replay has no condition, since another worker may not have replayed the prior state yet.
        write = JournaledWrite(_SETTLE, (_ANY_STATE, *fields), update.reservation.attempt_id)
        changed_count = await self._run_script(
            _SETTLE,
            self._writer_id,
            condition,
            *fields,
            get_write=lambda changed_count: write if changed_count or only_from is None else None,
        )
        return bool(changed_count)

    async def withdraw(self, attempt_id: str) -> bool:
        write = JournaledWrite(_WITHDRAW, (attempt_id.encode(),), attempt_id)
        return bool(await self._run_write(write))

    async def get_totals(self, scope: str, period: str) -> BudgetTotals:
        return (await self.get_totals_by_limit([BudgetLimit(scope, period, 0)]))[0]

    async def get_totals_by_limit(self, limits: Sequence[BudgetLimit]) -> list[BudgetTotals]:
        return _sum_accounts(await self._run_script(_GET_TOTALS, _encode_limits(limits)))

    async def list_reservations(self) -> list[Reservation]:
        return [
            _decode_reservation(record)[1] for record in await self._run_script(_LIST_RESERVATIONS)
        ]

    async def list_pending(self, cursor: int) -> tuple[int, list[SettlementUpdate]]:
        next_cursor, fields = await self._run_script(_LIST_PENDING, cursor)
        return int(next_cursor), [_decode_pending(record) for record in fields[1::2]]

    async def set_marker(
        self, name: str, value: int, ttl: int, *, replace: bool = False
    ) -> int | None:
        keys = self._client.build_keys(f"mark:{name}")
        previous = await self._client.run_script(_SET_MARKER, keys, value, ttl, int(replace))
        return None if previous is None else int(previous)

    async def rebuild(self, updates: Iterable[SettlementUpdate]) -> None:
        epoch = await self._run_script(_START_REBUILD)
        iterator = iter(updates)
        while batch := list(itertools.islice(iterator, _BATCH_SIZE)):
            fields = (field for each in batch for field in _encode_update(each))
            await self._run_write(JournaledWrite(_SETTLE, (_ANY_STATE, *fields)))
        await self._run_script(_FINISH_REBUILD, epoch)

    async def send_heartbeat(self, worker_id: str) -> HeartbeatSnapshot:
        self._heartbeat_member = f"{worker_id} {socket.gethostname()}"
        return await self._exchange_heartbeats(self._heartbeat_member)

    async def read_heartbeats(self) -> HeartbeatSnapshot:
        return await self._exchange_heartbeats("")

    def run_maintenance(self) -> None:
        self._probe_position(self._journal.position)
        self._verify_positions()
        self._verify_checkpoints()
        if (
            self._journal.position.epoch != self._saved_position.epoch
            or time.monotonic() > self._next_save_time
        ):
            self._save_position()

    def get_position(self) -> Sequence[int]:
        return self._journal.position

    def verify_position(self, position: Sequence[int]) -> None:
        """Mark the totals as lost if the server is behind `position`, read by another machine."""
        self._probe_position(self._journal.position)
        self._unverified_positions.append(WritePosition(*position))
        self._verify_positions()

    def close(self) -> None:
        if self._heartbeat_member:
            self._client.send_script(_HEARTBEAT, self._heartbeat_keys, self._heartbeat_member, 0)
        self._save_position()

    async def _exchange_heartbeats(self, member: str) -> HeartbeatSnapshot:
        now_ms, fields = await self._client.run_script(
            _HEARTBEAT, self._heartbeat_keys, member, HEARTBEAT_TIMEOUT * 1000
        )
        heartbeats = {}
        for name, expiry_ms in zip(fields[::2], fields[1::2], strict=True):
            worker_id, _, hostname = name.decode().partition(" ")
            heartbeats[worker_id] = WorkerHeartbeat(worker_id, hostname, float(expiry_ms) <= now_ms)
        return HeartbeatSnapshot(now_ms / 1000, heartbeats)

    async def _run_script(
        self,
        script: LuaScript,
        *args: ScriptArgument,
        get_write: Callable[[Any], JournaledWrite | None] = lambda result: None,
    ) -> Any:
        """`get_write` maps the script's result to the write to journal, if it made one."""
        *_, result = await self._client.run_script(
            script,
            self._keys,
            *self._journal.position,
            *args,
            on_reply=lambda reply: self._record_reply(reply, get_write(reply[-1])),
        )
        if result == _LOST:
            raise build_budget_lost_error()
        return result

    async def _run_write(self, write: JournaledWrite) -> Any:
        return await self._run_script(
            write.script, self._writer_id, *write.args, get_write=lambda _: write
        )

    def _record_reply(self, reply: list[Any], write: JournaledWrite | None = None) -> None:
        epoch, changes, clock_ms, _ = reply
        self._journal.update_position(WritePosition(epoch, changes), clock_ms)
        if write:
            self._journal.append_write(write, changes)
            self._checkpoints.record_checkpoints({self._writer_id: WritePosition(epoch, changes)})

    def _record_checkpoints(self, reply: list[Any]) -> None:
        self._record_reply(reply)
        epoch, changes, _, fields = reply
        pairs = zip(fields[::2], fields[1::2], strict=True)
        self._checkpoints.record_checkpoints(
            {
                writer_id.decode(): WritePosition(epoch, int(sequence))
                for writer_id, sequence in pairs
            }
        )
        self._polled_position = WritePosition(epoch, changes)

    def _replay_lost_writes(self, execute_commands: ExecuteCommands) -> None:
        journal = self._journal
        epoch, changes = journal.position
        self._checkpoints.start_verification()
        if not changes:
            return
        self._resume_deadline = time.monotonic() + REPLAY_TIMEOUT
        history = (changes, journal.clock_ms, *journal.get_sequence_range(), RETENTION_MS)
        resume = ScriptCall(_RESUME, self._keys, (epoch, 0, self._writer_id, *history))
        (reply,) = execute_commands([resume])
        self._record_reply(reply)
        journal.rewind_to(reply[-1])
        queue = journal.replay_queue
        if queue:
            log.warning("payonce: replaying %d budget writes that Redis lost", len(queue))
        while writes := list(itertools.islice(queue, _BATCH_SIZE)):
            prefix = (*journal.position, self._writer_id)
            commands = [
                ScriptCall(each.script, self._keys, (*prefix, *each.args)) for each in writes
            ]
            replies = execute_commands(commands)
            for _ in writes:
                queue.popleft()
            for write, reply in zip(writes, replies, strict=True):
                self._record_reply(reply, write)

    def _probe_position(self, position: WritePosition) -> None:
        """Marks the totals as lost if the server is behind `position`."""
        resumed_writer_id = self._writer_id if time.monotonic() < self._resume_deadline else ""
        epoch, changes = self._polled_position
        min_sequence = changes + 1 if epoch == position.epoch else 0
        args = (*position, resumed_writer_id, min_sequence, MAX_TRACKED_WRITERS)
        run_sync(
            self._client.run_probe(
                _MAINTENANCE, self._keys, *args, on_reply=self._record_checkpoints
            )
        )

    def _verify_checkpoints(self) -> None:
        """Marks the totals as lost if a writer's dropped writes were not replayed in time."""
        if expected := self._checkpoints.get_unverified():
            is_final = self._checkpoints.is_replay_overdue()
            fields = (field for name, position in expected.items() for field in (name, *position))
            if run_sync(self._run_script(_VERIFY, int(is_final), *fields)) or is_final:
                self._checkpoints.finish_verification(expected)

    def _verify_positions(self) -> None:
        while self._unverified_positions:
            expected, actual = self._unverified_positions[-1], self._journal.position
            if expected.epoch == actual.epoch and expected > actual and self._is_replay_expected():
                return
            self._probe_position(expected)
            self._unverified_positions.pop()

    def _is_replay_expected(self) -> bool:
        """A process that starts during a failover can reach the new primary before the others."""
        if self._verification_deadline is None:
            heartbeats = run_sync(self.read_heartbeats()).heartbeats.values()
            if all(heartbeat.is_expired for heartbeat in heartbeats):
                return False
            self._verification_deadline = time.monotonic() + _REPLAY_GRACE_PERIOD
        return time.monotonic() < self._verification_deadline

    def _save_position(self) -> None:
        self._checkpoints.save_checkpoint()
        position = self._journal.position
        if position == self._saved_position:
            return
        # If `PAYONCE_DIR` is read-only, data loss is detected only while this process runs.
        with suppress(OSError):
            self._position_file.update(lambda saved: max(saved, position))
        self._saved_position = position
        self._next_save_time = time.monotonic() + _SAVE_INTERVAL


def _encode_reservation(reservation: Reservation, amount: int) -> bytes:
    """The amount is a string, since Lua rounds large numbers when it formats them."""
    return msgspec.json.encode((str(amount), reservation))


def _encode_update(update: SettlementUpdate) -> tuple[bytes, bytes]:
    return update.state.encode(), _encode_reservation(update.reservation, update.amount)


def _decode_pending(record: bytes) -> SettlementUpdate:
    """cjson encodes an empty list as `{}`. Records of version 0.1 end after `payers`."""
    amount, (attempt_id, day, payers, *extra_fields) = msgspec.json.decode(record)
    reservation = Reservation(attempt_id, day, tuple(payers), int(amount))
    if extra_fields:
        _, owner, _, record_json, models, *_ = extra_fields
        reservation = msgspec.structs.replace(
            reservation, owner=owner, record_json=base64.b64decode(record_json), models=models
        )
    return SettlementUpdate(reservation, "pending", reservation.amount)


def _encode_limits(limits: Sequence[BudgetLimit]) -> bytes:
    encoded = []
    for scope, period, amount, model in limits:
        accounts = [f"{unit} {scope}" for unit in expand_period(period)]
        patterns = [_translate_glob(glob) for glob in model.split("\n") if glob]
        encoded.append((accounts, amount, patterns))
    return msgspec.json.encode(encoded)


def _sum_accounts(accounts_by_limit: list[list[list[bytes]]]) -> list[BudgetTotals]:
    sums = []
    for accounts in accounts_by_limit:
        spent = held = pending = 0
        for account in accounts:
            spent += int(account[0])
            held += int(account[1])
            pending += int(account[2])
        sums.append(BudgetTotals(spent, held, pending))
    return sums


@lru_cache(maxsize=256)
def _translate_glob(glob: str) -> str:
    pattern = ""
    for token in _GLOB_TOKEN.findall(glob):
        if token == "*":
            pattern += ".*"
        elif token == "?":
            pattern += "."
        elif len(token) == 1:
            pattern += _escape_lua_pattern(token)
        else:
            negation = "^" if token[1] == "!" else ""
            members = _escape_lua_pattern(token[1:-1].removeprefix("!")).replace("%-", "-")
            pattern += f"[{negation}{members}]"
    return f"^{pattern}$"


def _escape_lua_pattern(text: str) -> str:
    return re.sub(r"[][^$()%.*+?-]", r"%\g<0>", text)
