"""Sends requests through a LiteLLM Router to the mock provider, and prints their records."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import litellm
import openai
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from payonce.budget.refusal import Refused
from payonce.config.settings import Settings
from payonce.ledger.reader import LedgerReader
from payonce.ledger.records import AttemptRecord, RequestRecord
from payonce.litellm import PayOnceCallback
from payonce.testing import Provider
from payonce.utils.formatting import format_dollars

# Fixed prices make the output independent of LiteLLM's price table.
_POLICY = """
prices:
  quick: {input_cost_per_token: 2e-6, output_cost_per_token: 8e-6}
  stuck: {input_cost_per_token: 2e-6, output_cost_per_token: 8e-6}
  backup: {input_cost_per_token: 5e-6, output_cost_per_token: 25e-6}
tenants:
  initech: {budget: 0.02}
"""


_COLOURS = {"hit": "green", "settled": "green", "pending": "yellow", "refused": "red"}


class DemoStep(NamedTuple):
    title: str
    tenant: str
    model: str = "quick"
    salt: str | None = None


class DemoResult(NamedTuple):
    step: DemoStep
    response_text: str | None
    error: Exception | None
    provider_calls: int


STEPS = (
    DemoStep("A question", "acme"),
    DemoStep("The same again", "acme"),
    DemoStep("Another tenant", "globex"),
    DemoStep("With cacheSalt", "acme", salt="fresh"),
    DemoStep("Primary hangs", "acme", "stuck"),
    DemoStep("Hangs, low budget", "initech", "stuck"),
)


def run_steps(directory: Path) -> list[DemoResult]:
    (policy := directory / "policy.yaml").write_text(_POLICY)
    settings = Settings(dir=directory, policy_file=policy, cache_enabled=True, budget_per_tenant=1)
    callback = PayOnceCallback(settings)
    litellm.callbacks, litellm.suppress_debug_info = [callback], True
    try:
        with Provider() as provider:
            provider.script("stuck", hang=True)
            provider.script(output_tokens=400)
            return asyncio.run(_send_requests(provider))
    finally:
        callback.runtime_provider.stop()


async def _send_requests(provider: Provider) -> list[DemoResult]:
    router = litellm.Router(
        model_list=[
            _build_deployment("openai", "quick", f"{provider.url}/v1"),
            _build_deployment("openai", "stuck", f"{provider.url}/v1", timeout=1),
            _build_deployment("anthropic", "backup", provider.url),
        ],
        fallbacks=[{"stuck": ["backup"]}],
        num_retries=0,
        disable_cooldowns=True,
    )
    try:
        return [await _send_request(router, provider, step) for step in STEPS]
    finally:
        await litellm.close_litellm_async_clients()  # type: ignore[no-untyped-call]


def _build_deployment(provider: str, model: str, url: str, **extra_params: float) -> dict[str, Any]:
    params = {
        "model": f"{provider}/{model}",
        "api_base": url,
        "api_key": "mock",
        **extra_params,
    }
    return {"model_name": model, "litellm_params": params}


async def _send_request(router: litellm.Router, provider: Provider, step: DemoStep) -> DemoResult:
    initial_count = provider.count()
    salt: dict[str, Any] = {"cacheSalt": step.salt} if step.salt else {}
    try:
        response = await router.acompletion(
            model=step.model,
            messages=[{"role": "user", "content": "What is our refund policy?"}],
            temperature=0,
            max_tokens=1000,
            metadata={"payonce_tenant": step.tenant},
            **salt,
        )
    except (Refused, openai.OpenAIError) as error:
        return DemoResult(step, None, error, provider.count() - initial_count)
    return DemoResult(
        step, response.choices[0].message.content, None, provider.count() - initial_count
    )


def print_results(results: Sequence[DemoResult], directory: Path, console: Console) -> None:
    # The requests were sequential, so the records are in the order of `results`.
    records = list(LedgerReader([directory]).scan())
    request_records = [record for record in records if isinstance(record, RequestRecord)]
    requests = _create_table("#", "Request", "Tenant", "Outcome", "Provider calls", "Client got")
    attempts = _create_table("#", "Try", "Model", "Error", "State", "Estimate", "Cost")
    for number, (result, request_record) in enumerate(
        zip(results, request_records, strict=True), 1
    ):
        step, error = result.step, result.error
        client_result = result.response_text or (
            error.code if isinstance(error, Refused) else type(error).__name__
        )
        calls = str(result.provider_calls)
        _add_row(
            requests,
            str(number),
            step.title,
            step.tenant,
            request_record.outcome,
            calls,
            client_result,
        )
        for record in records:
            if isinstance(record, AttemptRecord) and record.request_id == request_record.request_id:
                _add_row(attempts, str(number), *_format_attempt(record))

    console.print("\nRequests", style="bold cyan")
    console.print(requests)
    console.print("\nUpstream attempts, from the ledger", style="bold cyan")
    console.print(attempts)
    console.print("A timeout may still be billed, so its likely cost stays pending.", style="dim")
    for number, result in enumerate(results, 1):
        if isinstance(refusal := result.error, Refused):
            amounts = [(name, usd) for name, usd in refusal.details.items() if name != "budget"]
            details = ", ".join(f"{name} {format_dollars(usd)}" for name, usd in amounts)
            console.print(Text(f"#{number}: {details}.", "dim"))
    console.print()


def _format_attempt(attempt: AttemptRecord) -> tuple[str, ...]:
    state = attempt.settlement_state
    return (
        str(attempt.route_attempt),
        f"{attempt.provider}/{attempt.model_id}",
        attempt.error_class or "",
        state,
        format_dollars(attempt.estimated_cost_usd),
        format_dollars(attempt.cost_usd, "unknown" if state == "pending" else "none"),
    )


def _create_table(*titles: str) -> Table:
    return Table(
        *titles, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )


def _add_row(table: Table, *cells: str) -> None:
    table.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in cells))
