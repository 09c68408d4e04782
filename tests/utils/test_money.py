import random
from decimal import Decimal, InvalidOperation

import pytest

from payonce.utils.money import to_nanos, to_usd


def test_nanodollars_survive_a_round_trip():
    rng = random.Random(1)
    for _ in range(2000):
        nanos = rng.randrange(-(10 ** rng.randrange(18)), 10 ** rng.randrange(18))
        assert Decimal(to_usd(nanos)) * 10**9 == nanos
        assert to_nanos(to_usd(nanos)) == nanos


@pytest.mark.parametrize(
    ("usd", "expected"),
    [
        *(("0", 0), ("12", 12 * 10**9), (".5", 500_000_000), ("5.", 5 * 10**9)),
        *(("1e-3", 10**6), (" 1.5", 1_500_000_000), ("0.0000000001", 1), ("-0.0000000011", -1)),
    ],
)
def test_a_string_is_rounded_up_to_a_whole_nanodollar(usd, expected):
    assert to_nanos(usd) == expected


@pytest.mark.parametrize("usd", ["", ".", "1.2.3"])
def test_a_string_that_is_no_number_is_rejected(usd):
    with pytest.raises(InvalidOperation):
        to_nanos(usd)
