"""The sections that a task can add to a run's report, and the blocks that they are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recpod.evaluation.labels import probabilities, suffix_of
from recpod.evaluation.metrics.ranks import CUTOFF, SET_SIZE, rank_metrics
from recpod.evaluation.report.charts import Chart, bar_chart, line_chart

_GROUPS = 5
_CALIBRATION_BINS = 10
_NDCG = f"ndcg@{CUTOFF}"
_GROUPED_BY = {
    "history_length": "events before the target",
    "item_count": "the item's training events",
}


class Table(NamedTuple):
    head: Sequence[str]
    rows: Sequence[Sequence[object]]
    folded_under: str | None = None
    """If given, the table is hidden until the reader clicks on this text."""


class Charts(NamedTuple):
    """Charts that stand side by side."""

    charts: Sequence[Chart]


class Example(NamedTuple):
    """One user's test case. Items are given by their titles too, if they have them."""

    user: str
    history: list[str]
    target: str
    recommended: list[str]


Block = str | Table | Charts | Example
"""A string is a paragraph. `templates/page.html` draws each kind, and escapes all text."""


@dataclass(frozen=True)
class Section:
    """A section without blocks is left out of the page."""

    title: str
    blocks: Sequence[Block]


class Coverage(NamedTuple):
    """How varied the lists are that a sample of the test cases would be shown."""

    lists: int
    distinct: int
    """How many different items the lists hold."""
    items: int
    popular_share: float
    """The share of the lists' places that the most frequent 1% of the items take."""


def by_group(cases: pa.Table, model: str, baselines: Sequence[str]) -> Section:
    """NDCG by the history's length and by the target's popularity, beside the baselines'.

    A baseline that has no column of ranks in `cases` is left out.
    """
    ranks = {model: cases["rank"].to_numpy()}
    ranks |= {name: cases[name].to_numpy() for name in baselines if name in cases.column_names}
    users = cases["user"].to_numpy()
    charts = []
    for column, x_label in _GROUPED_BY.items():
        groups = _groups(cases[column].to_numpy())
        series = {
            name: [rank_metrics(rank[mask], users[mask])[_NDCG] for mask in groups.values()]
            for name, rank in ranks.items()
        }
        sizes = {label: int(mask.sum()) for label, mask in groups.items()}
        charts.append(bar_chart(f"Test {_NDCG}", x_label, sizes, series))
    note = "Groups are of about equal size, where ties allow. The lines are 95% intervals."
    if SET_SIZE in cases.column_names:
        note += " Here each target is scored alone, and not as part of its user's set."
    return Section("Where it does well", [Charts(charts), note])


def calibrations(cases: pa.Table, labels: Sequence[str]) -> list[Section]:
    """For each label, what was observed against what was predicted."""
    return [
        Section(
            f"Calibration of {name}" if len(labels) > 1 else "Calibration",
            _calibration(cases, suffix_of(label)),
        )
        for label, name in enumerate(labels)
    ]


def _calibration(cases: pa.Table, suffix: str) -> list[Block]:
    labels = cases["label" + suffix].to_numpy()
    is_amount = "expected" + suffix in cases.column_names
    if is_amount:
        predicted = cases["expected" + suffix].to_numpy().astype(np.float64)
    else:
        predicted = probabilities(cases["logit" + suffix].to_numpy().astype(np.float64))
    order = np.argsort(predicted, kind="stable")
    bins = np.array_split(order, min(_CALIBRATION_BINS, len(order)))
    points = [(float(predicted[rows].mean()), float(labels[rows].mean())) for rows in bins]
    gap = np.mean([abs(expected - observed) for expected, observed in points])
    if is_amount:
        chart = line_chart("Mean amount", "expected amount", points, diagonal=True)
        text = (
            f"On test the model expects {predicted.mean():,.5g} on average, and the mean is "
            f"{labels.mean():,.5g}. In {len(bins)} equal bins it is off by {gap:,.3g} on average."
        )
    else:
        chart = line_chart("Share of positives", "predicted probability", points, diagonal=True)
        text = (
            f"On test the model predicts {predicted.mean():.2%} positives, and there are "
            f"{labels.mean():.2%}. In {len(bins)} equal bins it is off by {gap:.2%} on average."
        )
    return [Charts([chart]), text]


def coverage(coverage: Coverage) -> Section:
    lists, distinct, items, popular_share = coverage
    text = (
        f"The best {CUTOFF} for {lists:,} test cases hold {distinct:,} of the {items:,} items "
        f"({distinct / items:.1%}). The most frequent 1% of the items take {popular_share:.1%} "
        "of the places."
    )
    return Section("Coverage", [text])


def examples(examples: Sequence[Example]) -> Section:
    return Section("Some users", examples)


def _groups(counts: np.ndarray) -> dict[str, np.ndarray]:
    """A mask for each range of counts, by the range's label. Zero is a group by itself."""
    quantiles = np.quantile(counts, np.linspace(0, 1, _GROUPS + 1), method="lower")
    groups = {}
    for low, high in pairwise(np.unique([-1, 0, *quantiles[1:]])):
        mask = (counts > low) & (counts <= high)
        if mask.any():
            least, most = counts[mask].min(), counts[mask].max()
            groups[f"{least:,}" if least == most else f"{least:,}-{most:,}"] = mask
    return groups
