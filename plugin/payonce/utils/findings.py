"""The result type of the checks that `payonce doctor` runs."""

from typing import Literal

from msgspec import Struct, field


class CheckFinding(Struct, frozen=True):
    # Only the status `problem` makes the command exit with 1.
    status: Literal["ok", "skipped", "warning", "problem"]
    message: str
    remediation: str | None = field(default=None, name="mend")


def report_ok(message: str) -> CheckFinding:
    return CheckFinding("ok", message)


def report_skipped(message: str) -> CheckFinding:
    return CheckFinding("skipped", message)


def report_warning(message: str, remediation: str) -> CheckFinding:
    return CheckFinding("warning", message, remediation)


def report_error(message: str, remediation: str) -> CheckFinding:
    return CheckFinding("problem", message, remediation)
