"""Formats pending attempts as a table, JSON or a CSV template, and describes a run's result."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from payonce.cli.reconcile.plan import ReconcilePlan, ReconcileResult, get_exposure
from payonce.cli.reconcile.spreadsheet import escape_cell
from payonce.ledger.records import COUNTERS, ESTIMATE, AttemptRecord
from payonce.pipeline.reconciling import get_pending_cause
from payonce.utils.formatting import format_count, sanitize_text
from payonce.utils.money import to_nanos, to_usd

_MAX_TABLE_ROWS = 50
_ATTEMPT_COLUMNS = (
    *("attempt_id", "time", "provider", "model_alias", "model_id", "error_class"),
    *("request_id", "tenant"),
)
_INPUT_COLUMNS = ("cost_usd", *COUNTERS, "source")


def build_pending_table(attempts: Sequence[AttemptRecord]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    table.add_column("Attempt", no_wrap=True)
    table.add_column("Time (UTC)", no_wrap=True)
    table.add_column("Model", overflow="fold")
    table.add_column("Cause", overflow="fold")
    table.add_column("Exposure", justify="right", no_wrap=True)
    for attempt in attempts[:_MAX_TABLE_ROWS]:
        exposure = "unknown"
        if get_exposure(attempt) is not None:
            exposure = f"${get_exposure(attempt)}"
        row = (
            sanitize_text(attempt.attempt_id),
            sanitize_text(attempt.time[5:16].replace("T", " ")),
            sanitize_text(attempt.model_id),
            sanitize_text(get_pending_cause(attempt)),
            exposure,
        )
        table.add_row(*map(Text, row))
    if len(attempts) > _MAX_TABLE_ROWS:
        table.caption = f"The first {_MAX_TABLE_ROWS} of {len(attempts):,}."
    return table


def format_pending_json(attempts: Sequence[AttemptRecord]) -> str:
    names = (*_ATTEMPT_COLUMNS, "estimated_cost_usd")
    pending = [
        {name: getattr(attempt, name) for name in names} | {"exposure_usd": get_exposure(attempt)}
        for attempt in attempts
    ]
    return json.dumps({"pending": pending, "exposure_usd": _sum_exposure(attempts)})


def format_csv_template(attempts: Sequence[AttemptRecord]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow((*_ATTEMPT_COLUMNS, "estimated_cost_usd", "exposure_usd", *_INPUT_COLUMNS))
    for attempt in attempts:
        values = (getattr(attempt, name) for name in _ATTEMPT_COLUMNS)
        described = [value and escape_cell(sanitize_text(value, 200)) for value in values]
        amounts = (attempt.estimated_cost_usd, get_exposure(attempt))
        writer.writerow((*described, *amounts, *[""] * len(_INPUT_COLUMNS)))
    return buffer.getvalue()


def summarize_pending(attempts: Sequence[AttemptRecord]) -> str:
    unpriced = sum(get_exposure(attempt) is None for attempt in attempts)
    suffix = f", not counting {unpriced:,} with no price" if unpriced else ""
    count = format_count(len(attempts), "pending attempt")
    return f"{count} (${_sum_exposure(attempts)} of exposure{suffix})"


def describe_result(
    plan: ReconcilePlan, result: ReconcileResult | None, *, is_release: bool
) -> Iterator[str]:
    """`result` is None on a dry run."""
    attempts = summarize_pending([attempt for attempt, _ in plan.changes])
    if not plan.changes:
        yield "No pending attempt to close."
    elif is_release:
        yield f"{'Released' if result else 'Would release'} {attempts}."
    else:
        cost = _sum_usd(record.cost_usd for _, record in plan.changes)
        is_estimate = all(record.source == ESTIMATE for _, record in plan.changes)
        suffix = ", marked as an estimate" if is_estimate else ""
        yield f"{'Settled' if result else 'Would settle'} {attempts} at ${cost}{suffix}."
    overruns = sum(
        to_nanos(record.cost_usd) > to_nanos(attempt.estimated_cost_usd)
        for attempt, record in plan.changes
        if record.cost_usd and attempt.estimated_cost_usd
    )
    if overruns:
        yield f"{format_count(overruns, 'attempt')} cost more than the estimate."
    if plan.closed:
        yield f"Already closed: {format_count(len(plan.closed), 'attempt')}."
    if plan.running_job_count:
        yield (
            f"Left {format_count(plan.running_job_count, 'job')} that may still be running at the "
            "provider. To close one, give its attempt's id."
        )
    if plan.unpriced_count:
        yield (
            f"Left {format_count(plan.unpriced_count, 'attempt')} with no price, and so no "
            "exposure. Give the cost in a file: payonce reconcile --csv"
        )
    if plan.blank_row_count:
        yield f"Skipped {format_count(plan.blank_row_count, 'row')} with no cost or usage."
    if result and result.repaired_count:
        repaired = format_count(result.repaired_count, "attempt")
        yield f"Applied {repaired} that only the ledger had as closed."
    if result and result.missing_in_store_count:
        missing = format_count(result.missing_in_store_count, "attempt")
        yield (
            f"The budget store did not have {missing} as pending. "
            "If the service uses another store, run this again with its PAYONCE_ settings."
        )
    if result and result.ledger_location:
        yield f"Recorded in {result.ledger_location}"


def _sum_exposure(attempts: Iterable[AttemptRecord]) -> str:
    return _sum_usd(map(get_exposure, attempts))


def _sum_usd(amounts: Iterable[str | None]) -> str:
    return to_usd(sum(to_nanos(usd) for usd in amounts if usd))
