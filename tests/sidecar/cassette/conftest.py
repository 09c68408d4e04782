import os
from contextlib import contextmanager
from datetime import date

import httpx
import pytest

from payonce.sidecar.cassette import cassette
from payonce.sidecar.cassette.cassette import CassetteOptions
from payonce.sidecar.run.runner import RunSidecar
from tests.sidecar.cassette.harness import KEY, CassetteRun


@pytest.fixture
def cassette_path(tmp_path):
    return tmp_path / "llm.jsonl"


@pytest.fixture
def open_run(cassette_path, tmp_path, provider, monkeypatch):
    """Return a context manager for the sidecar of one run. A replay is on another machine."""
    monkeypatch.setenv("PAYONCE_DIR", str(tmp_path / "data"))

    @contextmanager
    def serve_run(
        *,
        upstream=None,
        budget=None,
        today=date(2027, 3, 4),
        variables=(),
        command=("true",),
        **options,
    ):
        is_replay = options.get("is_replay", False)
        home = tmp_path / ("runner" if is_replay else "alice")
        directory = home / ("checkout" if is_replay else "project")
        directory.mkdir(parents=True, exist_ok=True)
        os.chdir(directory)
        monkeypatch.setattr(cassette, "get_current_dates", lambda: {today})
        upstream = upstream or provider.url
        environment = {"HOME": str(home), "PATH": str(home), "OPENAI_BASE_URL": f"{upstream}/v1"}
        environment |= dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), upstream)
        options = CassetteOptions(cassette_path, **options)
        sidecar = RunSidecar(command, environment | dict(variables), budget, options)
        headers = {} if is_replay else {"authorization": f"Bearer {KEY}"}
        with sidecar.serve():
            base_url = sidecar.environment["OPENAI_BASE_URL"].removesuffix("/openai/v1")
            with httpx.Client(
                base_url=base_url, headers=headers, timeout=60, verify=False
            ) as client:
                run = CassetteRun(sidecar, client, str(directory), str(home), today)
                yield run
        run.report = "\n".join(sidecar.cassette.finish_run(is_successful=True))

    monkeypatch.chdir(tmp_path)
    return serve_run
