from decimal import Decimal

import pytest

from tests.reports.advice.support import (
    count_hits,
    get_advice_items,
    get_total_cost,
    parse_suggested_config,
    run_advise,
    send_traffic,
)
from tests.reports.advice.workloads import (
    count_repeats,
    generate_agent_traffic,
    generate_eval_traffic,
    generate_rag_traffic,
)

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

INITIAL_SETTINGS = {
    "off": {"cache_enabled": False},
    "observe": {"cache_enabled": False, "mode": "observe"},
    "on": {"cache_enabled": True},
}


@pytest.mark.parametrize(
    "workload", [generate_eval_traffic, generate_agent_traffic, generate_rag_traffic]
)
@pytest.mark.parametrize(("seed", "start"), list(enumerate(INITIAL_SETTINGS)))
async def test_applied_advice_achieves_the_estimated_saving(tmp_path, workload, seed, start):
    steps = list(workload(seed))
    before = await send_traffic(tmp_path / "before", steps, **INITIAL_SETTINGS[start])
    estimate = get_advice_items(before)[0]
    policy, settings = parse_suggested_config(run_advise(before))
    after = await send_traffic(
        tmp_path / "after", steps, policy, **INITIAL_SETTINGS[start] | settings
    )

    repeated_requests, repeated_inputs = count_repeats(steps)
    request_records = after.read_records("delivery")
    outcomes = [item["outcome"] for item in request_records if item["inputs"] is None]
    assert outcomes.count("hit") >= 0.95 * repeated_requests > 0
    assert sum(item["inputs_reused"] or 0 for item in request_records) >= 0.95 * repeated_inputs
    saving = get_total_cost(before) - get_total_cost(after)
    assert saving == pytest.approx(Decimal(estimate["saving_usd"]), rel=Decimal("0.1"))
    assert count_hits(after) - count_hits(before) == pytest.approx(estimate["hits"], rel=0.1)
    assert len(get_advice_items(after)) == 1
