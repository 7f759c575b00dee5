"""The inputs that every model of histories takes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from recpod.errors import RecpodError
from recpod.inference import cells
from recpod.inference.columns import texts
from recpod.inference.limits import MAX_HISTORIES, MAX_LENGTH, MAX_LISTED, check_rows
from recpod.inference.tensors import Header, TensorSpec, check_layout, to_array, to_bytes
from recpod.keys.index import KeyIndex
from recpod.tasks.histories.arguments import oldest_first

IDS_PER_COST = 2048
INPUTS = (
    TensorSpec("history", "BYTES", (-1, -1)),
    TensorSpec("timestamps", "INT64", (-1, -1), optional=True),
    TensorSpec("request_time", "INT64", (-1, 1), optional=True),
)

Blobs = dict[str, tuple[Header, bytes]]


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
    check_rows(batch := shapes["history"][0], MAX_HISTORIES)
    for name, shape in shapes.items():
        fits = shape and shape[:-1] in [(), (1,), (batch,)] and batch * shape[-1] <= MAX_LISTED
        if name in lists and not fits:
            raise RecpodError(
                f"Input {name!r} must be [{batch}, n], or [n] for every row, with at most "
                f"{MAX_LISTED:,} ids over all rows, not {list(shape)}."
            )


class Given(NamedTuple):
    """Its arrays are flat."""

    batch: int
    length: int
    times: np.ndarray | None
    request_times: np.ndarray | None

    @staticmethod
    def of(blobs: Blobs) -> "Given":
        """After `check_shapes`."""
        batch, length = shape = blobs["history"][0][2]
        times = _seconds(blobs, "timestamps", [shape])
        request_times = _seconds(blobs, "request_time", [(batch, 1), (batch,)])
        if request_times is not None and times is None:
            raise RecpodError("Input 'request_time' needs 'timestamps' too.")
        return Given(batch, length, times, request_times)


def find_ids(index: KeyIndex, header: Header, blob: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions, with -1 for padding and for an unknown id; and which are not padding."""
    name, datatype, shape = header
    if datatype != "BYTES":
        array = to_array(header, blob)
        if array.dtype.kind == "i":
            return index.find(array.ravel()), np.ones(array.size, bool)
        blob = to_bytes(texts(name, array))
    plain, keys, present = cells.read_ids(np.frombuffer(blob, np.uint8), int(np.prod(shape)))
    if not plain:
        to_array(header, blob)  # which names the fault
    positions = np.full(len(present), -1, np.int32)
    positions[present] = index.find(keys)
    return positions, present


def find_lists(index: KeyIndex, header: Header, blob: bytes, batch: int) -> list[np.ndarray]:
    """`find_ids` of a list for each row, as `[batch, n]`."""
    shape = header[2]
    found = find_ids(index, header, blob)
    return [np.broadcast_to(own.reshape(shape), (batch, shape[-1])) for own in found]


def time_order(times: np.ndarray, given: np.ndarray, length: int) -> np.ndarray:
    """The flat positions that put each row's events in order. `given` is false for padding."""
    order = np.arange(len(times))
    for start in range(0, len(times), length or 1):
        row = slice(start, start + length)
        order[row] = start + oldest_first(times[row], given[row])
    return order


def _seconds(blobs: Blobs, name: str, shapes: list[tuple[int, ...]]) -> np.ndarray | None:
    if name not in blobs:
        return None
    tensor = to_array(*blobs[name])
    if tensor.dtype.kind not in "iu" or tensor.shape not in shapes:
        raise RecpodError(f"Input {name!r} must be INT64 with the shape {list(shapes[0])}.")
    if tensor.size and max(int(tensor.max()), -int(tensor.min())) >= 10**11:
        raise RecpodError(f"Input {name!r} must be seconds since 1970, not a finer unit.")
    return tensor.astype(np.int64).ravel()
