"""The base class of policy sections. It normalizes keys and rejects unknown ones."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from payonce.utils.errors import format_validation_message, suggest_name

NULLS = ("", "~", "null", "Null", "NULL")


def fold_keys(values: dict[str, Any]) -> dict[str, Any]:
    folded = {re.sub(r"[ -]", "_", str(k).strip().lower()): value for k, value in values.items()}
    if len(folded) < len(values):
        raise ValueError("two keys differ only in letter case or spacing")
    return folded


def format_validation_error(error: ValidationError) -> str:
    """Return the location and the cause of each validation error."""
    messages = []
    for detail in error.errors():
        location = ".".join(map(str, detail["loc"])) or "top level"
        messages.append(f"{location}: {format_validation_message(detail['msg'])}")
    return "; ".join(messages)


class PolicySection(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        folded = fold_keys(values)
        for key in folded.keys() - cls.model_fields.keys():
            raise ValueError(f"unknown key {key!r}{suggest_name(key, list(cls.model_fields))}")
        return {key: value for key, value in folded.items() if value not in NULLS}
