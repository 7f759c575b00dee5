"""Callers' keys, vectors and bags, checked before a kernel trusts them."""

import contextlib
import numbers

import numpy as np
from numpy.typing import ArrayLike

from recpod.errors import RecpodError, quote
from recpod.keys.scheme import key_of

INT64 = np.dtype(np.int64)


def as_keys(keys: ArrayLike) -> np.ndarray:
    """int64, in the same shape. A uint64 keeps its bits, and text is an id."""
    array = _array("The keys", keys)
    if array.dtype.kind in "iu" or not array.size:
        return array.astype(np.int64, copy=False)
    if isinstance(keys, list | tuple):  # NumPy makes floats of large integers of both signs
        array = np.array(keys, object)
    return np.array([_key(key) for key in array.ravel().tolist()], np.int64).reshape(array.shape)


def as_vectors(vectors: ArrayLike, count: int, width: int | None) -> np.ndarray:
    array = _array("The vectors", vectors)
    if not count and not array.size and width:
        return np.zeros((0, width), np.float32)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise RecpodError(f"The vectors must be numbers, not {array.dtype}.")
    if array.ndim != 2 or array.shape != (count, width or array.shape[1]):
        raise RecpodError(
            f"{count:,} keys need vectors of shape ({count}, {width or 'width'}), "
            f"not {array.shape}."
        )
    return array


def as_offsets(offsets: ArrayLike, count: int) -> np.ndarray:
    array = _array("The offsets", offsets)
    if array.ndim == 1 and len(array) and array.dtype.kind in "iu":
        array = array.astype(np.int64)
        if array[0] == 0 and array[-1] == count and (array[1:] >= array[:-1]).all():
            return array
    raise RecpodError(
        f"offsets must be integers that run from 0 to the number of keys, {count:,}, and never "
        f"fall: one more than there are bags. These are {quote(array.tolist())}."
    )


def as_weights(weights: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = _array("The weights", weights)
    if array.shape != shape or not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise RecpodError(
            f"The weights must be numbers in the shape of the keys, {shape}, not {array.dtype} "
            f"of shape {array.shape}."
        )
    return np.ascontiguousarray(array, np.float32).ravel()


def as_max_norm(max_norm: object) -> float:
    if max_norm is None:
        return np.inf
    if not isinstance(max_norm, numbers.Real) or not float(max_norm) >= 0:
        raise RecpodError(f"max_norm must be a number of at least 0, not {quote(max_norm)}.")
    return float(max_norm)


def as_version(version: object) -> int:
    if not isinstance(version, numbers.Integral) or int(version) < 1:
        raise RecpodError(f"An update's version is a whole number from 1, not {quote(version)}.")
    return int(version)


def _array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise RecpodError(f"{name} do not make an array: {error}") from None


def _key(value: object) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if not -(2**63) <= number < 2**64:
            raise RecpodError(f"The key {quote(value)} does not fit in 64 bits.")
        return number - 2**64 if number >= 2**63 else number
    if isinstance(value, str | bytes):
        with contextlib.suppress(UnicodeError):
            text = value.decode() if isinstance(value, bytes) else value
            return key_of(text.strip())
    raise RecpodError(
        f"A key is an integer, or an id as text, not {quote(value)}. A float cannot hold every "
        "64-bit key, so keep keys as integers from the start."
    )
