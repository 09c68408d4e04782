"""The search's partitioned replays give the scores of a replay of all requests."""

import random

import pytest

from payonce.reports.advice.replay import CacheSimulator, ReplayConfig
from payonce.reports.advice.search import ConfigChange, find_best_config
from payonce.reports.advice.traffic import UNBOUNDED, ReplayRequest, RequestSource, ReuseProfile

FLAGS = ("streams", "any_temperature", "tool_calls")


def generate_requests(seed):
    """Requests with one key may need different flags, to read and to store."""
    rng = random.Random(seed)
    source = RequestSource("tenant", None, "model", "chat")
    flag_sets = [frozenset(), *(frozenset({flag}) for flag in FLAGS)]
    profiles = [
        ReuseProfile(source, read, read | store, UNBOUNDED, UNBOUNDED, (), False)
        for read in flag_sets
        for store in flag_sets
    ]
    return [
        ReplayRequest(time, rng.choice(profiles), rng.randrange(150), (), None, 1, 0, cost=time)
        for time in range(400)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_gain_of_each_flag_equals_that_of_full_replays(seed):
    requests = generate_requests(seed)
    advice = find_best_config(requests, ReplayConfig(frozenset(), 3600, frozenset()), (), {})

    def compute_score(flags):
        config = advice.config._replace(flags=frozenset(flags))
        return CacheSimulator(lambda source: config).replay_requests(requests)

    assert advice.gains == {
        ConfigChange("flag", flag): compute_score(FLAGS).compute_gain(
            compute_score(set(FLAGS) - {flag})
        )
        for flag in FLAGS
    }
