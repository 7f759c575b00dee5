"""The plain JSON routes `recommend` and `similar`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from recpod.errors import RecpodError
from recpod.inference.json_outline import Outline
from recpod.inference.limits import MAX_LENGTH, MAX_LISTED
from recpod.inference.live import History
from recpod.inference.routes import (
    EchoedId,
    Id,
    JsonRoute,
    ModelName,
    ModelVersion,
    RequestId,
    Timeout,
    Weights,
    about,
    check_lengths,
    encode_values,
    id_text,
    tensors_of,
)
from recpod.inference.tensors import Header, Result, Tensors, TensorSpec
from recpod.tasks.histories.route import (
    LONGEST_HISTORY,
    UNKNOWN_CONTEXT,
    Context,
    RequestTime,
    Timestamps,
    UnknownContext,
    history_values,
    side_values,
    takes,
)

DEFAULT_K, MAX_K = 10, 1000
MOST_RULES = 32
"""Of each of `where` and `cap`."""
ID_LISTS = ("allow", "block")
WEIGHTS = "weights"
_LONGEST = dict.fromkeys(ID_LISTS, MAX_LISTED)
_LONGEST |= dict.fromkeys(("where", "cap", "context", WEIGHTS), MOST_RULES)


class _ListRequest(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    k: Annotated[int, Meta(ge=1, le=MAX_K), about("The number of items to return.")] = DEFAULT_K
    allow: Annotated[list[Id] | None, about("Choose only among these items.")] = None
    block: Annotated[list[Id] | None, about("Never choose these items.")] = None
    new_only: Annotated[bool, about("Leave out the items in the history.")] = False
    where: Annotated[
        list[str] | None, about("Conditions on the items' attributes, such as `stock>0`.")
    ] = None
    cap: Annotated[
        dict[str, Annotated[int, Meta(ge=1, le=10**6)]] | None,
        about("For each attribute, the most items that may share one value."),
    ] = None
    id: RequestId = ""
    timeout: Timeout | None = None


class RecommendRequest(_ListRequest):
    user: Annotated[
        Id | None, about("The user whose stored history to use if there is no `history`.")
    ] = None
    history: Annotated[list[Id] | None, about("Item ids, oldest first. Give this or `user`.")] = (
        None
    )
    timestamps: Timestamps = None
    request_time: RequestTime = None
    context: Context = None
    weights: Weights = {}


class SimilarRequest(_ListRequest):
    items: Annotated[list[Id], about("One item, or the items of a basket.")]


class Item(msgspec.Struct, omit_defaults=True):
    id: Annotated[str, about("The item's id.")]
    score: Annotated[float, about("The item's score. Higher is better.")]
    title: Annotated[str | None, about("The item's title, if it has one.")] = None


class ListReply(msgspec.Struct, omit_defaults=True):
    model: ModelName
    version: ModelVersion
    items: Annotated[
        list[Item],
        about("The items, best first. There are fewer than `k` if too few are eligible."),
    ]
    unknown: Annotated[int, about("The number of given items that the model has never seen.")]
    popular: Annotated[
        bool, about("True if no item was known, so that the list holds popular items.")
    ]
    id: EchoedId = ""
    unknown_allow: Annotated[int | None, about("The number of unknown ids in `allow`.")] = None
    unknown_block: Annotated[int | None, about("The number of unknown ids in `block`.")] = None
    unknown_context: UnknownContext = None


class _ListRoute(JsonRoute):
    reply = ListReply

    def reply_fields(self, body: Any, result: Result) -> dict[str, Any]:
        ids, scores = result.outputs["items"][0].tolist(), result.outputs["scores"][0].tolist()
        titles = [None] * len(ids) if result.titles is None else result.titles[0].tolist()
        return {
            "items": [Item(*item) for item in zip(ids, scores, titles, strict=True) if item[0]],
            "unknown": result.parameters["unknown_ids"],
            "popular": bool(result.parameters["popular_rows"]),
            "unknown_allow": result.parameters.get("unknown_allow"),
            "unknown_block": result.parameters.get("unknown_block"),
            UNKNOWN_CONTEXT: result.parameters.get(UNKNOWN_CONTEXT),
        }


class RecommendRoute(_ListRoute):
    name = "recommend"
    summary = "Recommend items for a user or a history."
    request = RecommendRequest

    def check(self, members: list[Outline], most_rows: int) -> None:
        check_lengths(members, LONGEST_HISTORY | _LONGEST)

    def user_of(self, body: RecommendRequest) -> Id | None:
        if body.history is not None:
            return None
        if body.user is None:
            raise RecpodError("Give either `user` or `history`.")
        if body.timestamps is not None:
            raise RecpodError("`timestamps` go with a history. The server has a user's.")
        return body.user

    def put_history(self, body: RecommendRequest, history: History, keeps_user: bool) -> None:
        body.history, body.timestamps = list[Id](history.items), history.timestamps
        if body.timestamps is None:
            body.request_time = None
        if not keeps_user:
            body.user = None

    def to_tensors(
        self, body: RecommendRequest, inputs: Sequence[TensorSpec], most_rows: int
    ) -> Tensors:
        values = history_values(body) | side_values(body, inputs) | _rule_values(body)
        if pairs := weight_pairs(body.weights, inputs):
            values[WEIGHTS, "BYTES", (1, len(pairs))] = pairs
        return tensors_of(encode_values(values))


class SimilarRoute(_ListRoute):
    name = "similar"
    summary = "List the items that go with one item or a basket."
    request = SimilarRequest

    def check(self, members: list[Outline], most_rows: int) -> None:
        check_lengths(members, {"items": MAX_LENGTH} | _LONGEST)

    def to_tensors(
        self, body: SimilarRequest, inputs: Sequence[TensorSpec], most_rows: int
    ) -> Tensors:
        values = _rule_values(body)
        values["history", "BYTES", (1, len(body.items))] = list(map(id_text, body.items))
        values["similar", "INT32", (1, 1)] = [1]
        return tensors_of(encode_values(values))


def weight_pairs(weights: Mapping[str, float], inputs: Sequence[TensorSpec]) -> list[str]:
    if weights and not takes(inputs, WEIGHTS):
        raise RecpodError(
            "The model has no goals to weigh. One trained with --retriever and --action has."
        )
    return [f"{goal}={weight}" for goal, weight in weights.items()]


def _rule_values(body: _ListRequest) -> dict[Header, list[Any]]:
    lists = {
        "allow": None if body.allow is None else list(map(id_text, body.allow)),
        "block": None if body.block is None else list(map(id_text, body.block)),
        "where": body.where,
        "cap": [f"{name}={most}" for name, most in body.cap.items()] if body.cap else None,
    }
    values: dict[Header, list[Any]] = {
        (name, "BYTES", (1, len(texts))): texts
        for name, texts in lists.items()
        if texts is not None
    }
    values["k", "INT32", (1, 1)] = [body.k]
    if body.new_only:
        values["new_only", "INT32", (1, 1)] = [1]
    return values
