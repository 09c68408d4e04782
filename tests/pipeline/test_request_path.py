"""The amount of code that one request runs through."""

import pytest

from tests.benchmarks.request_path import ROOT, BenchmarkProcess

MAX_FILES_PER_MISS = 41


@pytest.mark.slow
def test_a_middleware_miss_runs_through_at_most_41_files(tmp_path):
    child = BenchmarkProcess(ROOT / "plugin", tmp_path / "child")
    try:
        # The first round populates the caches that depend only on the caller or the model.
        child.call("measure_round", "miss")
        call_counts = child.call("count_calls_by_file", "miss")
    finally:
        child.close()
    assert "pipeline/settlement.py" in call_counts
    assert len(call_counts) <= MAX_FILES_PER_MISS, sorted(call_counts)
