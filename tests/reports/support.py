"""Seeded ledgers with duplicates and reconciliations, and runners for `payonce report`."""

import csv
import io
import json
import random
from datetime import datetime, timedelta

import msgspec
from click.testing import CliRunner
from msgspec.structs import replace

from payonce.cli import main
from payonce.config.settings import Settings
from payonce.ledger.digests import KeyedDigests, load_secret
from payonce.ledger.records import (
    WORKER_DIED,
    AttemptRecord,
    ReconciliationRecord,
    RequestRecord,
    StoredEntry,
)
from payonce.runtime.stores import open_store
from payonce.tenants.names import StoredName
from payonce.utils.concurrency import run_sync
from payonce.utils.money import to_usd

encode_lines = msgspec.json.Encoder().encode_lines


def run_report(*arguments, status=0, **options):
    result = CliRunner().invoke(
        main, ["report", *map(str, arguments)], catch_exceptions=False, **options
    )
    assert result.exit_code == status, result.output
    return result


def run_json_report(*arguments, **options):
    return json.loads(run_report(*arguments, "--json", **options).stdout)


def run_csv_report(*arguments, **options):
    return list(csv.DictReader(io.StringIO(run_report(*arguments, "--csv", **options).stdout)))


class DataDirectoryBuilder:
    """Writes a PAYONCE_DIR as a proxy would: digests in the ledger, and names in the store."""

    def __init__(self, directory):
        (directory / "ledger").mkdir(parents=True)
        self.directory = directory
        self.digests = KeyedDigests(load_secret(directory))
        self.requests = 0

    def add_name(self, level, id, alias=None, hashed_id=None):
        digest = self.digests.hash_name(level, hashed_id or id)
        store = open_store(Settings(dir=self.directory))
        run_sync(store.names.add({digest: StoredName(level, id, alias)}))
        store.close()
        return digest

    def add_request(self, outcome, *attempts, request_fields=None, store=None, **shared):
        """Each attempt is a settled cost or a dict of fields."""
        self.requests += 1
        request_id = f"{self.directory.name}{self.requests}"
        time = shared.setdefault("time", "2027-01-15T12:00:00.000Z")
        shared = {"model_alias": "chat", "request_id": request_id} | shared
        records = [RequestRecord(outcome=outcome, accepted=True, **shared, **request_fields or {})]
        for index, attempt in enumerate(attempts, 1):
            if isinstance(attempt, str):
                attempt = {"cost_usd": attempt, "input_tokens": 100, "output_tokens": 10}
            own = {"settlement_state": "settled", "provider": "openai"} | shared | attempt
            attempt_id = f"{request_id}-{index}"
            records.append(AttemptRecord(attempt_id=attempt_id, route_attempt=index, **own))
        if store:
            records.append(StoredEntry(time=time, entry_id=store, attempt_id=attempt_id))
        with (self.directory / "ledger" / "day.jsonl").open("ab") as file:
            file.write(encode_lines(records))

    def render_csv(self, by, *options):
        return run_report(self.directory, "--by", by, "--csv", *options).stdout.splitlines()[1:]

    def render_text(self, *options, status=0):
        return " ".join(run_report(self.directory, *options, status=status).output.split())


def generate_records(seed, requests=300):
    rng = random.Random(seed)
    choose = rng.choice
    cohorts = choose([[None], [None, "cache", "cache", "baseline"]])
    records, entries = [], ["gone"]

    def draw_time():
        timestamp = datetime(2026, 2, 27) + timedelta(seconds=rng.randrange(5 * 86400))
        return timestamp.isoformat(timespec="milliseconds") + "Z"

    def draw_amount():
        if rng.random() < 0.1:
            return choose([None, "0", "1e-12", "0.0000000015", "2.5E-7"][: 2 + 3 * (seed % 2)])
        return to_usd(rng.randrange(10 ** rng.randrange(1, 13)))

    def draw_tokens():
        names = "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"
        return {name: choose([None, 0, rng.randrange(9000), rng.randrange(9000)]) for name in names}

    for number in range(requests):
        shared = {"time": draw_time(), "tenant": choose([None, "a", "b", "c"])}
        shared["model_alias"] = choose([None, "chat", "it's", "gpt", "é\\"])
        request = shared | {"request_id": f"r{number}", "cohort": choose(cohorts)}
        request["prompt_version"] = choose([None, "v1"])
        request["team"] = choose([None, "t1", "t2"])
        request["tags"] = choose([None, (), ("x",), ("x", "y"), ("y", "x", "x")])
        outcome = choose(["hit", "hit", "joined", "miss", "miss", "miss", "bypass", "refused"])
        request_record = RequestRecord(**request, outcome=outcome, accepted=rng.random() < 0.9)
        records.append(request_record)
        if outcome in ("hit", "joined"):
            request_record.entry_id = choose(entries)
            continue
        request_record.reason = choose([None, "", "sampling", "truncated"])
        if outcome == "miss":
            request_record.outcome = choose(["miss", "partial"])
            request_record.inputs_reused = choose([0, 3])
            request_record.reused_usd = (
                choose([None, "0.25"]) if request_record.inputs_reused else None
            )
            request_record.would_hit = choose([None, None, True, False])

        for index in range(1, choose([2, 2, 3])):
            attempt = AttemptRecord(
                **request | {"time": choose([shared["time"], draw_time()])},
                **draw_tokens(),
                attempt_id=f"a{number}-{index}",
                route_attempt=index,
                attempt_scope=choose(["upstream_call", "upstream_call", "host_call"]),
                provider=choose([None, "openai", "azure"]),
                model_id=choose([None, "", "gpt", "claude"]),
                endpoint_family=choose(["chat", "messages"]),
                stable_prefix_digest=choose([None, "p", f"p{number}"]),
                stable_prefix_revision=choose([None, "", "1", "2"]),
                settlement_state=choose(
                    ["settled"] * 4 + ["pending"] * 2 + ["released", "refused"]
                ),
                estimated_cost_usd=draw_amount(),
            )
            if attempt.settlement_state == "settled":
                attempt.cost_usd = draw_amount()
            attempt.exposure_usd = choose([None, "0.001"])
            attempt.would_refuse = choose([None, None, None, "budget_exceeded"])
            recovered = replace(attempt, settlement_state="pending", error_class=WORKER_DIED)
            recovered = replace(recovered, cost_usd=None, estimated_cost_usd="7")
            records += choose(
                [[attempt]] * 5 + [[recovered], [recovered, attempt], [recovered, recovered]]
            )
            timestamp = draw_time()
            for source in rng.sample(["invoice", "usage", "hand"], choose([0, 0, 0, 1, 3])):
                state = choose(["settled", "settled", "released"])
                reconciliation = ReconciliationRecord(
                    **draw_tokens(),
                    time=choose([timestamp, draw_time()]),
                    attempt_id=attempt.attempt_id,
                    settlement_state=state,
                    source=source,
                )
                if state == "settled":
                    reconciliation.cost_usd = draw_amount()
                records.append(reconciliation)
        if outcome == "miss" and rng.random() < 0.7:
            request_record.entry_id = f"e{number}"
            entries.append(request_record.entry_id)
            stored = {"bytes": rng.randrange(999), "deadline": choose(["2020", "2999"])}
            attempt_id = attempt.attempt_id
            records.append(
                StoredEntry(**shared, **stored, entry_id=entries[-1], attempt_id=attempt_id)
            )
    records += rng.sample(records, requests // 10)
    rng.shuffle(records)
    return records
