import pytest

from tests.simulation.billing_provider import OUTAGES
from tests.simulation.day import LIMIT, simulate_day

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(1, 21))
def test_overspend_is_bounded_and_no_light_tenant_is_locked_out(tmp_path, seed):
    tenants, call_counts = simulate_day(tmp_path, seed)
    assert all(call_counts[kind] >= 5 for kind in (*OUTAGES, "streamed", "not_streamed"))
    light_tenants = [tenant for tenant in tenants if tenant.true_bill < LIMIT / 2]
    refused_tenants = [tenant for tenant in tenants if tenant.bill_at_first_402 is not None]
    assert len(light_tenants) >= 2 and len(refused_tenants) >= 2

    for tenant in tenants:
        assert tenant.settled == pytest.approx(tenant.reported_cost), tenant
        assert tenant.true_bill <= LIMIT + tenant.unknown_cost, tenant
        # A detached call has no reservation, so only a connected client's call causes a 429.
        assert all(tenant.open_requests_at_429), tenant
    for tenant in refused_tenants:
        assert tenant.bill_at_first_402 >= LIMIT / 2, tenant
    for tenant in light_tenants:
        assert tenant.final_status == 200, tenant


def test_the_overspend_bound_is_exceeded_if_disconnects_cancel_calls(tmp_path):
    tenants, _ = simulate_day(tmp_path, seed=1, on_disconnect="cancel")
    assert any(tenant.true_bill > LIMIT + tenant.unknown_cost for tenant in tenants)


def test_a_seed_gives_the_same_day_every_time(tmp_path):
    first, second = (simulate_day(tmp_path / name, seed=2) for name in "ab")
    assert first == second
