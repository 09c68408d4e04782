"""Shared helpers: request builders, a ledger reader and server subprocesses."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import yaml

from tests.litellm_fork_server import ForkedProcess
from tests.redis_server import HOST, find_free_ports, wait_until

ROOT = Path(__file__).parent.parent
RECORDED = ROOT.parent / "shared" / "recorded"
ADMIN = {"authorization": "Bearer admin-token"}
# LiteLLM workers can need over three minutes to start on two loaded cores.
STARTUP_TIMEOUT = 400
# Where a manual clock starts, so that advancing it does not start a new budget period.
START_TIME = datetime(2031, 3, 14, 12, tzinfo=UTC)


def build_chat_body(text="Hello", **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": "gpt-4o-mini", "temperature": 0, "messages": messages, **fields}


def build_auth_headers(key):
    return {"authorization": f"Bearer {key}"}


def read_records(directory, kind=None, *, at_least=0):
    """Return the ledger's records, oldest first, after waiting for `at_least` of them."""

    def read_matching_records():
        paths = sorted(Path(directory).glob("ledger/*.jsonl"))
        lines = [line for path in paths for line in path.read_text().splitlines(keepends=True)]
        records = [json.loads(line) for line in lines if line.endswith("\n")]
        return sorted((r for r in records if kind in (None, r["record"])), key=lambda r: r["time"])

    wait_until(lambda: len(read_matching_records()) >= at_least)
    return read_matching_records()


class ServerProcess:
    """A context manager that runs `python -m <arguments>`, replacing `{port}` with a free port."""

    def __init__(self, directory, arguments, env=None, *, ready="/v1/models", cwd=ROOT):
        (self.port,) = find_free_ports(1)
        self.url = f"http://{HOST}:{self.port}"
        self.directory = Path(directory) / "payonce"
        self.env = {"PAYONCE_DIR": str(self.directory), "PAYONCE_ADMIN_TOKEN": "admin-token"}
        self.env |= {name: str(value) for name, value in (env or {}).items()}
        self.client = httpx.Client(base_url=self.url, timeout=60)
        self._command = [sys.executable, "-m", *(str(a).format(port=self.port) for a in arguments)]
        self._ready, self._cwd = ready, cwd
        self._log = Path(directory) / f"server-{self.port}.log"
        self._log.parent.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        self.client.close()

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        self._log.touch()
        self.process = self._create_process()
        try:
            wait_until(self._is_ready, STARTUP_TIMEOUT)
        except BaseException:
            self.stop(signal.SIGKILL)
            raise

    def stop(self, signal_number=signal.SIGTERM):
        """Signal the process group that `start` created, including its workers."""
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self.process.pid, signal_number)
            self.process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_for_workers(self, count):
        wait_until(lambda: self.log.count("Application startup complete") >= count, STARTUP_TIMEOUT)

    def _create_process(self):
        with self._log.open("a") as log:
            return subprocess.Popen(
                self._command,
                env=os.environ | self.env,
                cwd=self._cwd,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.client.get(self._ready, timeout=5) is not None


class LiteLLMServerProcess(ServerProcess):
    """A server that is forked from a process that has already imported the LiteLLM proxy."""

    def __init__(self, directory, arguments, env=None):
        super().__init__(directory, arguments, env, ready="/health/liveliness")

    def _create_process(self):
        env = os.environ | self.env
        return ForkedProcess(self._command[2:], env=env, cwd=self._cwd, log_path=self._log)


def create_uvicorn_server(directory, app, env=None, *, workers=1, cwd=ROOT):
    options = ["--host", HOST, "--port", "{port}", "--workers", workers, "--no-access-log"]
    return ServerProcess(directory, ["uvicorn", app, *options], env, cwd=cwd)


def create_litellm_server(directory, config, env=None, *, workers=1):
    """The stock proxy. `config` is a path, or a mapping to write out."""
    if isinstance(config, dict):
        Path(directory).mkdir(parents=True, exist_ok=True)
        (Path(directory) / "config.yaml").write_text(yaml.safe_dump(config))
        config = Path(directory) / "config.yaml"
    options = ["--config", config, "--host", HOST, "--port", "{port}", "--num_workers", workers]
    arguments = ["litellm.proxy.proxy_cli", *options]
    return LiteLLMServerProcess(directory, arguments, env)
