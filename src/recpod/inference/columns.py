"""A request's tensors as the columns that `recpod.io` reads."""

import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from recpod.io.cells.ids import to_ids
from recpod.io.frame import Frame


def flat(tensor: np.ndarray) -> pa.Array:
    tensor = tensor.astype(np.float32) if tensor.dtype == np.float16 else tensor
    return pa.array(tensor.ravel(), pa.large_string() if tensor.dtype == object else None)


def request_frame(columns: Mapping[str, pa.Array], per_row: int = 1) -> Frame:
    def locate(cell: int) -> str:
        return f"Row {cell // per_row} of the request"

    return Frame(pa.table(columns), "the request", locate)


def texts(name: str, tensor: np.ndarray) -> np.ndarray:
    """Ids of any datatype as text, which is empty for a missing one."""
    if tensor.dtype == object:
        return tensor
    ids = to_ids(request_frame({name: flat(tensor)}, math.prod(tensor.shape[1:]) or 1).column(name))
    return ids.fill_null("").to_numpy(zero_copy_only=False).reshape(tensor.shape)
