"""A loaded sequence model."""

import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.bundle.format import INDEX, Bundle
from recpod.bundle.restoring import restore
from recpod.data.events.histories import Catalogue, Histories
from recpod.errors import RecpodError, quote
from recpod.io.output import RECOMMENDATIONS
from recpod.keys.index import KeyIndex
from recpod.tasks.histories.arguments import Asking, Id, Time, ids_of
from recpod.tasks.next_item.scoring.scorer import SequenceScorer
from recpod.tasks.next_item.scoring.search import ItemIndex
from recpod.tasks.next_item.scoring.selection import ItemFilter

ITEMS = "items"
"""The name of the item table."""

_USERS_AT_ONCE = 1 << 14


class Recommender:
    """Recommends the next items after a history. `recpod.load` makes one."""

    def __init__(self, bundle: Bundle, run: Path | None = None) -> None:
        self.bundle, self._asking = bundle, Asking(bundle, run)
        self.has_times = "time" in bundle.manifest["columns"]
        table, items = bundle.rows(ITEMS), bundle.items()
        assert table.keys is not None
        counts, facts = items["count"].to_numpy(), bundle.manifest.get("index")
        keys = KeyIndex(table.keys, table.index)
        self.catalogue = Catalogue(items["id"].combine_chunks(), keys, counts)
        self._titles = items["title"].combine_chunks() if "title" in items.column_names else None
        index = facts and ItemIndex.open(bundle.path / INDEX, facts)
        self.scorer = SequenceScorer(
            restore(bundle), bundle.vectors(ITEMS), counts, bundle.manifest["seen"], index
        )

    def recommend(
        self,
        history: Sequence[Id] | None = None,
        *,
        user: Id | None = None,
        k: int = 10,
        timestamps: Sequence[Time] | None = None,
        request_time: Time | None = None,
        allow: Sequence[Id] | None = None,
        block: Sequence[Id] | None = None,
    ) -> dict[str, Any]:
        """The best `k` items after a history, oldest first, or after all of a user's events.

        Times are epoch seconds, ISO 8601 text or datetimes. Without `request_time` the model makes
        no assumption about when it is asked. The result has `history`, `unknown` (how many of its
        items the model has never seen), `items` (each an `id` and a `score`), and `popular`, which
        is true when no item was known and the most popular ones are given. Only the items of
        `allow` can be chosen, and none of `block`. `unknown_allow` and `unknown_block` count the
        ids in those that the model has never seen. A run with titles adds `history_titles`, and
        each item's `title`. A history with `timestamps` is put in their order.

            recpod.load("run").recommend(["sku-1", "sku-7"], k=5)
        """
        _check_k(k)
        ids, histories = self._asked(history, user, timestamps, request_time)
        lists = {
            name: self.positions(ids_of(name, listed).drop_null())
            for name, listed in (("allow", allow), ("block", block))
            if listed is not None
        }
        items, scores = self.top(
            histories, k, [ItemFilter.of(lists.get("allow"), lists.get("block"))]
        )
        ids, known = ids.drop_null(), histories.lengths
        result: dict[str, Any] = {
            "history": ids.to_pylist(),
            "unknown": len(ids) - int(known[0]),
            "items": [
                {"id": id_, "score": float(score)}
                for id_, score in zip(items.to_pylist(), scores[0], strict=True)
                if id_ is not None
            ],
            "popular": not known[0],
            **{f"unknown_{name}": int((listed < 0).sum()) for name, listed in lists.items()},
        }
        if self._titles is not None:
            result["history_titles"] = self.titles_of(ids)
            for item, title in zip(result["items"], self.titles_of(items.drop_null()), strict=True):
                item["title"] = title
        return result

    def titles_of(self, ids: pa.Array) -> list[str | None]:
        if self._titles is None:
            return [None] * len(ids)
        at = self.positions(ids)
        return list(self._titles.take(pa.array(at, mask=at < 0)).to_pylist())

    def dense_inputs(
        self,
        history: Sequence[Id],
        *,
        timestamps: Sequence[Time] | None = None,
        request_time: Time | None = None,
    ) -> dict[str, np.ndarray]:
        """What the model's ONNX export takes to score every item after this history.

        Its scores are in the order of the bundle's `items.parquet`.
        """
        scorer, (_, histories) = self.scorer, self._asked(history, None, timestamps, request_time)
        (first,), (length,) = scorer.windows(histories)
        if not length:
            raise RecpodError("The history has no item that the model knows.")
        slots = np.arange(scorer.max_length)[None]
        positions, last = np.where(slots < length, slots, 0).astype(np.int32), slots == length - 1
        vectors, layout = scorer.events(histories, first + positions, 0 * slots, positions, last)
        repeats = scorer.repeats(
            histories, np.arange(len(self.catalogue.ids), dtype=np.int32)[None]
        )
        codes = {n: c.astype(np.int32) for n, c in repeats._asdict().items() if c is not None}
        rest = {"last": last, "candidates": np.array(scorer.vectors[:]), **codes}
        return {"events": vectors, **layout._asdict(), **rest}

    def recommend_all(self, k: int = 10) -> pa.Table:
        """`user`, `rank` (from 1), `item` and `score` for every user of the run."""
        return pa.concat_tables(self.all_in_parts(k))

    def all_in_parts(self, k: int) -> Iterator[pa.Table]:
        _check_k(k)
        for users in self._asking.users.to_batches(_USERS_AT_ONCE):
            bounds = users["items"].offsets.to_numpy()
            times = (
                users["seconds"].flatten().to_numpy() if "seconds" in users.schema.names else None
            )
            histories = self.histories(users["items"].flatten(), bounds - bounds[0], times, None)
            items, scores = self.top(histories, k)
            user, rank = np.indices(scores.shape).reshape(2, -1)
            columns = [users["user"].take(user), rank + 1, items, scores.ravel()]
            yield pa.table(columns, RECOMMENDATIONS).drop_null()

    def histories(
        self, ids: pa.Array, bounds: np.ndarray, times: Any, request_times: Any
    ) -> Histories:
        """Of ids that lie end to end between `bounds`, where a null is padding."""
        times = times if self.has_times else None
        return Histories.of(self.positions(ids), times, bounds[:-1], bounds[1:], request_times)

    def positions(self, ids: pa.Array) -> np.ndarray:
        """In the catalogue, and -1 for an unknown id or a null."""
        encoded = ids.dictionary_encode()
        found = np.append(self.catalogue.find(encoded.dictionary), np.int32(-1))
        return found[encoded.indices.fill_null(-1).to_numpy()]

    def top(self, histories: Histories, k: int, *limits: Any) -> tuple[pa.Array, np.ndarray]:
        """As `SequenceScorer.top`, but with ids: flat, and null where too few are eligible."""
        best, scores = self.scorer.top(histories, k, *limits)
        best = best.ravel()
        return self.catalogue.ids.take(pa.array(best, mask=best < 0)), scores

    def _asked(self, *given: Any) -> tuple[pa.Array, Histories]:
        ids, times, asked, *_ = self._asking.read(*given)
        return ids, self.histories(ids, np.array([0, len(ids)]), times, asked)


def _check_k(k: int) -> None:
    if not isinstance(k, numbers.Integral) or k < 1:
        raise RecpodError(f"k must be a whole number of at least 1, not {quote(k)}.")
