"""`payonce serve`."""

import sys
from pathlib import Path

import click

from payonce.cli._common import handle_errors


@click.command()
@click.option("--upstream", metavar="URL", help="The one server that requests go on to.")
@click.option("--app", metavar="MODULE:APP", help="An ASGI app to run, in place of an upstream.")
@click.option("--port", type=click.IntRange(1, 65535), default=8400, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--allowed-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="A Host header to accept in addition to localhost and IP addresses. Repeatable.",
)
@click.option(
    "--auth",
    type=click.Choice(["none"], case_sensitive=False),
    help="none: the upstream has no keys, and each client address is a tenant.",
)
@click.option("--workers", type=click.IntRange(1), default=1, show_default=True)
@click.option(
    "--grace",
    type=click.IntRange(0),
    default=25,
    show_default=True,
    help="Seconds that calls in flight get to finish when the server is stopped.",
)
def serve(
    upstream: str | None,
    app: str | None,
    port: int,
    host: str,
    allowed_hosts: tuple[str, ...],
    auth: str | None,
    workers: int,
    grace: int,
) -> None:
    """Put the cache, budgets and ledger in front of one server or ASGI app.

    The cache is on unless PAYONCE_CACHE_ENABLED says otherwise. Every other PAYONCE_ setting
    applies as it does to the middleware.
    """
    from payonce.sidecar.address import is_loopback
    from payonce.sidecar.server import ServeTarget, run_server

    if (upstream is None) == (app is None):
        raise click.UsageError("Give either --upstream URL or --app MODULE:APP.")
    if app is not None:
        # Import `--app` from the working directory, as uvicorn does. Workers inherit `sys.path`.
        sys.path.insert(0, str(Path.cwd()))
    else:
        # For the PAYONCE_AUTH function. Appended, so that no local file shadows a library.
        sys.path.append(str(Path.cwd()))
    host = host.strip()
    checked_hosts = allowed_hosts if allowed_hosts or is_loopback(host) else None
    target = ServeTarget(upstream, app, auth == "none", checked_hosts)
    with handle_errors():
        run_server(target, host, port, workers, grace)
