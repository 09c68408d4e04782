"""The real smoke test, on a LiteLLM that a `sitecustomize` module has patched."""

import json
import os
from pathlib import Path
from textwrap import dedent

import pytest

from payonce.cli.doctor.litellm_config import CALLBACK, LiteLLMConfig
from payonce.cli.doctor.smoke_test.results import RouteTestResult, SmokeTestResult, evaluate_result
from payonce.cli.doctor.smoke_test.routes import ROUTES
from tests.cli.doctor.support import run_doctor, set_settings

WITHOUT_THE_PROXY = "sys.modules['litellm.proxy.proxy_server'] = None\n"


def run_with_patch(patch_code, *options):
    """Run `patch_code` in the smoke test's subprocess, after Python has started.

    Since 3.15, extensions written in Rust, such as pydantic's, fail inside `sitecustomize`.
    """
    return run_with_sitecustomize(
        f"""
        import runpy
        run_main = runpy._run_module_as_main
        def change_and_run(*arguments):
            exec({dedent(patch_code)!r}, globals())
            run_main(*arguments)
        runpy._run_module_as_main = change_and_run
        """,
        *options,
    )


def run_with_sitecustomize(patch_code, *options):
    directory = Path("site").absolute()
    directory.mkdir()
    script = f"""
        import os, sys
        if "payonce.cli.doctor.smoke_test" in sys.orig_argv:
            exec({dedent(patch_code)!r})
    """
    (directory / "sitecustomize.py").write_text(dedent(script))
    paths = [str(directory), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return run_doctor(*options)


@pytest.mark.slow
def test_proxy_passes_with_user_settings_without_credentials(tmp_path, data_directory, provider):
    audit_log = tmp_path / "seen"
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    os.environ.update(OPENAI_API_KEY="hunter2", ANY_NAME="hunter2", TMPDIR=str(temporary_directory))
    set_settings(alert_url=f"{provider.url}/hunter2", budget_total=0, secret="hunter2" * 5)
    set_settings(budget_source="litellm", litellm_tenant="team")
    audit_code = f"""
        seen = open({str(audit_log)!r}, "w", buffering=1)
        print(dict(os.environ), file=seen)
        def log_address(event, arguments):
            if event == "socket.connect":
                print(arguments[1][0], file=seen)
            if event == "socket.getaddrinfo":
                print(arguments[0], file=seen)
        sys.addaudithook(log_address)
    """
    result = run_with_patch(audit_code, "--json")

    assert result.returncode == 0, result.stdout
    routes = json.loads(result.stdout)["routes"]
    assert [route["route"] for route in routes] == [route.title for route in ROUTES]
    assert all(route["passed"]["refusal"] for route in routes)
    assert "its proxy passed" in result.stdout
    environment, *addresses = audit_log.read_text().splitlines()
    assert "hunter2" not in environment + result.stdout
    assert "'PAYONCE_LITELLM_TENANT': 'team'" in environment
    assert set(addresses) == {"127.0.0.1"}
    assert provider.count() == 0
    assert not data_directory.exists()
    assert list(temporary_directory.iterdir()) == []


@pytest.mark.slow
def test_broken_budget_source_is_a_problem():
    set_settings(budget_source="litellm")
    patch_code = """
        from payonce.litellm.proxy import budget_source
        del budget_source._fetch_counters
    """
    result = run_with_patch(patch_code, "--json")
    assert result.returncode == 1
    chat, *_ = json.loads(result.stdout)["routes"]
    assert chat["failures"] == {"refusal": "the call reached the provider"}


@pytest.mark.slow
def test_observe_mode_expects_no_hit_or_refusal():
    set_settings(mode="observe")
    result = run_with_patch(WITHOUT_THE_PROXY, "--json")
    assert result.returncode == 0, result.stdout
    chat, *_ = json.loads(result.stdout)["routes"]
    assert chat["passed"] == {"miss": True, "other_tenant": True, "fallback": True}


@pytest.mark.slow
def test_disabled_patch_is_listed_with_lost_features():
    patch_code = "from payonce.litellm.patches import hits; hits.PATCH.disable()"
    result = run_with_patch(WITHOUT_THE_PROXY + patch_code)
    assert result.returncode == 0, result.stdout
    assert "a Router was tested" in result.stdout
    assert "patch `hits` is off: it was disabled. Lost: no cache hit" in result.stdout
    assert "was not served from the cache (the provider got 1 call, not 0)" in result.stdout


@pytest.mark.slow
def test_broken_tenant_isolation_fails_smoke_test():
    patch_code = """
        import litellm
        original = litellm.Router.acompletion
        async def as_one_tenant(self, **arguments):
            if arguments["metadata"]["payonce_tenant"] in ("sk-chat-second", "sk-zero-budget"):
                arguments["metadata"] = {"payonce_tenant": "sk-chat-first"}
            if arguments["model"] == "chat-failing":
                arguments["disable_fallbacks"] = True
            return await original(self, **arguments)
        litellm.Router.acompletion = as_one_tenant
    """
    result = run_with_patch(WITHOUT_THE_PROXY + dedent(patch_code), "--json")
    assert result.returncode == 1
    routes = {route["route"]: route for route in json.loads(result.stdout)["routes"]}
    assert routes["Chat"]["passed"] == {
        "miss": True,
        "hit": True,
        "other_tenant": False,
        "refusal": False,
        "fallback": False,
    }
    assert routes["Chat stream"]["failures"] == {"refusal": "the call reached the provider"}
    assert routes["Embeddings"]["failures"] == {}


@pytest.mark.slow
def test_litellm_import_error_is_reported():
    result = run_with_patch("sys.modules['litellm'] = None")
    assert result.returncode == 1
    assert "failed: ModuleNotFoundError: import of litellm halted" in result.stdout
    assert "Traceback" not in result.stdout + result.stderr


@pytest.mark.slow
def test_error_at_exit_does_not_hide_the_cause():
    patch_code = """
        import atexit, litellm
        atexit.register(int, "at exit")
        def fail(*arguments, **options):
            raise LookupError("the cause")
        litellm.Router.__init__ = fail
    """
    result = run_with_patch(WITHOUT_THE_PROXY + dedent(patch_code))
    assert "failed: LookupError: the cause" in result.stdout


@pytest.mark.slow
def test_python_startup_error_is_attributed_to_sitecustomize():
    result = run_with_sitecustomize(
        "raise type('PanicException', (BaseException,), {})('too early')"
    )
    assert "failed: Python stopped in a `sitecustomize` module" in result.stdout
    assert "PanicException: too early" in result.stdout


@pytest.mark.parametrize(("is_needed", "status"), [(True, "problem"), (False, "warning")])
def test_no_hits_are_a_problem_only_with_the_cache_on(is_needed, status):
    route = RouteTestResult("Chat", {"miss": True, "hit": False}, {"hit": "a call was made"})
    (finding,) = evaluate_result(SmokeTestResult("proxy", [route], []), None, needs_hits=is_needed)
    assert finding.status == status


def write_config(callback):
    Path("config.yaml").write_text(f"litellm_settings: {{callbacks: {callback}}}")
    return LiteLLMConfig(Path("config.yaml"))


def list_statuses(result, config):
    return [finding.status for finding in evaluate_result(result, config, needs_hits=True)]


def test_missing_proxy_is_a_problem_only_with_config():
    result = SmokeTestResult("Router", [RouteTestResult("Chat", {"miss": True})], [], "no fastapi")
    assert list_statuses(result, None) == ["ok", "skipped"]
    assert list_statuses(result, write_config(CALLBACK)) == ["ok", "problem"]


def test_older_proxy_needs_the_callback_in_a_file():
    routes = [RouteTestResult("Chat", {"miss": True})]
    result = SmokeTestResult("proxy", routes, [], requires_callback_file=True)
    Path("ours.py").write_text("from payonce.litellm import callback")
    assert list_statuses(result, None) == ["ok", "warning"]
    assert list_statuses(result, write_config(CALLBACK)) == ["ok", "problem"]
    assert list_statuses(result, write_config("ours.callback")) == ["ok"]
