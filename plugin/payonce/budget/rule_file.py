"""Stores the admin API's budget rules in a JSON file, separate from budget.db."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from payonce.utils.concurrency import run_in_thread
from payonce.utils.errors import StoreError
from payonce.utils.files import SharedJsonFile


class FileRuleStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = SharedJsonFile(path, dict[str, str], dict)
        self._last_read: tuple[bytes, dict[str, str]] = (b"{}", {})

    def get_last_known(self) -> Mapping[str, str] | None:
        try:
            return self._read_rules()
        except (OSError, ValueError):
            return None

    async def get_all(self) -> Mapping[str, str]:
        try:
            return await run_in_thread(self._read_rules)
        except (OSError, ValueError) as error:
            raise StoreError("budget_rules", f"{self._path}: {error}") from error

    async def put(self, key: str, rule: str | None) -> None:
        def update_rules(rules: dict[str, str]) -> dict[str, str]:
            rules.pop(key, None)
            if rule is not None:
                rules[key] = rule
            return rules

        try:
            await run_in_thread(self._file.update, update_rules)
        except OSError as error:
            raise StoreError("budget_rules", error) from error

    def _read_rules(self) -> dict[str, str]:
        """Raise on a corrupt file, since treating it as empty would remove every limit."""
        last_content, rules = self._last_read
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            content = b"{}"
        if content != last_content:
            rules = msgspec.json.decode(content, type=dict[str, str])
            self._last_read = (content, rules)
        return rules
