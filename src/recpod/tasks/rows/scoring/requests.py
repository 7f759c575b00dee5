"""Reading a request's tensors, one for each raw column, into packed rows."""

import itertools
import math
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from recpod.data.rows.labelled import read_features
from recpod.errors import RecpodError
from recpod.inference import cells
from recpod.inference.columns import flat, request_frame, texts
from recpod.inference.limits import MAX_ROWS, check_bag, check_extra_ids, check_rows
from recpod.inference.tensors import (
    DTYPES,
    Header,
    Preview,
    Query,
    Tensors,
    TensorSpec,
    check_layout,
    count_of,
    to_array,
)
from recpod.io.cells.bags import BRACKETS, separator_of, split_cell
from recpod.io.cells.id_normalization import Spellings
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig
from recpod.tasks.rows.scoring.packed import Packed

_MOST_PLANS = 1024
_IDS_PER_COST = 4


class RowReader:
    """`list_columns` held lists in training. Any other bag may also be sent as separated text."""

    def __init__(
        self, roles: Roles, config: DataConfig, spellings: Spellings, list_columns: Collection[str]
    ) -> None:
        self._roles, self._config, self._spellings = roles, config, spellings
        self._separators = {
            name: separator_of(spellings.get(name), config.multi_hot_separator)
            for name in roles.multi_hot
            if name not in list_columns
        }
        self.id_columns = [*roles.categorical, *roles.multi_hot]
        self._plans: dict[tuple[Header, ...], tuple[int, np.ndarray | None]] = {}
        self.inputs = [
            *(TensorSpec(name, "FP32", (-1, 1)) for name in roles.numeric),
            *(TensorSpec(name, "BYTES", (-1, 1)) for name in roles.categorical),
            *(TensorSpec(name, "BYTES", (-1, -1)) for name in roles.multi_hot),
        ]

    def check(self, preview: Preview) -> None:
        rows, _ = self._plan(preview.layout)
        counts = {name: preview.filled(name) for name in self._roles.multi_hot}
        for name, count in counts.items():
            check_bag(name, -(-count // rows))
        self._check_ids(rows, sum(counts.values()))

    def read(self, tensors: Tensors) -> Query[Packed]:
        self._check_bags(tensors)
        return self.read_quickly(tensors) or self.read_plainly(tensors)

    def read_quickly(self, tensors: Tensors) -> Query[Packed] | None:
        """By one kernel. None for a request that it cannot read."""
        rows, plan = self._plans.get(tensors.layout) or self._plan(tensors.layout)
        if plan is None:
            return None
        numbers = np.empty((rows, len(plan) - len(self.id_columns)), np.float32)
        places = np.empty((rows, len(self.id_columns), 2), np.int64)
        data, sizes = np.frombuffer(tensors.data, np.uint8), np.array(tensors.sizes, np.int64)
        is_plain, keys = cells.read_rows(data, sizes, plan, numbers, places)
        return self._query(Packed(numbers, places, keys)) if is_plain else None

    def read_plainly(self, tensors: Tensors) -> Query[Packed]:
        """As `predict` reads a table."""
        rows, _ = self._plan(tensors.layout)
        columns = {name: self._column(name, a, rows) for name, a in tensors.arrays().items()}
        features = read_features(request_frame(columns), self._roles, self._config, self._spellings)
        return self._query(Packed.of(features))

    def as_read(self, tensors: Tensors, query: Query[Packed]) -> dict[str, np.ndarray]:
        """With numbers that came as text parsed, and separated text split into its ids."""
        arrays = tensors.arrays()
        arrays |= zip(self._roles.numeric, query.content.numbers.T, strict=True)
        for name in self._roles.multi_hot:
            bags = texts(name, arrays[name]).reshape(query.rows, arrays[name].size // query.rows)
            if name in self._separators and arrays[name].dtype == object:
                split = self._split(name, bags)
                bags = np.array(list(itertools.zip_longest(*split, fillvalue="")), object).T
            arrays[name] = bags
        return arrays

    def warm(self) -> Query[Packed]:
        """Compile its kernels. Returns a request of one row."""
        if self._roles.multi_hot:
            nothing = np.frombuffer(b"", np.uint8)
            cells.count_ids(nothing, 0, 0, nothing)
        return self.read(
            Tensors.of({spec.name: np.zeros((1, 1), np.int64) for spec in self.inputs})
        )

    def _query(self, packed: Packed) -> Query[Packed]:
        """Long bags cost more than their rows say, and each id takes a vector's memory."""
        rows, ids = len(packed.numbers), len(packed.keys)
        self._check_ids(rows, ids)
        return Query(rows, max(rows, ids // _IDS_PER_COST // max(len(self.id_columns), 1)), packed)

    def _check_ids(self, rows: int, ids: int) -> None:
        check_extra_ids(ids - rows * len(self.id_columns))

    def _check_bags(self, tensors: Tensors) -> None:
        """Counting ids takes no memory, and reading them takes eight bytes each or more."""
        rows, _ = self._plan(tensors.layout)
        data, total = np.frombuffer(tensors.data, np.uint8), 0
        ends = itertools.accumulate(tensors.sizes)
        for header, size, end in zip(tensors.layout, tensors.sizes, ends, strict=True):
            name, datatype, _ = header
            if name not in self._roles.multi_hot:
                continue
            blob, per_row = data[end - size : end], count_of(header) // rows
            if datatype == "BYTES":
                separator = self._separators.get(name, "").replace(BRACKETS, ",").encode()
                ids, most = cells.count_ids(blob, rows, per_row, np.frombuffer(separator, "u1"))
            else:
                numbers = to_array(header, blob.data).reshape(rows, per_row)  # type: ignore[arg-type]
                counts = np.count_nonzero(numbers == numbers, axis=1)  # NaN is padding
                ids, most = int(counts.sum()), int(counts.max())
            total += ids
            check_bag(name, most)
            self._check_ids(rows, total)

    def _plan(self, layout: tuple[Header, ...]) -> tuple[int, np.ndarray | None]:
        """The number of rows, and how the kernel reads such a request, if it can."""
        check_layout(layout, self.inputs)
        _, _, first_shape = layout[0]
        rows = first_shape[0] if first_shape else 1
        check_rows(rows, MAX_ROWS)
        steps = [self._plan_tensor(header, rows) for header in layout]
        plan = None if None in steps else np.array(steps, np.int64)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[layout] = rows, plan
        return rows, plan

    def _plan_tensor(self, header: Header, rows: int) -> tuple[int, ...] | None:
        """A row of the plan that `cells.read_rows` takes."""
        name, datatype, shape = header
        per_row, is_bag = math.prod(shape[1:]), name in self._roles.multi_hot
        if shape[:1] != (rows,) or len(shape) > 2 or not (is_bag or per_row == 1):
            wanted = f"[{rows}, {'n' if is_bag else 1}]"
            raise RecpodError(f"Input {name!r} must be {wanted}, not {list(shape)}.")
        is_text, is_number = datatype == "BYTES", name in self._roles.numeric
        separator = self._separators.get(name, "").encode() if is_text else b""
        if datatype in ("FP16", "BF16") or (is_text and is_number) or len(separator) > 1:
            return None
        if is_number:
            column, form = self._roles.numeric.index(name), cells.NUMBER
        else:
            column = self.id_columns.index(name)
            form = cells.role_for(self._spellings.get(name))
        dtype = DTYPES[datatype]
        size = 4 if is_text else dtype.itemsize
        kind = cells.KINDS.index(dtype.kind)
        return kind, size, per_row, column, form, separator[0] if separator else -1

    def _column(self, name: str, tensor: np.ndarray, rows: int) -> pa.Array:
        if name not in self._roles.multi_hot:
            return flat(tensor)
        tensor = tensor.reshape(rows, tensor.size // rows)
        if tensor.dtype == object and name in self._separators:
            return pa.array(self._split(name, tensor), pa.large_list(pa.large_string()))
        return pa.LargeListArray.from_arrays(np.arange(rows + 1) * tensor.shape[1], flat(tensor))

    def _split(self, name: str, rows: np.ndarray) -> list[list[str]]:
        """Each row's ids. An element is one id, or several as the training files spelt them."""
        separator = self._separators[name]
        return [[id_ for cell in row for id_ in split_cell(cell, separator)] for row in rows]
