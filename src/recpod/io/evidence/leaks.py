"""Refusing a feature that gives the label away. A model would score well, and be of no use."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io.cells.values import matches
from recpod.io.evidence.counts import Counts
from recpod.io.roles import flag_of

_LEAST_OF_EACH_LABEL = 30
_NEARLY_PERFECT = 0.99
"""The AUC of one column alone."""
_PLAIN_NUMBER = r"^-?[0-9]+([.,][0-9]+)?$"


def check_no_leak(counts: Counts, kinds: dict[str, str], label: str, labels: np.ndarray) -> None:
    """`kinds` has the features that the user did not name. `labels` are 1, 0, or -1 for none."""
    rows = np.flatnonzero(labels >= 0)
    is_positive = labels[rows] == 1
    if min(is_positive.sum(), (~is_positive).sum()) < _LEAST_OF_EACH_LABEL:
        return
    for name, kind in kinds.items():
        if how := _leak(counts, name, kind, rows, is_positive):
            raise RecpodError(
                f"In {counts.frame.source}, column {name!r} gives the label {label!r} away: {how}. "
                f"If it is known only afterwards, add --ignore-col {name!r}. If it is known when "
                f"the prediction is made, add {flag_of(kind)} {name!r}."
            )


def _leak(
    counts: Counts, name: str, kind: str, rows: np.ndarray, is_positive: np.ndarray
) -> str | None:
    """How the column gives the label away, in words."""
    codes, values = counts.codes(name)[rows] + 1, counts.values(name)
    is_set = codes != np.bincount(codes[~is_positive]).argmax()
    covers_positives = is_set.sum() >= max(is_positive.sum() / 10, _LEAST_OF_EACH_LABEL)
    is_no_chance = is_positive.mean() ** is_set.sum() < 1e-9
    if covers_positives and is_no_chance and is_positive[is_set].mean() >= 0.999:
        return "it has one value in the negative rows, and others only in positive ones"
    if names.names_an_id(name):  # some users or items may well have one label each
        return None
    auc = _auc(_rates_of_other_half(codes, is_positive), is_positive)
    if kind == "numeric":
        text = pc.if_else(matches(values, _PLAIN_NUMBER), values, None)
        numbers = pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy(False)
        ordered = np.nan_to_num(np.append(np.nan, numbers), nan=-np.inf)[codes]
        auc = max(auc, 0.5 + abs(_auc(ordered, is_positive) - 0.5))
    return f"it alone has an AUC of {auc:.3f}" if auc >= _NEARLY_PERFECT else None


def _rates_of_other_half(codes: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """For each row, the share of positives that its value has in the other half of the rows."""
    half, size = np.random.default_rng(0).random(len(codes)) < 0.5, codes.max() + 1
    rates = np.empty(len(codes))
    for counted in (half, ~half):
        positives = np.bincount(codes[counted], is_positive[counted], size) + is_positive.mean()
        totals = np.bincount(codes[counted], minlength=size) + 1
        rates[~counted] = (positives / totals)[codes[~counted]]
    return rates


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    _, places = np.unique(scores, return_inverse=True)
    positives, negatives = np.bincount(places, is_positive), np.bincount(places, ~is_positive)
    wins = positives @ (negatives.cumsum() - negatives / 2)
    return float(wins / (positives.sum() * negatives.sum()))
