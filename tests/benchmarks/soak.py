"""Send mixed requests from many tenants to a loopback server, then check its final state.

python -m tests.benchmarks.soak [--store redis]. Linux only. Exits with 1 if a check fails.
"""

import asyncio
import json
import random
import re
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from decimal import Decimal
from itertools import islice, takewhile
from pathlib import Path

import click
import uvloop

from payonce.ledger.reader import LedgerReader
from payonce.ledger.records import AttemptRecord, RequestRecord
from tests.faults.harness import get_budget, get_fault_counts, request_admin
from tests.redis_server import HOST, RedisServer
from tests.support import create_uvicorn_server

MB = 1 << 20
CONNECTIONS = 32
SAMPLES = 10
# The store's bound: each entry with its indexes, plus SQLite's log or the attempts in Redis.
ENTRY_BYTES, ENTRY_OVERHEAD, MAX_LOG_BYTES, ATTEMPT_BYTES = 1024, 1024, 64 * MB, 150
MEMORY_GROWTH = 0.1

CHAT = b'{"model":"gpt-4o-mini","max_tokens":50,"messages":[{"role":"user","content":"%s"}],'
KINDS = [
    (b"/v1/chat/completions", CHAT + b'"temperature":0}'),
    (b"/v1/chat/completions", CHAT + b'"temperature":0,"stream":true}'),
    (b"/v1/embeddings", b'{"model":"text-embedding-3-small","input":"%s"}'),
]
SAMPLED = (b"/v1/chat/completions", CHAT + b'"temperature":1}')
HEAD = b"POST %s HTTP/1.1\r\nhost: soak\r\nauthorization: %s\r\ncontent-length: %d\r\n\r\n"
LENGTH = re.compile(rb"content-length: (\d+)")
CACHE_STATUS = re.compile(rb"cache-status: payonce; (?:fwd=)?(?:miss; (?=collapsed))?(\w+)")


def generate_requests(count, tenants):
    """All tenants send the same prompts, which exposes a cache key that omits the tenant."""
    rng = random.Random(0)
    for _ in range(count):
        sample = rng.random()
        number = rng.randrange(6 if sample < 0.7 else 100_000)
        kind, prompt = KINDS[number % len(KINDS)], b"question %d" % number
        if sample > 0.98:
            prompt = b"fail %d" % rng.choice((429, 500))
        elif sample > 0.95:
            kind = SAMPLED
        yield b"tenant-%d" % rng.randrange(tenants), prompt, *kind


async def run_client(port, requests, outcome_counts):
    reader, writer = await asyncio.open_connection(HOST, port)
    for tenant, prompt, path, template in requests:
        body = template % prompt
        writer.write(HEAD % (path, tenant, len(body)) + body)
        head = await reader.readuntil(b"\r\n\r\n")
        if length := LENGTH.search(head):
            response = await reader.readexactly(int(length[1]))
        else:
            response = await reader.readuntil(b"\r\n0\r\n\r\n")
        status = head[9:12].decode()
        if status == "200" and path == b"/v1/embeddings":
            response = bytes(map(int, json.loads(response)["data"][0]["embedding"]))
        if status != "200":
            outcome_counts[status] += 1
        elif b"<%s|%s>" % (tenant, prompt) in response:
            outcome_counts[CACHE_STATUS.search(head)[1].decode()] += 1
        else:
            outcome_counts["wrong" if b"<%s|" % tenant in response else "cross-tenant"] += 1
    writer.close()


async def run_clients(port, requests, outcome_counts):
    async with asyncio.timeout(600):
        await asyncio.gather(
            *(run_client(port, requests, outcome_counts) for _ in range(CONNECTIONS))
        )


def get_memory_bytes(server):
    """Return the total RSS of the server and its workers."""
    pid = server.process.pid
    pids = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) << 10 for status in statuses)


def get_disk_bytes(directory, pattern):
    total = 0
    for path in directory.glob(pattern):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def sum_ledger(directory):
    sums, request_count = defaultdict(Decimal), 0
    for record in LedgerReader([directory]).iter_records():
        request_count += isinstance(record, RequestRecord)
        if isinstance(record, AttemptRecord):
            amount = record.cost_usd or record.exposure_usd or 0
            sums[record.settlement_state] += Decimal(amount)
    return {"spent": sums["settled"], "held": 0, "pending": sums["pending"]}, request_count


def run_soak(server, redis, count, tenants, entries, seconds):
    """Prints a row after each tenth, and returns each check with whether it passed."""
    work, outcome_counts, started = generate_requests(count, tenants), Counter(), time.monotonic()
    requests_before_deadline = takewhile(lambda _: time.monotonic() < started + seconds, work)
    rss, cache, sizes = [], [], []
    print("requests  seconds  memory MB  entries  store MB  budget MB  ledger MB")
    for _ in range(SAMPLES):
        uvloop.run(
            run_clients(
                server.port, islice(requests_before_deadline, -(-count // SAMPLES)), outcome_counts
            )
        )
        rss.append(get_memory_bytes(server))
        sizes.append(request_admin(server)["size"])
        cache.append(
            redis.client.info()["used_memory"]
            if redis
            else get_disk_bytes(server.directory, "cache/*")
        )
        budget_bytes, ledger = (
            get_disk_bytes(server.directory, name) for name in ("budget.db*", "ledger/*")
        )
        print(
            f"{outcome_counts.total():8}{time.monotonic() - started:9.0f}"
            f"{rss[-1] / MB:11.1f}{sizes[-1]:9}"
            f"{cache[-1] / MB:10.1f}{budget_bytes / MB:11.1f}{ledger / MB:11.1f}",
            flush=True,
        )
    print(
        "outcomes:",
        dict(outcome_counts.most_common()),
        "faults:",
        get_fault_counts(server) or "none",
    )

    sums, request_count = sum_ledger(server.directory)
    totals = {name: Decimal(amount) for name, amount in get_budget(server).items() if name in sums}
    growth = rss[-1] / rss[SAMPLES // 2 - 1] - 1
    bound = entries * (ENTRY_BYTES + ENTRY_OVERHEAD)
    bound += 16 * MB + count * ATTEMPT_BYTES if redis else MAX_LOG_BYTES
    return {
        f"requests: {outcome_counts.total()} of {count}": outcome_counts.total() == count,
        f"cross-tenant responses: {outcome_counts['cross-tenant']}": not outcome_counts[
            "cross-tenant"
        ],
        f"responses to another prompt: {outcome_counts['wrong']}": not outcome_counts["wrong"],
        f"memory over the second half: {growth:+.1%}": growth < MEMORY_GROWTH,
        f"most entries: {max(sizes)} of {entries}": max(sizes) <= entries,
        f"largest store: {max(cache) / MB:.0f} of {bound / MB:.0f} MB": max(cache) <= bound,
        f"request records in the ledger: {request_count}": request_count == outcome_counts.total(),
        f"budget ({format_amounts(totals)}) equals ledger ({format_amounts(sums)})": totals == sums,
    }


def format_amounts(amounts):
    return ", ".join(f"{name} ${amount}" for name, amount in amounts.items())


@click.command(help=__doc__)
@click.option("--store", type=click.Choice(["disk", "redis"]), default="disk")
@click.option("--requests", "count", type=click.IntRange(SAMPLES, 5_000_000), default=500_000)
@click.option("--tenants", type=click.IntRange(2), default=1000)
@click.option("--entries", type=click.IntRange(1), default=100_000)
@click.option("--workers", type=click.IntRange(1, 16), default=2)
@click.option("--seconds", type=click.IntRange(1, 3600), default=900, help="Stop after this long.")
def main(store, count, tenants, entries, workers, seconds):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(directory / "redis")) if store == "redis" else None
        env = {
            "PAYONCE_REDIS_URL": redis.url if redis else "",
            "PAYONCE_CACHE_ENABLED": "true",
            "PAYONCE_CACHE_SKIP_STREAMING": "false",
            "PAYONCE_CACHE_MAX_SIZE": entries,
            "PAYONCE_CACHE_MAX_BYTES": entries * ENTRY_BYTES,
            "PAYONCE_BUDGET_TOTAL": 100_000,
            "PAYONCE_BUDGET_PER_TENANT": 1000,
            "PAYONCE_BUDGET_PERIOD": "month",
        }
        app = "tests.apps.soak_host:app"
        server = stack.enter_context(create_uvicorn_server(directory, app, env, workers=workers))
        server.wait_for_workers(workers)
        checks = run_soak(server, redis, count, tenants, entries, seconds)
    for check, passed in checks.items():
        print("ok    " if passed else "FAILED", check)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
