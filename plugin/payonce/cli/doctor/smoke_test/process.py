"""Runs the smoke test in a subprocess that has none of the user's credentials or stores."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

import msgspec
from pydantic import SecretStr

from payonce.cli.doctor.smoke_test.results import RESULT_FILE, SmokeTestResult
from payonce.cli.doctor.smoke_test.routes import WITHOUT_PASS_THROUGH
from payonce.config.settings import PREFIX, Settings

# The smoke test has its own ledger, and the cache settings could turn its expected hit into a miss.
_EXCLUDED_SETTINGS = frozenset(
    {"ledger", "cache_ttl", "cache_max_size", "cache_max_bytes", "cache_baseline_share"}
)
# These are set to a limit that the smoke test's requests cannot reach.
_BUDGET_SETTINGS = frozenset({"budget_per_request", "budget_total"})


_TIMEOUT_SECONDS = 300
# The variables that Python needs, and LITELLM_RUST, which selects LiteLLM's implementation.
_INHERITED_VARIABLES = (
    *("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME"),
    *("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "LITELLM_RUST"),
)
_OFFLINE_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "*",
    # Otherwise LiteLLM loads a .env file from a parent directory, with the user's settings.
    "LITELLM_MODE": "PRODUCTION",
    "PYTHON_DOTENV_DISABLED": "1",
}
_EXCEPTION_LINE = re.compile(r"^[\w.]+(?:Error|Exception): .*", re.M)
_SERVER_STARTUP_ERROR = "the app failed to start"
_PYTHON_STARTUP_ERROR = "Failed to import the site module"
# Older releases need a licence for `auth` on a pass-through route. That route is then skipped.
_LICENCE_ERROR = "Authentication on Pass Through Endpoint"


def select_payonce_variables(settings: Settings | None) -> dict[str, str]:
    """Return the `PAYONCE_` variables in force, without credentials and paths."""
    variables = {}
    for variable, raw_value in os.environ.items():
        name = variable.upper().removeprefix(PREFIX).lower()
        if not variable.upper().startswith(PREFIX) or name in _EXCLUDED_SETTINGS:
            continue
        value = getattr(settings, name, None)
        if value is not None and not isinstance(value, SecretStr | Path):
            variables[variable.upper()] = "1000" if name in _BUDGET_SETTINGS else raw_value
    return variables


class SmokeTestError(Exception):
    """The subprocess exited or timed out without writing a result."""


class SmokeTestProcess:
    """The subprocess starts in `__enter__` and runs concurrently with the other checks."""

    def __init__(self, variables: dict[str, str]) -> None:
        """`variables` are added to the environment of the subprocess."""
        self._variables = variables

    def __enter__(self) -> Self:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="payonce-doctor-")
        self._start_process()
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        self._temporary_directory.cleanup()

    def get_result(self) -> SmokeTestResult:
        try:
            return self._wait_for_result()
        except SmokeTestError as error:
            if _LICENCE_ERROR not in str(error):
                raise
        self._start_process(WITHOUT_PASS_THROUGH)
        return self._wait_for_result()

    def _start_process(self, *options: str) -> None:
        self._directory = Path(tempfile.mkdtemp(dir=self._temporary_directory.name))
        with (self._directory / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __package__, *options],
                cwd=self._directory,
                env=_build_environment(self._directory) | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _wait_for_result(self) -> SmokeTestResult:
        try:
            status = self._process.wait(_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise SmokeTestError(f"it did not finish in {_TIMEOUT_SECONDS} s") from None
        path = self._directory / RESULT_FILE
        if not path.exists():
            raise SmokeTestError(
                self._find_last_error() or f"its process ended with status {status}"
            )
        return msgspec.json.decode(path.read_bytes(), type=SmokeTestResult)

    def _find_last_error(self) -> str | None:
        log = (self._directory / "log").read_text(errors="replace")
        for line in reversed(_EXCEPTION_LINE.findall(log)):
            if _PYTHON_STARTUP_ERROR in log:
                return f"Python stopped in a `sitecustomize` module or a .pth file, with {line}"
            if _SERVER_STARTUP_ERROR not in line:
                return str(line)
        return None


def _build_environment(temporary_directory: Path) -> dict[str, str]:
    """Build the environment from an allowlist, since a credential can have any name."""
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    paths = {
        "HOME": str(temporary_directory),
        "TMPDIR": str(temporary_directory),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    return inherited | paths | _OFFLINE_VARIABLES
