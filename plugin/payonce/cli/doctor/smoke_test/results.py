"""The smoke test's result, and the findings that follow from it."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Literal

from msgspec import Struct

from payonce.cli.doctor.litellm_config import CALLBACK, LiteLLMConfig
from payonce.utils.findings import (
    CheckFinding,
    report_error,
    report_ok,
    report_skipped,
    report_warning,
)
from payonce.utils.formatting import format_count

RESULT_FILE = "result.json"

SmokeTestStep = Literal["miss", "hit", "other_tenant", "refusal", "fallback"]

INCOMPATIBLE_RELEASE_REMEDIATION = (
    "Install a release of LiteLLM that payonce's manual lists, or upgrade payonce. Or take the "
    "callback out, and put `payonce serve --upstream URL` in front of the proxy."
)
_FAILURE_MESSAGES: dict[SmokeTestStep, str] = {
    "miss": "a first request was not served and recorded once",
    "hit": "a repeated request was not served from the cache",
    "other_tenant": "another tenant's request was not forwarded and charged to it",
    "refusal": "a tenant with no budget left was not refused",
    "fallback": "a fallback was not served, recorded and excluded from the cache",
}


class MissingPatch(Struct):
    name: str
    cause: str
    lost_features: str


class RouteTestResult(Struct):
    route: str
    # The steps that apply to the route and were reached.
    passed: dict[SmokeTestStep, bool] = {}
    # The failure reason of each step that failed.
    failures: dict[SmokeTestStep, str] = {}


class SmokeTestResult(Struct):
    host: Literal["proxy", "Router"]
    routes: list[RouteTestResult]
    missing_patches: list[MissingPatch]
    # The import error, if the Router was tested instead of the proxy.
    proxy_error: str | None = None
    requires_callback_file: bool = False


def evaluate_result(
    result: SmokeTestResult, config: LiteLLMConfig | None, *, needs_hits: bool
) -> Iterator[CheckFinding]:
    passed = [route for route in result.routes if route.passed and not route.failures]
    name = f"LiteLLM {version('litellm')}"
    if passed:
        yield report_ok(
            f"{name}: its {result.host} passed on {format_count(len(passed), 'route')}."
        )
    elif not any(route.passed for route in result.routes):
        yield report_error(
            f"{name} has none of the tested routes.", INCOMPATIBLE_RELEASE_REMEDIATION
        )
    if result.proxy_error:
        message = f"LiteLLM's proxy cannot be loaded: {result.proxy_error}"
        if config:
            yield report_error(message, f"pip install 'litellm[proxy]=={version('litellm')}'")
        else:
            yield report_skipped(
                "LiteLLM's proxy is not installed, so a Router was tested instead."
            )
    if result.requires_callback_file:
        yield from _check_callback_file(config)
    yield from _report_failures(result.routes, needs_hits=needs_hits)
    for patch in result.missing_patches:
        yield report_warning(
            f"The private patch `{patch.name}` is off: {patch.cause}. Lost: {patch.lost_features}.",
            "Upgrade payonce, or install a release of LiteLLM that its manual lists.",
        )


def _check_callback_file(config: LiteLLMConfig | None) -> Iterator[CheckFinding]:
    message = (
        f"This proxy does not start with `callbacks: {CALLBACK}`, since it loads a callback only "
        "from a file beside its config."
    )
    remediation = (
        "Put `from payonce.litellm import callback` in payonce_callback.py beside the config, and "
        "write `callbacks: payonce_callback.callback`."
    )
    if (
        config
        and CALLBACK in config.get_callbacks("callbacks")
        and not config.find_callback_file(CALLBACK)
    ):
        yield report_error(message, remediation)
    elif not (config and config.has_payonce_callback()):
        yield report_warning(message, remediation)


def _report_failures(routes: list[RouteTestResult], *, needs_hits: bool) -> Iterator[CheckFinding]:
    """Yield one finding for each distinct step and reason."""
    routes_by_failure: dict[tuple[SmokeTestStep, str], list[str]] = {}
    for route in routes:
        for step, reason in route.failures.items():
            # Omit later steps that only repeat the failure of the `miss` step.
            if step == "miss" or reason != route.failures.get("miss"):
                routes_by_failure.setdefault((step, reason), []).append(route.route)
    for (step, reason), titles in routes_by_failure.items():
        message = f"{', '.join(titles)}: {_FAILURE_MESSAGES[step]} ({reason})."
        if step == "hit" and not needs_hits:
            yield report_warning(
                message, f"It matters once the cache is on. {INCOMPATIBLE_RELEASE_REMEDIATION}"
            )
        else:
            yield report_error(message, INCOMPATIBLE_RELEASE_REMEDIATION)
