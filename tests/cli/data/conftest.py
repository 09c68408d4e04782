"""Deployments on files, Redis and PostgreSQL, for the tests of `payonce erase` and `audit`."""

import json
import uuid
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from payonce import Identity
from payonce.cli import main
from tests.asgi.harness import METERED, AppHarness
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer


def authorize_user(request):
    """The key is `TENANT:USER`. A user's alias is an email address, and a tenant is its team."""
    tenant, user = request.headers["authorization"].removeprefix("Bearer ").split(":")
    aliases = {"user": f"{user}@example.com"}
    return Identity(tenant, team=tenant, user=f"id-of-{user}", aliases=aliases)


class Deployment:
    """Without Redis, all workers are on one machine."""

    def __init__(self, root, redis, postgres):
        self.root, self.redis, self.postgres = root, redis, postgres
        self.settings = {"secret": "ab" * 32}
        if redis:
            self.settings |= {"redis_url": redis.url, "redis_prefix": uuid.uuid4().hex}
        if postgres:
            self.settings["ledger"] = postgres.create_database()

    def get_directory(self, machine):
        return self.root / (machine if self.redis else "a")

    def create_worker(self, machine="a", policy=METERED, **settings):
        directory = self.get_directory(machine)
        directory.mkdir(exist_ok=True)
        worker = AppHarness(
            directory,
            authorize=authorize_user,
            auth=None,
            policy=policy,
            **self.settings | settings,
        )
        # Commands use the system clock.
        worker.clock.set(datetime.now(UTC))
        return worker

    def run_command(self, *arguments, exit_code=0, machine="a"):
        directory = self.get_directory(machine)
        paths = {"dir": directory / "payonce", "policy_file": directory / "policy.yaml"}
        environment = {
            f"PAYONCE_{name.upper()}": str(value) for name, value in (self.settings | paths).items()
        }
        result = CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    def read_changes(self, *arguments, action=None):
        changes = json.loads(self.run_command("audit", "--json", *arguments))["changes"]
        return [change for change in changes if action in (None, change["action"])]

    def find_copies(self, name):
        """Return each file, Redis key and table that contains `name`."""
        contents = {}
        for path in self.root.glob("*/payonce/**/*"):
            with suppress(FileNotFoundError, IsADirectoryError):
                contents[str(path.relative_to(self.root))] = path.read_bytes()
        if self.redis:
            client = self.redis.client
            readers = {
                b"string": client.get,
                b"hash": client.hgetall,
                b"set": client.smembers,
                b"zset": lambda key: client.zrange(key, 0, -1),
                b"list": lambda key: client.lrange(key, 0, -1),
                b"none": lambda key: None,
            }
            for key in client.keys(f"{self.settings['redis_prefix']}:*"):
                location = key.decode().replace(self.settings["redis_prefix"], "redis")
                contents[location] = key + repr(readers[client.type(key)](key)).encode()
        if self.postgres:
            query = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'"
            for (table,) in self.execute_query(query):
                contents[table] = repr(self.execute_query(f"SELECT * FROM {table}")).encode()
        return {location for location, content in contents.items() if name.encode() in content}

    def execute_query(self, query):
        return self.postgres.execute_query(self.settings["ledger"], query)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def deployment(request, tmp_path):
    """Its parameter lists the servers, as in `redis+postgres`."""
    servers = (
        request.getfixturevalue(f"{name}_server") if name in getattr(request, "param", "") else None
        for name in ("redis", "postgres")
    )
    return Deployment(tmp_path, *servers)
