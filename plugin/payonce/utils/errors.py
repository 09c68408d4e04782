"""Exceptions and error message helpers that several packages use."""

import difflib


class ConfigError(ValueError):
    """An invalid setting or policy, which prevents start-up."""


def format_validation_message(message: str) -> str:
    return message.removeprefix("Value error, ")


def suggest_name(name: str, known_names: list[str]) -> str:
    matches = difflib.get_close_matches(name, known_names, n=1)
    return f"; did you mean {matches[0]}?" if matches else ""


class StoreError(Exception):
    """`error_code` labels metrics and logs. If `uncertain`, the write may have been applied."""

    def __init__(self, error_code: str, detail: object, *, uncertain: bool = False) -> None:
        super().__init__(str(detail))
        self.error_code = error_code
        self.uncertain = uncertain


def build_budget_lost_error() -> StoreError:
    return StoreError(
        "budget_lost",
        "the budget's totals are gone; restore them with `payonce reconcile --rebuild`",
    )
