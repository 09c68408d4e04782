"""Constructs the stores and services of one process, and schedules their maintenance."""

import random
import secrets
import socket
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import TYPE_CHECKING

from payonce.audit.log import AuditLog
from payonce.audit.records import build_configuration
from payonce.budget.recovery import RECOVERY_INTERVAL, CrashRecovery
from payonce.budget.service import BudgetService
from payonce.cache.eligibility import CachePolicyResolver
from payonce.cache.entry import EntryReader
from payonce.cache.key import KeyScope
from payonce.cache.runtime_config import RuntimeCacheConfig
from payonce.cache.single_flight import SingleFlight
from payonce.config.directory import ensure_private_directory
from payonce.config.policy import Policy
from payonce.config.policy_file import PolicyFileWatcher
from payonce.config.settings import Settings
from payonce.ledger import open_ledger
from payonce.ledger.digests import KeyedDigests
from payonce.pricing.prices import PriceResolver, PriceTable
from payonce.runtime.body_limiter import BodyMemoryLimiter
from payonce.runtime.consistency import ConsistencyChecker
from payonce.runtime.detached_calls import DetachedCalls
from payonce.runtime.erasure_watcher import ERASURE_POLL_INTERVAL, ErasureWatcher
from payonce.runtime.maintenance import MaintenanceThread, PeriodicTask
from payonce.runtime.retention import LedgerRetention
from payonce.runtime.secret import SecretManager
from payonce.runtime.stores import open_store
from payonce.telemetry.counters import MetricCounters
from payonce.telemetry.prometheus import register_collector
from payonce.telemetry.tracing import SpanRecorder
from payonce.tenants.auth_cache import CallerAuthCache
from payonce.tenants.callers import CallerResolver
from payonce.tenants.field_names import FieldNameRegistry
from payonce.utils.concurrency import run_sync
from payonce.utils.errors import StoreError

if TYPE_CHECKING:
    from payonce.runtime.durability.tasks import DurabilityTasks
    from payonce.runtime.name_mirror import NameMirror

Clock = Callable[[], float]


class Runtime:
    """Only entry points fetch this object. They pass on the collaborators that a class needs.

    `is_server` is False for a CLI command, which does not register as a worker of the service.
    """

    def __init__(
        self, settings: Settings, policy: Policy, clock: Clock, *, is_server: bool
    ) -> None:
        self.settings = settings
        self.clock = clock
        self.id = secrets.token_hex(6)
        self.closed = False
        self.is_observe_mode = settings.mode == "observe"
        # Finalizers must not take locks, so they queue callbacks for the maintenance thread.
        self.deferred_callbacks: deque[Callable[[], object]] = deque()
        # One thread: parsing holds the GIL, and each further thread would retain its own memory.
        self.large_body_executor = ThreadPoolExecutor(1, "payonce-bulk")
        self.body_limiter = BodyMemoryLimiter(settings.max_request_bytes)
        self.random = random.Random()
        self.caller_auth_cache = CallerAuthCache()
        self.detached_calls = DetachedCalls()
        self.tracing = SpanRecorder()
        self.price_table = PriceTable(settings)
        self.counters = MetricCounters(settings.dir)
        record_error = self.counters.record_error
        self.store = open_store(settings)
        self.ledger = open_ledger(settings, self.id, clock, record_error)
        self.audit = AuditLog(settings, clock, record_error)
        self._audited_policy: Policy | None = None
        self.durability: DurabilityTasks | None = None
        if settings.redis_url is not None:
            from payonce.runtime.durability import tasks

            self.durability = tasks.DurabilityTasks(
                settings, self.store, self.ledger, record_error, is_server=is_server
            )
            self.durability.start_thread()
        self._name_mirror: NameMirror | None = None
        if is_server and settings.redis_url is None and settings.ledger not in ("files", "stdout"):
            from payonce.runtime import name_mirror

            self._name_mirror = name_mirror.NameMirror(self.store.names, settings.ledger)
        self.entries = EntryReader(self.store.cache, record_error)
        self.single_flight = SingleFlight(self.store.cache, settings.cache_join_wait)
        self.budgets = BudgetService(
            self.store.budget,
            self.store.rules,
            self.store.names,
            settings,
            self.counters,
            self.id,
            clock,
        )
        self.cache_config = RuntimeCacheConfig(settings, self.store.service, self.counters)
        self.secret = SecretManager(settings, self.store.service, self._apply_secret, record_error)
        self._consistency_checker = ConsistencyChecker(
            settings,
            self.ledger,
            self.store.budget,
            self.secret,
            clock,
            record_error,
            is_server=is_server,
        )
        self._policy_watcher = PolicyFileWatcher(settings.policy_file, policy, record_error)
        self._recovery = CrashRecovery(settings.dir, self.id)
        self.field_names = FieldNameRegistry(self.store.names)
        self._has_joined = False
        # A placeholder until `_apply_secret` runs. Until then, budgets refuse every attempt.
        self.digests = KeyedDigests(secrets.token_bytes(32))
        self.callers = CallerResolver(self.digests, self.store.names)
        self.erasures = ErasureWatcher(
            self.store.names,
            lambda digests: self.callers.discard_names(digests),
            self.durability.names if self.durability else None,
        )
        self._apply_policy(policy)
        self._maintenance = MaintenanceThread(
            self._build_periodic_tasks(is_server), record_error, self._close_resources
        )
        self._maintenance.start()
        if is_server:
            register_collector(self.counters)

    async def read_gauges(self) -> None:
        """Refresh `counters.gauges`. An unreadable gauge is omitted, not reported as zero."""
        gauges = await self.budgets.read_gauges()
        try:
            gauges["size"] = await self.store.cache.count_entries()
        except StoreError as error:
            self.counters.record_error(error.error_code, error)
        self.counters.gauges = gauges

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._maintenance.stop()

    def reset_after_fork(self) -> None:
        """Drop inherited handles in a forked child, without releasing the parent's locks."""
        self.closed = True
        self.store.reset_after_fork()
        self.ledger.reset_after_fork()
        self._recovery.close()

    def _build_periodic_tasks(self, is_server: bool) -> list[PeriodicTask]:
        tasks = [
            PeriodicTask(self._ensure_directory, 5),
            PeriodicTask(self.store.run_maintenance),
            PeriodicTask(self.secret.run_maintenance, 5),
            PeriodicTask(self._consistency_checker.run_maintenance),
            PeriodicTask(self._reload_policy),
            PeriodicTask(self.price_table.run_maintenance, 1),
            PeriodicTask(self._run_deferred_callbacks),
            PeriodicTask(self.ledger.run_maintenance),
            *(self.durability.periodic_tasks if self.durability else ()),
            PeriodicTask(self.budgets.run_maintenance),
            PeriodicTask(lambda: self.callers.run_maintenance()),
            PeriodicTask(self.field_names.run_maintenance),
            PeriodicTask(lambda: self._recover_reservations(is_server), RECOVERY_INTERVAL),
        ]
        if not is_server:
            return tasks
        seconds = self.settings.ledger_retention
        retention = LedgerRetention(self.ledger, seconds, self.clock, self.counters.record_error)
        return [
            *tasks,
            PeriodicTask(self.erasures.apply_tombstones, ERASURE_POLL_INTERVAL),
            PeriodicTask(self._audit_configuration),
            PeriodicTask(self.audit.run_maintenance, 1),
            PeriodicTask(self._publish_service_state),
            PeriodicTask(retention.detect_clock_jump),
            PeriodicTask(lambda: run_sync(self.read_gauges()), 2),
            PeriodicTask(retention.delete_expired_records, 3600),
            PeriodicTask(self.counters.publish_counts),
        ]

    def _apply_secret(self, secret: bytes) -> None:
        digests = KeyedDigests(secret)
        self.budgets.apply_policy(self.policy, digests)
        self.callers = CallerResolver(digests, self.store.names)
        self.digests = digests
        self._update_key_scope()

    def _apply_policy(self, policy: Policy) -> None:
        self.prices = PriceResolver(policy, self.price_table)
        self.aliases = {name.lower(): model for name, model in policy.aliases.items()}
        self.budgets.apply_policy(policy, self.digests)
        self.cache_rules = CachePolicyResolver(policy.cache, self.settings)
        self.policy = policy
        self._update_key_scope()

    def _update_key_scope(self) -> None:
        program_id, revision = _compute_program_id(self.settings), self.policy.revisions.cache
        self.key_scope = KeyScope(self.digests.secret, program_id, revision, self.is_observe_mode)
        # Replaced whenever the cache key of a request may change, to invalidate memoized keys.
        self.key_version = object()

    def _reload_policy(self) -> None:
        if self._policy_watcher.reload_if_changed():
            self._apply_policy(self._policy_watcher.current)

    def _audit_configuration(self) -> None:
        if self.secret.is_usable and self._audited_policy is not self.policy:
            self._audited_policy = policy = self.policy
            self.audit.queue_configuration(build_configuration(self.settings, policy, self.digests))
            self.audit.run_maintenance()

    def _ensure_directory(self) -> None:
        ensure_private_directory(self.settings.dir)
        self._recovery.acquire_worker_lock()

    def _run_deferred_callbacks(self) -> None:
        while self.deferred_callbacks:
            self.deferred_callbacks.popleft()()

    def _publish_service_state(self) -> None:
        if not self._has_joined:
            run_sync(self.store.service.join())
            self._has_joined = True
        run_sync(self.cache_config.publish_counts())

    def _recover_reservations(self, is_server: bool) -> None:
        if is_server:
            self._recovery.send_heartbeat(self.store.budget)
        if recovered_count := self._recovery.recover_reservations(self.store.budget, self.ledger):
            self.counters.record_error("worker_died", f"{recovered_count} attempts are now pending")

    def _close_resources(self) -> None:
        self.budgets.close()
        self.ledger.close()
        self.audit.close()
        if self.durability is not None:
            self.durability.stop_thread()
        if self._name_mirror is not None:
            self._name_mirror.stop_thread()
        self.store.close()
        self._recovery.close()


def _compute_program_id(settings: Settings) -> bytes:
    """Separate the caches of programs that share the default `PAYONCE_DIR` by accident."""
    if settings.is_store_chosen:
        return b""
    return sha256(repr((socket.gethostname(), sys.argv)).encode()).digest()[:16]
