"""A real redis-server on a free loopback port, which a test can stop, restart and suspend."""

import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

HOST = "127.0.0.1"


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def wait_until(predicate, timeout=30):
    """Return the first truthy result of `predicate`."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, (
            f"wait_until timed out after {timeout} s: {predicate!r} returned {result!r}"
        )
        time.sleep(0.02)
    return result


class RedisServer:
    """A context manager. Automatic snapshots are off, so a restart is empty without a SAVE."""

    def __init__(
        self, directory, *options, password=None, certificate=None, cluster=False, sentinel=None
    ):
        self._executable = shutil.which("redis-server") or shutil.which("valkey-server")
        if self._executable is None:
            pytest.skip("redis-server is not installed")
        redis = pytest.importorskip("redis", reason="payonce[redis] is not installed")
        directory.mkdir(parents=True, exist_ok=True)
        self._log = directory / "redis.log"
        self._process = None
        self.port, self.bus_port = find_free_ports(2)
        self._options = ["--bind", HOST, "--dir", directory, "--save", "", *options]
        self.url = f"redis://{f':{password}@' if password else ''}{HOST}:{self.port}"
        if password:
            self._options += ["--requirepass", password]
        if cluster:
            self._options += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        if certificate:
            self._options += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            self._options += ["--tls-cert-file", certificate, "--tls-key-file", certificate]
            self.url = f"{self.url.replace('redis', 'rediss', 1)}?ssl_ca_certs={certificate}"
        else:
            self._options += ["--port", self.port]
        if sentinel:
            (directory / "sentinel.conf").write_text(sentinel)
            self._options = [directory / "sentinel.conf", "--sentinel", *self._options]
        self.client = redis.Redis.from_url(self.url, protocol=2, socket_timeout=10)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        with self._log.open("w") as log:
            command = [self._executable, *map(str, self._options)]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until(self._is_ready)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self.client.connection_pool.disconnect()
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    def suspend_process(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume_process(self):
        self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def suspend(self):
        self.suspend_process()
        try:
            yield
        finally:
            self.resume_process()

    def _is_ready(self):
        log = self._log.read_text()
        assert self._process.poll() is None, log
        return "Ready to accept connections" in log or "+monitor" in log


class SentinelGroup(ExitStack):
    """A primary, two replicas and a sentinel. Failovers promote `nodes[1]`, then `nodes[2]`."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self.nodes = []

    def __enter__(self):
        with ExitStack() as stack:
            for index in range(3):
                options = ["--repl-diskless-sync-delay", 0, "--replica-priority", index]
                if index:
                    options += ["--replicaof", HOST, self.nodes[0].port]
                node = RedisServer(self._directory / f"node{index}", *options)
                self.nodes.append(stack.enter_context(node))
            self.primary = self.nodes[0]
            self.wait_for_replication()
            config = f"""sentinel monitor llm {HOST} {self.primary.port} 1
                sentinel down-after-milliseconds llm 3000"""
            sentinel = RedisServer(self._directory / "sentinel", sentinel=config)
            self.sentinel = stack.enter_context(sentinel)
            self.url = f"redis+sentinel://{HOST}:{sentinel.port}/llm"
            self._wait_for_candidates()
            self.push(stack.pop_all())
        return self

    def wait_for_replication(self):
        offset = self.primary.client.info()["master_repl_offset"]

        def is_synchronized(replica):
            info = replica.client.info()
            is_linked = (info["master_port"], info["master_link_status"]) == (
                self.primary.port,
                "up",
            )
            return is_linked and info["slave_repl_offset"] >= offset

        wait_until(lambda: all(map(is_synchronized, self._get_candidates())))

    def stop_replication(self):
        """The next failover loses every write from now on."""
        for replica in self._get_candidates():
            replica.client.config_set("masterauth", "invalid")
        self.primary.client.client_kill_filter(_type="replica")

    def run_planned_failover(self):
        self.sentinel.client.execute_command("SENTINEL", "FAILOVER", "llm")
        self._wait_for_promotion()

    def run_forced_failover(self):
        self.primary.stop()
        self._wait_for_promotion()

    def _get_candidates(self):
        return self.nodes[self.nodes.index(self.primary) + 1 :]

    def _wait_for_candidates(self):
        def get_known_ports():
            replicas = self.sentinel.client.sentinel_slaves("llm")
            return {
                replica["port"]
                for replica in replicas
                if replica["runid"] and not replica["is_disconnected"]
            }

        wait_until(lambda: {node.port for node in self._get_candidates()} <= get_known_ports())

    def _wait_for_promotion(self):
        self.primary = self._get_candidates()[0]
        for replica in self._get_candidates():
            replica.client.config_set("masterauth", "")
        wait_until(
            lambda: self.sentinel.client.sentinel_master("llm")["port"] == self.primary.port, 90
        )
        self._wait_for_candidates()
