import json

import pytest
from click.testing import CliRunner
from starlette.responses import JSONResponse

from payonce import ConfigError, Settings
from payonce.cli import main
from payonce.pricing.prices import PriceTable
from payonce.testing import serve
from tests.asgi.harness import AppHarness, async_wait_until
from tests.support import build_chat_body

NEW_PRICES = {"brand-new": {"input_cost_per_token": 1e-3, "output_cost_per_token": 2e-3}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def run_prices(*arguments):
    return CliRunner().invoke(main, ["prices", *map(str, arguments)])


@pytest.mark.slow
@pytest.mark.anyio
async def test_running_worker_merges_refreshed_table(tmp_path):
    harness = AppHarness(tmp_path, budget_total=10)
    request_body = build_chat_body(model="brand-new", max_tokens=10)
    assert "has no price" in (await harness.post(request_body)).text
    assert "bundled with LiteLLM" in run_prices("--dir", harness.directory).output

    with serve(JSONResponse(NEW_PRICES)) as url:
        assert run_prices("refresh", "--from", url, "--dir", harness.directory).exit_code == 0
    await async_wait_until(
        lambda: harness.app.runtime_provider.running.prices.find_price("brand-new")
    )
    assert [
        (await harness.post(body)).status_code for body in (request_body, build_chat_body())
    ] == [
        200,
        200,
    ]
    assert "0.02" in harness.read_column("attempt", "cost_usd")
    assert "refreshed 0 days ago" in run_prices("--dir", harness.directory).output


@pytest.mark.parametrize("text", ["", "<html>", "[]", '{"error": {"message": "no"}}', "{}"])
def test_invalid_table_does_not_replace_current_table(tmp_path, text):
    source = tmp_path / "table.json"
    source.write_text(json.dumps(NEW_PRICES), encoding="utf-8-sig")
    assert run_prices("--dir", tmp_path, "refresh", "--from", source).exit_code == 0
    source.write_text(text)
    result = run_prices("refresh", "--from", source, "--dir", tmp_path)
    assert (result.exit_code, "The current prices are unchanged" in result.output) == (1, True)
    assert PriceTable(Settings(dir=tmp_path)).get_entry("brand-new") == NEW_PRICES["brand-new"]


def test_invalid_custom_table_raises_only_at_startup(tmp_path):
    table_path = tmp_path / "own.json"
    settings = Settings(dir=tmp_path, price_table=table_path)
    with pytest.raises(ConfigError, match="PAYONCE_PRICE_TABLE"):
        PriceTable(settings)
    table_path.write_text(json.dumps(NEW_PRICES))
    table = PriceTable(settings)
    table_path.write_text("{")
    table.run_maintenance()
    assert table.get_entry("brand-new") == NEW_PRICES["brand-new"]
