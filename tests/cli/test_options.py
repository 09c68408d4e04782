"""Command options and policy keys, end to end on the records of real requests."""

import asyncio
import json
import shutil
import signal
import time
from functools import partial

import pytest
from click.testing import CliRunner

from payonce import Identity
from payonce.cli import main
from payonce.runtime.provider import close_all
from payonce.utils.log import log
from tests.asgi.harness import METERED, AppHarness, build_one_dollar_request
from tests.support import ServerProcess

POLICY = METERED | {
    "budgets": [{"per": "org", "limit": 10, "period": "month"}, {"per": "end_user", "limit": 5}],
    "revisions": {"prompt_builder": "builder-7", "stable_prefix": "prefix-3"},
}


async def authorize(connection):
    org = connection.headers["authorization"].removeprefix("Bearer ")
    return Identity(f"{org}-tenant", org=org, end_user=f"{org}-customer")


@pytest.fixture
def harness(tmp_path):
    """Three identical requests from the org `acme` and one from `globex`, at $0.005 each."""
    harness = AppHarness(tmp_path, policy=POLICY, authorize=authorize, auth=None)
    harness.clock.set(time.time())

    async def send_requests():
        for org in ("acme", "acme", "acme", "globex"):
            await harness.post(build_one_dollar_request(temperature=1), key=org)

    asyncio.run(send_requests())
    close_all()
    return harness


def run_command(harness, *arguments, directory=None):
    env = {"PAYONCE_DIR": str(directory or harness.directory), "PAYONCE_CACHE_ENABLED": "true"}
    env["PAYONCE_POLICY_FILE"] = str(harness.settings.policy_file)
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_policy_revisions_are_recorded_on_each_attempt(harness):
    assert harness.read_column("attempt", "prompt_builder_revision") == ["builder-7"] * 4
    assert harness.read_column("attempt", "stable_prefix_revision") == ["prefix-3"] * 4


@pytest.mark.parametrize("option", [("--org", "acme"), ("--end-user", "acme-customer")])
def test_report_filters_by_name(harness, option):
    report = json.loads(run_command(harness, "report", "--by", "model", "--json", *option))
    assert report["total"]["cost_usd"] == "0.015"


def test_budgets_lists_the_top_rows_of_one_level(harness):
    listing = json.loads(run_command(harness, "budgets", "--per", "org", "--top", 1, "--json"))
    assert [(row["per"], row["name"]) for row in listing["budgets"]] == [("org", "acme")]


def test_advise_reads_names_from_the_secret_directory(harness, tmp_path):
    ledger_copy = shutil.copytree(harness.directory / "ledger", tmp_path / "export" / "ledger")
    advise = partial(run_command, harness, "advise", ledger_copy, directory=tmp_path / "empty")
    assert "acme" not in advise()
    assert "acme" in advise("--secret-dir", harness.directory)


@pytest.mark.slow
def test_serve_listens_on_the_given_host(tmp_path, provider):
    options = ["--upstream", provider.url, "--port", "{port}", "--host", "127.0.0.2"]
    server = ServerProcess(tmp_path, ["payonce", "serve", *options])
    server.client.base_url = f"http://127.0.0.2:{server.port}"
    with server:
        assert server.client.get("/v1/models").status_code == 200


def test_doctor_reads_the_given_litellm_config(harness, tmp_path, monkeypatch):
    # The command disables the logger and replaces the SIGTERM handler of its process.
    monkeypatch.setattr(log, "disabled", False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    models = [{"model_name": "chat", "litellm_params": {"model": "openai/gpt-4o"}}]
    config = {"model_list": models, "litellm_settings": {"callbacks": "payonce.litellm.callback"}}
    config_path = tmp_path / "proxy.yaml"
    config_path.write_text(json.dumps(config))
    output = run_command(harness, "doctor", "--skip-litellm", "--json", "--config", config_path)
    assert "config that have a price: 1 of 1" in output
