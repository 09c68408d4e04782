"""`payonce erase`."""

import click

from payonce.cli._common import handle_errors, replace_control_characters


@click.command()
@click.option("--end-user", metavar="NAME", multiple=True, help="An end user's id, in any tenant.")
@click.option("--user", metavar="NAME", multiple=True, help="A user's id or alias.")
@click.option("--team", metavar="NAME", multiple=True, help="A team's id or alias.")
@click.option("--tenant", metavar="NAME", multiple=True, help="A tenant's name, alias or API key.")
def erase(**options: tuple[str, ...]) -> None:
    """Delete a name, and purge its tenants.

    Amounts and limits stay, under a digest. Run it with the service's PAYONCE_ settings.
    """
    selected = [(level, name) for level, names in options.items() for name in names]
    if len(selected) != 1 or not selected[0][1].strip():
        raise click.UsageError("give one name, with --end-user, --user, --team or --tenant")
    from payonce.cli._erasure import describe_erasure, erase_name
    from payonce.cli._runtime import load_service_settings, open_runtime
    from payonce.ledger.reader import LedgerError
    from payonce.reports.name_lookup import UnknownNameError
    from payonce.utils.errors import StoreError

    with handle_errors(UnknownNameError, OSError), open_runtime(load_service_settings()) as runtime:
        try:
            result = erase_name(runtime, *selected[0])
        except (StoreError, LedgerError) as error:
            raise click.ClickException(
                f"the erasure is incomplete ({error}); run the same command again"
            ) from None
        for line in describe_erasure(result, runtime.settings):
            click.echo(replace_control_characters(line))
