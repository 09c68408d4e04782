"""Prints the findings as text or JSON."""

from collections import Counter
from collections.abc import Iterable
from typing import get_args

import msgspec
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from payonce.cli._common import create_console, print_json, replace_control_characters
from payonce.cli.doctor.runner import FindingSection
from payonce.cli.doctor.smoke_test.results import RouteTestResult, SmokeTestStep
from payonce.utils.findings import CheckFinding
from payonce.utils.formatting import format_count

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "problem": "bold red"}
_STATUS_WIDTH = max(map(len, _STYLES))


def print_sections(sections: Iterable[FindingSection]) -> list[FindingSection]:
    """Print each section as soon as it is produced, and return all of them."""
    console = create_console()
    printed = []
    with console.status("Checking. Most of the wait is LiteLLM starting."):
        for section in sections:
            console.print(section.title, style="bold")
            if section.routes:
                console.print(Padding.indent(_build_route_table(section.routes), 2))
                console.print()
            for finding in section.findings:
                _print_finding(console, finding)
            console.print()
            printed.append(section)
    counts = count_statuses(printed)
    errors = format_count(counts["problem"], "problem")
    console.print(f"{errors}, {format_count(counts['warning'], 'warning')}.", style="bold")
    return printed


def print_sections_json(sections: list[FindingSection]) -> None:
    findings = [
        {"section": section.title.lower(), **msgspec.to_builtins(finding)}
        for section in sections
        for finding in section.findings
    ]
    document = {
        "ok": not count_statuses(sections)["problem"],
        "findings": findings,
        "routes": [route for section in sections for route in section.routes],
    }
    print_json(msgspec.to_builtins(document))


def count_statuses(sections: list[FindingSection]) -> Counter[str]:
    return Counter(finding.status for section in sections for finding in section.findings)


def _print_finding(console: Console, finding: CheckFinding) -> None:
    label = Text(f"  {finding.status:{_STATUS_WIDTH}}  ", _STYLES[finding.status])
    indent = Text(" " * len(label))
    paragraphs = [Text(_sanitize_message(finding.message))]
    if finding.remediation:
        paragraphs.append(Text(f"Fix: {_sanitize_message(finding.remediation)}", "cyan"))
    for paragraph in paragraphs:
        for line in paragraph.wrap(console, max(console.width - len(indent), 20)):
            line.rstrip()
            console.print(Text.assemble(label, line))
            label = indent


def _build_route_table(routes: Iterable[RouteTestResult]) -> Table:
    steps: tuple[SmokeTestStep, ...] = get_args(SmokeTestStep)
    headings = [step.replace("_", " ").capitalize() for step in steps]
    table = Table("Route", *headings, box=None, pad_edge=False)
    for route in routes:
        if route.passed:
            table.add_row(
                route.route, *(_format_step_result(route.passed.get(step)) for step in steps)
            )
        else:
            table.add_row(route.route, "absent", style="dim")
    return table


def _format_step_result(has_passed: bool | None) -> Text:
    if has_passed is None:
        return Text("-", "dim")
    if has_passed:
        return Text("ok", _STYLES["ok"])
    return Text("FAILED", _STYLES["problem"])


def _sanitize_message(message: str) -> str:
    return replace_control_characters(" ".join(message.split()))
