"""The inputs that every model of histories takes. Every way of asking one is read here."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from recpod.errors import RecpodError
from recpod.inference import cells
from recpod.inference.columns import texts
from recpod.inference.limits import MAX_HISTORIES, MAX_LENGTH, MAX_LISTED, check_rows
from recpod.inference.tensors import Header, TensorSpec, check_layout, to_array, to_bytes

HISTORY_INPUTS = (
    TensorSpec("history", "BYTES", (-1, -1)),
    TensorSpec("timestamps", "INT64", (-1, -1), optional=True, padded_like="history"),
    TensorSpec("request_time", "INT64", (-1, 1), optional=True),
)

Blobs = dict[str, tuple[Header, bytes]]


class Ids(NamedTuple):
    """A tensor of ids."""

    keys: np.ndarray
    """Those of the entries that are not padding, in their order."""
    is_present: np.ndarray
    """In the tensor's shape: false for padding."""

    def spread(self, values: np.ndarray, padding: int) -> np.ndarray:
        """A value for each key, in the tensor's shape."""
        spread = np.full(self.is_present.shape, padding, values.dtype)
        spread[self.is_present] = values
        return spread


class HistoryRequest(NamedTuple):
    """Histories end to end, without padding, and each in time order."""

    keys: np.ndarray
    seconds: np.ndarray | None
    bounds: np.ndarray
    request_times: np.ndarray | None
    sources: np.ndarray
    """Where each event stood in the flat tensor."""

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1


def check_shapes(
    layout: Sequence[Header], specs: Sequence[TensorSpec], lists: Collection[str]
) -> None:
    """Of the history, and of the inputs that are `lists` of other ids."""
    check_layout(layout, specs)
    shapes = {name: shape for name, _, shape in layout}
    if len(shapes["history"]) != 2 or shapes["history"][1] > MAX_LENGTH:
        raise RecpodError(
            f"Input 'history' must be [batch, length], with a length of at most "
            f"{MAX_LENGTH:,}, not {list(shapes['history'])}."
        )
    batch = shapes["history"][0]
    check_rows(batch, MAX_HISTORIES)
    for name, shape in shapes.items():
        fits = shape and shape[:-1] in [(), (1,), (batch,)] and batch * shape[-1] <= MAX_LISTED
        if name in lists and not fits:
            raise RecpodError(
                f"Input {name!r} must be [{batch}, n], or [n] for every row, with at most "
                f"{MAX_LISTED:,} ids over all rows, not {list(shape)}."
            )


def read_histories(blobs: Blobs, spelling: str | None) -> HistoryRequest:
    """`history` must have two axes. `spelling` is that of the log's items."""
    (_, _, shape), _ = blobs["history"]
    batch = shape[0]
    seconds = _read_seconds(blobs, "timestamps", [shape])
    request_times = _read_seconds(blobs, "request_time", [(batch, 1), (batch,)])
    if request_times is not None and seconds is None:
        raise RecpodError("Input 'request_time' needs 'timestamps' too.")
    keys, is_present = read_ids(*blobs["history"], spelling)
    sources = np.flatnonzero(is_present)
    bounds = sources.searchsorted(np.arange(batch + 1) * shape[1])
    if seconds is None:
        return HistoryRequest(keys, None, bounds, None, sources)
    seconds = seconds[sources]
    spans = zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
    order = np.concatenate([start + oldest_first(seconds[start:end]) for start, end in spans])
    return HistoryRequest(keys[order], seconds[order], bounds, request_times, sources[order])


def oldest_first(times: np.ndarray) -> np.ndarray:
    """The order of a history's events. Ties keep theirs, reversed if it came newest first."""
    steps = np.diff(times)
    if (steps <= 0).all() and steps.any():
        return np.arange(len(times))[::-1]
    return np.argsort(times, kind="stable")


def read_ids(header: Header, blob: bytes, spelling: str | None) -> Ids:
    name, datatype, shape = header
    if datatype != "BYTES":
        array = to_array(header, blob)
        if array.dtype.kind == "i":
            return Ids(array.ravel().astype(np.int64), np.ones(shape, bool))
        blob = to_bytes(texts(name, array))
    data, role = np.frombuffer(blob, np.uint8), cells.role_for(spelling)
    is_plain, keys, is_present = cells.read_ids(data, int(np.prod(shape)), role)
    if not is_plain:
        to_array(header, blob)  # which names the fault
    return Ids(keys, is_present.reshape(shape))


def for_each_row(lists: np.ndarray, rows: int) -> np.ndarray:
    """`[rows, n]`, from that or from one list for every row."""
    return np.broadcast_to(lists, (rows, lists.shape[-1]))


def _read_seconds(blobs: Blobs, name: str, shapes: list[tuple[int, ...]]) -> np.ndarray | None:
    if name not in blobs:
        return None
    tensor = to_array(*blobs[name])
    if tensor.dtype.kind not in "iu" or tensor.shape not in shapes:
        raise RecpodError(f"Input {name!r} must be INT64 with the shape {list(shapes[0])}.")
    if tensor.size and max(int(tensor.max()), -int(tensor.min())) >= 10**11:
        raise RecpodError(f"Input {name!r} must be seconds since 1970, not a finer unit.")
    return tensor.astype(np.int64).ravel()
