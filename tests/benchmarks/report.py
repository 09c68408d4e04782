"""Times a chargeback and the full report, against the report of an earlier commit.

    python tests/benchmarks/report.py [--records N] [--keep DIR] [--against COMMIT]

Each run is a separate process, start-up included. The ledger takes about 900 bytes a record.
Exits with 1 when a target is missed. The targets are for ten million records on two cores.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec

from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests, load_secret
from payonce.ledger.records import AttemptRecord, ReconciliationRecord, RequestRecord, StoredEntry
from payonce.runtime.stores import open_store
from payonce.tenants.names import StoredName
from payonce.utils.concurrency import run_sync
from payonce.utils.money import to_usd

MODELS = [
    ("summary", "gpt-4o-mini", "openai", "openai_chat"),
    ("review", "claude-sonnet-4-5", "anthropic", "anthropic_messages"),
    ("extract", "gemini-2.5-flash", "gemini", "gemini_generate"),
]
NAME_COUNTS = {"tenant": 200, "key": 200, "user": 100, "team": 20, "org": 2, "tag": 10}
WORKERS = 4
DAYS = 25
FIRST_DAY = date(2026, 3, 1)
# The prefix of every id. Each day is a copy of the first, with its own date and prefix.
ID_PLACEHOLDER = "@@"
CHARGEBACK = ("--by", "team,model", "--month", "2026-03", "--csv")


class LedgerRecordGenerator:
    """Generates one day: popular prompts repeat, 10% is baseline, and 1% of calls are pending."""

    def __init__(self, digests):
        self.random = random.Random(1)
        self.digests = digests
        self.stored = {}

    def generate_id(self):
        return f"{ID_PLACEHOLDER}{self.random.getrandbits(88):022x}"

    def generate_request(self, now):
        prompt_index = int(self.random.paretovariate(0.12))
        identity = {
            level: found[prompt_index % len(found)] for level, found in self.digests.items()
        }
        alias, _, _, endpoint = MODELS[prompt_index % len(MODELS)]
        cohort = self.random.choices([None, "baseline", "cache"], [15, 8.5, 76.5])[0]
        fields = {
            "tags": (identity.pop("tag"),),
            **identity,
            "time": format_time(now),
            "model_alias": alias,
            "request_id": self.generate_id(),
            "request_fingerprint": f"{hash(prompt_index):032x}",
            "cohort": cohort,
            "status": 200,
            "latency_ms": round(self.random.uniform(1, 3000), 1),
            "endpoint_family": endpoint,
            "prompt_version": "v7",
        }
        entry_id, deadline = self.stored.get(prompt_index, (None, now))
        if cohort == "cache" and deadline > now:
            outcome = self.random.choices(["hit", "joined"], [24, 1])[0]
            return [RequestRecord(**fields, outcome=outcome, accepted=True, entry_id=entry_id)]

        records = self.generate_attempt(prompt_index, fields)
        fields["reuse"] = {"request": f"{hash(prompt_index):016x}", "bytes": 2000}
        if cohort is None:
            fields["reuse"]["to_read"] = ["any_temperature"]
        if cohort != "cache":
            reason = cohort or "sampling"
            return [
                *records,
                RequestRecord(**fields, outcome="bypass", accepted=True, reason=reason),
            ]
        deadline = now + timedelta(hours=6)
        entry = StoredEntry(
            **{name: fields[name] for name in ("time", "tenant", "model_alias")},
            entry_id=self.generate_id(),
            attempt_id=records[0].attempt_id,
            bytes=self.random.randrange(400, 4000),
            deadline=format_time(deadline),
        )
        self.stored[prompt_index] = entry.entry_id, deadline
        miss = RequestRecord(**fields, outcome="miss", accepted=True, entry_id=entry.entry_id)
        return [*records, entry, miss]

    def generate_attempt(self, prompt_index, fields):
        alias, model, provider, _ = MODELS[prompt_index % len(MODELS)]
        tokens = 1200 + int(self.random.lognormvariate(7, 1))
        output = self.random.randrange(20, 800)
        cost = to_usd(tokens * 3000 + output * 15000)
        prefix, read = alias, 1024
        if alias == "review":
            prefix, read = self.generate_id(), 0
        attempt = AttemptRecord(
            **fields,
            attempt_id=self.generate_id(),
            provider=provider,
            provider_family=provider,
            model_id=model,
            stable_prefix_revision="policy-v3",
            stable_prefix_digest=prefix.ljust(32, "0"),
            input_budget=tokens + 40,
            output_budget=1024,
            estimated_cost_usd=to_usd(tokens * 3000 + 1024 * 15000),
            pricing_revision="litellm-1.108.22",
        )
        sample = self.random.random()
        if sample < 0.005:
            return [attempt]
        if sample < 0.01:
            settlement = {"settlement_state": "settled", "source": "invoice", "cost_usd": cost}
            return [attempt, ReconciliationRecord(attempt_id=attempt.attempt_id, **settlement)]
        usage = {"prompt_tokens": tokens, "completion_tokens": output}
        settled = msgspec.structs.replace(
            attempt,
            settlement_state="settled",
            usage_state="reported",
            usage_source="provider",
            cost_usd=cost,
            input_tokens=tokens,
            output_tokens=output,
            total_tokens=tokens + output,
            cache_read_tokens=read,
            cache_write_tokens=1024 - read,
            raw_usage=usage | {"prompt_tokens_details": {"cached_tokens": read}},
        )
        return [settled]


def format_time(timestamp):
    return timestamp.isoformat(timespec="milliseconds") + "Z"


def write_names(directory):
    digests = KeyedDigests(load_secret(directory))
    names = [
        StoredName(level, f"{level}-{n}")
        for level, name_count in NAME_COUNTS.items()
        for n in range(name_count)
    ]
    by_digest = {digests.hash_name(name.level, name.id): name for name in names}
    store = open_store(Settings(dir=directory, redis_url=None))
    run_sync(store.names.add(by_digest))
    store.close()
    return {
        level: [d for d, name in by_digest.items() if name.level == level] for level in NAME_COUNTS
    }


def write_ledger(directory, total, generator_type=LedgerRecordGenerator):
    (directory / "ledger").mkdir(parents=True)
    traffic = generator_type(write_names(directory))
    encode = msgspec.json.Encoder().encode_lines
    midnight = datetime.combine(FIRST_DAY, datetime.min.time())
    first_day = [bytearray() for _ in range(WORKERS)]
    written = 0
    while written < total / DAYS:
        # Up to 18:00, so that no entry's deadline is on another day.
        records = traffic.generate_request(
            midnight + timedelta(hours=18) * (written * DAYS / total)
        )
        traffic.random.choice(first_day).extend(encode(records))
        written += len(records)
    for number in range(DAYS):
        day = FIRST_DAY + timedelta(days=number)
        for worker, lines in enumerate(first_day):
            lines = lines.replace(ID_PLACEHOLDER.encode(), b"%02x" % number)
            lines = lines.replace(f"{FIRST_DAY}T".encode(), f"{day}T".encode())
            (directory / "ledger" / f"{day}-{worker:012x}-0000.jsonl").write_bytes(lines)
    os.sync()


class RunResult(NamedTuple):
    seconds: float
    megabytes: float


def run_report(title, directory, *options, source=None):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PAYONCE_")}
    if source:
        environment["PYTHONPATH"] = str(source)
    started = time.perf_counter()
    command = [sys.executable, "-m", "payonce", "report", directory, *options]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **streams) as process:
        errors = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed: {errors}")
    unit = 1 if sys.platform == "darwin" else 1024
    result = RunResult(time.perf_counter() - started, usage.ru_maxrss * unit / 1e6)
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{title:42} {result.seconds:6.2f} s {cpu:6.2f} s of CPU {result.megabytes:6.0f} MB")
    return result


def extract_commit(commit, directory):
    root = Path(__file__).parents[2]
    archive = subprocess.check_output(["git", "-C", root, "archive", commit, "plugin"])
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return Path(directory, "plugin")


def measure_targets(directory, baseline_source):
    """Returns each target, and whether it was met."""
    cache_directory = directory / "ledger.compact"
    shutil.rmtree(cache_directory, ignore_errors=True)
    first = run_report("chargeback, the first time", directory, *CHARGEBACK)
    again = run_report("chargeback, again", directory, *CHARGEBACK)
    other = run_report("another grouping", directory, "--by", "day,tag,user", "--csv")
    with max((directory / "ledger").iterdir()).open("ab") as file:
        late = RequestRecord(time=f"{FIRST_DAY}T00:00:00.000Z", request_id="late", outcome="miss")
        file.write(msgspec.json.encode(late) + b"\n")
    grown = run_report("chargeback, after a file has grown", directory, *CHARGEBACK)
    shutil.rmtree(cache_directory)
    full_report = run_report("full report, the first time", directory)
    runs = [first, again, other, grown, full_report, run_report("full report, again", directory)]
    cache_bytes = sum(path.stat().st_size for path in cache_directory.iterdir())
    print(f"Parquet cache: {cache_bytes / 1e6:.0f} MB")
    targets = {
        "the first chargeback in 15 s": first.seconds <= 15,
        "the next in 2 s": again.seconds <= 2,
        "another grouping in 2 s": other.seconds <= 2,
        "after a file has grown, in 2 s": grown.seconds <= 2,
        "under 1 GB": all(each.megabytes < 1000 for each in runs),
    }
    if baseline_source:
        before = run_report("full report, at the earlier commit", directory, source=baseline_source)
        gain = before.seconds / full_report.seconds
        targets[f"the first full report 3 times as fast ({gain:.1f})"] = gain >= 3
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--keep", type=Path, help="write the ledger here, or reuse the one here")
    parser.add_argument("--against", default="a1c4de8", help="a commit, or '' for none")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (args.keep or Path(temporary_directory, "home")).absolute()
        if not (directory / "ledger").exists():
            # In another process, since a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_ledger, directory, args.records).result()
        size = sum(path.stat().st_size for path in (directory / "ledger").iterdir())
        print(f"ledger: {size / 1e6:.0f} MB")
        targets = measure_targets(
            directory, args.against and extract_commit(args.against, temporary_directory)
        )
    for target, is_met in targets.items():
        print("met   " if is_met else "MISSED", target)
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())
