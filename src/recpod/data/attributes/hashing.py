"""Feature hashing (Weinberger et al. 2009), with which a new value needs no new weights."""

import numpy as np

from recpod.keys.ids import mix

SLOTS, _SLOTS_A_VALUE = 256, 4


def add_hashed(slots: np.ndarray, owners: np.ndarray, keys: np.ndarray, sizes: np.ndarray) -> None:
    """For each key, add a sparse vector of that size to its owner's row of `slots`."""
    for _ in range(_SLOTS_A_VALUE):
        keys = mix(keys + 1).view(np.int64)
        signed = np.where(keys < 0, -sizes, sizes) / np.sqrt(_SLOTS_A_VALUE)
        np.add.at(slots, (owners, keys % slots.shape[1]), signed)
