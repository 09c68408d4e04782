"""Sends a month of synthetic requests through the middleware, for `payonce demo --console`."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from starlette.requests import HTTPConnection

from payonce.asgi.middleware import PayOnceMiddleware
from payonce.config.settings import Settings
from payonce.tenants.callers import Identity
from payonce.testing import Provider, serve

_SECONDS_PER_DAY = 86400
_DAY_COUNT = 30
_POLICY = """
prices:
  atlas-pro: {input_cost_per_token: 20e-6, output_cost_per_token: 120e-6}
  atlas: {input_cost_per_token: 10e-6, output_cost_per_token: 60e-6}
  atlas-mini: {input_cost_per_token: 4e-6, output_cost_per_token: 24e-6}
"""


class DemoTeam(NamedTuple):
    name: str
    users: tuple[str, ...]
    model: str
    requests_per_day: int
    # Distinct prompts per day. A lower count gives a higher hit rate.
    prompt_count: int
    extra_fields: dict[str, Any]
    period: str
    # The fraction of the budget limit that the console shows as used.
    budget_utilization: float


_TEAMS = (
    DemoTeam("support", ("helpdesk", "widget"), "atlas", 42, 14, {}, "month", 0.46),
    DemoTeam("search", ("indexer", "ranker"), "atlas-mini", 36, 16, {}, "month", 0.27),
    DemoTeam("evals", ("nightly",), "atlas", 21, 8, {"temperature": 0.7}, "week", 0.93),
    DemoTeam("agents", ("coder", "reviewer"), "atlas-pro", 9, 9, {"stream": True}, "day", 0.82),
    DemoTeam("research", ("notebook",), "atlas-pro", 8, 12, {}, "month", 0.61),
)
# The error status of a team's first request of a day, by (days ago, team).
_ERROR_STATUSES = {(0, "research"): 504, (1, "evals"): 504, (3, "agents"): 524}
# One agent loops from 14:00 UTC on this day.
_SPIKE_DAYS_AGO = 6
_SPIKE_REQUEST_COUNT = 45


class _OffsetClock:
    """Runs in real time, offset into the past by `set_time`."""

    def __init__(self) -> None:
        self._offset_seconds = 0.0

    def __call__(self) -> float:
        return time.time() - self._offset_seconds

    def set_time(self, timestamp: float) -> None:
        self._offset_seconds = max(time.time() - timestamp, 0)


@contextmanager
def serve_demo_proxy(directory: Path, token: str) -> Iterator[str]:
    """Start a proxy on loopback, send the synthetic requests through it, and yield its URL."""
    policy = directory / "policy.yaml"
    policy.write_text(_POLICY)
    settings = Settings(
        dir=directory, policy_file=policy, cache_enabled=True, cache_ttl="1d", admin_token=token
    )
    provider = Provider(record=False)
    clock = _OffsetClock()
    app = PayOnceMiddleware(provider, authorize=_identify_caller, settings=settings, clock=clock)
    with serve(app) as url, httpx.Client(base_url=url, timeout=60) as client:
        rng = random.Random(1)
        for timestamp, team, prompt, error_status in _generate_requests(rng):
            clock.set_time(timestamp)
            provider.reset()
            if error_status:
                provider.script(status=error_status)
            provider.script(input_tokens=900, output_tokens=rng.randrange(3000, 8000))
            _send_request(client, team, rng.choice(team.users), prompt)
        clock.set_time(time.time())
        client.headers["authorization"] = f"Bearer {token}"
        for team in _TEAMS:
            _set_budget(client, team)
        # The worst case of this request exceeds what is left of its team's budget.
        evals = _TEAMS[2]._replace(extra_fields={"max_tokens": 100_000})
        _send_request(client, evals, "nightly", "A long question")
        yield url


async def _identify_caller(connection: HTTPConnection) -> Identity:
    team, _, user = connection.headers.get("authorization", "visitor").partition("/")
    return Identity(team, team=team, user=user)


def _generate_requests(rng: random.Random) -> list[tuple[float, DemoTeam, str, int | None]]:
    """Return (timestamp, team, prompt, error_status) in time order. Weekends have half the load."""
    now = time.time()
    requests = []
    for days_ago in range(_DAY_COUNT):
        midnight = now - now % _SECONDS_PER_DAY - days_ago * _SECONDS_PER_DAY
        load_factor = (1 - days_ago / 60) * rng.uniform(0.8, 1.2)
        if time.gmtime(midnight).tm_wday >= 5:
            load_factor /= 2
        for team in _TEAMS:
            for number in range(max(1, round(team.requests_per_day * load_factor))):
                timestamp = midnight + rng.triangular(0.2, 0.9) * min(
                    _SECONDS_PER_DAY, now - midnight
                )
                error_status = None if number else _ERROR_STATUSES.get((days_ago, team.name))
                prompt = f"Question {days_ago}.{rng.randrange(team.prompt_count)}"
                if error_status:
                    prompt = f"A hard question {days_ago}"
                requests.append((timestamp, team, prompt, error_status))
    spike_start = now - now % _SECONDS_PER_DAY - _SPIKE_DAYS_AGO * _SECONDS_PER_DAY + 14 * 3600
    coder = _TEAMS[3]._replace(users=("coder",))
    for number in range(_SPIKE_REQUEST_COUNT):
        requests.append((spike_start + number * 70, coder, f"Step {number}", None))
    return sorted(requests, key=lambda request: request[0])


def _send_request(client: httpx.Client, team: DemoTeam, user: str, prompt: str) -> None:
    messages = [{"role": "user", "content": prompt}]
    body = {"model": team.model, "messages": messages, "temperature": 0, "max_tokens": 10_000}
    headers = {"authorization": f"{team.name}/{user}"}
    client.post("/v1/chat/completions", json=body | team.extra_fields, headers=headers)


def _set_budget(client: httpx.Client, team: DemoTeam) -> None:
    """Derive the limit from the team's spend, so that utilization is the same on any date."""
    rule = {"per": "team", "name": team.name, "period": team.period}
    client.put("/api/config/budget", json=rule | {"limit": "1000"}).raise_for_status()
    budgets = client.get("/api/config/budgets").json()["data"]["budgets"]
    (budget,) = (item for item in budgets if item["name"] == team.name)
    limit = (float(budget["spent"]) + float(budget["pending"])) / team.budget_utilization
    client.put("/api/config/budget", json=rule | {"limit": f"{limit:.2g}"}).raise_for_status()
