"""Requests and their replies as a table, with a row for each row of a request and no padding.

The request log and a run's held-out cases both have this form, so either can be replayed. An
input's column has its name, and an output's has `REPLY` before its name.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.inference.columns import texts
from recpod.inference.routes import withdrawn_positions
from recpod.inference.tensors import DTYPES, Result, TensorSpec

REPLY = "recpod_"
Arrays = Mapping[str, np.ndarray]

_ELEMENTS = {"BYTES": pa.string(), "FP32": pa.float32(), "INT64": pa.int64(), "INT32": pa.int32()}
_MOST_ELEMENTS = 1 << 18
"""In the padded lists of one replayed request, unless a single row has more."""


def schema_of(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> pa.Schema:
    columns = [(spec.name, _column_type(spec)) for spec in inputs]
    return pa.schema(columns + [(REPLY + spec.name, _column_type(spec)) for spec in outputs])


def to_columns(
    specs: Sequence[TensorSpec], arrays: Arrays, rows: int, prefix: str = ""
) -> dict[str, list[Any]]:
    """The columns of these tensors. `arrays` also holds the tensors that mark their padding."""
    columns = {}
    for spec in specs:
        values: list[Any]
        if spec.name not in arrays:
            values = [spec.default] * rows
        elif _is_scalar(spec):
            values = np.resize(_as_declared(spec, arrays[spec.name]), rows).tolist()
        else:
            marker = spec.padded_like or spec.name
            lists = np.atleast_2d(_as_declared(spec, arrays[spec.name]))
            ids = np.broadcast_to(texts(marker, arrays[marker]), lists.shape[:2])
            values = list(map(_unpadded, lists.tolist(), ids.tolist()))
            values *= rows // len(values)  # one list may stand for every row
        columns[prefix + spec.name] = values
    return columns


def without_withdrawn(result: Result) -> Arrays:
    """Its outputs, with None for a withdrawn item's 0, which is not what the model said."""
    positions = withdrawn_positions(result)
    if not len(positions):
        return result.outputs
    outputs = {name: array.astype(object) for name, array in result.outputs.items()}
    for array in outputs.values():
        array[np.unravel_index(positions, array.shape[:2])] = None
    return outputs


def to_arrays(inputs: Sequence[TensorSpec], requests: pa.Table) -> dict[str, np.ndarray]:
    """One request with all of these rows, which must have the same optional inputs."""
    arrays = {}
    for spec in inputs:
        if spec.name not in requests.column_names:
            continue
        column = requests[spec.name]
        if spec.optional and column.null_count:
            continue
        padding = {"BYTES": "", "FP32": np.nan}.get(spec.datatype, 0)
        cells = column.to_pylist()
        if _is_scalar(spec):
            lists = [[] if cell is None else [cell] for cell in cells]
        else:
            lists = [cell or [] for cell in cells]
        width = max(1, *map(len, lists))
        padded = [row + [padding] * (width - len(row)) for row in lists]
        arrays[spec.name] = np.array(padded, DTYPES[spec.datatype])
    return arrays


def replay(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    requests: pa.Table,
    answer: Callable[[Arrays, int], Arrays],
    sizes: Iterable[int],
) -> pa.Table:
    """`requests` with the replies of `answer(arrays, rows)`. The requests take `sizes` in turn."""
    schema = schema_of([], outputs)
    replies: dict[str, list[Any]] = {name: [] for name in schema.names}
    for request in _cut_into_requests(inputs, requests, itertools.cycle(sizes)):
        arrays = to_arrays(inputs, request)
        exchange = {**arrays, **answer(arrays, len(request))}
        for name, values in to_columns(outputs, exchange, len(request), REPLY).items():
            replies[name] += values
    requests = requests.drop_columns([name for name in replies if name in requests.column_names])
    for field in schema:
        requests = requests.append_column(field, pa.array(replies[field.name], field.type))
    return requests


def _cut_into_requests(
    inputs: Sequence[TensorSpec], requests: pa.Table, sizes: Iterator[int]
) -> Iterator[pa.Table]:
    """A request also ends before a row that it cannot hold, or that would make it too large."""
    specs = [spec for spec in inputs if spec.name in requests.column_names]
    first = 0
    while first < len(requests):
        rows = requests.slice(first, next(sizes))
        fits, widths = np.ones(len(rows), bool), np.zeros(len(rows), np.int64)
        for spec in specs:
            column = rows[spec.name]
            if spec.is_shared:
                lists = column.to_pylist()
                fits &= [row == lists[0] for row in lists]
            elif spec.optional:
                shared = column.is_valid() if spec.default is None else column.fill_null(-1)
                fits &= shared.to_numpy() == shared[0].as_py()
            if not _is_scalar(spec):
                widths += np.maximum.accumulate(pc.list_value_length(column).fill_null(0))
        fits &= widths * np.arange(1, len(rows) + 1) <= _MOST_ELEMENTS
        count = len(rows) if fits.all() else max(int(fits.argmin()), 1)
        yield rows[:count]
        first += count


def _as_declared(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """A request may send ids as numbers, and numbers of any type."""
    if spec.datatype == "BYTES":
        return texts(spec.name, array)
    return array if array.dtype == object else array.astype(DTYPES[spec.datatype])


def _unpadded(values: list[Any], ids: list[str]) -> list[Any]:
    return [value for value, id_ in zip(values, ids, strict=True) if id_.strip()]


def _is_scalar(spec: TensorSpec) -> bool:
    return spec.shape[1] == 1


def _column_type(spec: TensorSpec) -> pa.DataType:
    column_type = _ELEMENTS[spec.datatype]
    for _ in () if _is_scalar(spec) else spec.shape[1:]:
        column_type = pa.list_(column_type)
    return column_type
