"""Settlement of background jobs and batches, once a poll reports their usage."""

from msgspec.structs import replace

from payonce.fallback.target import UpstreamTarget
from payonce.formats.meter import ResponseMeter
from payonce.ledger.records import ReconciliationRecord
from payonce.ledger.writer import format_timestamp
from payonce.pipeline.costing import CostCalculator
from payonce.pipeline.plan import AttemptServices
from payonce.pricing.price import PriceSource
from payonce.utils.money import to_usd


async def settle_job(
    services: AttemptServices,
    response_id: str,
    meter: ResponseMeter,
    host_table: PriceSource | None,
) -> None:
    """Settle the job whose poll response `meter` has read. Later polls have no effect."""
    usage, api_format = meter.usage, meter.api_format
    if usage is None or (job := await services.metadata.get_job(response_id)) is None:
        return
    record, pricing = job
    target = UpstreamTarget(
        pricing.model,
        pricing.provider,
        prices=pricing.target_prices,
        region=pricing.region,
        table=host_table if pricing.uses_host_table else None,
    )
    calculator = CostCalculator(
        services.prices, services.aliases, target, api_format, pricing.options
    )
    if meter.state.model:
        is_host_call = record.attempt_scope == "host_call"
        calculator.set_response_model(meter.state.model, is_host_call=is_host_call)
    now = services.clock()
    cost = calculator.calculate_cost(calculator.get_billed_usage(usage) or usage, now)
    if cost is None and (record.estimated_cost_usd is not None or api_format.service == "batch"):
        # The attempt stays pending, so that the operator sees that it needs a cost.
        return
    await services.metadata.delete_job(response_id)
    reconciliation = ReconciliationRecord(
        time=format_timestamp(now),
        attempt_id=record.attempt_id,
        settlement_state="settled",
        source="provider",
        cost_usd=None if cost is None else to_usd(cost.nanos),
        provider_cost_usd=None if cost is None else to_usd(cost.provider_nanos),
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        pricing_revision=calculator.price.revision if calculator.price else None,
    )
    services.ledger.write(reconciliation)
    settled = replace(
        record,
        settlement_state="settled",
        cost_usd=reconciliation.cost_usd,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
    )
    await services.budgets.settle(settled)
    if api_format.stores_responses:
        await services.metadata.record_history(settled)
