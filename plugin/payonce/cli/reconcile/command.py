"""`payonce reconcile`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

_SELECTORS = {"--since", "--before", "--model", "--cause", "--tenant"}
# The options that each action accepts in addition to --ledger. The first key that is present on the
# command line selects the action.
_OPTIONS_BY_ACTION = {
    "--rebuild": {"--dry-run", "--force"},
    "--bill": {"--json", "--csv", "--provider", "--columns", "--timezone"},
    "--reprice": {"--dry-run", *_SELECTORS},
    "--release": {"--dry-run", "--all", "an argument", *_SELECTORS},
    "--settle": {"--dry-run", "--all", "an argument", *_SELECTORS},
    "an argument": {"--dry-run"},
    "--json": _SELECTORS,
    "--csv": _SELECTORS,
    "a listing": _SELECTORS,
}


@dataclass(frozen=True)
class ReconcileOptions:
    arguments: tuple[str, ...]
    ledgers: tuple[Path, ...]
    json: bool
    csv: bool
    release: bool
    settle: bool
    all: bool
    reprice: bool
    rebuild: bool
    force: bool
    dry_run: bool
    bill: str | None
    provider: str | None
    columns: str | None
    timezone: str | None
    since: str | None
    before: str | None
    model: str | None
    cause: str | None
    tenant: str | None

    def validate_combination(self) -> None:
        provided = self._get_provided_options()
        action = next((name for name in _OPTIONS_BY_ACTION if name in provided), "a listing")
        extra = provided - _OPTIONS_BY_ACTION[action] - {action}
        if extra:
            raise click.UsageError(f"{min(extra)} does not go with {action}")
        if self.json and self.csv:
            raise click.UsageError("--csv does not go with --json")
        selectors = provided & {"an argument", *_SELECTORS}
        if self.all and selectors:
            raise click.UsageError(f"--all does not go with {min(selectors)}")
        takes_ids = self.release or self.settle
        if takes_ids and not self.all and not selectors:
            outcome = "released" if self.release else "settled"
            raise click.UsageError(
                f"{action} needs to know which attempts, so nothing was {outcome}. For every "
                f"pending attempt, run `payonce reconcile {action} --all`. For some, give their "
                "ids, --since, --before, --cause, --model or --tenant"
            )
        if not takes_ids and len(self.arguments) > 1:
            raise click.UsageError("give one file at a time")

    def _get_provided_options(self) -> set[str]:
        provided = set()
        if self.arguments:
            provided.add("an argument")
        for field, value in vars(self).items():
            name = f"--{field.replace('_', '-')}"
            # An empty value, as from an unset shell variable, must not disable a release's filter.
            if isinstance(value, str) and not value.strip():
                raise click.UsageError(f"{name} must not be empty")
            if value is True or isinstance(value, str):
                provided.add(name)
        return provided


@click.command()
@click.argument("arguments", nargs=-1, metavar="[FILE | --release [ID]... | --settle [ID]...]")
@click.option("--json", is_flag=True, help="Print JSON.")
@click.option("--csv", is_flag=True, help="Print CSV: for pending attempts, a template to fill in.")
@click.option("--bill", metavar="FILE", help="Compare a provider's export with the ledger.")
@click.option("--provider", metavar="NAME", help="The bill's provider, as named in the ledger.")
@click.option(
    "--columns",
    metavar="day=TITLE,model=TITLE,cost=TITLE",
    help="The bill's columns, if its layout is unknown. For US cents, cents=TITLE.",
)
@click.option("--timezone", metavar="ZONE", help="The zone of the bill's days. Default: UTC.")
@click.option("--reprice", is_flag=True, help="Price the usage of models that had no price.")
@click.option("--release", is_flag=True, help="Close the selected attempts as having cost nothing.")
@click.option("--settle", is_flag=True, help="Close them at their exposure, marked as estimates.")
@click.option("--since", metavar="WHEN", help="Select from a date, a timestamp or an age: 2h.")
@click.option("--before", metavar="WHEN", help="Select up to a date, a timestamp or an age: 7d.")
@click.option("--cause", metavar="CLASS", help="Select by an error class, such as timeout.")
@click.option("--model", metavar="NAME", help="Select by a model's alias or id.")
@click.option("--tenant", metavar="NAME", help="Select by a tenant's real name or API key.")
@click.option("--all", is_flag=True, help="Select every pending attempt.")
@click.option("--rebuild", is_flag=True, help="Restore the budget's totals from the ledgers.")
@click.option("--force", is_flag=True, help="Rebuild even if the ledgers seem to lack spend.")
@click.option(
    "--ledger",
    "ledgers",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Another machine's PAYONCE_DIR, ledger directory or file. Repeatable.",
)
@click.option("--dry-run", is_flag=True, help="Check everything and say what would change.")
def reconcile(**given: Any) -> None:
    """Check a bill, and close attempts of unknown cost.

    With no arguments it lists those attempts. FILE is CSV or JSON Lines, or - for standard input,
    with attempt_id and cost_usd or token counts. Run it with the service's PAYONCE_ settings.
    """
    options = ReconcileOptions(**given)
    options.validate_combination()
    # Imported here, so that `payonce --help` stays quick.
    from payonce.cli.reconcile.actions import run_action

    run_action(options)
