"""Prepares one run: its settings, its listener, and the command's arguments and environment.

The command starts before `stack` is imported, and its first connections wait in the backlog.
"""

import secrets
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from payonce.config.directory import resolve_data_directory
from payonce.config.policy_file import load_policy
from payonce.config.settings import Settings
from payonce.formats.clients import is_eval_command
from payonce.sidecar.run.agents import apply_launchers, create_launchers
from payonce.sidecar.run.dotenv_files import read_dotenv_files
from payonce.sidecar.run.process import terminate_process
from payonce.sidecar.run.providers import HOST, TOKEN_VARIABLE
from payonce.sidecar.run.routes import build_routes
from payonce.sidecar.run.summary import RunSummary
from payonce.utils.errors import ConfigError

if TYPE_CHECKING:
    from payonce.sidecar.cassette.cassette import Cassette, CassetteOptions

# Parallel calls of one command wait for each other's reservations instead of failing.
_DEFAULT_BUDGET_WAIT = 300


class RunSidecar:
    """`serve` adapts `self.command` and `self.environment`, so that calls go to the listener."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        budget: Decimal | None,
        cassette_options: "CassetteOptions | None" = None,
    ) -> None:
        self.command = list(command)
        # Resolved first, because `serve` puts wrappers on PATH.
        self.executable = shutil.which(command[0], path=environment.get("PATH"))
        self.environment = dict(environment)
        self.summary = RunSummary()
        self._dotenv_files = read_dotenv_files(command, environment)
        self.routes = build_routes(environment, self._dotenv_files)
        self.tag = f"run-{secrets.token_hex(6)}"
        self.cassette: Cassette | None = None
        self._cassette_options = cassette_options
        self._budget = budget
        self._token = secrets.token_hex(16)

    @contextmanager
    def serve(self) -> Iterator[None]:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="payonce-")))
            settings = resolve_data_directory(self._build_settings(directory))
            # An invalid policy file must prevent the command from starting.
            load_policy(settings.policy_file)
            _exclude_from_git(settings.dir)
            if options := self._cassette_options:
                from payonce.sidecar.cassette.cassette import Cassette

                dotenv_values = [file.interpolate_values() for file in self._dotenv_files]
                self.cassette = Cassette(
                    options._replace(is_eval=is_eval_command(self.command)),
                    self.environment,
                    settings.max_request_bytes,
                    [{"TOKEN": self._token}, *dotenv_values],
                )
                self.environment |= self.cassette.build_environment(self.environment)
            launchers = create_launchers(self.command, self.environment, directory)
            self.routes += [launcher.route for launcher in launchers]

            listener = stack.enter_context(socket.create_server((HOST, 0), backlog=2048))
            origin = f"http://{HOST}:{listener.getsockname()[1]}"
            self._set_client_variables(origin)
            refusal_log = None
            if self._budget is not None or (options and options.is_replay):
                refusal_log = directory / "refusals.log"
                refusal_log.touch()
                stack.callback(self._count_wrapper_refusals, refusal_log)
            self.command = apply_launchers(
                launchers, self.command, self.environment, origin, directory, refusal_log
            )

            result: Future[None] = Future()
            stop_event = threading.Event()
            arguments = (result, listener, stop_event, settings)
            threading.Thread(target=self._run_server, args=arguments, daemon=True).start()
            try:
                yield
            finally:
                stop_event.set()
                # A server that is still being imported has nothing to finish.
                if not result.cancel():
                    result.result()

    def _count_wrapper_refusals(self, refusal_log: Path) -> None:
        # The command may have deleted the temporary directory.
        with suppress(FileNotFoundError):
            self.summary.refusal_reasons.update(
                "other_upstream" for _ in refusal_log.read_text().splitlines()
            )

    def _run_server(
        self,
        result: Future[None],
        listener: socket.socket,
        stop_event: threading.Event,
        settings: Settings,
    ) -> None:
        try:
            from payonce.sidecar.run.stack import serve_routes

            if result.set_running_or_notify_cancel():
                serve_routes(
                    self.routes,
                    listener,
                    stop_event,
                    settings=settings,
                    token=self._token,
                    tag=self.tag,
                    budget=self._budget,
                    summary=self.summary,
                    cassette=self.cassette,
                )
                result.set_result(None)
        except BaseException as error:
            if not result.cancelled():
                result.set_exception(error)
                # The command's calls cannot be served.
                terminate_process()

    def _build_settings(self, temporary_directory: Path) -> Settings:
        settings = Settings()
        if self._budget is not None and settings.mode == "observe":
            raise ConfigError("--budget conflicts with PAYONCE_MODE=observe, which refuses nothing")
        changes: dict[str, Any] = {
            # As an explicit value, it lets different commands share cache entries.
            "dir": settings.dir,
            # The command must not be able to change its own budget.
            "admin_token": None,
            "admin_read_token": None,
            # These describe a server's host app.
            "auth": None,
            "auth_header": None,
            "host_attempts": False,
            "budget_source": None,
        }
        if "budget_wait" not in settings.model_fields_set:
            changes["budget_wait"] = _DEFAULT_BUDGET_WAIT
        if settings.ledger == "stdout":
            # stdout belongs to the command.
            changes["ledger"] = "files"
        if self._cassette_options:
            # A cache rule could give distinct samples one response.
            changes["cache_enabled"] = False
        is_replay = self._cassette_options and self._cassette_options.is_replay
        if is_replay or TOKEN_VARIABLE in self.environment:
            # A replay makes no call. An outer run caches, charges and records each call itself.
            changes |= {"dir": temporary_directory / "data", "redis_url": None, "ledger": "files"}
            changes |= {"cache_enabled": False, "alert_url": None}
        return settings.model_copy(update=changes)

    def _set_client_variables(self, origin: str) -> None:
        environment = self.environment
        environment[TOKEN_VARIABLE] = self._token
        for route in self.routes:
            url = f"{origin}/{self._token}{route.base_path}"
            environment |= dict.fromkeys(route.variables, url)
        # Clients disagree on which spelling has precedence.
        excluded = {name: environment.get(name) for name in ("no_proxy", "NO_PROXY")}
        for name, hosts in excluded.items():
            hosts = hosts or next(filter(None, excluded.values()), None)
            environment[name] = hosts if hosts == "*" else ",".join(filter(None, (hosts, HOST)))


def _exclude_from_git(data_directory: Path) -> None:
    """An agent that commits its working directory must not commit the secret."""
    if data_directory == Path(".payonce").absolute():
        with suppress(FileExistsError), (data_directory / ".gitignore").open("x") as file:
            file.write("*\n")
