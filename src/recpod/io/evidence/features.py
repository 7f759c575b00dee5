"""Whether a feature's column holds numbers, categories or lists."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io import column_names as names
from recpod.io.cells.bags import list_spelling
from recpod.io.cells.values import blank, looks_numeric, mask, matches, number_text
from recpod.io.evidence.counts import ENOUGH
from recpod.io.frame import Column
from recpod.io.settings import DataConfig

_DECLARED = {"token": "categorical", "float": "numeric"}
_CODE_WORDS = (
    "type category cat class kind tab channel source store shop region country state city area "
    "department dept brand device platform os browser gender sex occupation group segment status "
    "genre onehot zipcode postcode campaign slot weekday"
)
_AMOUNT_WORDS = (
    "count cnt num n total sum avg mean rate ratio price cost amount value age year years month "
    "months week weeks day days hour hours minutes seconds ms time duration length size width "
    "height weight quantity qty score rating rank position level income views clicks gains losses"
)
_WHOLE = r"^-?[0-9]{1,15}(\.0+)?$"


def feature_kind(
    column: Column, config: DataConfig, named: bool, labels: np.ndarray | None = None
) -> str:
    """One of `roles.LISTED`. `labels` are 1, 0 or -1 for each row, if the rows have any."""
    kind, declared = column.values.type, names.declared_type(column.name)
    if column.is_list:
        return "multi_hot"
    if pa.types.is_temporal(kind) or re.fullmatch(r"unnamed\d+|Unnamed: \d+", column.name):
        return "ignore"  # a second time, or the row numbers that pandas and R write
    if blank(column).all():
        return "ignore"
    if declared:
        return _DECLARED.get(declared, "multi_hot")
    if column.is_text and list_spelling(column, config.multi_hot_separator):
        return "multi_hot"
    if kind == pa.bool_() or (named and names.names_an_id(column.name)):
        return "categorical"
    encoded = number_text(column).dictionary_encode()
    values, codes = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    if len(values) and _holds_numbers(values, counts):
        is_whole = matches(values, _WHOLE).all()
        is_code = is_whole and _holds_codes(column.name, values, codes, labels)
        return "categorical" if is_code else "numeric"
    with_separator = mask(pc.match_substring(values, config.multi_hot_separator))
    return "multi_hot" if counts[with_separator].sum() > 0.05 * counts.sum() else "categorical"


def _holds_numbers(values: pa.Array, counts: np.ndarray) -> bool:
    """A few bad cells do not make numbers categories: they are reported when the column is read."""
    numeric = looks_numeric(values)
    mostly = counts[numeric].sum() >= 0.95 * counts.sum() and numeric.sum() >= (~numeric).sum()
    hexadecimal = matches(values, "^[0-9a-f]{8,}$").all() and not matches(values, "^[0-9]+$").all()
    return bool(mostly and not hexadecimal and not matches(values, "^0[0-9]+$").any())


def _holds_codes(name: str, values: pa.Array, codes: np.ndarray, labels: np.ndarray | None) -> bool:
    """Whether whole numbers name things. Those of an amount are like their neighbours."""
    is_present = codes >= 0
    numbers = values.cast(pa.float64()).to_numpy()[codes[is_present]]
    distinct, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    repeats = len(numbers) >= max(3 * len(distinct), ENOUGH)
    if not repeats or len(distinct) < 3 or names.has_word(name, _AMOUNT_WORDS):
        return False
    # `store` and `music_type` name codes, but `store_visits` does not.
    last_word = re.sub(r"[0-9]+$", "", "".join(names.words(name)[-1:]))
    if last_word in _CODE_WORDS.split() or names.has_word(name, "onehot"):
        return True
    has_one_width = distinct[0] >= 10_000 and len(f"{distinct[0]:.0f}") == len(
        f"{distinct[-1]:.0f}"
    )
    if has_one_width and np.gcd.reduce(distinct.astype(np.int64)) == 1:
        return True
    is_dense = len(distinct) > (distinct[-1] - distinct[0]) / 2
    is_round = distinct % 5 == 0  # people round amounts
    if is_dense and _zigzags(np.sqrt(counts[~is_round]), np.full((~is_round).sum(), 0.5)):
        return True
    if labels is None:
        return False
    rates = np.bincount(places, labels[is_present] == 1) / counts
    is_common = counts >= ENOUGH
    return _zigzags(np.arcsin(np.sqrt(rates[is_common])), 0.5 / np.sqrt(counts[is_common]))


def _zigzags(levels: np.ndarray, errors: np.ndarray) -> bool:
    """Whether a series turns at many of its points, by more than its standard errors explain."""
    steps = np.diff(levels)
    is_clear = np.abs(steps) > 3 * np.hypot(errors[1:], errors[:-1])
    turns = np.count_nonzero(np.diff(np.sign(steps[is_clear])))
    return bool(turns >= max(2, len(levels) / 5))
