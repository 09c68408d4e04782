"""Signals, job control and the terminal. The driver is `payonce run` without its server."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.redis_server import wait_until

DRIVER = """
import os, sys
from payonce.sidecar.run import process
if terminal := os.environ.get("TEST_TERMINAL"):
    os.login_tty(os.open(terminal, os.O_RDWR))
    # Like a shell, give the job its own group: an orphaned one would ignore Ctrl-Z.
    if pid := os.fork():
        while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
            print("job stopped", flush=True)
            os.killpg(pid, process.signal.SIGCONT)
        sys.exit(os.waitstatus_to_exitcode(status))
    os.setpgid(0, 0)
    process.signal.signal(process.signal.SIGTTOU, process.signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
process.block_signals()
process.exit_with_status(process.run_process(sys.argv[1], sys.argv[1:], os.environ)[0])
"""
# Prints each signal's name, and exits with 7 after SIGTERM. Blocking them avoids a race.
SIGNAL_PRINTER = """
import os, signal, sys
signals = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", os.getppid(), os.isatty(0), flush=True)
while (number := signal.sigwait(signals)) != signal.SIGTERM:
    print(signal.Signals(number).name, flush=True)
sys.exit(7)
"""
COMMAND = [sys.executable, "-c", DRIVER]
PRINTER = [sys.executable, "-S", "-c", SIGNAL_PRINTER]

pytestmark = pytest.mark.slow


@contextmanager
def start_on_terminal(command):
    """Yield the process, the terminal's descriptor, and a function that waits for output."""
    primary, secondary = pty.openpty()
    os.set_blocking(primary, False)
    output = bytearray()

    def wait_for_output(expected):
        def has_output():
            with suppress(BlockingIOError):
                output.extend(os.read(primary, 4096))
            return expected.encode() in output

        wait_until(has_output, 60)
        return output.decode()

    environment = os.environ | {"TEST_TERMINAL": os.ttyname(secondary)}
    with subprocess.Popen([*COMMAND, *command], env=environment) as process:
        try:
            yield process, primary, wait_for_output
        finally:
            # The hangup ends whatever still runs on the terminal.
            os.close(secondary)
            os.close(primary)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exit 3", 3),
        ("kill -INT $$", -signal.SIGINT),
        ("kill -KILL $$", -signal.SIGKILL),
        # Python's own SIG_IGN must not be inherited.
        ("kill -PIPE $$", -signal.SIGPIPE),
    ],
)
def test_exit_status_is_the_commands(script, expected):
    assert subprocess.run([*COMMAND, "/bin/sh", "-c", script]).returncode == expected


def test_signals_from_a_process_are_forwarded():
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*COMMAND, *PRINTER], text=True, **options) as process:
        try:
            process.stdout.readline()
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
                process.send_signal(number)
                assert process.stdout.readline() == f"{number.name}\n"
        finally:
            process.terminate()
    assert process.returncode == 7


def test_ctrl_c_is_delivered_once():
    with start_on_terminal(PRINTER) as (process, terminal, wait_for_output):
        pid = int(wait_for_output("True").split()[1])
        os.write(terminal, b"\x03")
        wait_for_output("SIGINT")
        # The driver handles the lower signal first, so a duplicate would precede this one.
        os.kill(pid, signal.SIGUSR1)
        assert wait_for_output("SIGUSR1").count("SIGINT") == 1
        os.kill(pid, signal.SIGTERM)
        assert process.wait(60) == 7


@pytest.mark.parametrize(("prefix", "keys"), [("", b"\x1a"), ("kill -STOP $$;", b"")])
def test_stopped_command_is_resumed_with_its_job(prefix, keys):
    command = ["/bin/sh", "-c", f'echo ready; {prefix} read line; exit "$line"']
    with start_on_terminal(command) as (process, terminal, wait_for_output):
        wait_for_output("ready")
        os.write(terminal, keys)
        wait_for_output("job stopped")
        os.write(terminal, b"5\n")
        assert process.wait(60) == 5


def test_script_with_no_shebang_is_run_by_sh(tmp_path):
    script = tmp_path / "script"
    script.write_text('exit "$1"\n')
    script.chmod(0o700)
    assert subprocess.run([*COMMAND, script, "5"], timeout=60).returncode == 5
