"""The levels at which a caller is identified, and the hash that replaces an API key."""

from hashlib import sha256
from typing import Literal, get_args

Level = Literal["tenant", "key", "user", "team", "org", "end_user"]
LEVELS: tuple[Level, ...] = get_args(Level)
BudgetLevel = Literal[Level, "session", "tag"]
BUDGET_LEVELS: tuple[BudgetLevel, ...] = get_args(BudgetLevel)


def hash_sha256(text: str) -> str:
    """Return the hex SHA-256 of `text`, which is the id of a tenant identified by an API key."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()
