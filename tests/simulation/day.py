"""One day of traffic through the middleware, in virtual time.

python -m tests.simulation.day [SEED ...] prints each tenant's true bill beside what was counted.
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from payonce import PayOnceMiddleware, Settings
from payonce.ledger.reader import LedgerReader
from tests.simulation.billing_provider import (
    DELTA_COUNT,
    MAX_OUTPUT_TOKENS,
    OUTAGE_SECONDS,
    OUTAGES,
    BillingProvider,
    build_text,
)
from tests.simulation.virtual_time import VirtualTimeLoop, patch_clocks

# Over four times the largest reservation, which is $1.29 for gpt-5 with no output limit.
LIMIT = 6
MIDNIGHT = 1_931_212_800
PATHS = {"gpt-5": "/v1/chat/completions", "claude-sonnet-4-5": "/v1/messages"}
# Every tenant also calls throughout each outage, with this many seconds between its requests.
OUTAGE_CALL_INTERVAL = 150
# The delays, in seconds, with which the official SDKs retry a timeout, a 429 or a 5xx.
RETRY_DELAYS = (0.5, 1)


class TenantWorkload(NamedTuple):
    # Outside the outages.
    request_count: int
    median_output_tokens: int
    stream_probability: float
    disconnect_probability: float


WORKLOADS = {
    "light": TenantWorkload(15, 550, 0.7, 0.2),
    "medium": TenantWorkload(20, 3000, 0.7, 0.2),
    "heavy": TenantWorkload(60, 10_000, 0.7, 0.2),
    "short-timeout": TenantWorkload(20, 12_000, 0, 1),
}


@dataclass
class SimulatedTenant:
    name: str
    model: str
    workload: TenantWorkload
    true_bill: float = 0
    # The ledger's totals, with reconciliations applied.
    settled: float = 0
    pending: float = 0
    # The true cost of the calls whose usage the provider reported.
    reported_cost: float = 0
    # The true cost of the timeouts, and of the calls, not streamed, that were still running
    # when the tenant's last call was admitted.
    unknown_cost: float = 0
    bill_at_first_402: float | None = None
    # For each 429, the number of the tenant's other requests that were open.
    open_requests_at_429: list[int] = field(default_factory=list)
    open_request_count: int = 0
    # The status of one more request, after the day's traffic has ended.
    final_status: int | None = None


class TrafficGenerator:
    def __init__(self, app, provider, rng):
        self.disconnect_counts = Counter()
        self._app, self._provider, self._rng = app, provider, rng
        self._app_tasks = []

    async def run_day(self, tenants):
        clients = []
        for tenant in tenants:
            for _ in range(tenant.workload.request_count):
                start_time = self._rng.uniform(8 * 3600, 18 * 3600)
                clients.append(self._send_requests(tenant, start_time, start_time))
            for start_time in OUTAGES.values():
                clients.append(self._send_requests(tenant, start_time, start_time + OUTAGE_SECONDS))
        await asyncio.gather(*clients)
        await asyncio.gather(*self._app_tasks)
        for tenant in tenants:
            tenant.final_status = await self._send_request(tenant, "Hello ", 10, False, None)
        await asyncio.gather(*self._app_tasks)

    async def _send_requests(self, tenant, start_time, end_time):
        loop = asyncio.get_running_loop()
        await asyncio.sleep(start_time - loop.time())
        await self._send_with_retries(tenant)
        while loop.time() + OUTAGE_CALL_INTERVAL < end_time:
            await asyncio.sleep(OUTAGE_CALL_INTERVAL)
            await self._send_with_retries(tenant)

    async def _send_with_retries(self, tenant):
        rng, workload = self._rng, tenant.workload
        prompt = build_text(rng.randrange(200, 1500))
        output_tokens = int(workload.median_output_tokens * rng.lognormvariate(0, 0.7))
        output_tokens = min(output_tokens + DELTA_COUNT, MAX_OUTPUT_TOKENS)
        is_streamed = rng.random() < workload.stream_probability
        disconnect_after = None
        if rng.random() < workload.disconnect_probability:
            # Up to the event with the finish reason, or within 10 seconds.
            disconnect_after = (
                rng.randint(1, DELTA_COUNT + 2) if is_streamed else rng.uniform(1, 10)
            )
        request = (tenant, prompt, output_tokens, is_streamed, disconnect_after)
        status = await self._send_request(*request)
        for delay in RETRY_DELAYS:
            if status is None or status == 429 or status >= 500:
                await asyncio.sleep(delay)
                status = await self._send_request(*request)

    async def _send_request(self, tenant, prompt, output_tokens, is_streamed, disconnect_after):
        """Return the status, or None after a client-side timeout.

        `disconnect_after` counts events if `is_streamed`, and seconds otherwise.
        """
        body = {"model": tenant.model, "messages": [{"role": "user", "content": prompt}]}
        body["stream"] = is_streamed
        if tenant.model != "gpt-5":
            body["max_tokens"] = MAX_OUTPUT_TOKENS
        headers = [
            (b"authorization", f"Bearer {tenant.name}".encode()),
            (b"x-output-tokens", b"%d" % output_tokens),
        ]
        scope = {"type": "http", "method": "POST", "path": PATHS[tenant.model], "headers": headers}
        unread_messages = [{"type": "http.request", "body": json.dumps(body).encode()}]
        closed = asyncio.Event()
        status, event_count = None, 0

        async def receive():
            if unread_messages:
                return unread_messages.pop()
            await closed.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            nonlocal status, event_count
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                closed.set()
            elif is_streamed and (event_count := event_count + 1) == disconnect_after:
                self.disconnect_counts["streamed"] += 1
                closed.set()

        tenant.open_request_count += 1
        self._app_tasks.append(asyncio.create_task(self._app(scope, receive, send)))
        try:
            await asyncio.wait_for(closed.wait(), None if is_streamed else disconnect_after)
        except TimeoutError:
            self.disconnect_counts["not_streamed"] += 1
            closed.set()
        tenant.open_request_count -= 1
        if status == 429:
            tenant.open_requests_at_429.append(tenant.open_request_count)
        elif status == 402 and tenant.bill_at_first_402 is None:
            tenant.bill_at_first_402 = self._provider.get_bill(tenant.name)
        return status


def simulate_day(directory, seed, **settings):
    """Return the tenants, and the number of calls for each outage and each kind of disconnect."""
    loop, provider = VirtualTimeLoop(), BillingProvider()
    tenants = [
        SimulatedTenant(f"{model}:{name}", model, workload)
        for model in PATHS
        for name, workload in WORKLOADS.items()
    ]
    settings = Settings(dir=directory, budget_per_tenant=LIMIT, auth="trusted", **settings)
    with patch_clocks(loop, MIDNIGHT), asyncio.Runner(loop_factory=lambda: loop) as runner:
        app = PayOnceMiddleware(provider, settings=settings)
        runtime, traffic = (
            app.runtime_provider.start(),
            TrafficGenerator(app, provider, random.Random(seed)),
        )
        runner.run(traffic.run_day(tenants))
        app.runtime_provider.stop()

    attempts = list(LedgerReader([directory]).iter_attempts())
    for tenant in tenants:
        digests = runtime.digests.get_tenant_digests(tenant.name)
        _add_totals(
            tenant,
            [attempt for attempt in attempts if attempt.tenant in digests],
            [call for call in provider.calls if call.tenant == tenant.name],
        )
    return tenants, Counter(
        call.outage or "no_outage" for call in provider.calls
    ) + traffic.disconnect_counts


def _add_totals(tenant, attempts, calls):
    def sum_amounts(state, name):
        amounts = (getattr(each, name) for each in attempts if each.settlement_state == state)
        return round(sum(map(float, amounts)), 9)

    tenant.settled = sum_amounts("settled", "cost_usd")
    tenant.pending = sum_amounts("pending", "exposure_usd")
    tenant.true_bill = sum(call.cost for call in calls)
    tenant.reported_cost = sum(call.cost for call in calls if call.has_reported_usage)
    last_call = calls[-1]
    for call in calls[:-1]:
        is_running = not call.is_streamed and call.completion_time > last_call.start_time
        if is_running or call.outage == "timeout":
            tenant.unknown_cost += call.cost


if __name__ == "__main__":
    for seed in sys.argv[1:] or ["1"]:
        with tempfile.TemporaryDirectory() as directory:
            tenants, call_counts = simulate_day(Path(directory), int(seed))
        print(f"Seed {seed}, ${LIMIT} each: {dict(call_counts)}")
        for tenant in tenants:
            line = (
                f"  {tenant.name:32} billed ${tenant.true_bill:.2f}  settled ${tenant.settled:.2f}"
                f"  pending ${tenant.pending:.2f}  429s: {len(tenant.open_requests_at_429):2}"
            )
            if tenant.bill_at_first_402 is not None:
                line += f"  first 402 at ${tenant.bill_at_first_402:.2f}"
            print(line)
