"""Lua script loading, and the names of Redis keys and of their local backup files."""

from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

from payonce.config.settings import Settings

# In the order of KEYS in the budget scripts.
BUDGET_KEYS = ("book", "holds", "due", "checkpoints")
SECRET_KEY = "secret"


def build_key_prefix(settings: Settings, part: Literal["cache", "budget", "service"]) -> str:
    """The braces are a hash tag, which puts all keys of `part` on one cluster node."""
    return f"{settings.redis_prefix}:{{{part}}}:"


def get_names_backup_path(settings: Settings) -> Path:
    return settings.dir / "redis" / f"{settings.redis_prefix}.names.db"


def get_local_state_path(
    settings: Settings, subject: Literal["budget", "checkpoints", "rules", "secret"]
) -> Path:
    return settings.dir / "redis" / f"{settings.redis_prefix}.{subject}.json"


ScriptArgument = str | bytes | int


class LuaScript(NamedTuple):
    source: bytes
    sha: str


class ScriptCall(NamedTuple):
    script: LuaScript
    keys: Sequence[bytes]
    args: Sequence[ScriptArgument]


def load_script(*names: str) -> LuaScript:
    """Concatenate Lua files. The name `cache/get` refers to `payonce/cache/lua/get.lua`."""
    paths = (files("payonce") / f"{name.replace('/', '/lua/', 1)}.lua" for name in names)
    source = b"\n".join(path.read_bytes() for path in paths)
    return LuaScript(source, sha1(source, usedforsecurity=False).hexdigest())
