"""The Python calls of a loaded model of next items."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.errors import RecpodError
from recpod.inference.routes import Id
from recpod.inference.tensors import Tensors
from recpod.io.cells.id_normalization import keys_by_spelling
from recpod.tasks.histories.arguments import Time, id_row
from recpod.tasks.next_item.predictor import NextItemPredictor, check_k
from recpod.tasks.next_item.scoring import dense
from recpod.tasks.predictor import BatchRequest


class Recommender(NextItemPredictor):
    """Recommends the next items after a history. `recpod.load` makes one."""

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
        check_k(k)
        arrays = self._arguments.to_arrays(history, user, timestamps, request_time)
        lists = {name: ids for name, ids in (("allow", allow), ("block", block)) if ids is not None}
        arrays |= {name: id_row(name, ids) for name, ids in lists.items()}
        query = self._parse(Tensors.of(arrays), min(int(k), len(self.catalogue.ids)))
        ((outputs, parameters),) = self.run([query])
        pairs = zip(outputs["items"][0].tolist(), outputs["scores"][0].tolist(), strict=True)
        items = [{"id": id_, "score": score} for id_, score in pairs if id_]
        result: dict[str, Any] = {
            "history": arrays["history"][0, query.content.sources].tolist(),
            "unknown": parameters["unknown_ids"],
            "items": items,
            "popular": bool(parameters["popular_rows"]),
            **{f"unknown_{name}": parameters[f"unknown_{name}"] for name in lists},
        }
        if self.has_titles:
            result["history_titles"] = self._titles(result["history"])
            for item, title in zip(items, self._titles([i["id"] for i in items]), strict=True):
                item["title"] = title
        return result

    def recommend_all(self, k: int = 10) -> pa.Table:
        """`user`, `rank` (from 1), `item` and `score` for every user of the run."""
        return pa.concat_tables(self.score_batch(BatchRequest(k=k)))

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
        arrays = self._arguments.to_arrays(history, None, timestamps, request_time)
        histories = self._parse(Tensors.of(arrays)).content.histories
        if not histories.lengths[0]:
            raise RecpodError("The history has no item that the model knows.")
        return dense.inputs(self._sequence_scorer(), histories)

    def _titles(self, ids: list[str]) -> list[str | None]:
        keys = keys_by_spelling(ids)[self.item_spelling]
        return self.titles_of(keys).to_pylist()
