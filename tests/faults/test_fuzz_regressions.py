"""The fuzz targets on fixed seeds. Add each input that `python -m tests.fuzz` finds here."""

from random import Random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_passes_on_the_first_50_seeds(target):
    for seed in range(50):
        assert len(list(TARGETS[target](Random(seed)))) == 1
