"""A loaded model of next items: `history` in; `items` and `scores` out."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recpod.bundle.format import INDEX, Bundle
from recpod.bundle.heldout import TARGET
from recpod.bundle.restoring import restore
from recpod.data.events.histories import Catalogue, Histories
from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import LabelledRows
from recpod.errors import RecpodError, quote
from recpod.evaluation.metrics.ranks import CUTOFF, MISS, rank_metrics
from recpod.inference.exchanges import REPLY, to_arrays
from recpod.inference.tensors import Preview, Query, Result, Tensors, TensorSpec, to_array
from recpod.io.cells.ids import respell
from recpod.io.output import RECOMMENDATIONS
from recpod.io.settings import DataConfig
from recpod.keys.ids import keys_of
from recpod.models.base import FittedModel, SequenceModel
from recpod.store.settings import Tiers
from recpod.tasks.histories.predictor import HistoryPredictor
from recpod.tasks.histories.requests import (
    HISTORY_INPUTS,
    check_shapes,
    for_each_row,
    read_histories,
    read_ids,
)
from recpod.tasks.histories.task import ITEMS
from recpod.tasks.next_item.evaluation.evaluator import NextItemEvaluator
from recpod.tasks.next_item.route import DEFAULT_K, ID_LISTS, MAX_K
from recpod.tasks.next_item.scoring import dense, indexing
from recpod.tasks.next_item.scoring.fitted import FittedScorer
from recpod.tasks.next_item.scoring.scorer import SequenceScorer
from recpod.tasks.next_item.scoring.search import ItemIndex
from recpod.tasks.next_item.scoring.selection import NO_SCORE, ItemFilter
from recpod.tasks.next_item.signals.blend import Blend
from recpod.tasks.predictor import BatchRequest, DenseGraph, OtherData, Verdict

_IDS_PER_COST = 2048
_USERS_AT_ONCE = 1 << 14


class ListQuery(NamedTuple):
    histories: Histories
    k: int
    filters: list[ItemFilter]
    unknown: dict[str, int]
    """The reply's counts of ids that the model has never seen."""
    sources: np.ndarray
    """As in `HistoryRequest`."""


class NextItemPredictor(HistoryPredictor[ListQuery]):
    inputs = (
        *HISTORY_INPUTS,
        TensorSpec("k", "INT32", (-1, 1), optional=True, default=DEFAULT_K),
        TensorSpec("allow", "BYTES", (-1, -1), optional=True),
        TensorSpec("block", "BYTES", (-1, -1), optional=True),
    )
    outputs = (
        TensorSpec("items", "BYTES", (-1, -1)),
        TensorSpec("scores", "FP32", (-1, -1), padded_like="items"),
    )
    batch_cost = 16
    counted = ("unknown_ids", "popular_rows")
    batch_columns = RECOMMENDATIONS

    def __init__(self, bundle: Bundle, tiers: Tiers, run: Path | None) -> None:
        super().__init__(bundle, tiers, run)
        counts, seen = self._listing["count"].to_numpy(), bundle.manifest["seen"]
        self.catalogue = Catalogue(self._listing["id"].combine_chunks(), self._index, counts)
        self._is_withdrawn: np.ndarray | None = None
        self.scorer: SequenceScorer | FittedScorer
        model = restore(bundle)
        if isinstance(model, FittedModel):
            self.scorer = FittedScorer(self._spec.name, model, counts, seen)
            return
        assert isinstance(model, SequenceModel)
        index_facts = bundle.manifest.get("index")
        index = ItemIndex.open(bundle.path / INDEX, index_facts) if index_facts else None
        blend = Blend.of_bundle(bundle)
        self.scorer = SequenceScorer(model, self._vectors, counts, seen, index, blend)

    def check(self, preview: Preview) -> None:
        check_shapes(preview.layout, self.inputs, ID_LISTS)
        _read_k(preview.small("k"))

    def parse(self, tensors: Tensors) -> Query[ListQuery]:
        check_shapes(tensors.layout, self.inputs, ID_LISTS)
        return self._parse(tensors)

    def run(self, queries: Sequence[Query[ListQuery]]) -> list[Result]:
        contents = [query.content for query in queries]
        ks = {content.k for content in contents}
        if self.scorer.index and len(ks) > 1:  # `k` sets how hard the index searches
            return [self.run([query])[0] for query in queries]
        histories = Histories.join([content.histories for content in contents])
        filters = [item_filter for content in contents for item_filter in content.filters]
        best, best_scores = self.scorer.top(histories, max(ks), filters, self._is_withdrawn)
        items = np.full((len(histories), max(ks)), "", object)
        scores = np.full(items.shape, NO_SCORE)
        ids = self._ids_at(best.ravel()).fill_null("").to_numpy(zero_copy_only=False)
        items[:, : best.shape[1]] = ids.reshape(best.shape)
        scores[:, : best.shape[1]] = np.maximum(best_scores, NO_SCORE)
        results, first, lengths = [], 0, histories.lengths.tolist()
        for query, content in zip(queries, contents, strict=True):
            rows = slice(first, first + query.rows)
            first = rows.stop
            popular = [str(row) for row, length in enumerate(lengths[rows]) if not length]
            parameters: dict[str, int | str] = {**content.unknown, "popular_rows": len(popular)}
            if popular:
                parameters["popular_at"] = ",".join(popular)
            outputs = {"items": items[rows, : content.k], "scores": scores[rows, : content.k]}
            results.append(Result(outputs, parameters))
        return results

    def warm(self) -> Query[ListQuery]:
        self.scorer.warm()
        length = self.scorer.max_length
        ids = self.catalogue.ids[:length].to_numpy(zero_copy_only=False)
        return self.parse(Tensors.of({"history": np.resize(ids, (1, length))}))

    def counters(self) -> dict[str, int]:
        return {"widened_searches": self.scorer.index.widened} if self.scorer.index else {}

    def withdraw(self, keys: np.ndarray) -> None:
        positions = self._index.find(keys)
        is_withdrawn = np.zeros(len(self._index), bool)
        is_withdrawn[positions[positions >= 0]] = True
        self._is_withdrawn = is_withdrawn if is_withdrawn.any() else None

    def evaluator(self, content: EventLog | LabelledRows, config: DataConfig) -> NextItemEvaluator:
        assert isinstance(content, EventLog)
        width = self.tables[ITEMS].width
        return NextItemEvaluator(
            content, config, self._spec, self.scorer, self.catalogue, width, self.has_times
        )

    def trained_cases(self, other: OtherData, run: Path | None) -> np.ndarray | None:
        """The signals have counted later events than the sequence model has trained on."""
        is_trained, times = super().trained_cases(other, run), other.content.times
        if is_trained is None or times is None or self.scorer.blend is None:
            return is_trained
        return is_trained | (times[other.split.test] <= self.bundle.manifest["trained_until"])

    def metrics(self, exchanges: pa.Table) -> dict[str, float]:
        pairs = zip(
            exchanges[TARGET].to_pylist(), exchanges[REPLY + "items"].to_pylist(), strict=True
        )
        ranks = np.array(
            [ids.index(target) + 1 if target in ids else MISS for target, ids in pairs]
        )
        estimates = rank_metrics(ranks, np.arange(len(ranks)))
        return {name: e.value for name, e in estimates.items() if name.endswith(f"@{CUTOFF}")}

    def check_replies(self, exchanges: pa.Table, tolerance: float) -> Iterator[Verdict]:
        """Each served item must have its offline score, and be as good as the offline last."""
        for case in range(len(exchanges)):
            exchange = exchanges.slice(case, 1)
            query = self._parse(Tensors.of(to_arrays(self.inputs, exchange))).content
            ids = exchange[REPLY + "items"][0].values
            scores = np.array(exchange[REPLY + "scores"][0].as_py(), float)
            yield self._check_list(query, ids, scores, tolerance)

    def score_batch(self, request: BatchRequest) -> Iterator[pa.Table]:
        check_k(request.k)
        for users in self._arguments.users.to_batches(_USERS_AT_ONCE):
            seconds = users["seconds"] if "seconds" in users.schema.names else None
            best, scores = self.scorer.top(self.histories(users["items"], seconds), request.k)
            user, rank = np.indices(scores.shape).reshape(2, -1)
            columns = users["user"].take(user), rank + 1, self._ids_at(best.ravel()), scores.ravel()
            yield pa.table(list(columns), RECOMMENDATIONS).drop_null()

    def dense_graph(self) -> DenseGraph:
        scorer = self._sequence_scorer()
        one_event = Histories.of(np.zeros(1, np.int32), None, np.array([0]), np.array([1]))
        return dense.graph(scorer, dense.inputs(scorer, one_event))

    def build_index(self, cases: pa.Table, file: Path) -> dict[str, Any]:
        return indexing.build_index(self._sequence_scorer(), self.histories_of(cases), file)

    def histories_of(self, cases: pa.Table) -> Histories:
        """Those of held-out cases."""
        items = cases["history"].combine_chunks()
        if "timestamps" not in cases.column_names:
            return self.histories(items)
        seconds = cases["timestamps"].combine_chunks()
        return self.histories(items, seconds, np.array(cases["request_time"]))

    def histories(
        self,
        items: pa.Array,
        seconds: pa.Array | None = None,
        request_times: np.ndarray | None = None,
    ) -> Histories:
        """From Arrow lists of ids and of their times, which are in order already."""
        bounds = items.offsets.to_numpy()
        bounds = bounds - bounds[0]
        times = seconds.flatten().to_numpy() if seconds is not None and self.has_times else None
        positions = self._positions_of(items.flatten())
        return Histories.of(positions, times, bounds[:-1], bounds[1:], request_times)

    def _parse(self, tensors: Tensors, k: int | None = None) -> Query[ListQuery]:
        """Without the limits on a server's requests."""
        blobs = tensors.blobs()
        k = k or _read_k(to_array(*blobs["k"]) if "k" in blobs else None)
        request = read_histories(blobs, self.item_spelling)
        rows, bounds = request.rows, request.bounds
        seconds = request.seconds if self.has_times else None
        positions = self._index.find(request.keys)
        histories = Histories.of(positions, seconds, bounds[:-1], bounds[1:], request.request_times)
        unknown = {"unknown_ids": len(positions) - len(histories.items)}
        lists: dict[str, Any] = dict.fromkeys(ID_LISTS, [None] * rows)
        for name in ID_LISTS:
            if name in blobs:
                ids = read_ids(*blobs[name], self.item_spelling)
                lists[name] = for_each_row(ids.spread(self._index.find(ids.keys), -1), rows)
                unknown[f"unknown_{name}"] = int((ids.is_present & (lists[name] < 0)).sum())
        filters = list(map(ItemFilter.of, lists["allow"], lists["block"]))
        allowed = sum(len(f.allowed) for f in filters if f.allowed is not None)
        cost = rows + (allowed + len(positions) + 8 * rows * k) // _IDS_PER_COST
        return Query(rows, cost, ListQuery(histories, k, filters, unknown, request.sources))

    def _check_list(
        self, query: ListQuery, ids: pa.Array, scores: np.ndarray, tolerance: float
    ) -> Verdict:
        if (np.diff(scores) > 0).any():
            return Verdict(math.inf, "the items are not in the order of their scores.")
        (asked,), served = query.filters, self._positions_of(ids)
        eligible = served if asked.allowed is None else np.intersect1d(served, asked.allowed)
        # The history twice: for its best items, and for the scores of those that were served.
        (best, rescored), (best_scores, exact_scores) = self.scorer.top(
            query.histories[np.zeros(2, int)],
            max(query.k, len(ids)),
            [asked, ItemFilter.of(eligible, asked.blocked)],
            self._is_withdrawn,
        )
        exact = dict(zip(rescored[rescored >= 0].tolist(), exact_scores.tolist(), strict=False))
        offline = np.array([exact.pop(item, -np.inf) for item in served.tolist()])
        wanted = best_scores[best >= 0][: query.k]
        hits = min(int((offline >= wanted.min(initial=np.inf) - tolerance).sum()), len(wanted))
        gaps = np.abs(offline - scores)
        account = f"{hits} of the best {len(wanted)} items are in the reply."
        if not (gaps <= tolerance).all():
            worst = int(gaps.argmax())
            instead = f"{offline[worst]:.6g}" if np.isfinite(offline[worst]) else "is not eligible"
            account = (
                f"{quote(ids[worst].as_py())} has the score {scores[worst]:.6g}, and offline "
                f"{instead}."
            )
        return Verdict(float(gaps.max(initial=0)), account, hits, len(wanted))

    def _check_settings(self, config: DataConfig) -> None:
        if config.seen != self.scorer.seen:
            raise RecpodError("data.seen is part of the model. Train another run to change it.")

    def _sequence_scorer(self) -> SequenceScorer:
        if isinstance(self.scorer, FittedScorer):
            raise RecpodError(
                f"{self._spec.name} scores items in NumPy, so it has no ONNX form and no index. "
                "Export it with --format recpod or --format triton."
            )
        return self.scorer

    def _positions_of(self, ids: pa.Array) -> np.ndarray:
        """In the catalogue, and -1 for an unknown id."""
        encoded = respell(ids.cast(pa.large_string()), self.item_spelling).dictionary_encode()
        return self._index.find(keys_of(encoded.dictionary))[encoded.indices.to_numpy()]

    def _ids_at(self, positions: np.ndarray) -> pa.Array:
        """Null for -1."""
        return self.catalogue.ids.take(pa.array(positions, mask=positions < 0))


def check_k(k: int) -> None:
    if not isinstance(k, int | np.integer) or k < 1:
        raise RecpodError(f"k must be a whole number of at least 1, not {quote(k)}.")


def _read_k(tensor: np.ndarray | None) -> int:
    if tensor is None:
        return DEFAULT_K
    k = tensor.ravel()
    if k.dtype.kind not in "iu" or not len(k) or not 1 <= k.min() == k.max() <= MAX_K:
        raise RecpodError(
            f"Input 'k' must be one integer from 1 to {MAX_K}, not {quote(k[:5].tolist())}."
        )
    return int(k[0])
