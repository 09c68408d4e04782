from payonce.tenants.callers import HostLimit
from payonce.utils.money import NANO
from tests.budget.support import ANN


async def test_long_session_counts_spend_that_the_host_has_not_recorded(start_worker):
    worker = start_worker()
    caller = worker.resolve_caller(ANN, limits=(HostLimit("team", "t1", 10 * NANO, 8 * NANO),))
    assert [await worker.spend_usd(caller=caller) for _ in range(2)] == [200, 200]
    # `set_marker` returns None once the stored offset has expired.
    set_marker = worker.store.budget.set_marker

    async def set_expired_marker(*args, **kwargs):
        await set_marker(*args, **kwargs)

    worker.store.budget.set_marker = set_expired_marker
    assert await worker.spend_usd(caller=caller) == 402


async def test_stale_session_is_not_mistaken_for_a_reset(start_worker):
    worker = start_worker()

    def build_caller(spent):
        return worker.resolve_caller(
            ANN, limits=(HostLimit("team", "t1", 10 * NANO, spent * NANO),)
        )

    session = build_caller(0)
    assert await worker.spend_usd(caller=session) == 200
    assert await worker.spend_usd(caller=build_caller(9)) == 200
    assert await worker.spend_usd(caller=session) == 402
