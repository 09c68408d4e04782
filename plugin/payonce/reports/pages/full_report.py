"""Builds the page content of the full report."""

from collections.abc import Iterator
from decimal import Decimal

from payonce.reports.observed import ObserveModeSummary
from payonce.reports.pages import shared_text, tables
from payonce.reports.pages.content import NextStep, PageContent, PageHeadline, Tone
from payonce.reports.prefix_changes import describe_prefix_change, list_costly_changes
from payonce.reports.saving import MIN_BASELINE, SavingEstimate
from payonce.reports.summary import FullReport
from payonce.utils.formatting import (
    format_count,
    format_dollar_range,
    format_dollars,
    format_percent,
    sanitize_text,
)

_SMALL_BASELINE = 100
_MAX_LISTED_MODELS = 5


def build_report_content(report: FullReport) -> PageContent:
    scope = shared_text.format_scope(report.selection, report.first_record, report.last_record)
    provenance = shared_text.format_provenance(report.stats)
    if not report.first_record:
        return PageContent(scope=scope, provenance=provenance)
    saving_tables = []
    if not _is_only_observed(report):
        saving_tables.append(tables.build_saving_table(report))
    return PageContent(
        scope=scope,
        provenance=provenance,
        headlines=list(_iter_headlines(report)),
        steps=list(_iter_steps(report)),
        caveats=list(_iter_caveats(report)),
        tables=[*saving_tables, *tables.build_detail_tables(report)],
    )


def _is_only_observed(report: FullReport) -> bool:
    """Return whether the saving is $0 only because the traffic was in observe mode."""
    saving = report.saving
    is_idle = saving.method == "modelled" and not Decimal(saving.net_usd)
    return report.observed is not None and is_idle


def _iter_headlines(report: FullReport) -> Iterator[PageHeadline]:
    total = report.total
    yield shared_text.build_spend_headline(
        total.settled_cost_usd,
        total.requests,
        total.unpriced_attempts,
        total.pending_exposure_usd,
        total.pending_worst_case_usd,
    )
    if not _is_only_observed(report):
        yield _build_saving_headline(report.saving)
    if report.observed:
        yield from _iter_observe_headlines(report.observed)


def _build_saving_headline(saving: SavingEstimate) -> PageHeadline:
    if saving.method == "modelled":
        label = "Modelled"
        detail = (
            "Weaker evidence: with no baseline, each reuse counts at what its response first cost."
        )
    elif saving.interval_95_usd:
        label = "Estimated"
        interval = format_dollar_range(saving.interval_95_usd)
        detail = f"95% interval {interval}, against the baseline cohort."
    else:
        label = "Estimated"
        detail = f"No interval: the baseline cohort has fewer than {MIN_BASELINE} requests."
    if saving.operating_cost_with_cache_usd is None:
        label += " saving before the cache's operating cost"
    else:
        label += " net saving"
    if saving.share_of_baseline is not None:
        detail = (
            f"{format_percent(saving.share_of_baseline)} of the cost without the cache. {detail}"
        )
    return PageHeadline(label, format_dollars(saving.net_usd), detail, _get_tone(saving))


def _get_tone(saving: SavingEstimate) -> Tone:
    low, high = map(Decimal, saving.interval_95_usd or (0, 0))
    if low > 0:
        return "gain"
    if high < 0:
        return "loss"
    return "neutral"


def _iter_observe_headlines(observed: ObserveModeSummary) -> Iterator[PageHeadline]:
    detail = (
        f"In observe mode, {format_count(observed.would_hit, 'request')} would have hit the cache."
    )
    if observed.would_hit_in_part:
        detail += f" Another {observed.would_hit_in_part:,} would have hit in part."
    if observed.uncounted_attempts:
        attempts = format_count(observed.uncounted_attempts, "attempt")
        detail += f" The amount leaves out {attempts} with no settled cost."
    yield PageHeadline(
        "Would have saved", format_dollars(observed.would_save_usd, "unknown"), detail
    )
    yield PageHeadline(
        "Would have refused",
        format_count(observed.would_refuse_requests, "request"),
        "Nothing was refused in observe mode, so later requests found more spent.",
    )


def _iter_steps(report: FullReport) -> Iterator[NextStep]:
    saving = report.saving
    total = report.total
    yield from shared_text.list_reconcile_steps(total.pending_attempts, total.repriceable_attempts)
    if total.outcomes["refused"]:
        refused = format_count(total.outcomes["refused"], "refused request")
        yield NextStep(f"See which budgets are at their limit, after {refused}", "payonce budgets")
    if report.observed:
        yield NextStep("To start saving and refusing, leave observe mode", "PAYONCE_MODE=enforce")

    for change in list_costly_changes(report.prefix_changes, 1):
        yield NextStep(f"{describe_prefix_change(change)}. Rank the remedies", "payonce advise")
    for row in report.not_cached:
        if row.outcome != "refused" and row.reason != "baseline":
            share = format_percent(row.requests / total.requests)
            reason = sanitize_text(row.reason)
            advice = (
                f'{share} of requests were not cached for the reason "{reason}". '
                "Rank the changes that would save more"
            )
            yield NextStep(advice, "payonce advise")
            break
    else:
        yield NextStep("Rank the changes that would save more", "payonce advise")

    if _is_only_observed(report):
        return
    if saving.method == "modelled":
        yield NextStep("Measure the saving against a baseline", "PAYONCE_CACHE_BASELINE_SHARE=0.1")
    if saving.operating_cost_with_cache_usd is None:
        advice = "The cache's operating cost is not stated, so not deducted. Give it"
        yield NextStep(advice, "--operating-cost USD")
    elif saving.operating_cost_without_cache_usd is None:
        advice = (
            "The baseline's operating cost is not stated, so all of the cache's is deducted. "
            "Give it"
        )
        yield NextStep(advice, "--baseline-operating-cost USD")


def _iter_caveats(report: FullReport) -> Iterator[str]:
    saving = report.saving
    total = report.total
    if saving.interval_95_usd and _get_tone(saving) == "neutral":
        yield "The interval includes zero: this traffic does not prove a saving or a loss."
    if len(set(saving.pending_range_usd)) > 1:
        yield (
            "Once the pending attempts are closed, the saving can end anywhere from "
            f"{format_dollar_range(saving.pending_range_usd)}."
        )
    yield from shared_text.describe_estimates(total.estimated_usd)
    if total.unpriced_attempts:
        models = sorted(
            {sanitize_text(route.model) for route in report.prompt_cache if route.unpriced}
        )
        model_list = ", ".join(models[:_MAX_LISTED_MODELS])
        if len(models) > _MAX_LISTED_MODELS:
            model_list += " and others"
        attempts = format_count(total.unpriced_attempts, "attempt")
        yield f"Every amount here leaves out {attempts} with no price: {model_list}."
    reuses = format_count(saving.uncounted_reuses, "hit or join", "hits and joins")
    if saving.uncounted_reuses and saving.method == "modelled":
        yield f"The saving leaves out {reuses} whose entry has no settled cost in this ledger."
    elif saving.uncounted_reuses:
        yield f"The saving leaves out {reuses} served while no experiment ran."
    if saving.method == "cohort" and report.cohorts["baseline"].requests < _SMALL_BASELINE:
        size = format_count(report.cohorts["baseline"].requests, "request")
        yield f"The baseline has only {size}: treat the estimate as rough."
    if saving.acceptance_differs:
        yield (
            "The cohorts differ in their share of accepted responses, so they did not get the "
            "same service. Find out why before you rely on the saving."
        )
    if total.host_call_count:
        calls = format_count(total.host_call_count, "call")
        yield (
            f"payonce saw only the final response of {calls}. If the "
            "app or server behind it retries or falls back, that is not counted."
        )
