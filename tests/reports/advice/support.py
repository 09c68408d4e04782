"""Sends traffic through the middleware, runs `payonce advise` and parses its output."""

import json
import re
from decimal import Decimal

import yaml
from click.testing import CliRunner

from payonce import Identity
from payonce.cli import main
from payonce.runtime.provider import close_all
from tests.asgi.harness import AppHarness


async def authorize(connection):
    tenant = connection.headers["authorization"].removeprefix("Bearer ")
    return Identity(tenant, team=tenant.partition("/")[2] or None)


async def send_traffic(directory, steps, policy=None, **settings):
    directory.mkdir()
    settings = {"authorize": authorize, "auth": None, **settings}
    harness = AppHarness(directory, policy=policy or {}, **settings)
    for step in steps:
        harness.clock.advance(step.delay)
        harness.provider.script(times=1, **step.behaviour)
        calls = harness.provider.count()
        response = await harness.post(step.body, step.path, key=step.tenant, headers=step.headers)
        assert response.status_code == 200
        if harness.provider.count() == calls:
            # A hit leaves its script unused.
            harness.provider.reset()
    close_all()
    return harness


def run_advise(harness, *arguments, **variables):
    env = {"PAYONCE_DIR": harness.directory, "PAYONCE_POLICY_FILE": harness.settings.policy_file}
    env = {name: str(value) for name, value in (env | variables).items()}
    result = CliRunner().invoke(main, ["advise", *arguments], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def get_advice_items(harness, **variables):
    return json.loads(run_advise(harness, "--json", **variables))["advice"]


def parse_suggested_config(printed):
    """Return the policy and the settings in the output of `payonce advise`."""
    sections = re.search(r"^(cache|prompt_cache):\n.*", printed, re.M | re.S)
    variables = re.findall(r"^PAYONCE_(\w+)=(.*)", printed, re.M)
    policy = yaml.safe_load(sections[0]) if sections else {}
    return policy, {name.lower(): value for name, value in variables}


def get_total_cost(harness):
    return sum(map(Decimal, harness.read_column("attempt", "cost_usd")))


def count_hits(harness):
    return harness.read_column("delivery", "outcome").count("hit")
