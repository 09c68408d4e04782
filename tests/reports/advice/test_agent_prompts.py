"""Advice and reports for agent traffic, compared with the mock provider's prompt cache."""

import json
from decimal import Decimal

import pytest
from click.testing import CliRunner

from payonce.cli import main
from tests.agent_workload import (
    INSTRUCTIONS,
    MESSAGES,
    MODEL,
    PROMPT_CACHE,
    build_agent_body,
    generate_agent_traffic,
)
from tests.reports.advice.support import (
    get_advice_items,
    get_total_cost,
    parse_suggested_config,
    run_advise,
    send_traffic,
)
from tests.reports.advice.workloads import WorkloadStep

pytestmark = pytest.mark.anyio


async def measure_policy(directory, seed):
    """Return the share of readable tokens that were read, and the advised over the real saving."""
    steps, readable_tokens = generate_agent_traffic(seed)
    before = await send_traffic(directory / "before", steps)
    policy, _ = parse_suggested_config(run_advise(before))
    after = await send_traffic(directory / "after", steps, policy)
    read_tokens = sum(after.read_column("attempt", "cache_read_tokens"))
    saving = get_total_cost(before) - get_total_cost(after)
    advised_saving = Decimal(get_advice_items(before)[0]["saving_usd"])
    return read_tokens / readable_tokens, float(advised_saving / saving)


@pytest.mark.parametrize("seed", [0, 1])
async def test_the_advised_policy_saves_what_was_estimated(tmp_path, seed):
    read_share, estimate_ratio = await measure_policy(tmp_path, seed)
    assert 0.9 <= read_share <= 1
    assert estimate_ratio == pytest.approx(1, rel=0.1)


async def test_report_and_advice_rank_changes_by_cost(tmp_path):
    steps = []
    # `tools[0]` changes once, and then `system[1]` four times.
    for number, (tool, time) in enumerate(["a0", "b0", "b1", "b2", "b3", "b4"]):
        system = [{"type": "text", "text": text} for text in (INSTRUCTIONS, time)]
        body = build_agent_body(number + 2, system=system, tools=[{"name": tool}])
        body["cache_control"] = {"type": "ephemeral"}
        steps.append(WorkloadStep(1, "acme", number, body, MESSAGES, {}, PROMPT_CACHE))
    harness = await send_traffic(tmp_path / "traffic", steps)
    _, tool_cost, *system_costs = harness.read_column("attempt", "prefix_change_usd")
    expected = [
        ("system[1]", 4, sum(map(Decimal, system_costs))),
        ("tools[0]", 1, Decimal(tool_cost)),
    ]

    def run_report(*options):
        return CliRunner().invoke(main, ["report", str(harness.directory), *options]).stdout

    rows = json.loads(run_report("--json"))["prefix_changes"]
    assert [
        (row["part"], row["changed_turns"], Decimal(row["cost_usd"])) for row in rows
    ] == expected
    items = get_advice_items(harness)[1:]
    assert [item["saving_usd"] for item in items] == [row["cost_usd"] for row in rows]
    sentence = items[0]["change"]
    assert sentence.startswith("`system[1]` changed on 80.0% of turns, which cost $0.")
    assert sentence.endswith(f"({MODEL})")
    assert sentence in " ".join(run_report().split())
    assert json.loads(run_report("--json", "--since", "2032-01-01"))["prefix_changes"] == []
