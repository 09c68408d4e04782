import pytest

from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer
from tests.reports.advice.support import (
    get_advice_items,
    parse_suggested_config,
    run_advise,
    send_traffic,
)
from tests.reports.advice.workloads import HOUR, WorkloadStep
from tests.support import build_chat_body

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_an_advised_ttl_applies_with_postgres_and_redis(tmp_path):
    bodies = [build_chat_body(stream=True, metadata={"run": number}) for number in range(3)]
    steps = [WorkloadStep(10 * 24 * HOUR, "evals", None, body) for body in bodies]
    with PostgresServer() as postgres, RedisServer(tmp_path / "redis") as redis:
        shared = {"ledger": postgres.create_database(), "redis_url": redis.url, "secret": "s" * 32}
        harness = await send_traffic(tmp_path / "before", steps, **shared)
        variables = {f"PAYONCE_{name.upper()}": value for name, value in shared.items()}
        variables["PAYONCE_DIR"] = tmp_path / "another-machine"
        assert get_advice_items(harness, **variables)[0]["hits"] == 2
        policy, _ = parse_suggested_config(run_advise(harness, **variables))
        rule = {"tenant": "evals", "streams": True, "ttl": "30d", "ignore": ["metadata.run"]}
        assert policy == {"cache": [rule]}

        await send_traffic(tmp_path / "after", steps, policy, **shared)
        hits = "SELECT count(*) FROM payonce_delivery WHERE outcome = 'hit'"
        assert postgres.execute_query(shared["ledger"], hits) == [(2,)]
        assert max(map(redis.client.ttl, redis.client.keys("*rc:chat*"))) > 29 * 24 * HOUR
