"""The plain JSON route `candidates`, which answers as the command `rank` does."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from recpod.inference.json_outline import Outline
from recpod.inference.limits import MAX_LENGTH, MAX_LISTED
from recpod.inference.routes import (
    EchoedId,
    Id,
    JsonRoute,
    ModelName,
    ModelVersion,
    RequestId,
    Timeout,
    about,
    best_first,
    check_lengths,
    encode_values,
    tensors_of,
)
from recpod.inference.tensors import Result, Tensors, TensorSpec
from recpod.tasks.histories.route import (
    LONGEST_HISTORY,
    UNKNOWN_CONTEXT,
    Context,
    History,
    RequestTime,
    Timestamps,
    UnknownContext,
    history_values,
    side_values,
)


class CandidatesRequest(msgspec.Struct, forbid_unknown_fields=True):
    candidates: Annotated[list[Id], about("The ids of the items to rank.")]
    history: History
    actions: Annotated[
        list[Annotated[int, Meta(ge=0, le=255)]],
        about(
            "For each item in `history`: 1 for the first action, plus 2 for the second, and so on."
        ),
    ]
    timestamps: Timestamps = None
    request_time: RequestTime = None
    user: Annotated[
        Id | None, about("The user's id, for a model that was trained with `--users`.")
    ] = None
    context: Context = None
    id: RequestId = ""
    timeout: Timeout | None = None


class CandidatesReply(msgspec.Struct, omit_defaults=True):
    model: ModelName
    version: ModelVersion
    probabilities: Annotated[
        list[list[float]], about("For each candidate, the probability of each action.")
    ]
    order: Annotated[
        list[int],
        about(
            "The candidates' positions from 0, best first by the first action. Withdrawn "
            "items are left out."
        ),
    ]
    unknown: Annotated[int, about("The number of ids that have no embedding of their own.")]
    id: EchoedId = ""
    unknown_context: UnknownContext = None


class CandidatesRoute(JsonRoute):
    name = "candidates"
    summary = "Give each action's probability for each candidate, as `recpod rank` does."
    request, reply = CandidatesRequest, CandidatesReply

    def check(self, members: list[Outline], most_rows: int) -> None:
        check_lengths(members, LONGEST_HISTORY | {"actions": MAX_LENGTH, "candidates": MAX_LISTED})

    def to_tensors(
        self, body: CandidatesRequest, inputs: Sequence[TensorSpec], most_rows: int
    ) -> Tensors:
        values = history_values(body, "candidates") | side_values(body, inputs)
        values["actions", "INT32", (1, len(body.actions))] = body.actions
        return tensors_of(encode_values(values))

    def reply_fields(self, body: Any, result: Result) -> dict[str, Any]:
        probabilities = result.outputs["probabilities"][0]
        return {
            "probabilities": probabilities.tolist(),
            "order": best_first(probabilities[:, 0], result),
            "unknown": result.parameters["unknown_ids"],
            UNKNOWN_CONTEXT: result.parameters.get(UNKNOWN_CONTEXT),
        }
