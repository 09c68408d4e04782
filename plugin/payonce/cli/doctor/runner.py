"""Runs the checks in order. A check that cannot run is reported and does not stop the others."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from payonce.cli.doctor import configuration
from payonce.cli.doctor.litellm_config import LiteLLMConfig, find_config
from payonce.cli.doctor.prices import check_prices
from payonce.cli.doctor.smoke_test.process import (
    SmokeTestError,
    SmokeTestProcess,
    select_payonce_variables,
)
from payonce.cli.doctor.smoke_test.results import (
    INCOMPATIBLE_RELEASE_REMEDIATION,
    RouteTestResult,
    evaluate_result,
)
from payonce.cli.doctor.storage import check_directory, list_store_checks
from payonce.config.policy import Policy
from payonce.config.policy_file import load_policy
from payonce.config.settings import Settings
from payonce.utils.errors import ConfigError
from payonce.utils.findings import CheckFinding, report_error, report_skipped


class FindingSection(NamedTuple):
    title: str
    findings: list[CheckFinding]
    routes: tuple[RouteTestResult, ...] = ()


class _LoadedConfiguration(NamedTuple):
    """A field is None if it could not be loaded."""

    settings: Settings | None
    policy: Policy | None
    config: LiteLLMConfig | None
    findings: list[CheckFinding]


def run_checks(
    config_path: Path | None, *, with_smoke_test: bool
) -> Generator[FindingSection, None, None]:
    """Yield each section as soon as its checks are done."""
    loaded = _load_configuration(config_path)
    with ExitStack() as stack:
        smoke_test = None
        skip_finding = report_skipped("The LiteLLM smoke test was skipped.")
        if with_smoke_test and find_spec("litellm"):
            try:
                smoke_test = stack.enter_context(
                    SmokeTestProcess(select_payonce_variables(loaded.settings))
                )
            except OSError as error:
                skip_finding = report_error(
                    f"The LiteLLM smoke test could not start: {error}.",
                    "Set TMPDIR to a writable directory, or pass --skip-litellm.",
                )
        yield FindingSection("Settings", loaded.findings)
        yield from _check_stores_and_prices(loaded)
        if smoke_test:
            yield _build_smoke_test_section(smoke_test, loaded)
        else:
            yield FindingSection("LiteLLM", [skip_finding])


def _load_configuration(config_path: Path | None) -> _LoadedConfiguration:
    findings: list[CheckFinding] = []
    config = None
    try:
        config = find_config(config_path)
    except (ConfigError, OSError) as error:
        findings.append(
            report_error(f"{error}.", "Correct the file, or name another with --config.")
        )
    if config:
        # The proxy sets these variables too, and they may include PAYONCE_ settings.
        os.environ.update(config.get_environment_variables())
        findings += _collect_findings([configuration.check_callback(config)])
    findings += configuration.check_rust_gateway()

    try:
        settings = Settings()
    except ConfigError as error:
        findings.append(
            report_error(str(error), "Correct or unset it. No worker starts until then.")
        )
        return _LoadedConfiguration(None, None, config, findings)
    try:
        policy = load_policy(settings.policy_file)
    except ConfigError as error:
        remediation = "Correct the file. Running workers keep their policy, but no new one starts."
        findings.append(report_error(str(error), remediation))
        return _LoadedConfiguration(settings, None, config, findings)
    findings = [
        *configuration.check_settings(settings, policy, config),
        *configuration.describe_policy(settings, policy),
        *findings,
    ]
    return _LoadedConfiguration(settings, policy, config, findings)


def _check_stores_and_prices(loaded: _LoadedConfiguration) -> Iterator[FindingSection]:
    not_checked = report_skipped("Not checked until the problem above is fixed.")
    stores = [not_checked]
    settings = None
    if loaded.settings:
        directory, settings = check_directory(loaded.settings)
        stores = [directory]
    if settings:
        stores += _collect_findings(list_store_checks(settings, loaded.policy or Policy()))
    yield FindingSection("Stores", stores)
    if settings and loaded.policy:
        yield FindingSection(
            "Prices", _collect_findings([check_prices(settings, loaded.policy, loaded.config)])
        )
    else:
        yield FindingSection("Prices", [not_checked])


def _build_smoke_test_section(
    smoke_test: SmokeTestProcess, loaded: _LoadedConfiguration
) -> FindingSection:
    try:
        result = smoke_test.get_result()
    except SmokeTestError as error:
        failure = report_error(
            f"The LiteLLM smoke test failed: {error}",
            INCOMPATIBLE_RELEASE_REMEDIATION,
        )
        return FindingSection("LiteLLM", [failure])
    needs_hits = loaded.settings is not None and loaded.settings.cache_enabled
    findings = evaluate_result(result, loaded.config, needs_hits=needs_hits)
    return FindingSection("LiteLLM", list(findings), tuple(result.routes))


def _collect_findings(checks: Iterable[Iterator[CheckFinding]]) -> list[CheckFinding]:
    findings = []
    for check in checks:
        try:
            for finding in check:
                findings.append(finding)
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            findings.append(
                report_error(message, "Run this as the service's user, who must own it.")
            )
    return findings
