"""Inline SVG charts. Widths are percentages, so the text keeps its size on any screen."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from html import escape

Amount = Decimal | int
AmountFormatter = Callable[[Amount], str]

_PLOT_TOP = 8
_PLOT_HEIGHT = 150
_AXIS_LABEL_COUNT = 3


def render_column_chart(
    title: str, periods: Mapping[str, Mapping[str, Amount]], format_amount: AmountFormatter
) -> str:
    """Render one stacked column for each period. A series name is also its CSS class."""
    axis_max = _compute_axis_max(max(sum(amounts.values()) for amounts in periods.values()))
    axis_y = _PLOT_TOP + _PLOT_HEIGHT
    column_width = 100 / len(periods)
    elements = []
    for index, (label, amounts) in enumerate(periods.items()):
        y = float(axis_y)
        stack = []
        for name, value in amounts.items():
            if value:
                height = float(value / axis_max) * _PLOT_HEIGHT
                y -= height
                stack.append(
                    _render_rect(name, (index + 0.1) * column_width, y, 0.8 * column_width, height)
                )
        detail = ", ".join(f"{name} {format_amount(value)}" for name, value in amounts.items())
        elements.append(f"<g><title>{escape(f'{label}: {detail}')}</title>{''.join(stack)}</g>")
        if index % -(-len(periods) // _AXIS_LABEL_COUNT) == 0:
            elements.append(_render_text((index + 0.1) * column_width, axis_y + 18, label))
    for value in (axis_max, axis_max / 2, Decimal(0)):
        y = axis_y - float(value / axis_max) * _PLOT_HEIGHT
        elements.insert(0, _render_line("grid", 0, y, 100, y))
        elements.append(_render_text(-1.5, y + 4, format_amount(value), "end"))
    elements.append(_render_line("axis", 0, axis_y, 100, axis_y))
    plot = _render_svg(title, axis_y + 24, elements) + _render_legend(next(iter(periods.values())))
    return (
        f'<div class="plot" style="margin-left: {len(format_amount(axis_max)) + 2}ch">{plot}</div>'
    )


def render_bar_chart(
    title: str, rows: Mapping[str, Mapping[str, Decimal]], format_amount: AmountFormatter
) -> str:
    """Render one stacked bar for each row, on a common scale."""
    max_total = max(sum(amounts.values()) for amounts in rows.values()) or 1
    elements: list[str] = []
    for index, (label, amounts) in enumerate(rows.items()):
        x = 0.0
        y = index * 54
        elements.append(_render_text(0, y + 14, label))
        elements.append(_render_text(100, y + 14, format_amount(sum(amounts.values())), "end"))
        for name, value in amounts.items():
            width = float(value / max_total) * 100
            elements.append(_render_rect(name, x, y + 21, width, 22))
            x += width
    series_names = {
        name: None for amounts in rows.values() for name, value in amounts.items() if value
    }
    return _render_svg(title, len(rows) * 54 - 6, elements) + _render_legend(series_names)


def render_interval(
    low: Decimal, estimate: Decimal, high: Decimal, format_amount: AmountFormatter
) -> str:
    """The axis always includes zero, to show whether the interval excludes it."""
    start = min(low, Decimal(0))
    end = max(high, Decimal(0))

    def to_x(value: Amount) -> float:
        return 4 + 92 * float((value - start) / (end - start or 1))

    elements = [
        _render_line("grid", 0, 14, 100, 14),
        _render_rect("band", to_x(low), 7, to_x(high) - to_x(low), 14),
        _render_line("axis", to_x(0), 2, to_x(0), 26),
        f'<circle class="estimate" cx="{to_x(estimate):.2f}%" cy="14" r="5"/>',
        _render_text(to_x(0), 42, "$0", "middle"),
    ]
    title = f"95% interval from {format_amount(low)} to {format_amount(high)}"
    return _render_svg(title, 46, elements)


def render_meter(fraction: float) -> str:
    elements = [_render_rect("track", 0, 0, 100, 8), _render_rect("model", 0, 0, fraction * 100, 8)]
    return f'<svg class="meter" height="8" aria-hidden="true">{"".join(elements)}</svg>'


def _compute_axis_max(value: Amount) -> Decimal:
    """Round up to an axis maximum whose midpoint is also a round number."""
    if not value:
        return Decimal(2)
    unit = Decimal(10) ** Decimal(value).adjusted()
    return next(n * unit for n in (2, 3, 4, 6, 8, 10) if n * unit >= value)


def _render_svg(title: str, height: int, elements: Sequence[str]) -> str:
    label = f'role="img" aria-label="{escape(title)}"'
    return f'<svg width="100%" height="{height}" {label}>{"".join(elements)}</svg>'


def _render_legend(series_names: Iterable[str]) -> str:
    items = "".join(f'<li><i class="{name}"></i>{name}</li>' for name in series_names)
    return f'<ul class="legend">{items}</ul>'


def _render_rect(name: str, x: float, y: float, width: float, height: float) -> str:
    size = f'width="{width:.2f}%" height="{height:.1f}"'
    return f'<rect class="{name}" x="{x:.2f}%" y="{y:.1f}" {size}/>'


def _render_line(name: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{name}" x1="{x1:.2f}%" y1="{y1:.1f}" x2="{x2:.2f}%" y2="{y2:.1f}"/>'


def _render_text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.2f}%" y="{y:.1f}" text-anchor="{anchor}">{escape(content)}</text>'
