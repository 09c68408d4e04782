"""Renders a report as one self-contained HTML page with no scripts."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal

from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct

from payonce.reports.pages import charts
from payonce.reports.pages.content import PageContent
from payonce.reports.summary import FullReport
from payonce.utils.formatting import format_count, format_dollars

_templates = Environment(
    loader=PackageLoader("payonce.reports.pages", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class SvgChart(Struct):
    title: str
    # `charts` escapes all the text in it.
    svg: str


def render_html(content: PageContent, report: FullReport | None = None) -> str:
    """The charts are drawn from `report`."""
    rendered: list[SvgChart] = []
    if report and content.headlines:
        rendered = [*_iter_timeline_charts(report), *_iter_saving_charts(report)]
    return _templates.get_template("page.html").render(
        content=content, charts=rendered, meter=charts.render_meter
    )


def _iter_saving_charts(report: FullReport) -> Iterator[SvgChart]:
    saving = report.saving
    costs = {
        "Without cache (estimate)": {
            "model": Decimal(saving.model_cost_without_cache_usd),
            "operating": Decimal(saving.operating_cost_without_cache_usd or 0),
        },
        "With cache": {
            "model": Decimal(saving.model_cost_with_cache_usd),
            "operating": Decimal(saving.operating_cost_with_cache_usd or 0),
        },
    }
    title = "Cost with and without the cache"
    if Decimal(saving.net_usd):
        yield SvgChart(title, charts.render_bar_chart(title, costs, _format_amount))
    if saving.interval_95_usd:
        low, high = map(Decimal, saving.interval_95_usd)
        svg = charts.render_interval(low, Decimal(saving.net_usd), high, _format_amount)
        yield SvgChart(
            f"The saving's 95% interval: {format_dollars(low)} to {format_dollars(high)}", svg
        )


def _iter_timeline_charts(report: FullReport) -> Iterator[SvgChart]:
    if len(report.timeline) < 2:
        return
    if report.period_hours % 24:
        width = format_count(report.period_hours, "hour")
        time_format = "%b %d %H:%M"
    else:
        width = format_count(report.period_hours // 24, "day")
        time_format = "%Y-%m-%d"
    suffix = f"per {width.removeprefix('1 ')}"
    periods = {datetime.fromisoformat(p.start).strftime(time_format): p for p in report.timeline}

    title = f"Model cost {suffix}"
    costs = {
        label: {"settled": Decimal(p.settled_cost_usd), "pending": Decimal(p.pending_exposure_usd)}
        for label, p in periods.items()
    }
    yield SvgChart(title, charts.render_column_chart(title, costs, _format_amount))

    title = f"Requests {suffix}"
    outcomes = {
        label: {str(name): n for name, n in period.outcomes.items()}
        for label, period in periods.items()
    }
    yield SvgChart(title, charts.render_column_chart(title, outcomes, lambda n: f"{n:,.10g}"))


def _format_amount(amount: charts.Amount) -> str:
    return format_dollars(Decimal(amount))
