"""`payonce erase`, checked by searching every file, Redis value and table."""

import asyncio
import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from payonce.runtime.provider import close_all
from payonce.tenants.callers import CallerResolver
from payonce.utils.identifiers import hash_sha256
from tests.asgi.harness import METERED, async_wait_until, build_one_dollar_request, get_outcome
from tests.cli.data.conftest import authorize_user
from tests.support import build_chat_body

pytestmark = pytest.mark.anyio

BUDGET = "/api/config/budget"
ON_EVERY_STORE = ["files", "redis", "postgres", "redis+postgres"]


@pytest.fixture
def no_delay(monkeypatch):
    """For tests in which no worker has a buffered name."""
    monkeypatch.setattr("payonce.cli._erasure.WORKER_DELAY_SECONDS", 0)


async def send_request(worker, key, end_user):
    return get_outcome(await worker.post(build_chat_body(user=end_user), key=key))


def read_spend(deployment):
    return json.loads(deployment.run_command("report", "--json", "--by", "model"))["rows"]


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ON_EVERY_STORE, indirect=True)
async def test_an_end_user_is_erased_from_every_copy_while_workers_run(deployment, monkeypatch):
    monkeypatch.setattr("payonce.runtime.name_mirror._COPY_INTERVAL", 0.2)
    first, second = deployment.create_worker("a"), deployment.create_worker("b")
    await send_request(first, "acme:ann", "zelda")
    await send_request(second, "globex:bob", "zelda")
    await send_request(first, "initech:cy", "yorick")
    rule = {"per": "end_user", "name": "zelda", "limit": "0.5"}
    await first.request_admin("PUT", BUDGET, json=rule)
    # The names and the rules, in the store and in each of its copies.
    copy_count = {(0, 0): 2, (1, 0): 6, (0, 1): 4, (1, 1): 7}[
        bool(deployment.redis), bool(deployment.postgres)
    ]
    await async_wait_until(lambda: len(deployment.find_copies("zelda")) >= copy_count)
    # Each worker writes its names in the background.
    stored_ids = [f"zelda@{hash_sha256(tenant)[:12]}" for tenant in ("acme", "globex")]
    await async_wait_until(lambda: all(map(deployment.find_copies, stored_ids)))

    output = deployment.run_command("erase", "--end-user", "zelda")

    assert 'Erased the end user "zelda": 2 stored names' in output
    assert "Purged 2 cache entries of 2 tenants" in output
    assert "Kept 1 admin API rule in force" in output
    await async_wait_until(lambda: not deployment.find_copies("zelda"))
    assert await send_request(first, "initech:cy", "yorick") == "hit"
    close_all()
    assert deployment.find_copies("zelda") == set()
    assert deployment.find_copies("yorick")
    (change,) = deployment.read_changes(action="erase")
    assert (change["source"], change["old"]) == ("command", {"names": 2, "entries": 2})
    assert "zelda" not in deployment.run_command("audit")

    response = await second.post(build_one_dollar_request(user="zelda"), key="globex:bob")
    assert response.status_code == 402
    assert await send_request(first, "acme:ann", "zelda") == "miss"


async def test_a_new_request_stores_an_erased_name_again(deployment):
    worker = deployment.create_worker()
    await send_request(worker, "acme:ann", "zelda")
    await async_wait_until(lambda: deployment.find_copies("zelda"))
    deployment.run_command("erase", "--end-user", "zelda")
    assert deployment.find_copies("zelda") == set()

    assert await send_request(worker, "acme:ann", "zelda") == "miss"
    await async_wait_until(lambda: deployment.find_copies("zelda"))


async def test_a_name_that_a_worker_has_buffered_is_not_written_back(deployment, monkeypatch):
    worker = deployment.create_worker()
    await send_request(worker, "acme:ann", "zelda")
    await async_wait_until(lambda: deployment.find_copies("zelda"))
    with monkeypatch.context() as patch:
        patch.setattr(CallerResolver, "run_maintenance", lambda self: None)
        await send_request(worker, "acme:bob", "zelda")
        deployment.run_command("erase", "--end-user", "zelda")
    close_all()
    assert deployment.find_copies("id-of-bob")
    assert deployment.find_copies("zelda") == set()


@pytest.mark.parametrize(
    ("option", "name", "erased"),
    [
        ("--user", "id-of-ann", ["id-of-ann", "ann@example.com"]),
        ("--user", "ann@example.com", ["id-of-ann", "ann@example.com"]),
        ("--team", "acme", ["acme"]),
        ("--tenant", "acme", ["acme"]),
    ],
)
async def test_erasing_twice_removes_id_and_alias_and_keeps_amounts(
    deployment, no_delay, option, name, erased
):
    worker = deployment.create_worker()
    await send_request(worker, "acme:ann", "zelda")
    await send_request(worker, "globex:bob", "zelda")
    close_all()
    spend = read_spend(deployment)
    assert all(map(deployment.find_copies, erased))

    assert "Purged 1 cache entry of 1 tenant" in deployment.run_command("erase", option, name)
    assert "No name was stored" in deployment.run_command("erase", option, name)

    assert not any(map(deployment.find_copies, erased))
    assert read_spend(deployment) == spend
    assert await send_request(worker, "globex:bob", "zelda") == "hit"


async def test_replaced_rows_are_removed_from_free_pages(deployment, no_delay):
    worker = deployment.create_worker()
    await send_request(worker, "acme:ann", "zelda")
    close_all()
    with closing(sqlite3.connect(worker.directory / "names.db")) as database:
        database.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE earlier AS SELECT * FROM names;"
            "DROP TABLE earlier; DELETE FROM names WHERE level = 'user'"
        )
    assert deployment.find_copies("id-of-ann")
    deployment.run_command("erase", "--user", "id-of-ann")
    assert deployment.find_copies("id-of-ann") == set()


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["redis"], indirect=True)
async def test_a_machine_that_was_down_cannot_restore_the_name(deployment, no_delay):
    first, second = deployment.create_worker("a"), deployment.create_worker("b")
    await send_request(first, "acme:ann", "yorick")
    await send_request(second, "globex:bob", "zelda")
    close_all()

    output = deployment.run_command("erase", "--end-user", "zelda")
    assert "Purged 1 cache entry of 1 tenant" in output
    assert "A machine that is down" in output
    backup = {f"b/payonce/redis/{deployment.settings['redis_prefix']}.names.db"}
    assert deployment.find_copies("zelda") == backup

    deployment.redis.client.flushall()
    deployment.run_command("reconcile", "--rebuild", "--force", "--ledger", str(second.directory))
    assert "redis:{budget}:names" in deployment.find_copies("id-of-bob")
    assert deployment.find_copies("zelda") == backup

    await second.get_budget()
    await async_wait_until(lambda: not deployment.find_copies("zelda"))


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["redis"], indirect=True)
async def test_erase_fails_if_redis_loses_its_tombstones(deployment, no_delay, monkeypatch):
    await send_request(deployment.create_worker(), "acme:ann", "zelda")
    close_all()
    deployment.redis.client.save()
    with monkeypatch.context() as patch:
        restarting_time = SimpleNamespace(sleep=lambda seconds: deployment.redis.restart())
        patch.setattr("payonce.cli._erasure.time", restarting_time)
        output = deployment.run_command("erase", "--end-user", "zelda", exit_code=1)
    assert "run the same command again" in output
    deployment.run_command("erase", "--end-user", "zelda")
    assert not deployment.find_copies("zelda")


async def test_the_output_lists_the_policy_file_and_a_namesake(deployment, no_delay):
    rule = {"per": "team", "name": "acme", "limit": 5}
    worker = deployment.create_worker(policy=METERED | {"budgets": [rule]})
    await send_request(worker, "acme:ann", "zelda")
    await send_request(worker, "globex:bob", "acme")
    close_all()
    output = deployment.run_command("erase", "--team", "acme")
    assert f"- The policy file {worker.settings.policy_file}" in output
    assert "- Another caller with the same name, at the level end_user" in output


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--end-user", "nobody"], 1, 'no end user "nobody" is stored'),
        (["--team", "zelda"], 1, 'no team "zelda" is stored'),
        (["--tenant", "sk-mistyped-key"], 1, 'no tenant "…-key" is stored'),
        ([], 2, "give one name"),
        (["--user", " "], 2, "give one name"),
        (["--user", "a", "--team", "b"], 2, "give one name"),
    ],
)
async def test_bad_input_is_an_error_and_changes_nothing(deployment, arguments, exit_code, message):
    worker = deployment.create_worker()
    await send_request(worker, "acme:ann", "zelda")
    assert message in deployment.run_command("erase", *arguments, exit_code=exit_code)
    assert await send_request(worker, "acme:ann", "zelda") == "hit"


@pytest.mark.slow
async def test_console_results_are_encrypted_and_omit_an_erased_name(deployment):
    async def read_route(name):
        return (await worker.request_admin("GET", f"/payonce/console/{name}")).text

    async def wait_for_overview():
        # The query's process has a low priority.
        async with asyncio.timeout(300):
            while '"figures":null' in (text := await read_route("overview")):
                await asyncio.sleep(0.1)
        return text

    worker = deployment.create_worker()
    worker.provider.script(status=504)
    await worker.post(build_one_dollar_request(), key="acme:ann")
    await async_wait_until(lambda: deployment.find_copies("acme"))
    worker.read_column("delivery", "request_id")
    assert "acme" in await wait_for_overview()
    assert "acme" in await read_route("pending")
    assert deployment.find_copies("acme") == {"a/payonce/names.db"}

    deployment.run_command("erase", "--team", "acme")

    assert "acme" not in await wait_for_overview()
    assert "acme" not in await read_route("pending")


@pytest.mark.parametrize("rule_name", ["id-of-ann", "ann@example.com"])
async def test_a_rule_on_an_id_or_alias_stays_in_force(deployment, no_delay, rule_name):
    async def post_paid_request(text):
        body = build_one_dollar_request() | {"user": text, "temperature": 1}
        return (await worker.post(body, key="acme:ann")).status_code

    worker = deployment.create_worker()
    worker.provider.script(output_tokens=1000)
    assert await post_paid_request("first") == 200
    await worker.request_admin("PUT", BUDGET, json={"per": "user", "name": rule_name, "limit": 1.5})
    close_all()
    deployment.run_command("erase", "--user", "id-of-ann")
    assert deployment.find_copies(rule_name) == set()
    assert await post_paid_request("second") == 402


@pytest.mark.parametrize("deployment", ["files", "postgres"], indirect=True)
async def test_only_the_callers_tags_and_sessions_that_contain_the_name_are_erased(
    deployment, no_delay, monkeypatch
):
    def authorize_with_tags(request):
        identity = authorize_user(request)
        return identity.copy_with(tags=("shared", f"{identity.tenant}:ann"))

    monkeypatch.setattr("tests.cli.data.conftest.authorize_user", authorize_with_tags)
    worker = deployment.create_worker()
    for key, end_user, session in (
        ("acme:cy", "ann", "chat_Ann-7"),
        ("acme:cy", "ann", "annual-report"),
        ("globex:bob", "yorick", "ann-arbor-trip"),
    ):
        headers = {"x-payonce-session": session}
        await worker.post(build_chat_body(session, user=end_user), key=key, headers=headers)
    rule = {"per": "tag", "name": "office:ann-arbor", "limit": "0.5"}
    await worker.request_admin("PUT", BUDGET, json=rule)
    close_all()
    erased_names = ["chat_Ann-7", "acme:ann"]
    assert all(map(deployment.find_copies, erased_names))

    output = deployment.run_command("erase", "--end-user", "ann")

    assert not any(map(deployment.find_copies, erased_names))
    retained_names = ["annual-report", "ann-arbor-trip", "office:ann-arbor", "globex:ann", "shared"]
    assert all(map(deployment.find_copies, retained_names))
    assert "- 3 tags or sessions containing the name" in output
