"""Requests and attempts, driven through seeded random sequences of events."""

import asyncio
import uuid
from collections import Counter
from contextlib import suppress
from random import Random
from time import perf_counter

import msgspec
import pytest

from payonce import Refused, Settings
from payonce.budget.store import TOTAL
from payonce.cache.controls import NO_CONTROLS
from payonce.fallback.target import UpstreamTarget
from payonce.formats import resolve_endpoint
from payonce.formats.meter import ResponseMeter
from payonce.ledger.writer import format_timestamp
from payonce.pipeline.parsing import analyze_body
from payonce.pipeline.plan import AdmissionOptions
from payonce.pipeline.request import RequestContext
from payonce.pipeline.request_info import RequestInfo
from payonce.pipeline.storing import UpstreamResponse
from payonce.runtime.provider import RuntimeProvider
from payonce.utils.money import to_nanos
from tests.asgi.harness import METERED, build_one_dollar_request, write_policy
from tests.support import read_records

ENDPOINT = resolve_endpoint("/chat/completions")
LIMIT = 4
TENANTS = ("a", "b")


class RandomEventDriver:
    """Each method named `step_` is one possible event from a host or a client."""

    def __init__(self, runtime, seed):
        self.runtime, self.rng = runtime, Random(seed)
        self.requests, self.tasks, self.attempts = [], [], []
        self.called_attempt_ids = []

    def start_task(self, coroutine):
        self.tasks.append(asyncio.create_task(coroutine))

    def choose_recent(self, items):
        return self.rng.choice(items[-6:]) if items else None

    async def step_open(self):
        tenant, body = (
            self.rng.choice(TENANTS),
            build_one_dollar_request(str(self.rng.randrange(3))),
        )
        parsed_body = analyze_body(ENDPOINT, body, self.runtime.settings)
        info = RequestInfo(parsed_body, self.runtime.callers.resolve_caller(tenant), NO_CONTROLS)
        request = RequestContext(self.runtime, info, perf_counter())
        self.requests.append(request)
        self.start_task(self.look_up(request, tenant))

    async def look_up(self, request, tenant):
        if entry := await request.look_up():
            assert entry.body == tenant.encode()

    async def step_admit(self):
        if request := self.choose_recent(self.requests):
            self.start_task(
                self.admit_attempt(request, AdmissionOptions(ends_itself=self.rng.random() < 0.5))
            )

    step_admit_too = step_admit

    async def admit_attempt(self, request, options):
        if not (request.is_open or options.ends_itself):
            return
        with suppress(Refused):
            attempt = await request.admit(
                UpstreamTarget("metered"), build_one_dollar_request(), options=options
            )
            self.called_attempt_ids.append(attempt.record.attempt_id)
            self.attempts.append((attempt, options))

    async def step_finish(self):
        attempt, _ = self.choose_recent(self.attempts) or (None, None)
        status = self.rng.choice([200] * 6 + [429] * 6 + [504, None])
        if attempt is None:
            return
        meter = ResponseMeter(ENDPOINT.api_format)
        usage = {"prompt_tokens": 1, "completion_tokens": self.rng.randrange(50)}
        meter.feed(msgspec.json.encode({"choices": [], "usage": usage}))
        meter.end()
        attempt.set_response(status, meter if status == 200 else None)
        self.start_task(attempt.finish(None if status else ConnectionRefusedError()))
        # The record is written in the task's first step, which a real host never skips.
        await asyncio.sleep(0)

    step_finish_too = step_finish

    async def step_store(self):
        if request := self.choose_recent(self.requests):
            body = request.info.caller.identity.tenant.encode()
            self.start_task(
                request.store(UpstreamResponse(200, [], body, self.rng.choice([None, "cut"])))
            )

    async def step_cancel(self):
        if task := self.choose_recent([task for task in self.tasks if not task.done()]):
            task.cancel()

    async def step_disconnect(self):
        if request := self.choose_recent(self.requests):
            request.mark_disconnected()

    async def step_close(self):
        if request := self.choose_recent(self.requests):
            request.close(200, self.rng.random() < 0.5)

    async def step_wait(self):
        await asyncio.sleep(self.rng.choice([0, 0, 0.001, 0.005]))

    async def run_steps(self, step_count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(step_count):
            await self.rng.choice(steps)()
            if self.rng.random() < 0.6:
                await asyncio.sleep(0)
        for request in self.requests:
            request.close(None, False)
        results = await asyncio.gather(*self.tasks, return_exceptions=True)
        assert [result for result in results if isinstance(result, Exception)] == []
        for attempt, options in self.attempts:
            if options.ends_itself:
                await attempt.finish("timeout")


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))]
)
async def test_budget_totals_equal_the_ledger_after_any_event_order(redis_url, tmp_path, seed):
    settings = Settings(
        dir=tmp_path / "payonce",
        redis_url=redis_url,
        redis_prefix=uuid.uuid4().hex,
        policy_file=write_policy(tmp_path, METERED),
        cache_enabled=True,
        # Far longer than the test may take, so that a missed wake-up fails it.
        cache_join_wait="1h",
        budget_wait="10m",
        budget_per_tenant=LIMIT,
    )
    runtime = RuntimeProvider(settings, lambda: 2e9).start()
    driver = RandomEventDriver(runtime, seed)
    day = format_timestamp(runtime.clock())[:10]
    async with asyncio.timeout(60):
        await driver.run_steps(250)
        while (totals := await runtime.store.budget.get_totals(TOTAL, day)).held:
            await asyncio.sleep(0.02)

    attempts = [
        a for a in read_records(settings.dir, "attempt") if a["settlement_state"] != "refused"
    ]
    assert Counter(attempt["attempt_id"] for attempt in attempts) == Counter(
        driver.called_attempt_ids
    )
    assert driver.called_attempt_ids
    request_ids = [record["request_id"] for record in read_records(settings.dir, "delivery")]
    assert sorted(request_ids) == sorted(request.id for request in driver.requests)
    assert totals.spent == sum(to_nanos(attempt["cost_usd"] or 0) for attempt in attempts)
    assert totals.pending == sum(to_nanos(attempt["exposure_usd"] or 0) for attempt in attempts)
    for tenant in TENANTS:
        tenant_totals = await runtime.store.budget.get_totals(
            runtime.digests.hash_tenant(tenant), day
        )
        assert sum(tenant_totals) <= to_nanos(LIMIT)
