"""A command loads no slow library that it does not use."""

import os
import subprocess
import sys

import pytest

requires_lazy_imports = pytest.mark.skipif(
    sys.version_info < (3, 15), reason="__lazy_modules__ is new in 3.15"
)


def list_imports(directory, *arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    environment = os.environ | {"PAYONCE_DIR": str(directory)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "unused"),
    [
        ("--help", {"duckdb", "httpx", "litellm", "pydantic", "rich"}),
        ("prices", {"duckdb", "httpx", "litellm"}),
        ("reconcile", {"duckdb", "litellm"}),
    ],
)
def test_unused_libraries_are_not_imported(tmp_path, command, unused):
    imported = list_imports(tmp_path, "-m", "payonce", command)
    assert "click" in imported
    assert not imported & unused


@pytest.mark.slow
@requires_lazy_imports
def test_a_ledger_query_imports_no_server_module(tmp_path):
    (tmp_path / "ledger.jsonl").touch()
    imported = list_imports(tmp_path, "-m", "payonce", "requests")
    assert "duckdb" in imported
    assert not imported & {"asyncio", "payonce.formats", "payonce.ledger.postgres.database"}


@pytest.mark.slow
@requires_lazy_imports
def test_the_middleware_without_an_admin_token_imports_no_report_module(tmp_path):
    imported = list_imports(tmp_path, "-c", "import payonce; payonce.PayOnceMiddleware(None)")
    assert "payonce.admin.routes" in imported
    assert not imported & {"payonce.admin.budgets", "payonce.reports"}
