"""`payonce audit`, and the records that each source of changes writes."""

import asyncio
import csv
import json
from datetime import datetime

import pytest

from payonce.runtime.provider import close_all
from tests.asgi.harness import (
    CACHE,
    async_wait_until,
    create_static_app,
    get_fields,
    write_policy,
)
from tests.support import ADMIN, build_chat_body

pytestmark = pytest.mark.anyio

BUDGET = "/api/config/budget"
CONSOLE = ADMIN | {"x-payonce-console": "1"}
RULE = {"per": "user", "name": "ann@example.com"}


def summarize_changes(changes):
    return [get_fields(change, "source", "action", "name", "old", "new") for change in changes]


def build_limit(usd):
    return {"limit": usd, "on_limit": "reject"}


def build_policy(limit):
    budgets = [{"per": "team", "name": "acme", "limit": limit}]
    return {"budgets": budgets, "cache": [{"tenant": "acme", "ttl": 60}]}


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["files", "redis", "redis+postgres"], indirect=True)
async def test_admin_changes_are_listed_with_names_and_stored_with_digests(deployment):
    worker = deployment.create_worker(policy={})
    await worker.post(key="acme:ann")
    await worker.request_admin("PUT", BUDGET, json=RULE | {"limit": 5})
    await worker.client.put(BUDGET, json=RULE | {"limit": 7}, headers=CONSOLE)
    await worker.request_admin("PUT", BUDGET, json=RULE | {"limit": -1})
    await worker.request_admin("DELETE", BUDGET, json=RULE)
    await worker.request_admin("PUT", f"{CACHE}/config", json={"ttlSeconds": 60, "enabled": False})
    await worker.request_admin("DELETE", CACHE, params={"tenant": "acme"})
    for route in ("purge-preview", "purge"):
        await worker.client.post(f"/payonce/console/{route}", json={}, headers=CONSOLE)

    name = RULE["name"]
    old_config, new_config = {"enabled": True, "ttl": 3600}, {"enabled": False, "ttl": 60}
    assert summarize_changes(deployment.read_changes()) == [
        ("admin_api", "budget", name, None, build_limit("5")),
        ("console", "budget", name, build_limit("5"), build_limit("7")),
        ("admin_api", "budget", name, build_limit("7"), None),
        ("admin_api", "config", None, old_config, new_config),
        ("admin_api", "purge", "acme", {"entries": 1}, {"entries": 0}),
        ("console", "purge", None, {"entries": 0}, {"entries": 0}),
    ]
    copies = deployment.find_copies(name) | deployment.find_copies("acme")
    assert not any("audit" in location for location in copies)


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["files", "redis+postgres"], indirect=True)
async def test_a_policy_change_is_recorded_once_for_all_workers(deployment):
    workers = [deployment.create_worker(name, build_policy(5), budget_total=9) for name in "ab"]
    for worker in workers:
        await worker.get_budget()
    for worker in workers:
        worker.clock.advance(10)
        write_policy(worker.directory.parent, build_policy(6))
    for worker in workers:
        while (await worker.request_admin("GET", f"{BUDGET}s")).text.count('"limit":"6"') == 0:
            await asyncio.sleep(0.05)
    close_all()
    restarted = deployment.create_worker("a", build_policy(6))
    restarted.clock.advance(20)
    await restarted.get_budget()
    close_all()

    assert summarize_changes(deployment.read_changes()) == [
        ("settings", "budget", None, None, build_limit("9")),
        ("policy_file", "budget", "acme", None, build_limit("5")),
        ("policy_file", "policy", None, None, {"tenant": "acme", "ttl": 60}),
        ("policy_file", "budget", "acme", build_limit("5"), build_limit("6")),
        ("settings", "budget", None, build_limit("9"), None),
    ]
    assert deployment.find_copies("acme") == set()


async def test_releases_settlements_and_rebuilds_are_recorded(deployment):
    worker = deployment.create_worker(policy={}, host=create_static_app(b"{}"))
    for text in "abc":
        await worker.post(build_chat_body(text), key="acme:ann")
    first, second, third = worker.read_column("attempt", "attempt_id")
    body = {"attemptIds": [first]}
    await worker.client.post("/payonce/console/release", json=body, headers=CONSOLE)
    close_all()
    deployment.run_command("reconcile", "--release", second, "--dry-run")
    deployment.run_command("reconcile", "--release", second)
    deployment.run_command("reconcile", "--settle", third)
    deployment.run_command("reconcile", "--rebuild")

    (exposure,) = set(worker.read_column("attempt", "exposure_usd"))
    assert float(exposure) > 0
    *changes, rebuild = deployment.read_changes()
    assert [change["target"]["attempt_id"] for change in changes] == [first, second, third]
    pending, released = {"state": "pending", "usd": exposure}, {"state": "released", "usd": None}
    assert summarize_changes(changes) == [
        ("console", "release", "acme", pending, released),
        ("command", "release", "acme", pending, released),
        ("command", "settle", "acme", pending, {"state": "settled", "usd": exposure}),
    ]
    assert rebuild["action"] == "rebuild"
    assert rebuild["old"] == rebuild["new"] == {"spent": exposure, "held": "0", "pending": "0"}


async def test_formats_time_range_and_other_directories(deployment, tmp_path):
    worker = deployment.create_worker(policy={})
    worker.clock.set(datetime(2031, 3, 14, 12))
    for limit in (1, 2, 3):
        await worker.request_admin("PUT", BUDGET, json=RULE | {"limit": limit})
        worker.clock.advance(86400)

    (change,) = deployment.read_changes("--since", "2031-03-15", "--until", "2031-03-15")
    assert (change["time"][:10], change["new"]) == ("2031-03-15", build_limit("2"))
    rows = list(csv.DictReader(deployment.run_command("audit", "--csv").splitlines()))
    assert [json.loads(row["new"])["limit"] for row in rows] == ["1", "2", "3"]
    assert "limit=2 on_limit=reject" in deployment.run_command("audit")
    assert "either" in deployment.run_command("audit", "--csv", "--json", exit_code=2)

    close_all()
    (worker.directory / "audit.log").rename(tmp_path / "audit.log")
    assert deployment.run_command("audit") == "No changes.\n"
    assert len(deployment.read_changes(str(tmp_path), str(tmp_path))) == 3
    assert "no audit log" in deployment.run_command("audit", str(worker.directory), exit_code=1)


async def test_a_truncated_line_is_skipped_and_a_newer_schema_is_an_error(deployment):
    worker = deployment.create_worker(policy={})
    await worker.get_budget()
    path = worker.directory / "audit.log"
    path.write_text('{"action":"bud')
    await worker.request_admin("DELETE", CACHE)
    output = deployment.run_command("audit")
    assert f"malformed line {path}:1" in output
    assert "purge" in output
    path.write_text('{"schema":2}\n')
    assert "upgrade payonce" in deployment.run_command("audit", exit_code=1)


async def test_an_unrecorded_change_is_a_fault_and_fails_a_command(deployment, caplog):
    worker = deployment.create_worker(policy={})
    await worker.post(key="acme:ann")
    (worker.directory / "audit.log").mkdir()
    assert (await worker.request_admin("DELETE", CACHE)).status_code == 200
    assert "fault audit_failed" in caplog.text
    assert 'could not record this change: {"action":"purge"' in caplog.text
    output = deployment.run_command("reconcile", "--rebuild", exit_code=1)
    assert "1 change could not be written to the audit log" in output


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["postgres"], indirect=True)
async def test_a_change_during_a_postgres_outage_is_sent_afterwards(deployment):
    worker = deployment.create_worker(policy={})
    await worker.get_budget()
    with deployment.postgres.stop_temporarily():
        await worker.request_admin("DELETE", CACHE)
        assert (worker.directory / "audit.log").exists()
    await async_wait_until(lambda: not (worker.directory / "audit.log").exists())
    assert [change["action"] for change in deployment.read_changes()] == ["purge"]
