"""From keys to the rows of a training table."""

import numpy as np

from recpod.keys.index import KeyIndex
from recpod.schema import RESERVED_ROWS, UNKNOWN


def table_rows(vocabulary: KeyIndex, keys: np.ndarray) -> np.ndarray:
    """Keys that the vocabulary lacks share the row of unknown ids."""
    positions = vocabulary.find(keys)
    return np.where(positions < 0, UNKNOWN, positions + RESERVED_ROWS).astype(np.int32)
