"""Starts LiteLLM proxies by forking a process that has already imported the proxy.

The import takes over 20 s of CPU, and the rest of a start takes a few seconds. Gunicorn's
`--preload` does the same. The Kubernetes guide and `payonce doctor` test a start without it.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from functools import cache
from importlib import import_module


class ForkedProcess:
    """Runs `python -m <arguments>` in a new session, with the `Popen` members that tests use."""

    def __init__(self, arguments, *, env, cwd, log_path):
        fork_server = _start_fork_server()
        print(json.dumps([arguments, env, str(cwd), str(log_path)]), file=fork_server.stdin)
        self.pid = int(fork_server.stdout.readline())

    def poll(self):
        """Return None while the process runs, then -1, because its exit status is unavailable."""
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return -1
        return None

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)


@cache
def _start_fork_server():
    # -P keeps tests/ out of `sys.path`, where tests/litellm would shadow LiteLLM.
    command = [sys.executable, "-P", __file__]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    )
    atexit.register(process.communicate)
    return process


def _serve_fork_requests():
    """Fork once for each line of stdin. Only the child returns, with the line's request."""
    with os.fdopen(os.dup(1), "w", buffering=1) as responses:
        os.dup2(2, 1)
        gc.disable()
        import_module("litellm.proxy.proxy_server")
        gc.freeze()
        gc.enable()
        # The kernel reaps the children.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for line in sys.stdin:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.setsid()
                print(os.getpid(), file=responses)
                return json.loads(line)
    os._exit(0)


def _run_module(arguments, env, cwd, log_path):
    with open(os.devnull) as empty_input, open(log_path, "a") as log:
        for file, descriptor in ((empty_input, 0), (log, 1), (log, 2)):
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, [cwd, *env.get("PYTHONPATH", "").split(os.pathsep)])
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_module(*_serve_fork_requests())
