"""The Python calls of a loaded model of next items."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from recpod.data.events.histories import Histories
from recpod.errors import RecpodError, quote, suggest
from recpod.inference.live import LIVE
from recpod.inference.routes import Id, Rules
from recpod.inference.tensors import Query, Tensors
from recpod.io.cells.id_normalization import keys_by_spelling
from recpod.io.output import RECOMMENDATIONS, SIMILAR_ITEMS, TITLE
from recpod.io.sources import Share
from recpod.io.spool import slices
from recpod.keys.ids import keys_of
from recpod.python_errors import naming_arguments
from recpod.results import Items
from recpod.tasks.histories.arguments import Time, id_row
from recpod.tasks.histories.route import CONTEXT, UNKNOWN_CONTEXT
from recpod.tasks.next_item.live.users import all_users, sent_history
from recpod.tasks.next_item.predictor import NextItemPredictor
from recpod.tasks.next_item.requests import ListQuery, check_k
from recpod.tasks.next_item.route import ID_LISTS, WEIGHTS, weight_pairs
from recpod.tasks.next_item.scoring import dense
from recpod.tasks.predictor import BatchRequest, Settings

log = logging.getLogger(__name__)
_LISTS_AT_ONCE = 1 << 13
_SIMILAR = {"similar": np.ones(1, np.int32)}


class Recommender(NextItemPredictor):
    """A loaded next-item model. `recpod.load` returns one. All its lists take the same `Rules`."""

    @naming_arguments()
    def recommend(
        self,
        history: Sequence[Id] | None = None,
        *,
        user: Id | None = None,
        k: int = 10,
        timestamps: Sequence[Time] | None = None,
        request_time: Time | None = None,
        **rules: Unpack[Rules],
    ) -> Items:
        """Return the best `k` items after a `history`, or after all the events of a `user`.

        Give the history oldest first, or give `timestamps`, by which it is then sorted. Without
        `request_time`, the model makes no assumption about when it is asked. The result has these
        keys:

        - `items` lists the items, best first. Each has an `id` and a `score`.
        - `history` is the history that was used.
        - `unknown` counts the items of the history that the model has never seen.
        - `popular` is true if no item was known, so that the list holds the most popular items.
        - `unknown_allow` and `unknown_block` count the unknown ids in those rules, if you gave
          them.
        - `history_titles` is present if the run has titles. Each item then has a `title` too.

        For example:

            recpod.load("run").recommend(["sku-1", "sku-7"], k=5, where=["stock>0"])
        """
        if self.open_histories and user is not None and history is None and timestamps is None:
            with self.open_histories() as sent:
                stored = sent_history(self._arguments.user_id(user), self._arguments, sent)
            if stored:
                history, timestamps = stored.items, stored.timestamps
                user = user if self._arguments.reads_user else None
                request_time = None if timestamps is None else request_time
        arrays = self._arguments.to_arrays(history, user, timestamps, request_time)
        return self._one_list(arrays, k, rules)

    @naming_arguments()
    def similar(self, items: Id | Sequence[Id], *, k: int = 10, **rules: Unpack[Rules]) -> Items:
        """Return the `k` other items that go best with one item or a basket.

        The result is as for `recommend`, with the given items as its `history`.

            recpod.load("run").similar("sku-1", cap={"category": 2})
        """
        basket = [items] if isinstance(items, str | int | float | np.number) else items
        return self._one_list({"history": id_row("items", basket)} | _SIMILAR, k, rules)

    @naming_arguments()
    def recommend_all(self, k: int = 10, **rules: Unpack[Rules]) -> pa.Table:
        """Return a list for every user. The model must have been loaded from a run.

        The columns are `user`, `rank` (from 1), `item`, `score` and, with titles, `title`.
        """
        return pa.concat_tables(self.score_batch(BatchRequest(k=k, rules=rules)))

    @naming_arguments()
    def similar_all(self, k: int = 10, **rules: Unpack[Rules]) -> pa.Table:
        """Return the similar items of every item.

        The columns are `item`, `rank` (from 1), `similar`, `score` and, with titles, `title`.
        """
        return pa.concat_tables(self.similar_batch(BatchRequest(k=k, rules=rules)))

    @naming_arguments()
    def update_items(self, items: Any, settings: Settings = None) -> None:
        """Read [today's attributes and new items](docs/rules.md#changing-stock-and-adding-products)
        from a file or a table.

        This changes the loaded model, but not the run. An item that the file lacks stays as it was.

            model.update_items("stock.csv")
        """
        self.live.update_from_file(items, settings)

    def dense_inputs(
        self,
        history: Sequence[Id],
        *,
        timestamps: Sequence[Time] | None = None,
        request_time: Time | None = None,
        user: Id | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the inputs of the model's [ONNX export](docs/exports.md#onnx) for this history.

        The export scores every item, in the order of the bundle's `items.parquet`.
        """
        arrays = self._arguments.to_arrays(history, user, timestamps, request_time)
        arrays |= self._arguments.context_arrays(context)
        as_trained = {LIVE: np.zeros(1, np.int32)}
        histories = self._parse(Tensors.of(arrays | as_trained)).content.histories
        if not histories.lengths[0]:
            raise RecpodError("The history has no item that the model knows.")
        return dense.inputs(self._sequence_scorer(), histories)

    def score_batch(self, request: BatchRequest) -> Iterator[pa.Table]:
        query = self._batch_query(request, {})
        blocks_history = self._blocks_history(query.state, bool(request.rules.get("new_only")))
        for users in self._all_users(request):
            seconds = users["seconds"] if "seconds" in users.schema.names else None
            filters = query.filters * len(users)
            if blocks_history and len(users):
                had = self._positions_of(users["items"].flatten())
                bounds = users["items"].value_lengths().to_numpy().cumsum()[:-1]
                filters = [query.filters[0].blocking(part) for part in np.split(had, bounds)]
            histories = self.histories(users["items"], seconds)
            if query.histories.side_keys is not None:
                side_keys = query.histories.side_keys.repeat(len(users), 0)
                side_keys[:, 0] = keys_of(users["user"])
                histories = replace(histories, side_keys=side_keys)
            lists = query._replace(histories=histories, filters=filters)
            yield self._as_table(users["user"], lists, RECOMMENDATIONS)

    def similar_batch(self, request: BatchRequest) -> Iterator[pa.Table]:
        query = self._batch_query(request, _SIMILAR)
        parts = slices(len(query.state.catalogue.ids), _LISTS_AT_ONCE)
        for part in (request.share or Share()).of(parts):
            items = np.arange(len(query.state.catalogue.ids))[part]
            bounds = np.arange(len(items) + 1)
            baskets = Histories.of(query.state.readable(items), None, bounds[:-1], bounds[1:])
            filters = [query.filters[0].blocking(item) for item in items[:, None]]
            lists = query._replace(histories=baskets, filters=filters)
            yield self._as_table(query.state.ids_at(items), lists, SIMILAR_ITEMS)

    def _all_users(self, request: BatchRequest) -> Iterator[pa.RecordBatch]:
        with self.open_histories() if self.open_histories else contextlib.nullcontext() as sent:
            yield from all_users(self._arguments, sent, request, _LISTS_AT_ONCE)

    def _query(
        self, arrays: dict[str, np.ndarray], k: int, rules: Mapping[str, Any]
    ) -> Query[ListQuery]:
        check_k(k)
        k = min(int(k), len(self._state().catalogue.ids))
        rules = dict(rules)
        context, weights = rules.pop(CONTEXT, None), rules.pop(WEIGHTS, None) or {}
        if (context or weights) and _SIMILAR.keys() <= arrays.keys():
            raise RecpodError("Similar items are alike for everyone. Give no context or weights.")
        if not isinstance(weights, Mapping):
            raise RecpodError(f"weights is a dict such as {{'bought': 5}}, not {quote(weights)}.")
        if pairs := weight_pairs(weights, self.inputs):
            arrays = arrays | {WEIGHTS: np.array(pairs, object)}
        arrays = arrays | self._arguments.context_arrays(context) | _rule_arrays(rules)
        return self._parse(Tensors.of(arrays), k)

    def _batch_query(self, request: BatchRequest, arrays: dict[str, np.ndarray]) -> ListQuery:
        """For one empty history."""
        arrays = {"history": np.full((1, 0), "", object)} | arrays
        query = self._query(arrays, request.k, request.rules).content
        for name in ID_LISTS:
            if unknown := query.unknown.get(f"unknown_{name}"):
                log.warning(f"The model does not know {unknown:,} of the ids to {name}.")
        if query.unknown.get(UNKNOWN_CONTEXT):
            log.warning("Training never met a value of this context, which is left out.")
        if (barred := query.filters[0].barred) is not None and barred.all():
            log.warning("No item meets the conditions, so every list is empty.")
        return query._replace(filters=self._without_withdrawn(query.state, query.filters))

    def _one_list(self, arrays: dict[str, np.ndarray], k: int, rules: Mapping[str, Any]) -> Items:
        query = self._query(arrays, k, rules)
        ((outputs, parameters, titles),) = self.run([query])
        pairs = zip(outputs["items"][0].tolist(), outputs["scores"][0].tolist(), strict=True)
        result: dict[str, Any] = {
            "history": arrays["history"][0, query.content.sources].tolist(),
            "unknown": parameters["unknown_ids"],
            "items": [{"id": id_, "score": score} for id_, score in pairs if id_],
            "popular": bool(parameters["popular_rows"]),
        }
        result |= {n: count for n, count in query.content.unknown.items() if n != "unknown_ids"}
        state, keys = query.content.state, keys_by_spelling(result["history"])[self.item_spelling]
        history_titles = state.titles_at(state.catalogue.index.find(keys))
        if titles is not None and history_titles is not None:
            result["history_titles"] = history_titles.to_pylist()
            for item, title in zip(result["items"], titles[0], strict=False):
                item["title"] = title
        return Items(result)

    def _as_table(self, owners: pa.Array, lists: ListQuery, names: list[str]) -> pa.Table:
        best, scores = self._top(lists)
        rows, ranks = np.nonzero(best >= 0)
        items = best[rows, ranks]
        columns = [owners.take(rows), ranks + 1, lists.state.ids_at(items), scores[rows, ranks]]
        table, titles = pa.table(columns, names), lists.state.titles_at(items)
        return table if titles is None else table.append_column(TITLE, titles)


def _rule_arrays(rules: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in rules.items():
        if name not in Rules.__annotations__:
            raise RecpodError(f"Unknown argument {name!r}. {suggest(name, Rules.__annotations__)}")
        if value is None:
            continue
        if name in ID_LISTS:
            arrays[name] = id_row(name, value)
        elif name == "new_only":
            arrays[name] = np.array([bool(value)])
        elif name == "where":
            is_list = isinstance(value, Iterable) and not isinstance(value, str)
            arrays[name] = np.array(list(map(str, value if is_list else [value])), object)
        elif isinstance(value, Mapping):
            arrays[name] = np.array([f"{key}={most}" for key, most in value.items()], object)
        else:
            raise RecpodError(f"cap is a dict such as {{'category': 3}}, not {quote(value)}.")
    return arrays
