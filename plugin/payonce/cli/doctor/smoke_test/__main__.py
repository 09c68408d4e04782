"""The smoke test's subprocess. It checks each route against the provider's calls and the ledger."""

import asyncio
import os
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import msgspec

from payonce.cli.doctor.smoke_test.hosts import (
    EXHAUSTED_TEAM_KEY,
    MissingRouteError,
    SmokeRequestError,
    SmokeTestProxy,
    SmokeTestRouter,
    requires_callback_file,
)
from payonce.cli.doctor.smoke_test.results import (
    RESULT_FILE,
    MissingPatch,
    RouteTestResult,
    SmokeTestResult,
    SmokeTestStep,
)
from payonce.cli.doctor.smoke_test.routes import PRICES, ROUTES, SmokeTestRoute
from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests, load_secret
from payonce.ledger.reader import LedgerReader
from payonce.ledger.records import AttemptRecord
from payonce.litellm import compat
from payonce.testing import Provider
from payonce.utils.formatting import format_count

ZERO_BUDGET_TENANT = "sk-zero-budget"

_LEDGER_TIMEOUT_SECONDS = 10
_MAX_REASON_LENGTH = 240


class _StepError(Exception):
    pass


class RouteSmokeTest:
    """`provider` serves only this route, so that all routes can be tested concurrently."""

    def __init__(
        self,
        route: SmokeTestRoute,
        host: SmokeTestProxy | SmokeTestRouter,
        provider: Provider,
        settings: Settings,
        digests: KeyedDigests,
    ) -> None:
        self._route = route
        self._host = host
        self._provider = provider
        self._settings = settings
        self._digests = digests

    async def run_steps(self) -> RouteTestResult:
        result = RouteTestResult(self._route.title)
        for step, run_step in self._select_steps().items():
            try:
                await run_step()
            except MissingRouteError:
                break
            except (_StepError, SmokeRequestError) as error:
                result.failures[step] = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
            result.passed[step] = step not in result.failures
        return result

    def _select_steps(self) -> dict[SmokeTestStep, Callable[[], Awaitable[None]]]:
        steps: dict[SmokeTestStep, Callable[[], Awaitable[None]]] = {"miss": self._check_miss}
        is_enforcing = self._settings.mode == "enforce"
        if self._route.is_cached and is_enforcing:
            steps["hit"] = self._check_hit
        steps["other_tenant"] = self._check_other_tenant
        if is_enforcing:
            steps["refusal"] = self._check_refusal
        if self._route.method:
            steps["fallback"] = self._check_fallback
        return steps

    async def _check_miss(self) -> None:
        await self._send_request("first", expected_calls=1)
        await self._expect_recorded("first", attempts=1)

    async def _check_hit(self) -> None:
        await self._send_request("first", expected_calls=0)

    async def _check_other_tenant(self) -> None:
        await self._send_request("second", expected_calls=1)
        await self._expect_recorded("second", attempts=1)

    async def _check_refusal(self) -> None:
        await self._expect_refusal(ZERO_BUDGET_TENANT, "tenant budget")
        if self._settings.budget_source and isinstance(self._host, SmokeTestProxy):
            await self._expect_refusal(EXHAUSTED_TEAM_KEY, "team budget")

    async def _expect_refusal(self, key: str, expected_message: str) -> None:
        initial_count = self._provider.count()
        failure = "the request succeeded"
        try:
            await self._host.send_request(self._route, self._route.group, key)
        except SmokeRequestError as error:
            failure = str(error)
        if self._provider.count() > initial_count:
            raise _StepError("the call reached the provider")
        if expected_message not in failure:
            raise _StepError(failure)

    async def _check_fallback(self) -> None:
        group = self._route.failing_group
        # No SDK retries this status by itself.
        self._provider.script(times=1, status=404)
        await self._send_request("third", expected_calls=2, group=group)
        await self._expect_recorded("third", attempts=2)
        # The fallback's response must not have been cached under the primary model's key.
        await self._send_request("third", expected_calls=1, group=group)

    async def _send_request(
        self, tenant: str, *, expected_calls: int, group: str | None = None
    ) -> None:
        initial_count = self._provider.count()
        await self._host.send_request(
            self._route, group or self._route.group, self._build_api_key(tenant)
        )
        call_count = self._provider.count() - initial_count
        if call_count != expected_calls:
            raise _StepError(
                f"the provider got {format_count(call_count, 'call')}, not {expected_calls}"
            )

    async def _expect_recorded(self, tenant: str, *, attempts: int) -> None:
        """Wait for `attempts` ledger records, of which exactly one must count against a budget."""
        deadline = time.monotonic() + _LEDGER_TIMEOUT_SECONDS
        while len(self._read_attempts(tenant)) < attempts and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        recorded = self._read_attempts(tenant)
        if len(recorded) != attempts:
            raise _StepError(
                f"the ledger has {format_count(len(recorded), 'attempt')}, not {attempts}"
            )
        paid = [item for item in recorded if item.settlement_state in ("settled", "pending")]
        if len(paid) != 1:
            raise _StepError(f"the ledger has {format_count(len(paid), 'paid attempt')}, not 1")
        if self._route.is_cached and not float(paid[0].cost_usd or paid[0].exposure_usd or 0):
            raise _StepError("the call was recorded with no cost")

    def _read_attempts(self, tenant: str) -> list[AttemptRecord]:
        digests = self._digests.get_tenant_digests(self._build_api_key(tenant))
        attempts = LedgerReader([self._settings.dir]).iter_attempts()
        return [attempt for attempt in attempts if attempt.tenant in digests]

    def _build_api_key(self, tenant: str) -> str:
        return f"sk-{self._route.group}-{tenant}"


async def _run_smoke_test(stack: ExitStack) -> SmokeTestResult:
    settings = _configure_payonce()
    digests = KeyedDigests(load_secret(settings.dir))
    providers = {route.group: stack.enter_context(Provider()) for route in ROUTES}
    urls = {group: provider.url for group, provider in providers.items()}
    proxy_error = _get_proxy_import_error()
    host = SmokeTestRouter(urls) if proxy_error else SmokeTestProxy(urls, stack)
    route_tests = [
        RouteSmokeTest(route, host, providers[route.group], settings, digests) for route in ROUTES
    ]
    routes = await asyncio.gather(*(smoke_test.run_steps() for smoke_test in route_tests))
    missing = [MissingPatch(*patch) for patch in compat.list_disabled_patches()]
    if proxy_error:
        return SmokeTestResult("Router", routes, missing, proxy_error)
    return SmokeTestResult("proxy", routes, missing, None, requires_callback_file())


def _configure_payonce() -> Settings:
    policy = Path("smoke-test-policy.yaml")
    with policy.open("xb") as file:
        file.write(
            msgspec.json.encode({"prices": PRICES, "tenants": {ZERO_BUDGET_TENANT: {"budget": 0}}})
        )
    os.environ.update(
        PAYONCE_DIR="store",
        PAYONCE_POLICY_FILE=str(policy),
        PAYONCE_CACHE_ENABLED="true",
        PAYONCE_CACHE_SKIP_STREAMING="false",
        PAYONCE_BUDGET_PER_TENANT="100",
    )
    return Settings()


def _get_proxy_import_error() -> str | None:
    try:
        import_module("litellm.proxy.proxy_server")
    except ImportError as error:
        return str(error)
    return None


if __name__ == "__main__":
    servers = ExitStack()
    try:
        result = asyncio.new_event_loop().run_until_complete(_run_smoke_test(servers))
        Path(RESULT_FILE).write_bytes(msgspec.json.encode(result))
    except BaseException:
        traceback.print_exc()
        # The parent reports the last logged error, so skip shutdown, which could log another.
        os._exit(1)
    # All state is temporary, and a graceful shutdown of the proxy takes seconds.
    os._exit(0)
