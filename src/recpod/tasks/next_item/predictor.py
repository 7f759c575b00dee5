"""A sequence model: `history` in; `items` and `scores` out."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recpod.data.events.histories import Histories
from recpod.errors import RecpodError, quote
from recpod.inference.columns import texts
from recpod.inference.limits import MAX_HISTORIES
from recpod.inference.tensors import Preview, Query, Result, Tensors, TensorSpec, to_array
from recpod.serving.backends.base import Backend
from recpod.tasks.histories.requests import (
    IDS_PER_COST,
    INPUTS,
    Given,
    check_shapes,
    find_ids,
    find_lists,
    time_order,
)
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.next_item.scoring.selection import ItemFilter

MAX_K = 1000
NO_SCORE = np.finfo(np.float32).min
"""Goes with the empty id that fills a reply when fewer than `k` items are eligible."""
ITEMS, SCORES = "recpod_items", "recpod_scores"
"""The reply's columns in a request log."""
_LISTS = ("allow", "block")


class _Asked(NamedTuple):
    histories: Histories
    k: int
    choices: list[ItemFilter]
    unknown: dict[str, int]
    """The reply's counts of ids that the model has never seen."""


class SequenceBackend(Backend):
    max_rows, batch_cost, computes = MAX_HISTORIES, 16, True
    inputs = (
        *INPUTS,
        TensorSpec("k", "INT32", (-1, 1), optional=True),
        TensorSpec("allow", "BYTES", (-1, -1), optional=True),
        TensorSpec("block", "BYTES", (-1, -1), optional=True),
    )
    outputs = (TensorSpec("items", "BYTES", (-1, -1)), TensorSpec("scores", "FP32", (-1, -1)))

    def __init__(self, model: Recommender) -> None:
        self.model, self.manifest = model, model.bundle.manifest
        self._withdrawn: np.ndarray | None = None
        self._unknown = self._popular = 0

    def check(self, preview: Preview) -> None:
        check_shapes(preview.layout, self.inputs, _LISTS)
        _k(preview.small("k"))

    def admit(self, tensors: Tensors) -> Query:
        check_shapes(tensors.layout, self.inputs, _LISTS)
        blobs, index = tensors.blobs(), self.model.catalogue.index
        k = _k(to_array(*blobs["k"]) if "k" in blobs else None)
        batch, length, times, request_times = Given.of(blobs)
        items, given = find_ids(index, *blobs["history"])
        if times is not None:
            order = time_order(times, given, length)
            items, times = items[order], times[order]
        bounds, times = np.arange(batch + 1) * length, times if self.model.has_times else None
        histories = Histories.of(items, times, bounds[:-1], bounds[1:], request_times)
        unknown = {"unknown_ids": int(given.sum()) - len(histories.items)}
        lists: dict[str, Sequence[np.ndarray | None]] = dict.fromkeys(_LISTS, [None] * batch)
        for name in filter(blobs.__contains__, _LISTS):
            positions, present = find_lists(index, *blobs[name], batch)
            lists[name] = list(positions)
            unknown[f"unknown_{name}"] = int((present & (positions < 0)).sum())
        choices = list(map(ItemFilter.of, lists["allow"], lists["block"]))
        listed = sum(len(each.allowed) for each in choices if each.allowed is not None)
        asked = _Asked(histories, k, choices, unknown)
        return Query(
            batch, batch + (listed + len(items) + 8 * batch * asked.k) // IDS_PER_COST, asked
        )

    def run(self, works: Sequence[Query]) -> list[Result]:
        asked: list[_Asked] = [work.content for work in works]
        if self.model.scorer.index and len({each.k for each in asked}) > 1:
            return [self.run([work])[0] for work in works]  # `k` sets how hard the index searches
        histories = Histories.join([each.histories for each in asked])
        choices, k = [c for each in asked for c in each.choices], max(each.k for each in asked)
        best, found = self.model.top(histories, k, choices, self._withdrawn)
        items = np.full((len(histories), k), "", object)
        scores = np.full(items.shape, NO_SCORE)
        items[:, : found.shape[1]] = best.fill_null("").to_numpy(False).reshape(found.shape)
        scores[:, : found.shape[1]] = np.maximum(found, NO_SCORE)
        results, first, lengths = [], 0, histories.lengths.tolist()
        for work, own in zip(works, asked, strict=True):
            rows = slice(first, first + work.rows)
            popular = [str(at) for at, length in enumerate(lengths[rows]) if not length]
            facts: dict[str, int | str] = {**own.unknown, "popular_rows": len(popular)}
            facts |= {"popular_at": ",".join(popular)} if popular else {}
            outputs = {"items": items[rows, : own.k], "scores": scores[rows, : own.k]}
            results.append(Result(outputs, facts))
            first = rows.stop
            self._unknown += own.unknown["unknown_ids"]
            self._popular += len(popular)
        return results

    def warm(self) -> Query:
        scorer = self.model.scorer
        scorer.warm()
        ids = self.model.catalogue.ids[: scorer.max_length].to_numpy(zero_copy_only=False)
        return self.admit(Tensors.of({"history": np.resize(ids, (1, scorer.max_length))}))

    def withdraw(self, keys: np.ndarray) -> None:
        positions, mask = self.model.catalogue.index.find(keys), None
        if (positions >= 0).any():
            mask = np.zeros(len(self.model.catalogue.ids), bool)
            mask[positions[positions >= 0]] = True
        self._withdrawn = mask

    def knows(self, keys: np.ndarray) -> np.ndarray:
        return self.model.catalogue.index.find(keys) >= 0

    @functools.cached_property
    def log_schema(self) -> pa.Schema:
        ids, numbers = pa.list_(pa.string()), pa.list_(pa.int64())
        asked = {"history": ids, "timestamps": numbers, "request_time": pa.int64(), "k": pa.int32()}
        reply = {ITEMS: ids, SCORES: pa.list_(pa.float32())}
        return pa.schema({**asked, "allow": ids, "block": ids, **reply})

    def logged(self, tensors: Tensors, work: Query, result: Result) -> dict[str, list[Any]]:
        arrays, rows = tensors.arrays(), work.rows
        columns: dict[str, list[Any]] = {spec.name: [None] * rows for spec in self.inputs}
        history, items = texts("history", arrays["history"]), result.outputs["items"]

        def unpadded(values: np.ndarray, ids: np.ndarray) -> list[Any]:
            return [row[own != ""].tolist() for row, own in zip(values, ids, strict=True)]

        for name in arrays.keys() & {"history", "allow", "block"}:
            ids = np.atleast_2d(texts(name, arrays[name]))
            columns[name] = unpadded(ids, ids) * (rows // len(ids))
        if "timestamps" in arrays:
            columns["timestamps"] = unpadded(arrays["timestamps"], history)
        if "request_time" in arrays:
            columns["request_time"] = arrays["request_time"].ravel().tolist()
        reply = {ITEMS: unpadded(items, items), SCORES: unpadded(result.outputs["scores"], items)}
        return {**columns, "k": [work.content.k] * rows, **reply}

    def counters(self) -> dict[tuple[str, ...], int]:
        index = self.model.scorer.index
        widened: Any = {("widened_searches",): index.widened} if index else {}
        return {("unknown_ids",): self._unknown, ("popular_rows",): self._popular, **widened}


def _k(tensor: np.ndarray | None) -> int:
    if tensor is None:
        return 10
    k = tensor.ravel()
    if k.dtype.kind not in "iu" or not len(k) or not 1 <= k.min() == k.max() <= MAX_K:
        raise RecpodError(
            f"Input 'k' must be one integer from 1 to {MAX_K}, not {quote(k[:5].tolist())}."
        )
    return int(k[0])
