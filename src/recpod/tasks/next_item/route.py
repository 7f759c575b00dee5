"""The plain JSON route `recommend`."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from recpod.inference.json_outline import Outline
from recpod.inference.limits import MAX_LISTED
from recpod.inference.routes import (
    Id,
    JsonRoute,
    RequestId,
    Timeout,
    about,
    check_lengths,
    encode_values,
    tensors_of,
)
from recpod.inference.tensors import Result, Tensors, TensorSpec
from recpod.tasks.histories.route import (
    LONGEST_HISTORY,
    History,
    RequestTime,
    Timestamps,
    history_values,
)

DEFAULT_K, MAX_K = 10, 1000
ID_LISTS = ("allow", "block")


class RecommendRequest(msgspec.Struct, forbid_unknown_fields=True):
    history: History
    k: Annotated[int, Meta(ge=1, le=MAX_K)] = DEFAULT_K
    timestamps: Timestamps = None
    request_time: RequestTime = None
    allow: Annotated[list[Id] | None, about("Only these items can be chosen.")] = None
    block: Annotated[list[Id] | None, about("None of these items is chosen.")] = None
    id: RequestId = ""
    timeout: Timeout | None = None


class Item(msgspec.Struct):
    id: str
    score: float


class RecommendReply(msgspec.Struct, omit_defaults=True):
    model: str
    version: str
    items: Annotated[list[Item], about("Best first. Fewer than k if too few are eligible.")]
    unknown: Annotated[int, about("Items of the history that the model has never seen.")]
    popular: Annotated[bool, about("No item was known, so the scores are training counts.")]
    id: str = ""
    unknown_allow: Annotated[int | None, about("Ids in `allow` that it has never seen.")] = None
    unknown_block: Annotated[int | None, about("Ids in `block` that it has never seen.")] = None


class RecommendRoute(JsonRoute):
    name = "recommend"
    summary = "The best items after a history."
    request, reply = RecommendRequest, RecommendReply

    def check(self, members: list[Outline], most_rows: int) -> None:
        check_lengths(members, LONGEST_HISTORY | dict.fromkeys(ID_LISTS, MAX_LISTED))

    def to_tensors(
        self, body: RecommendRequest, inputs: Sequence[TensorSpec], most_rows: int
    ) -> Tensors:
        values = history_values(body, *ID_LISTS)
        values["k", "INT32", (1, 1)] = [body.k]
        return tensors_of(encode_values(values))

    def reply_fields(self, result: Result) -> dict[str, Any]:
        ids, scores = result.outputs["items"][0].tolist(), result.outputs["scores"][0].tolist()
        return {
            "items": [Item(id_, score) for id_, score in zip(ids, scores, strict=True) if id_],
            "unknown": result.parameters["unknown_ids"],
            "popular": bool(result.parameters["popular_rows"]),
            "unknown_allow": result.parameters.get("unknown_allow"),
            "unknown_block": result.parameters.get("unknown_block"),
        }
