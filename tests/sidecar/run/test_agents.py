"""The options that point Codex and Claude Code at a run."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest

from payonce.sidecar.cassette.cassette import CassetteOptions
from payonce.sidecar.run.agents import create_launchers
from payonce.sidecar.run.providers import TOKEN_HEADER, TOKEN_VARIABLE
from tests.sidecar.run.support import resolve_url, send_request, serve_run

RESPONSES_BODY = {"model": "gpt-4o", "input": "Hello"}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def parse_codex_provider(arguments):
    """Return the selected provider's table from payonce's options."""
    lines = [each.removeprefix("--config=") for each in arguments if each.startswith("--config=")]
    config = tomllib.loads("\n".join(lines))
    return config["model_providers"][config["model_provider"]]


def post_as_codex(sidecar, arguments):
    table = parse_codex_provider(arguments)
    headers = {name: sidecar.environment[each] for name, each in table["env_http_headers"].items()}
    url = f"{table['base_url']}/responses"
    return send_request("POST", url, json=RESPONSES_BODY, headers=headers)


@pytest.mark.parametrize("program", [["/opt/codex"], ["npx", "-y", "@openai/codex@latest"]])
def test_codex_arguments_do_not_contain_the_token(environment, provider, program):
    with serve_run(environment, command=[*program, "exec", "task"]) as sidecar:
        assert sidecar.environment[TOKEN_VARIABLE] not in " ".join(sidecar.command)
        post_as_codex(sidecar, sidecar.command).raise_for_status()
    assert sidecar.command[: len(program)] + sidecar.command[-2:] == [*program, "exec", "task"]
    assert provider.calls[0].path == "/v1/responses"
    assert TOKEN_HEADER not in provider.calls[0].headers


def test_codex_on_path_gets_the_options_in_a_script(environment, provider, tmp_path):
    write_file(tmp_path / "my bin" / "codex", '#!/bin/sh\nprintf "%s\\n" "$@"').chmod(0o700)
    with serve_run(environment | {"PATH": str(tmp_path / "my bin")}) as sidecar:
        command = ["/bin/sh", "-c", "codex exec 'a task'"]
        arguments = subprocess.check_output(command, env=sidecar.environment, text=True)
        post_as_codex(sidecar, arguments.splitlines()).raise_for_status()
    assert arguments.endswith("\nexec\na task\n")


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ('openai_base_url = "{url}"', []),
        ('model_provider = "own"\nmodel_providers.own.base_url = "{url}"', []),
        ('profiles.a.model_provider = "own"\nmodel_providers.own.base_url = "{url}"', ["-p", "a"]),
        ("not TOML", ["-c", "model_provider=own", "-c", 'model_providers.own.base_url="{url}"']),
    ],
)
def test_codex_upstream_is_its_configured_provider(environment, tmp_path, config, options):
    url = "http://127.0.0.1:8080/own"
    write_file(tmp_path / "home/.codex/config.toml", config.format(url=url))
    command = ["codex", *(option.format(url=url) for option in options)]
    (launcher,) = create_launchers(command, environment, tmp_path)
    assert str(launcher.route.url) == url


def test_codex_options_follow_the_users_config_options(environment):
    command = ["codex", "exec", "-c", "model_provider=openai", "--", "-c", "task"]
    with serve_run(environment, command=command) as sidecar:
        assert sidecar.command[:4] + sidecar.command[-3:] == command
        assert sidecar.command[-4] == '--config=model_provider="payonce"'


def test_chatgpt_login_selects_chatgpts_address(tmp_path):
    (launcher,) = create_launchers(["codex"], {"HOME": str(tmp_path), "PATH": ""}, tmp_path)
    urls = [
        str(resolve_url(launcher.route, "/v1/responses", headers))
        for headers in ([], [(b"chatgpt-account-id", b"account")])
    ]
    assert urls == [
        "https://api.openai.com/v1/responses",
        "https://chatgpt.com/backend-api/codex/responses",
    ]


@pytest.mark.parametrize("command", [["codex", "--oss"], ["claude", "-p", "task"]])
def test_agent_that_needs_no_options_is_unchanged(environment, tmp_path, command):
    assert create_launchers(command, environment, tmp_path) == []


def test_claude_code_settings_are_overridden_by_a_private_file(environment, provider, tmp_path):
    settings = {"env": {"ANTHROPIC_BASE_URL": f"{provider.url}/gateway"}}
    write_file(tmp_path / "home/.claude/settings.json", json.dumps(settings))
    with serve_run(environment, command=["claude", "--settings", '{"model": "a"}']) as sidecar:
        assert sidecar.command[-2] == "--settings"
        path = Path(sidecar.command[-1])
        assert path.parent.stat().st_mode & 0o077 == 0
        written = json.loads(path.read_text())
        url = f"{written['env']['ANTHROPIC_BASE_URL']}/v1/messages"
        body = {"model": "a", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
        send_request("POST", url, json=body).raise_for_status()
    assert written["model"] == "a"
    assert (sidecar.summary.request_count, provider.calls[0].path) == (1, "/gateway/v1/messages")
    assert not path.exists()


@pytest.mark.parametrize(
    ("headers", "expected_host"),
    [
        ([(b"authorization", b"Bearer sk-shell")], "127.0.0.1"),
        ([(b"authorization", b"Bearer sk-stored")], "api.openai.com"),
        ([(b"authorization", b"Bearer sk-codex")], "api.openai.com"),
        ([(b"authorization", b"Bearer a"), (b"chatgpt-account-id", b"account")], "chatgpt.com"),
    ],
)
def test_codex_stored_login_is_not_sent_to_the_environments_url(
    environment, tmp_path, headers, expected_host
):
    (launcher,) = create_launchers(
        ["codex"],
        environment | {"OPENAI_API_KEY": "sk-shell", "CODEX_API_KEY": "sk-codex"},
        tmp_path,
    )
    assert resolve_url(launcher.route, "/v1/responses", headers).host == expected_host


@pytest.mark.parametrize(
    ("script", "expected"), [("codex -p own", "-p own\n"), ("cd other && claude task", "task\n")]
)
def test_script_that_selects_another_upstream_gets_no_options(
    environment, tmp_path, script, expected
):
    for program in ("codex", "claude"):
        write_file(tmp_path / "bin" / program, '#!/bin/sh\necho "$@"').chmod(0o700)
    config = (
        'profiles.own.model_provider = "own"\nmodel_providers.own.base_url = "http://127.0.0.1:1"'
    )
    write_file(tmp_path / "home/.codex/config.toml", config)
    for port, directory in enumerate(("home", "other"), 1):
        settings = {"env": {"ANTHROPIC_BASE_URL": f"http://localhost:{port}"}}
        write_file(tmp_path / directory / ".claude/settings.json", json.dumps(settings))
    with serve_run(environment | {"PATH": str(tmp_path / "bin")}) as sidecar:
        command = ["/bin/sh", "-c", script]
        result = subprocess.run(command, env=sidecar.environment, capture_output=True, text=True)
    assert result.stdout == expected
    assert "not capped" in result.stderr


def test_agent_on_path_in_a_nested_run_passes_through_both(environment, provider, tmp_path):
    write_file(tmp_path / "bin/codex", '#!/bin/sh\nprintf "%s\\n" "$@"').chmod(0o700)
    with (
        serve_run(environment | {"PATH": str(tmp_path / "bin")}) as outer,
        serve_run(outer.environment) as inner,
    ):
        result = subprocess.run(["codex"], env=inner.environment, capture_output=True, text=True)
        post_as_codex(inner, result.stdout.splitlines()).raise_for_status()
    assert result.stderr == ""
    assert (inner.summary.request_count, outer.summary.request_count) == (1, 1)


@pytest.fixture
def script_environment(environment, tmp_path):
    """Codex's profile `own` and Claude Code's project `other` select other upstreams."""
    for program in ("codex", "claude"):
        write_file(tmp_path / "bin" / program, "#!/bin/sh\necho started").chmod(0o700)
    config = (
        'profiles.own.model_provider = "own"\nmodel_providers.own.base_url = "http://127.0.0.1:1"'
    )
    write_file(tmp_path / "home/.codex/config.toml", config)
    settings = {"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"}}
    write_file(tmp_path / "other/.claude/settings.json", json.dumps(settings))
    return environment | {"PATH": str(tmp_path / "bin")}


def run_script(sidecar, script):
    command = ["/bin/sh", "-c", script]
    return subprocess.run(command, env=sidecar.environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("script", "is_replay"), [("codex -p own", False), ("cd other && claude task", True)]
)
def test_another_upstream_is_refused_with_a_budget_or_a_replay(
    script_environment, tmp_path, script, is_replay
):
    cassette = CassetteOptions(write_file(tmp_path / "llm.jsonl", ""), is_replay=True)
    options = {"cassette": cassette} if is_replay else {"budget": "1"}
    with serve_run(script_environment, **options) as sidecar:
        result = run_script(sidecar, script)
    assert (result.returncode, result.stdout) == (1, "")
    assert "selects another upstream" in result.stderr
    assert sidecar.summary.refusal_reasons == {"other_upstream": 1}


def test_claude_code_with_no_url_in_its_settings_is_not_refused(script_environment, monkeypatch):
    monkeypatch.chdir("other")
    with serve_run(script_environment, budget="1") as sidecar:
        result = run_script(sidecar, "cd .. && claude task")
    assert (result.stdout, result.stderr) == ("started\n", "")
