"""Small charts as inline SVG. Each mark has its figures as a tooltip."""

import math
from collections.abc import Callable, Mapping, Sequence

from recpod.evaluation.metrics.estimate import Estimate
from recpod.evaluation.report.markup import Markup, tag

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 250, 52, 422, 12, 206
Scale = Callable[[float], float]


def line(
    title: str, across: str, points: Sequence[Sequence[float]], diagonal: bool = False
) -> Markup:
    """With `diagonal`, both axes are alike, and where they are equal is drawn."""
    xs, ys = zip(*points, strict=True)
    ticks = _ticks(0, max(*xs, *ys) if diagonal else max(xs))
    y, marks = _y_axis(ticks if diagonal else _ticks(min(ys), max(ys)))
    x = _scale(ticks, _LEFT, _RIGHT)
    marks += [_label(f"{tick:g}", x(tick), _BOTTOM + 16) for tick in ticks]
    if diagonal:
        marks.append(tag("line", x1=_LEFT, y1=_BOTTOM, x2=_RIGHT, y2=_TOP, class_="ideal"))
    marks.append(tag("polyline", points=" ".join(f"{x(a)},{y(b)}" for a, b in points)))
    for a, b in points if len(points) <= 50 else ():
        tip = tag("title", f"{a:.3g}: {b:.4f}")
        marks.append(tag("circle", tip, cx=x(a), cy=y(b), r=3, class_="series0"))
    return _figure(title, across, marks, [])


def bars(
    title: str, across: str, groups: Mapping[str, int], series: Mapping[str, Sequence[Estimate]]
) -> Markup:
    """A bar with its interval for each series in each group. `groups` counts their cases."""
    y, marks = _y_axis(_ticks(0, max(e.high for own in series.values() for e in own)))
    room = (_RIGHT - _LEFT) / len(groups)
    width = min(0.8 * room / len(series), 26)
    for at, (group, cases) in enumerate(groups.items()):
        middle = _LEFT + (at + 0.5) * room
        marks.append(_label(group, round(middle, 1), _BOTTOM + 16))
        for place, (name, own) in enumerate(series.items()):
            (value, low, high), x = own[at], round(middle + (place - len(series) / 2) * width, 1)
            tip = tag("title", f"{name}: {value:.4f} [{low:.3f}, {high:.3f}], {cases:,} cases")
            size = {"width": round(width - 2, 1), "height": round(_BOTTOM - y(value), 1)}
            marks.append(tag("rect", tip, x=x + 1, y=y(value), **size, class_=f"series{place}"))
            x = round(x + width / 2, 1)
            marks.append(tag("line", x1=x, x2=x, y1=y(low), y2=y(high), class_="interval"))
    legend = [tag("span", name, class_=f"key series{at}") for at, name in enumerate(series)]
    return _figure(title, across, marks, legend)


def _figure(title: str, across: str, marks: list[Markup], legend: list[Markup]) -> Markup:
    marks = [*marks, _label(across, (_LEFT + _RIGHT) / 2, _HEIGHT - 6)]
    picture = tag("svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title, legend), picture)


def _y_axis(ticks: list[float]) -> tuple[Scale, list[Markup]]:
    y = _scale(ticks, _BOTTOM, _TOP)
    grid = [tag("line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick)) for tick in ticks]
    return y, grid + [_label(f"{tick:g}", _LEFT - 6, y(tick) + 4, "end") for tick in ticks]


def _label(text: str, x: float, y: float, anchor: str = "middle") -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def _scale(ticks: list[float], first: float, last: float) -> Scale:
    low, span = ticks[0], ticks[-1] - ticks[0]
    return lambda value: round(first + (value - low) / span * (last - first), 1)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    high = max(high, low + 1e-3)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * own for own in (1, 2, 5, 10) if (high - low) / (unit * own) <= 5.001)
    return [round(at * step, 9) for at in range(math.floor(low / step), math.ceil(high / step) + 1)]
