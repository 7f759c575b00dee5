"""Refusing a feature that gives the label away. A model would score well, and be of no use."""

from typing import NamedTuple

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
    evidence = _Evidence(counts, kinds, rows, is_positive)
    for name, kind in kinds.items():
        if how := evidence.leak(name):
            raise RecpodError(
                f"In {counts.frame.source}, column {name!r} gives the label {label!r} away: {how}. "
                f"If it is known only afterwards, add --ignore-col {name!r}. If it is known when "
                f"the prediction is made, add {flag_of(kind)} {name!r}."
            )


class _Evidence(NamedTuple):
    counts: Counts
    kinds: dict[str, str]
    rows: np.ndarray
    """Those that have a label."""
    is_positive: np.ndarray

    def leak(self, name: str) -> str | None:
        """How the column gives the label away, in words."""
        marked = self._marked_positives(name)
        if marked is not None and not self._is_subgroup(marked):
            return "it has one value in the negative rows, and others only in positive ones"
        if names.names_an_id(name):  # some users or items may well have one label each
            return None
        auc = self._auc(name, self.is_positive)
        return f"it alone has an AUC of {auc:.3f}" if auc >= _NEARLY_PERFECT else None

    def _marked_positives(self, name: str) -> np.ndarray | None:
        """The rows without the negative rows' usual value, if they are many and all positive."""
        codes, is_positive = self._codes(name), self.is_positive
        is_set = codes != np.bincount(codes[~is_positive]).argmax()
        covers_positives = is_set.sum() >= max(is_positive.sum() / 10, _LEAST_OF_EACH_LABEL)
        is_no_chance = is_positive.mean() ** is_set.sum() < 1e-9
        is_one_sided = covers_positives and is_no_chance and is_positive[is_set].mean() >= 0.999
        return is_set if is_one_sided else None

    def _is_subgroup(self, marked: np.ndarray) -> bool:
        """Whether an ordinary feature picks out the same rows, as age does the children.

        No feature foretells an outcome so well. Two outcomes do not vouch for each other.
        """
        ordinary = (name for name in self.kinds if self._marked_positives(name) is None)
        return any(self._auc(name, marked) >= _NEARLY_PERFECT for name in ordinary)

    def _auc(self, name: str, is_wanted: np.ndarray) -> float:
        """How well the column alone tells the wanted rows from the others."""
        codes, values = self._codes(name), self.counts.values(name)
        auc = _auc(_rates_of_other_half(codes, is_wanted), is_wanted)
        if self.kinds[name] != "numeric":
            return auc
        text = pc.if_else(matches(values, _PLAIN_NUMBER), values, None)
        numbers = pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy(False)
        ordered = np.nan_to_num(np.append(np.nan, numbers), nan=-np.inf)[codes]
        return max(auc, 0.5 + abs(_auc(ordered, is_wanted) - 0.5))

    def _codes(self, name: str) -> np.ndarray:
        return self.counts.codes(name)[self.rows] + 1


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
