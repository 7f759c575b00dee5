"""The Python calls of a loaded model of actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recpod.errors import RecpodError
from recpod.inference.routes import Id
from recpod.inference.tensors import Query, Tensors
from recpod.python_errors import naming_arguments
from recpod.results import Candidates
from recpod.tasks.actions.predictor import ActionPredictor, CandidateLists
from recpod.tasks.histories.arguments import Time, id_row


class ActionRanker(ActionPredictor):
    """A loaded model of actions, such as `hstu-rank`. `recpod.load` returns one."""

    @naming_arguments()
    def rank(
        self,
        candidates: Sequence[Id],
        history: Sequence[Id] | None = None,
        actions: Sequence[int] | None = None,
        *,
        user: Id | None = None,
        timestamps: Sequence[Time] | None = None,
        request_time: Time | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Candidates:
        """Rank candidates after a `history` and its `actions`, or after all the events of a `user`.

        Each event's actions are one number: 1 if it met the first condition, plus 2 for the second,
        4 for the third, and so on. Times are as for `Recommender.recommend`. The result has these
        keys:

        - `items` lists the candidates, best first by the first action. Each has an `id`, its
          `probabilities` and, if the run has titles, a `title`.
        - `actions` lists the conditions, in the order of the probabilities.
        - `unknown` counts the ids that have no embedding of their own.

        For example:

            recpod.load("run").rank(["sku-2", "sku-9"], ["sku-1", "sku-7"], [0, 3])
        """
        ids = id_row("candidates", candidates)
        query = self._query(ids, history, actions, user, timestamps, request_time, context)
        ((outputs, parameters, _),) = self.run([query])
        pairs = zip(ids[0].tolist(), outputs["probabilities"][0].tolist(), strict=True)
        items = [{"id": id_, "probabilities": probabilities} for id_, probabilities in pairs]
        if self.has_titles:
            titles = self.titles_of(query.content.keys[0]).to_pylist()
            for item, title in zip(items, titles, strict=True):
                item["title"] = title
        items.sort(key=lambda item: -item["probabilities"][0])
        result = {"actions": self.actions, "unknown": parameters["unknown_ids"], "items": items}
        return Candidates(result | query.content.unknown_context)

    def dense_inputs(
        self,
        candidates: Sequence[Id],
        history: Sequence[Id] | None = None,
        actions: Sequence[int] | None = None,
        *,
        user: Id | None = None,
        timestamps: Sequence[Time] | None = None,
        request_time: Time | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the inputs of the model's ONNX export for the arguments of `rank`.

        The export's probabilities are `[1, candidates, actions]`, in the order of `candidates`.
        """
        ids = id_row("candidates", candidates)
        return self._dense_inputs(
            self._query(ids, history, actions, user, timestamps, request_time, context)
        )

    def _query(
        self,
        candidates: np.ndarray,
        history: Sequence[Id] | None,
        actions: Sequence[int] | None,
        user: Id | None,
        timestamps: Sequence[Time] | None,
        request_time: Time | None,
        context: Mapping[str, Any] | None,
    ) -> Query[CandidateLists]:
        if (candidates == "").any():
            raise RecpodError("One of the candidates is an empty id.")
        arrays = self._arguments.to_arrays(history, user, timestamps, request_time)
        ids = arrays["history"][0]
        arrays |= self._arguments.context_arrays(context)
        if (actions is None) != (history is None) and (history is None or len(ids)):
            raise RecpodError("Give a history with its actions. A user's are in the run.")
        if history is not None:
            codes = np.asarray([] if actions is None else actions)
            if codes.shape != ids.shape:
                raise RecpodError(f"The history has {len(ids)} items, and needs as many actions.")
            arrays["actions"] = np.zeros((1, len(ids)), np.uint8)
            arrays["actions"][0, ids != ""] = self._checked(codes[ids != ""])
        return self._parse(Tensors.of(arrays | {"candidates": candidates}))
