"""Checks Redis without opening the budget store, whose reads may mark the totals as lost."""

from collections.abc import Iterator
from hashlib import sha1
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import Redis, exceptions

from payonce.backends.redis_node import RedisNodeConnection
from payonce.backends.redis_scripts import (
    BUDGET_KEYS,
    SECRET_KEY,
    build_key_prefix,
    get_local_state_path,
    load_script,
)
from payonce.backends.redis_url import parse_endpoint
from payonce.budget.redis_journal import WritePosition
from payonce.budget.sqlite.check import report_lost_totals
from payonce.config.settings import Settings
from payonce.utils.errors import ConfigError
from payonce.utils.files import SharedJsonFile
from payonce.utils.findings import CheckFinding, report_error, report_ok, report_warning

# Replaces `call` in the store's script, so that it detects lost totals but writes nothing.
_READ_ONLY_PRELUDE = b"""
local function call(command, ...)
  if command == 'HMGET' or command == 'HLEN' or command == 'ZCARD' or command == 'TIME' then
    return redis.call(command, ...)
  end
end
"""
_READ_TOTALS_SCRIPT = (
    load_script("backends/now").source
    + _READ_ONLY_PRELUDE
    + load_script("budget/budget_state", "budget/totals").source
)
_TEST_WRITE_SCRIPT = "return redis.call('SET', KEYS[1], '', 'PX', 1)"


def check_redis(
    settings: Settings, secret: bytes | None, *, has_budgets: bool
) -> Iterator[CheckFinding]:
    assert settings.redis_url is not None
    url = settings.redis_url.get_secret_value()
    try:
        endpoint = parse_endpoint(url)
    except ConfigError as error:
        yield report_error(f"{error}.", "Correct the URL.")
        return
    budget_prefix = build_key_prefix(settings, "budget")
    secret_key = build_key_prefix(settings, "service") + SECRET_KEY
    # In a cluster, the two keys may be on different nodes.
    budget_route = RedisNodeConnection(endpoint, budget_prefix.encode())
    secret_route = RedisNodeConnection(endpoint, secret_key.encode())
    try:
        client: Any = budget_route.connect()
        client.eval(_TEST_WRITE_SCRIPT, 1, f"{budget_prefix}doctor")
        yield report_ok("Redis is reachable, runs scripts and accepts writes.")
        yield _check_totals(client, settings, budget_prefix)
        yield from _check_secret(secret_route.connect(), secret, secret_key)
        if has_budgets:
            yield from _check_durability(client)
    except (exceptions.RedisError, OSError) as error:
        reason = _redact_passwords(str(error), url).rstrip(".")
        yield report_error(f"Redis cannot be used: {reason}.", _get_remediation(error))
    finally:
        budget_route.disconnect()
        secret_route.disconnect()


def _check_totals(client: Any, settings: Settings, prefix: str) -> CheckFinding:
    """The totals are lost if Redis is behind the write position stored on this machine."""
    path = get_local_state_path(settings, "budget")
    write_position = WritePosition()
    if path.is_file():
        write_position = SharedJsonFile(path, WritePosition, WritePosition).read()
    keys = [prefix + name for name in BUDGET_KEYS]
    *_, totals = client.eval(_READ_TOTALS_SCRIPT, len(keys), *keys, *write_position, "[]")
    if totals == b"lost":
        return report_lost_totals("Redis")
    return report_ok("No loss of the budgets' totals was detected in Redis.")


def _check_secret(client: Redis, secret: bytes | None, key: str) -> Iterator[CheckFinding]:
    """A secret file is not compared: a worker replaces it with the one in Redis."""
    stored_secret, checksum = client.hmget(key, ["secret", "checksum"])
    if not secret:
        return
    own_checksum = sha1(secret, usedforsecurity=False).hexdigest().encode()
    if (checksum or stored_secret) not in (None, secret, own_checksum):
        yield report_error(
            "PAYONCE_SECRET differs from the secret stored in Redis, so a worker will not start.",
            "Set it as on the other machines. To start with no data, change PAYONCE_REDIS_PREFIX.",
        )


def _check_durability(client: Any) -> Iterator[CheckFinding]:
    try:
        info = client.info()
    except exceptions.ResponseError:
        yield report_warning(
            "Redis refuses INFO, so the cache cannot measure the memory to reserve for budgets, "
            "or detect a failover.",
            "Give the Redis user `+info`.",
        )
        return
    if info.get("aof_enabled") == 0:
        yield report_warning(
            "Redis keeps no append-only file, so a restart loses the budgets' latest totals.",
            "Set `appendonly yes` on the server.",
        )
    eviction = str(info.get("maxmemory_policy"))
    if info.get("maxmemory") and eviction.startswith("allkeys"):
        yield report_warning(
            f"Under `{eviction}`, other programs' keys can make Redis evict the budgets.",
            "Set `maxmemory-policy volatile-lru` on the server.",
        )


def _get_remediation(error: Exception) -> str:
    if isinstance(error, exceptions.AuthenticationError):
        return "Correct the user and the password in PAYONCE_REDIS_URL."
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | OSError):
        return "Start the server, or correct its address in PAYONCE_REDIS_URL."
    if "newer payonce" in str(error):
        return "Upgrade payonce."
    return (
        "Point PAYONCE_REDIS_URL at a primary that has free memory, as a user who may run "
        "scripts on the keys under PAYONCE_REDIS_PREFIX."
    )


def _redact_passwords(message: str, url: str) -> str:
    """A server with AUTH disabled quotes the command's arguments in its error."""
    parts = urlsplit(url)
    passwords = [value for name, value in parse_qsl(parts.query) if name.endswith("password")]
    passwords.append(unquote(parts.password or ""))
    for password in filter(None, passwords):
        message = message.replace(password, "***")
    return message
