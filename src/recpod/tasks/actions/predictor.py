"""A model that ranks by actions: `history`, `actions` and `candidates` in; `probabilities` out."""

from collections.abc import Sequence

import numpy as np

from recpod.errors import RecpodError
from recpod.inference.limits import MAX_HISTORIES
from recpod.inference.tensors import Preview, Query, Result, Tensors, TensorSpec, to_array
from recpod.serving.backends.base import Backend
from recpod.tasks.actions.batches import ActionLog
from recpod.tasks.actions.ranker import ActionRanker, item_rows, unknown_ids
from recpod.tasks.actions.scorer import CandidateQuery
from recpod.tasks.histories.requests import (
    INPUTS,
    Given,
    check_shapes,
    find_ids,
    find_lists,
    time_order,
)
from recpod.tasks.rows.scoring.scorer import probabilities

_CANDIDATES_PER_COST = 256


class ActionBackend(Backend):
    max_rows, batch_cost, computes = MAX_HISTORIES, 8, True
    inputs = (
        *INPUTS,
        TensorSpec("actions", "INT32", (-1, -1)),
        TensorSpec("candidates", "BYTES", (-1, -1)),
    )

    def __init__(self, model: ActionRanker) -> None:
        self.model, self.manifest, self._unknown = model, model.bundle.manifest, 0
        self.outputs = (TensorSpec("probabilities", "FP32", (-1, -1, len(model.actions))),)

    def check(self, preview: Preview) -> None:
        check_shapes(preview.layout, self.inputs, ["candidates"])

    def admit(self, tensors: Tensors) -> Query:
        self.check(Preview(tensors.layout))
        model, blobs = self.model, tensors.blobs()
        batch, length, times, request_times = Given.of(blobs)
        if blobs["actions"][0][2] != (batch, length):
            raise RecpodError(f"Input 'actions' must have the shape {[batch, length]}.")
        actions: np.ndarray = to_array(*blobs["actions"]).ravel()
        items, given = find_ids(model.index, *blobs["history"])
        if times is not None:
            order = time_order(times, given, length)
            items, actions, times = items[order], actions[order], times[order]
        items, actions, given = (each.reshape(batch, length) for each in (items, actions, given))
        seconds = np.zeros(items.shape, np.int64) if times is None else times.reshape(items.shape)
        candidates, listed = find_lists(model.index, *blobs["candidates"], batch)
        requests = [
            CandidateQuery(
                ActionLog(
                    item_rows(items[at, own]), model.checked(actions[at, own]), seconds[at, own]
                ),
                model.has_times and times is not None,
                None if request_times is None else request_times[at],
                item_rows(candidates[at, listed[at]]),
            )
            for at, own in enumerate(given)
        ]
        return Query(batch, batch + listed.size // _CANDIDATES_PER_COST, (requests, listed))

    def run(self, works: Sequence[Query]) -> list[Result]:
        return [self._answer(*work.content) for work in works]

    def warm(self) -> Query:
        request = self.model.scorer.warm()
        return Query(1, 1, ([request], np.ones((1, len(request.candidates)), bool)))

    def counters(self) -> dict[tuple[str, ...], int]:
        return {("unknown_ids",): self._unknown}

    def _answer(self, requests: list[CandidateQuery], listed: np.ndarray) -> Result:
        found = np.zeros((*listed.shape, len(self.model.actions)), np.float32)
        found[listed] = probabilities(
            np.concatenate(list(map(self.model.scorer.of_candidates, requests)))
        )
        self._unknown += (unknown := sum(map(unknown_ids, requests)))
        return Result({"probabilities": found}, {"unknown_ids": unknown})
