import json
import os
from pathlib import Path

import pytest

from tests.cli.doctor.support import (
    get_only_finding,
    list_findings,
    run_doctor,
    set_settings,
    write_policy,
)
from tests.support import ROOT


def test_new_installation_passes_without_creating_files(tmp_path):
    assert list_findings("problem") == list_findings("warning") == []
    assert list(tmp_path.iterdir()) == []


def test_default_cache_setting_is_distinguished_from_explicit():
    assert "the cache is off (on in `payonce serve`)," in list_findings("ok")[0]
    set_settings(cache_enabled=False)
    assert "the cache is off," in list_findings("ok")[0]


def test_example_configuration_passes():
    set_settings(policy_file=ROOT / "examples" / "policy.yaml")
    assert list_findings("problem", ROOT / "examples" / "config.yaml") == []


@pytest.mark.parametrize(
    ("setting", "value", "expected_text"),
    [
        ("cache_ttl", "soon", "PAYONCE_CACHE_TTL"),
        ("cache_enabld", "true", "did you mean PAYONCE_CACHE_ENABLED"),
        ("policy_file", "gone.yaml", "No such file"),
        ("price_table", "gone.json", "PAYONCE_PRICE_TABLE"),
        ("secret", "hunter2", "at least 32 characters"),
        ("redis_url", "http://:hunter2@127.0.0.1", "must start with"),
        ("redis_url", "redis://:hunter2/x@127.0.0.1", "percent-encoded"),
        ("ledger", "postgresql://me:a@hunter2@127.0.0.1/db", "%40"),
        ("alert_url", "127.0.0.1/hunter2", "must start with"),
    ],
)
def test_invalid_setting_is_reported_without_password(setting, value, expected_text):
    set_settings(**{setting: value})
    assert expected_text in get_only_finding("problem")
    assert "hunter2" not in str(list_findings("problem") + list_findings("skipped"))


def test_stores_are_checked_despite_invalid_policy(data_directory):
    write_policy("budgets: [{per: tem, limit: 5}]")
    data_directory.write_text("")
    policy, directory = list_findings("problem")
    assert "did you mean team" in policy
    assert "a file exists at that path" in directory


@pytest.mark.parametrize(
    ("settings", "status", "expected_text"),
    [
        ("{success_callback: [payonce.litellm.callback]}", "problem", "Move it"),
        ("{callbacks: [payonce.callback]}", "problem", "Write `payonce.litellm.callback`"),
        ("{callbacks: [prometheus]}", "warning", "does not name payonce's callback"),
    ],
)
def test_callback_must_be_among_the_callbacks(settings, status, expected_text):
    Path("config.yaml").write_text(f"litellm_settings: {settings}")
    assert expected_text in get_only_finding(status)


def test_callback_is_found_in_local_module():
    Path("config.yaml").write_text("litellm_settings: {callbacks: ours.callback}")
    Path("ours.py").write_text("from payonce.litellm import callback")
    assert list_findings("problem") == list_findings("warning") == []


def test_yaml_error_omits_file_content():
    Path("proxy.yaml").write_text("model_list:\n  - api_key: *hunter2\n")
    os.environ["CONFIG_FILE_PATH"] = "proxy.yaml"
    assert "line 2" in get_only_finding("problem")
    assert "hunter2" not in get_only_finding("problem")


def test_unrelated_config_is_ignored_unless_explicit():
    Path("config.yaml").write_text("include: !path other\nport: 80")
    assert list_findings("problem") == list_findings("warning") == []
    Path("config.yaml").write_text("port: 80")
    assert "not a LiteLLM config" in get_only_finding("problem", Path("config.yaml"))


def test_config_environment_variables_are_validated():
    Path("config.yaml").write_text("model_list: []\nenvironment_variables: {PAYONCE_MODE: loud}")
    assert "PAYONCE_MODE" in get_only_finding("problem")


def test_rust_gateway_warning_suggests_serve():
    os.environ["LITELLM_RUST_FIRST"] = "false"
    assert list_findings("warning") == []
    os.environ["LITELLM_RUST_FIRST"] = "1"
    assert "payonce serve" in get_only_finding("warning")


@pytest.mark.slow
def test_only_a_problem_fails_the_command():
    set_settings(mode="observe")
    warned = run_doctor("--skip-litellm")
    assert (warned.returncode, warned.stderr) == (0, "")
    assert warned.stdout.endswith("0 problems, 1 warning.\n")

    set_settings(cache_ttl="soon")
    failed = run_doctor("--skip-litellm", "--json")
    assert (failed.returncode, failed.stderr) == (1, "")
    document = json.loads(failed.stdout)
    assert document["ok"] is False
    assert document["findings"][0]["section"] == "settings"
    assert document["findings"][0]["status"] == "problem"
