"""`payonce run` as a process."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from payonce.cli import main
from tests.sidecar.run.support import build_environment
from tests.support import build_chat_body, read_records

CURL = [
    "sh",
    "-c",
    'curl -s "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer sk-one" -d "$0"',
    json.dumps(build_chat_body()),
]

pytestmark = pytest.mark.slow


@pytest.fixture
def run_command(provider, tmp_path):
    def run(*arguments, **variables):
        environment = build_environment(provider.url, PATH=os.environ["PATH"], HOME=tmp_path)
        command = [sys.executable, "-m", "payonce", "run", *arguments]
        options = {"capture_output": True, "text": True, "cwd": tmp_path, "timeout": 120}
        return subprocess.run(command, env=os.environ | environment | variables, **options)

    return run


def test_call_is_forwarded_and_summarized(run_command, provider, tmp_path):
    provider.script(input_tokens=1_000_000, output_tokens=0)
    variables = {"PAYONCE_LEDGER": "stdout", "PYTHONPROFILEIMPORTTIME": "1"}
    result = run_command("--budget", "2", "--", *CURL, **variables)
    assert result.returncode == 0
    assert json.loads(result.stdout)["object"] == "chat.completion"
    lines = result.stderr.splitlines()
    assert [line for line in lines if not line.startswith("import time")] == [
        "payonce: spent $0.15 on 1 call (budget $2.00); saved $0.00"
    ]
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"uvicorn", "litellm", "duckdb"} == {"uvicorn"}
    assert len(read_records(tmp_path / ".payonce", "attempt")) == 1


def test_refusal_turns_exit_status_0_into_1(run_command, provider):
    result = run_command("--budget", "0", *CURL)
    assert (result.returncode, provider.count()) == (1, 0)
    assert "refused 1 request" in result.stderr


def test_command_with_no_call_gets_a_warning(run_command):
    result = run_command("sh", "-c", "exit 3", "--budget")
    assert result.returncode == 3
    assert "no call reached payonce" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no-such-command"], 127, "no-such-command: command not found"),
        ([os.devnull], 126, "Permission denied"),
    ],
)
def test_command_that_cannot_start_has_a_shells_status(run_command, arguments, status, message):
    result = run_command(*arguments)
    assert result.returncode == status
    assert message in result.stderr


@pytest.mark.parametrize("budget", ["-1", "nan", "two", ""])
def test_invalid_budget_is_a_usage_error(budget):
    result = CliRunner().invoke(main, ["run", "--budget", budget, "true"])
    assert result.exit_code == 2
    assert "expected US dollars" in result.output


def test_server_start_failure_terminates_the_command(run_command):
    result = run_command("sleep", "1000", PAYONCE_PRICE_TABLE="missing.json")
    assert result.returncode == 1
    assert "missing.json" in result.stderr


def test_misdirected_key_is_reported_as_a_refusal(run_command, provider, tmp_path):
    (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={provider.url}/v1\n")
    result = run_command(*CURL, OPENAI_BASE_URL="")
    assert (result.returncode, provider.count()) == (1, 0)
    assert "refused 1 request (misdirected_key)" in result.stderr
    assert "no call reached payonce" not in result.stderr
