"""A loaded model that ranks by actions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.bundle.format import Bundle
from recpod.bundle.restoring import restore
from recpod.errors import RecpodError
from recpod.keys.ids import keys_of
from recpod.keys.index import KeyIndex
from recpod.schema import RESERVED_ROWS, UNKNOWN
from recpod.tasks.actions.batches import ActionLog
from recpod.tasks.actions.scorer import ActionScorer, CandidateQuery
from recpod.tasks.histories.arguments import Asking, Id, Time, ids_of
from recpod.tasks.next_item.recommender import ITEMS
from recpod.tasks.rows.scoring.scorer import probabilities


class ActionRanker:
    """Gives the probability of each action on each candidate. `recpod.load` makes one."""

    def __init__(self, bundle: Bundle, run: Path | None = None) -> None:
        self.bundle, self._asking = bundle, Asking(bundle, run)
        self.actions: list[str] = bundle.manifest["data"]["actions"]
        self.has_times, table = "time" in bundle.manifest["columns"], bundle.rows(ITEMS)
        assert table.keys is not None
        self.index, vectors = KeyIndex(table.keys, table.index), bundle.vectors(ITEMS)
        unknown = bundle.reserved(bundle.manifest["tables"][0])["unknown"]

        def lookup(rows: np.ndarray) -> np.ndarray:
            found = vectors[np.maximum(rows - RESERVED_ROWS, 0)]
            found[rows < RESERVED_ROWS] = unknown
            return found

        self.scorer = ActionScorer(restore(bundle, len(self.actions)), lookup)

    def rank(
        self,
        candidates: Sequence[Id],
        history: Sequence[Id] | None = None,
        actions: Sequence[int] | None = None,
        *,
        user: Id | None = None,
        timestamps: Sequence[Time] | None = None,
        request_time: Time | None = None,
    ) -> dict[str, Any]:
        """The candidates after a history and its `actions`, or after all of a user's events.

        An event's actions are one number: 1 if it met the first condition, plus 2 for the second,
        4 for the third, and so on. The result has `actions` (the conditions), `unknown` (how many
        ids share the vector of rare items), and `items`: each an `id` and its `probabilities`, in
        falling order of the first. Times are as for `Recommender.recommend`.

            recpod.load("run").rank(["sku-2", "sku-9"], ["sku-1", "sku-7"], [0, 3])
        """
        ids = ids_of("candidates", candidates)
        if ids.null_count:
            raise RecpodError("One of the candidates is an empty id.")
        request = self.request(ids, history, actions, user, timestamps, request_time)
        found = probabilities(self.scorer.of_candidates(request))
        items = zip(ids.to_pylist(), found.tolist(), strict=True)
        return {
            "actions": self.actions,
            "unknown": unknown_ids(request),
            "items": [
                {"id": id_, "probabilities": own}
                for id_, own in sorted(items, key=lambda item: -item[1][0])
            ],
        }

    def request(
        self, candidates: pa.Array, history: Any, actions: Any, user: Any, *times: Any
    ) -> CandidateQuery:
        ids, seconds, asked, stored, order = self._asking.read(history, user, *times)
        if (actions is None) != (history is None) and (user is not None or len(ids)):
            raise RecpodError("Give a history with its actions. A user's are in the run.")
        own = np.asarray([] if actions is None else actions) if stored is None else stored
        if own.shape != (len(ids),):
            raise RecpodError(f"The history has {len(ids)} items, and needs as many actions.")
        kept, timed = np.asarray(ids.is_valid()), seconds is not None and self.has_times
        seconds = np.zeros(len(ids), np.int64) if seconds is None else seconds
        acted = ActionLog(
            self._rows(ids.drop_null()), self.checked(own[order][kept]), seconds[kept]
        )
        return CandidateQuery(
            acted, timed, None if asked is None else asked[0], self._rows(candidates)
        )

    def checked(self, actions: np.ndarray) -> np.ndarray:
        most = 2 ** len(self.actions) - 1
        whole = actions.dtype.kind in "biu"
        if actions.size and not (whole and actions.min() >= 0 and actions.max() <= most):
            raise RecpodError(
                f"An event's actions must be a whole number from 0 to {most}, with a bit for each "
                f"of: {', '.join(self.actions)}."
            )
        return actions.astype(np.uint8)

    def _rows(self, ids: pa.Array) -> np.ndarray:
        return item_rows(self.index.find(keys_of(ids)))


def item_rows(positions: np.ndarray) -> np.ndarray:
    return np.where(positions < 0, UNKNOWN, positions + RESERVED_ROWS).astype(np.int32)


def unknown_ids(request: CandidateQuery) -> int:
    return sum(int((rows == UNKNOWN).sum()) for rows in (request.history.rows, request.candidates))
