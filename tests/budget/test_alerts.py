import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import SecretStr

from payonce.tenants.callers import Identity
from tests.redis_server import HOST, find_free_ports, wait_until

RULE = {"per": "team", "limit": 10}
SEARCH = Identity("acme", team="t1", aliases={"team": "<!channel>"})


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.alerts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.may_respond.wait()
        self.send_response(204)
        self.end_headers()


@pytest.fixture
def receiver():
    with ThreadingHTTPServer((HOST, 0), WebhookHandler) as server:
        server.alerts = []
        server.may_respond = threading.Event()
        server.url = SecretStr(f"http://{HOST}:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_respond.set()
        server.shutdown()


async def test_each_alert_is_sent_once_per_period_across_workers(start_worker, receiver):
    receiver.may_respond.set()
    workers = [start_worker(RULE, alert_url=receiver.url) for _ in range(2)]
    for day in ("2031-04-01", "2031-04-02"):
        for usd in (4, 3, 1, 1, 5, 5, 5):
            workers.reverse()
            await workers[0].spend_usd(usd, SEARCH, day=day)
            workers[0].budgets.run_maintenance()
    wait_until(lambda: len(receiver.alerts) >= 4)
    for worker in workers:
        worker.close()
    assert sorted(
        (each["period"][-1], each["event"], each["spent"]) for each in receiver.alerts
    ) == [
        (day, *event)
        for day in "12"
        for event in (("budget_nearly_spent", "8"), ("budget_refused", "9"))
    ]
    alert = receiver.alerts[0]
    assert (alert["per"], alert["name"], alert["limit"]) == ("team", "<!channel>", "10")
    assert "<" not in alert["text"]


async def test_open_reservations_and_invalid_keys_send_no_alert(start_worker, receiver):
    worker = start_worker(RULE, budget_per_tenant=20, alert_url=receiver.url)
    record = await worker.reserve_usd(9)
    worker.budgets.run_maintenance()
    assert await worker.spend_usd(9) == 429
    assert (
        await worker.spend_usd(99, caller=worker.resolve_caller("invalid", is_accepted=False))
        == 402
    )
    await worker.settle_attempt(record, cost_usd="1")
    worker.budgets.run_maintenance()
    worker.close()
    assert receiver.alerts == []


async def test_unresponsive_webhook_does_not_block_requests(start_worker, receiver):
    worker = start_worker(RULE, alert_url=receiver.url)
    await worker.spend_usd(8)
    worker.budgets.run_maintenance()
    wait_until(lambda: receiver.alerts)
    assert [await worker.spend_usd(usd) for usd in (1, 5)] == [200, 402]
    worker.budgets.run_maintenance()
    assert len(receiver.alerts) == 1
    receiver.may_respond.set()
    wait_until(lambda: len(receiver.alerts) == 2)


async def test_webhook_connection_error_is_logged_without_the_url(start_worker, caplog):
    worker = start_worker(
        RULE, alert_url=SecretStr(f"http://{HOST}:{find_free_ports(1)[0]}/hook-secret")
    )
    await worker.spend_usd(8)
    worker.budgets.run_maintenance()
    wait_until(lambda: "alert_failed" in caplog.text)
    assert "hook-secret" not in caplog.text


async def test_cost_above_the_estimate_triggers_the_alert(start_worker, receiver):
    worker = start_worker(RULE, alert_url=receiver.url)
    await worker.settle_attempt(await worker.reserve_usd(1), cost_usd="9")
    worker.budgets.run_maintenance()
    (alert,) = wait_until(lambda: receiver.alerts)
    assert (alert["event"], alert["spent"]) == ("budget_nearly_spent", "9")
