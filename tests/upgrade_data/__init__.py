"""Golden files that earlier commits wrote, and the functions that load and compare them."""

import json
from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parent


def load_redis_dump(client, path):
    """The dump maps each key to its type and value. Bytes are stored as Latin-1 text."""
    for key, value in json.loads(path.read_text()).items():
        if "string" in value:
            client.set(key, value["string"].encode("latin-1"))
        if "zset" in value:
            client.zadd(key, value["zset"])
        for field, text in value.get("hash", {}).items():
            client.hset(key, field, text.encode("latin-1"))


def select_expected_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, at every depth."""
    if isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [select_expected_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual
