"""A real PostgreSQL on a free loopback port, which a test can stop and start again."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.redis_server import HOST, find_free_ports, wait_until

PASSWORD = "pw-of-the-test-database"


def _find_bin_directory():
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    # Debian keeps the server's programs off the PATH.
    for initdb in sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True):
        return initdb.parent
    pytest.skip("PostgreSQL is not installed")


class PostgresServer:
    """A context manager. Start-up takes 1 to 2 s, so tests share one, with a database each."""

    def __init__(self):
        self._bin_directory = _find_bin_directory()
        self._psycopg = pytest.importorskip("psycopg", reason="payonce[postgres] is not installed")
        self._process = None
        (self.port,) = find_free_ports(1)
        self.url = self._build_url("postgres")

    def __enter__(self):
        # Not pytest's own directory, which another user cannot enter.
        self._directory = Path(tempfile.mkdtemp(prefix="payonce-postgres-"))
        self._process_options = {"cwd": self._directory}
        (self._directory / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(self._directory, user.pw_uid, user.pw_gid)
            self._process_options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        options = "-D data -U payonce -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        command = [self._bin_directory / "initdb", *options.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._process_options)
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-D data -h {HOST} -p {self.port} -F -c unix_socket_directories="
        with (self._directory / "log").open("w") as log:
            command = [self._bin_directory / "postgres", *options.split()]
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, **self._process_options
            )
        wait_until(self._is_ready, 60)

    def stop(self):
        """Simulate a crash: connections are dropped, and the next start replays the WAL."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def stop_temporarily(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def restart_as_standby(self):
        """Restart in recovery, as a read-only replica is."""
        self.stop()
        (self._directory / "data" / "standby.signal").touch()
        self.start()

    def create_database(self, encoding="UTF8"):
        """Create an empty database and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self.execute_query(
            self.url, f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0"
        )
        return self._build_url(name)

    def execute_query(self, url, statement, values=None):
        with self._psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def _build_url(self, database):
        return f"postgresql://payonce:{PASSWORD}@{HOST}:{self.port}/{database}"

    def _is_ready(self):
        log = (self._directory / "log").read_text()
        assert self._process.poll() is None, log
        return "database system is ready to accept" in log
