"""Runs a command in this process group, so that it shares the terminal, and relays signals."""

import errno
import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

# The terminal sends these to its whole foreground process group.
_KEYBOARD_SIGNALS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP}
_FORWARDED_SIGNALS = _KEYBOARD_SIGNALS | {
    *(signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)
}
_TERMINATING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_WAITED_SIGNALS = _FORWARDED_SIGNALS | {signal.SIGCHLD}


def block_signals() -> None:
    """Reserve the signals for `run_process`. Call it before any thread starts."""
    # With an inherited SIG_IGN, the kernel would discard the command's exit status.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, _WAITED_SIGNALS)


def run_process(
    executable: str, arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[int, bool]:
    """Return the exit status, and whether a signal asked the process to terminate.

    The status of a process that a signal ended is the negated number of that signal.
    """
    if pending := signal.sigpending() & _TERMINATING_SIGNALS:
        return -min(pending), True
    # Python ignores these, and a child would inherit that.
    spawn = partial(os.posix_spawn, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    try:
        pid = spawn(executable, list(arguments), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        # As `execvp` does, for a script with no shebang.
        pid = spawn("/bin/sh", ["sh", executable, *arguments[1:]], environment)
    is_interrupted = False
    while True:
        signal_number, is_from_terminal = _wait_for_signal()
        is_interrupted |= signal_number in _TERMINATING_SIGNALS
        if signal_number != signal.SIGCHLD:
            if not (is_from_terminal and signal_number in _KEYBOARD_SIGNALS):
                # A command such as sudo belongs to another user.
                with suppress(PermissionError):
                    os.kill(pid, signal_number)
            continue
        changed_pid, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
        if changed_pid and not os.WIFSTOPPED(status):
            return os.waitstatus_to_exitcode(status), is_interrupted
        if changed_pid and (os.WSTOPSIG(status) != signal.SIGSTOP or os.isatty(0)):
            # The shell shows its prompt only once this process has stopped too.
            os.kill(os.getpid(), signal.SIGSTOP)


def terminate_process() -> None:
    """From any thread, make `run_process` send SIGTERM to its process."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        os.kill(os.getpid(), signal.SIGTERM)


def exit_with_status(status: int) -> NoReturn:
    """For a negative `status`, die of that signal: only then does a shell abort its loop."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
        # A container's first process cannot kill itself.
        status = 128 - status
    sys.exit(status)


def _wait_for_signal() -> tuple[int, bool]:
    """Return the signal's number, and whether the terminal sent it."""
    if sys.platform == "darwin":
        # macOS has no `sigwaitinfo`.
        return signal.sigwait(_WAITED_SIGNALS), any(map(os.isatty, range(3)))
    info = signal.sigwaitinfo(_WAITED_SIGNALS)
    return info.si_signo, info.si_code > 0
