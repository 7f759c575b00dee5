"""An item's title and descriptions as one vector: by a sentence model, or else by their words."""

import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.data.attributes import sentence_model
from recpod.data.attributes.columns import holds_vectors, unit_rows
from recpod.data.attributes.hashing import SLOTS, add_hashed
from recpod.data.attributes.sentence_model import ModelSource, SentenceModel
from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io.cells.values import mask, matches, to_text
from recpod.io.frame import Column
from recpod.io.spool import slices
from recpod.keys.ids import keys_of

log = logging.getLogger(__name__)

WORDS, NO_TEXT = "words", "off"
"""What `items.text` can be besides a sentence model."""
_PROSE_NAMES = "description desc summary overview synopsis plot abstract text subtitle"
_PROSE_WORDS = 6
_MOST_CHARACTERS, _TEXTS_AT_ONCE = 2000, 1 << 14
_COMPONENTS, _SHRINKAGE = 128, 1.0
"""Whitening adds this share of the mean variance to each, so that it does not magnify noise."""


def text_method(setting: str | None) -> str:
    default = sentence_model.DEFAULT_MODEL if sentence_model.is_installed() else WORDS
    return setting or os.environ.get(sentence_model.VARIABLE) or default


def is_prose(column: Column) -> bool:
    """Whether its cells are long and mostly distinct. With a name that says so, either will do."""
    if not column.is_text or holds_vectors(column):
        return False
    cells = to_text(column).drop_null()[:10_000]
    if not len(cells) or matches(cells, r"\||^[\[{]").mean() > 0.5:  # lists
        return False
    words = pc.mean(pc.count_substring_regex(cells, r"\pL+")).as_py()
    is_long = words >= _PROSE_WORDS and matches(cells, " ").mean() > 0.5
    is_varied = words >= 1 and len(cells.unique()) > len(cells) / 2
    if names.has_word(column.name, _PROSE_NAMES):
        return bool(is_long or is_varied)
    return bool(is_long and is_varied)


def joined_text(columns: Sequence[Column]) -> pa.Array:
    """Each item's cells as one text, which is empty if they all are."""
    cells = [to_text(column).fill_null("") for column in columns]
    joined = pc.binary_join_element_wise(*cells, pa.scalar(" ", pa.large_string()))
    return pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(joined), 0, _MOST_CHARACTERS)


@dataclass(frozen=True)
class TextEncoder:
    columns: list[str]
    source: ModelSource | None
    """None for words."""
    arrays: dict[str, np.ndarray]
    """A model's `mean` and `whitening`; or the sorted keys of `words`, and the `rarity` of each."""

    @staticmethod
    def fit(
        columns: list[str], texts: pa.Array, method: str, earlier: "TextEncoder | None"
    ) -> tuple["TextEncoder | None", np.ndarray | None]:
        """With the texts' vectors. None if they are of no use.

        An `earlier` run's model and whitening stay, as its map does. New words are learned.
        """
        if earlier and method != earlier.method:
            raise RecpodError(
                f"The earlier run has items.text={earlier.method}, which a warm start cannot "
                "change. Leave that setting out, or train a new run."
            )
        if earlier and earlier.source:
            encoder = TextEncoder(columns, earlier.source, earlier.arrays)
        elif method == WORDS:
            encoder = TextEncoder(columns, None, _vocabulary(texts))
            if not (earlier or len(encoder.arrays["words"])):
                return None, None
        else:
            distinct, places = _distinct(texts)
            if len(distinct) < 2:
                return None, None
            model = SentenceModel(ModelSource(method))
            log.info(f"Reading {len(distinct):,} texts of --items with {method}.")
            vectors = unit_rows(model.embed(distinct))
            encoder = TextEncoder(columns, model.source, _whitening(vectors))
            return encoder, encoder._whitened(vectors)[places]
        return encoder, encoder.encode(texts)

    @functools.cached_property
    def model(self) -> SentenceModel | None:
        return SentenceModel(self.source) if self.source else None

    @property
    def method(self) -> str:
        return self.source.name if self.source else WORDS

    def encode(self, texts: pa.Array) -> np.ndarray:
        """Vectors of length 1, and zeros for a text that says nothing."""
        if self.model:
            distinct, places = _distinct(texts)
            return self._whitened(unit_rows(self.model.embed(distinct)))[places]
        words, vectors = self.arrays["words"], np.zeros((len(texts), SLOTS), np.float32)
        for part in slices(len(texts), _TEXTS_AT_ONCE):
            owners, keys = _words(texts[part])
            is_known = np.isin(keys, words)
            owners, keys = owners[is_known], keys[is_known]
            add_hashed(vectors[part], owners, keys, self.arrays["rarity"][words.searchsorted(keys)])
        return unit_rows(vectors)

    def _whitened(self, vectors: np.ndarray) -> np.ndarray:
        """With a last row of zeros. Unlike BLAS, `einsum` rounds a row alike in any batch."""
        centred = vectors - self.arrays["mean"]
        whitened = unit_rows(np.einsum("ti,ij->tj", centred, self.arrays["whitening"]))
        return np.pad(whitened, [(0, 1), (0, 0)])


def _distinct(texts: pa.Array) -> tuple[list[str], np.ndarray]:
    """And each text's place among them, which is -1 for one without a letter or a digit."""
    has_words = pc.match_substring_regex(texts, r"[\pL\pN]")
    encoded = pc.if_else(has_words, texts, None).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy()


def _whitening(vectors: np.ndarray) -> dict[str, np.ndarray]:
    """Onto the principal axes, each with a fixed sign, so that every host has the same ones."""
    variances, axes = np.linalg.eigh(np.cov(vectors[:: 1 + len(vectors) // 100_000].T))
    variances, axes = variances[-_COMPONENTS:], axes[:, -_COMPONENTS:]
    # Few texts span few axes. The others are arbitrary, and the map could learn nothing of them.
    signs = np.sign(axes.sum(0)) * (variances > 1e-6 * variances[-1])
    whitening = axes * signs / np.sqrt(variances + _SHRINKAGE * variances.mean() + 1e-12)
    return {"mean": vectors.mean(0), "whitening": whitening.astype(np.float32)}


def _words(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The distinct words of each text: their owners and their keys."""
    # Chinese and Japanese have no spaces, so each of their ideographs counts as a word.
    spaced = pc.replace_substring_regex(pc.utf8_lower(texts), r"(\p{Han})", r" \1 ")
    lists = pc.split_pattern_regex(spaced, r"[^\pL\pM\pN]+")
    words = lists.flatten()
    is_word = mask(pc.not_equal(words, ""))
    owners, keys = lists.value_parent_indices().to_numpy()[is_word], keys_of(words.filter(is_word))
    order = np.lexsort((keys, owners))
    owners, keys = owners[order], keys[order]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = (owners[1:] != owners[:-1]) | (keys[1:] != keys[:-1])
    return owners[is_first], keys[is_first]


def _vocabulary(texts: pa.Array) -> dict[str, np.ndarray]:
    """The words that several texts have and others lack, by inverse document frequency."""
    keys = [_words(texts[part])[1] for part in slices(len(texts), _TEXTS_AT_ONCE)]
    words, uses = np.unique(np.concatenate(keys), return_counts=True)
    is_useful = (uses > 1) & (uses < len(texts))
    rarity = np.log(len(texts) / uses[is_useful]).astype(np.float32)
    return {"words": words[is_useful], "rarity": rarity}
