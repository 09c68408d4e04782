"""How `payonce advise` scales: `python -m tests.benchmarks.advise [REQUESTS]`."""

import gc
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from payonce import Settings
from payonce.ledger.records import AttemptRecord, RequestRecord
from payonce.ledger.writer import format_timestamp
from payonce.reports.advice import compute_advice
from payonce.reports.names import NameDirectory
from payonce.tenants.names import StoredName

START = 1_900_000_000
WEEK = 7 * 86400
RUN_ID = "0" * 12


def write_ledger(path, requests):
    """Write a week with the cache off. Most requests repeat, with one label that varies."""
    rng = random.Random(1)
    with path.open("wb") as file:
        for number in range(requests):
            prompt_index = rng.randrange(requests // 3)
            shared = {
                "time": format_timestamp(START + WEEK * number / requests),
                "request_id": f"{number:024x}",
                "tenant": f"{prompt_index % 10:032x}",
                "endpoint_family": "openai_chat",
                "model_alias": "gpt-4o",
            }
            reuse_info = {
                "off": "disabled",
                "request": f"{prompt_index:016x}",
                "labels": {RUN_ID: f"{rng.getrandbits(32):08x}"},
                "to_read": ["streams", "any_temperature"][: prompt_index % 3],
            }
            settlement = {"settlement_state": "settled", "cost_usd": "0.002"}
            attempt = AttemptRecord(attempt_id=f"a{number:023x}", **settlement, **shared)
            request_record = RequestRecord(
                outcome="bypass", reason="disabled", reuse=reuse_info, **shared
            )
            file.write(
                msgspec.json.encode(attempt) + b"\n" + msgspec.json.encode(request_record) + b"\n"
            )


def main(requests):
    # As the command does.
    gc.disable()
    with tempfile.TemporaryDirectory() as directory:
        write_ledger(Path(directory, "ledger.jsonl"), requests)
        names = NameDirectory({RUN_ID: StoredName("field", "metadata.run_id")})
        before = time.process_time()
        advice = compute_advice(Settings(dir=directory), names=names)
        seconds = time.process_time() - before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{2 * requests:,} records: {seconds:.1f} s of CPU, {peak} MiB at the peak")
    print(advice.items[0])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
