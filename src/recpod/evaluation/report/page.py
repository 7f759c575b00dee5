"""A run's report: one HTML file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recpod.data.dataset import describe
from recpod.evaluation.findings import Example, Findings, Shown
from recpod.evaluation.metrics.ranks import CUTOFF, rank_metrics
from recpod.evaluation.report import charts, wording
from recpod.evaluation.report.markup import Markup, table, tag

FILE = "report.html"
_GROUPS, _CALIBRATION_BINS, _NDCG = 5, 10, f"ndcg@{CUTOFF}"
_HEAD = Markup("""<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.8em 0 .5em; font-size: 1.2em }
p { margin: .3em 0 } p, li { overflow-wrap: anywhere } ol { margin: 0; padding-left: 1.8em }
.table { overflow-x: auto; margin-bottom: .8em } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3em 1em .3em 0 }
tr { border-bottom: 1px solid var(--faint); font-variant-numeric: tabular-nums }
.user table { table-layout: fixed } .user p { margin-top: 1.2em }
.charts { display: grid; gap: 1.5em; grid-template-columns: repeat(auto-fill, minmax(330px, 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 }
text { font-size: 12px; fill: currentColor } line { stroke: var(--faint) }
polyline { fill: none; stroke: #2a74c9; stroke-width: 2 }
.interval { stroke: currentColor } .ideal { stroke: #888; stroke-dasharray: 4 }
.series0 { --own: #2a74c9 } .series1 { --own: #d98a2b } .series2 { --own: #8a8a8a }
.series3 { --own: #3f9d6b }
rect, circle { fill: var(--own) }
.key { font-weight: 400; font-size: .85em; margin-left: .9em; white-space: nowrap }
.key::before { content: "\\25A0\\A0"; color: var(--own) }
</style>""")


class Curves(NamedTuple):
    losses: Sequence[Sequence[float]]
    """For each stretch of steps: its last, the sum of their losses, and their number."""
    scores: Sequence[Sequence[float]]
    """A step, and its validation score."""
    steps_per_epoch: int


def render(
    metrics: dict[str, Any],
    settings: Mapping[str, Mapping[str, Any]],
    notes: Sequence[str],
    curves: Curves,
    findings: Findings,
) -> bytes:
    events, title = "rank" in findings.cases.column_names, f"recpod: {metrics['model']}"
    head, *rows = wording.score_rows(metrics)
    protocol = wording.protocol_lines(metrics["protocol"])
    protocol += [wording.REFITTED] * settings["train"]["refit"]
    chosen = [
        (f"{section}.{name}", ", ".join(map(str, own)) if isinstance(own, list | tuple) else own)
        for section in ("data", "model", "train")
        for name, own in settings[section].items()
        if own not in (None, (), [])
    ]
    sections = {
        "Scores": [table(head, rows), _paragraphs(protocol)],
        "What was read": _paragraphs([*describe(metrics["data"]), *notes]),
        "Learning": _learning(curves, _NDCG if events else "auc", metrics["train"]),
        "Where it does well": _by_group(findings.cases, metrics) if events else [],
        "Calibration": [] if events else _calibration(findings.cases),
        "Coverage": _coverage(findings.shown) if findings.shown else [],
        "Some users": list(map(_user, findings.shown.examples)) if findings.shown else [],
        "Settings": [tag("details", tag("summary", "All that were in force"), table((), chosen))],
    }
    body = [tag("section", tag("h2", name), own) for name, own in sections.items() if own]
    whole = tag("head", _HEAD, tag("title", title)), tag("body", tag("h1", title), body)
    return f"<!doctype html>\n{tag('html', *whole, lang='en')}\n".encode(errors="replace")


def _paragraphs(lines: Sequence[str]) -> list[Markup]:
    return [tag("p", line) for line in lines]


def _learning(curves: Curves, metric: str, train: Mapping[str, Any]) -> list[Markup]:
    losses, scores, each = curves
    if not scores:
        return []
    drawn = [
        charts.line("Training loss", "epoch", [(at / each, sum_ / n) for at, sum_, n in losses]),
        charts.line(f"Validation {metric}", "epoch", [(at / each, own) for at, own in scores]),
    ]
    kept = f"The model of epoch {train['best_step'] / each:.1f} was kept."
    return [
        tag("div", drawn, class_="charts"),
        tag("p", f"{train['steps']:,} steps took {train['seconds']:,.0f} s. {kept}"),
    ]


def _by_group(cases: pa.Table, metrics: Mapping[str, Any]) -> list[Markup]:
    ranks = {metrics["model"]: cases["rank"].to_numpy()}
    ranks |= {n: cases[n].to_numpy() for n in metrics["baselines"] if n in cases.column_names}
    users, drawn = cases["user"].to_numpy(), []
    axes = {
        "history_length": "events before the target",
        "item_count": "the item's training events",
    }
    for column, across in axes.items():
        groups = _groups(cases[column].to_numpy())
        series = {
            name: [rank_metrics(own[at], users[at])[_NDCG] for at in groups.values()]
            for name, own in ranks.items()
        }
        sizes = {name: int(at.sum()) for name, at in groups.items()}
        drawn.append(charts.bars(f"Test {_NDCG}", across, sizes, series))
    note = "Groups are of about equal size, where ties allow. The lines are 95% intervals."
    return [tag("div", drawn, class_="charts"), tag("p", note)]


def _groups(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Zero is a group of its own."""
    edges = np.quantile(counts, np.linspace(0, 1, _GROUPS + 1), method="lower")
    groups = {}
    for low, high in pairwise(np.unique([-1, 0, *edges[1:]])):
        if (at := (counts > low) & (counts <= high)).any():
            ends = dict.fromkeys(f"{own:,}" for own in (counts[at].min(), counts[at].max()))
            groups["-".join(ends)] = at
    return groups


def _calibration(cases: pa.Table) -> list[Markup]:
    logits, labels = cases["logit"].to_numpy().astype(np.float64), cases["label"].to_numpy()
    said = np.exp(-np.logaddexp(0, -logits))
    bins = np.array_split(np.argsort(said, kind="stable"), min(_CALIBRATION_BINS, len(said)))
    points = [(float(said[at].mean()), float(labels[at].mean())) for at in bins]
    gap = np.mean([abs(a - b) for a, b in points])
    chart = charts.line("Share of positives", "predicted probability", points, diagonal=True)
    text = (
        f"On test the model predicts {said.mean():.2%} positives, and there are "
        f"{labels.mean():.2%}. In {len(bins)} equal bins it is off by {gap:.2%} on average."
    )
    return [tag("div", chart, class_="charts"), tag("p", text)]


def _coverage(shown: Shown) -> list[Markup]:
    text = (
        f"The best {CUTOFF} for {shown.lists:,} test cases hold {shown.distinct:,} of the "
        f"{shown.items:,} items ({shown.distinct / shown.items:.1%}). The most frequent 1% of the "
        f"items take {shown.popular_share:.1%} of the places."
    )
    return [tag("p", text)]


def _user(example: Example) -> Markup:
    lists = [
        tag("ol", [tag("li", tag("mark", own) if own == example.target else own) for own in items])
        for items in (example.history, example.recommended)
    ]
    said = tag("p", "User ", tag("b", example.user), " next chose ", tag("b", example.target))
    return tag(
        "div", said, table(["latest events, oldest first", "recommended"], [lists]), class_="user"
    )
