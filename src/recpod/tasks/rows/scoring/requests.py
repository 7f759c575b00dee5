"""A ranking model: an input for each raw column, and `probability` out."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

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
    Result,
    Tensors,
    TensorSpec,
    check_layout,
    count_of,
    to_array,
)
from recpod.serving.backends.base import Backend, table_counters
from recpod.store.settings import is_redis
from recpod.tasks.rows.ranker import Ranker
from recpod.tasks.rows.scoring.packed import Packed
from recpod.tasks.rows.scoring.scorer import BATCH_SIZES, probabilities

PROBABILITY = "recpod_probability"
"""The reply's column in a request log."""
_ROLES = {"whole": cells.WHOLE_ID, "boolean": cells.BOOLEAN_ID}
_MOST_PLANS = 1024
_IDS_PER_COST = 4


class RankingBackend(Backend):
    max_rows, batch_cost = MAX_ROWS, BATCH_SIZES[-1]

    def __init__(self, model: Ranker) -> None:
        self.model, self.manifest, roles = model, model.bundle.manifest, model.roles
        self.computes = not any(is_redis(table.chain.config.ram) for table in model.tables.values())
        lists = {column["name"] for column in self.manifest["source_columns"] if column["lists"]}
        self._separated = set(roles.multi_hot) - lists
        self._separator = model.config.multi_hot_separator
        self._ids = [*roles.categorical, *roles.multi_hot]
        self._plans: dict[tuple[Header, ...], tuple[int, np.ndarray | None]] = {}
        self._unknown = 0
        self.inputs = [
            *(TensorSpec(name, "FP32", (-1, 1)) for name in roles.numeric),
            *(TensorSpec(name, "BYTES", (-1, 1)) for name in roles.categorical),
            *(TensorSpec(name, "BYTES", (-1, -1)) for name in roles.multi_hot),
        ]
        self.outputs = [TensorSpec("probability", "FP32", (-1, 1))]

    def check(self, preview: Preview) -> None:
        rows, _ = self._plan(preview.layout)
        counts = {name: preview.filled(name) for name in self.model.roles.multi_hot}
        for name, count in counts.items():
            check_bag(name, -(-count // rows))
        self._check_ids(rows, sum(counts.values()))

    def admit_quickly(self, tensors: Tensors) -> Query | None:
        rows, plan = self._plans.get(tensors.layout) or self._plan(tensors.layout)
        if plan is None:
            return None
        numbers = np.empty((rows, len(plan) - len(self._ids)), np.float32)
        places = np.empty((rows, len(self._ids), 2), np.int64)
        data, sizes = np.frombuffer(tensors.data, np.uint8), np.array(tensors.sizes, np.int64)
        plain, keys = cells.read_rows(data, sizes, plan, numbers, places)
        return self._work(Packed(numbers, places, keys)) if plain else None

    def admit(self, tensors: Tensors) -> Query:
        self._check_bags(tensors)
        return self.admit_quickly(tensors) or self.admit_plainly(tensors)

    def admit_plainly(self, tensors: Tensors) -> Query:
        """As `predict` reads a table."""
        (rows, _), model = self._plan(tensors.layout), self.model
        columns = {
            name: self._column(name, array, rows) for name, array in tensors.arrays().items()
        }
        features = read_features(request_frame(columns), model.roles, model.config, model.spellings)
        return self._work(Packed.of(features))

    def run(self, works: Sequence[Query]) -> list[Result]:
        logits, unknown = self.model.scorer.score(Packed.join([work.content for work in works]))
        values, totals = probabilities(logits)[:, None], [0, *unknown.cumsum().tolist()]
        self._unknown += totals[-1]
        results, first = [], 0
        for work in works:
            end = first + work.rows
            counts = {"unknown_ids": totals[end] - totals[first]}
            results.append(Result({"probability": values[first:end]}, counts))
            first = end
        return results

    def warm(self) -> Query:
        one = self.admit(
            Tensors.of({spec.name: np.zeros((1, 1), np.int64) for spec in self.inputs})
        )
        if self.model.roles.multi_hot:
            cells.count_ids(nothing := np.frombuffer(b"", "u1"), 0, 0, nothing)
        for rows in BATCH_SIZES:
            self.run([one] * rows)
        return one

    @functools.cached_property
    def log_schema(self) -> pa.Schema:
        kinds = {("FP32", 1): pa.float32(), ("BYTES", 1): pa.string()}
        bag = pa.list_(pa.string())
        fields = [
            (each.name, kinds.get((each.datatype, each.shape[1]), bag)) for each in self.inputs
        ]
        return pa.schema([*fields, (PROBABILITY, pa.float32())])

    def logged(self, tensors: Tensors, work: Query, result: Result) -> dict[str, list[Any]]:
        roles, arrays = self.model.roles, tensors.arrays()
        columns = dict(zip(roles.numeric, work.content.numbers.T.tolist(), strict=True))
        for name in roles.categorical:
            columns[name] = texts(name, arrays[name]).ravel().tolist()
        for name in roles.multi_hot:
            bags = (
                texts(name, arrays[name])
                .reshape(work.rows, -1 if arrays[name].size else 0)
                .tolist()
            )
            if name in self._separated and arrays[name].dtype == object:
                bags = [self._separator.join(bag).split(self._separator) for bag in bags]
            columns[name] = [list(filter(None, bag)) for bag in bags]
        return {**columns, PROBABILITY: result.outputs["probability"].ravel().tolist()}

    def counters(self) -> dict[tuple[str, ...], int]:
        return {("unknown_ids",): self._unknown, **table_counters(self.model.tables)}

    def close(self, retired: bool) -> None:
        for table in self.model.tables.values():
            table.chain.close(removed=retired)

    def _work(self, packed: Packed) -> Query:
        """Long bags cost more than their rows say, and each id takes a vector's memory."""
        rows, ids = len(packed.numbers), len(packed.keys)
        self._check_ids(rows, ids)
        return Query(rows, max(rows, ids // _IDS_PER_COST // max(len(self._ids), 1)), packed)

    def _check_ids(self, rows: int, ids: int) -> None:
        check_extra_ids(ids - rows * len(self._ids))

    def _check_bags(self, tensors: Tensors) -> None:
        """Counting ids takes no memory, and reading them takes eight bytes each or more."""
        (rows, _), data, total = self._plan(tensors.layout), np.frombuffer(tensors.data, "u1"), 0
        ends = itertools.accumulate(tensors.sizes)
        for header, size, end in zip(tensors.layout, tensors.sizes, ends, strict=True):
            if (name := header[0]) not in self.model.roles.multi_hot:
                continue
            blob, per_row = data[end - size : end], count_of(header) // rows
            if header[1] == "BYTES":
                separator = self._separator.encode() if name in self._separated else b""
                ids, most = cells.count_ids(blob, rows, per_row, np.frombuffer(separator, "u1"))
            else:
                numbers = to_array(header, blob.data).reshape(rows, per_row)  # type: ignore[arg-type]
                counts = np.count_nonzero(numbers == numbers, axis=1)  # NaN is padding
                ids, most = int(counts.sum()), int(counts.max())
            check_bag(name, most)
            self._check_ids(rows, total := total + ids)

    def _plan(self, layout: tuple[Header, ...]) -> tuple[int, np.ndarray | None]:
        """The number of rows, and how the kernel reads such a request, if it can."""
        check_layout(layout, self.inputs)
        roles, rows = self.model.roles, (*layout[0][2], 1)[0]
        check_rows(rows, self.max_rows)
        plan, plain = np.empty((len(layout), 6), np.int64), True
        for own, (name, datatype, shape) in zip(plan, layout, strict=True):
            per_row, dtype, bag = math.prod(shape[1:]), DTYPES[datatype], name in roles.multi_hot
            if shape[:1] != (rows,) or len(shape) > 2 or not (bag or per_row == 1):
                wanted = f"[{rows}, {'n' if bag else 1}]"
                raise RecpodError(f"Input {name!r} must be {wanted}, not {list(shape)}.")
            text, separator = datatype == "BYTES", self._separator.encode()
            split = text and name in self._separated
            if name in roles.numeric:
                place = roles.numeric.index(name), cells.NUMBER
            else:
                place = self._ids.index(name), _ROLES.get(self.model.spellings.get(name), cells.ID)
            form = cells.KINDS.index(dtype.kind), 4 if text else dtype.itemsize, per_row
            own[:] = *form, *place, separator[0] if split else -1
            plain &= datatype not in ("FP16", "BF16") and not (text and name in roles.numeric)
            plain &= not split or len(separator) == 1
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[layout] = found = rows, plan if plain else None
        return found

    def _column(self, name: str, tensor: np.ndarray, rows: int) -> pa.Array:
        """A column that was separated text in training may also be sent that way."""
        if name not in self.model.roles.multi_hot:
            return flat(tensor)
        tensor = tensor.reshape(rows, tensor.size // rows)
        if tensor.dtype == object and name in self._separated:
            return pa.array([self._separator.join(row) for row in tensor])
        return pa.LargeListArray.from_arrays(np.arange(rows + 1) * tensor.shape[1], flat(tensor))
