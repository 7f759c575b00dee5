"""The part of a plain JSON request that every model of histories takes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta

from recpod.errors import RecpodError
from recpod.inference.limits import MAX_LENGTH
from recpod.inference.routes import USER, Id, about, id_text
from recpod.inference.tensors import Header, TensorSpec

CONTEXT = "context"
"""An input. In a manifest, it lists the names that the input may give values to."""
READS_USER, UNKNOWN_CONTEXT = "reads_user", "unknown_context"
UnknownContext = Annotated[
    int | None, about("The number of context values that did not occur in training.")
]
Context = Annotated[
    dict[str, str | int | float | bool | None] | None,
    about("The request's context by column, if the model was trained with any."),
]
Seconds = Annotated[int, Meta(ge=-(10**18), le=10**18)]
History = Annotated[list[Id], about("Item ids, oldest first.")]
Timestamps = Annotated[
    list[Seconds] | None, about("The time of each item in `history`, in epoch seconds.")
]
RequestTime = Annotated[
    Seconds | None,
    about("The time of the request, in epoch seconds. A `history` then needs `timestamps`."),
]
LONGEST_HISTORY = dict.fromkeys(("history", "timestamps"), MAX_LENGTH)


def history_values(body: Any, *id_lists: str) -> dict[Header, list[Any]]:
    """The values of the history's tensors, and of these other lists of ids."""
    values: dict[Header, list[Any]] = {}
    for name in ("history", *id_lists):
        ids = getattr(body, name)
        if ids is not None:
            values[name, "BYTES", (1, len(ids))] = list(map(id_text, ids))
    if body.timestamps is not None:
        check_one_time_each(len(body.history), len(body.timestamps))
        values["timestamps", "INT64", (1, len(body.history))] = body.timestamps
    if body.request_time is not None:
        values["request_time", "INT64", (1, 1)] = [body.request_time]
    return values


def side_values(body: Any, inputs: Sequence[TensorSpec]) -> dict[Header, list[Any]]:
    """The values of the tensors `user` and `context`, beside a history."""
    values: dict[Header, list[Any]] = {}
    if body.user is not None:
        check_takes_user(inputs)
        values[USER, "BYTES", (1, 1)] = [id_text(body.user)]
    if pairs := context_pairs(body.context or {}, inputs):
        values[CONTEXT, "BYTES", (1, len(pairs))] = pairs
    return values


def context_pairs(context: Mapping[str, Any], inputs: Sequence[TensorSpec]) -> list[str]:
    if context and not takes(inputs, CONTEXT):
        raise RecpodError(
            "The model was trained without context, so it takes none. To have it learn a column of "
            "the log, name that with --categorical-col."
        )
    return [f"{name}={value}" for name, value in context.items() if value is not None]


def check_takes_user(inputs: Sequence[TensorSpec]) -> None:
    if not takes(inputs, USER):
        raise RecpodError(
            "Give either a user or a history. Only a model trained with --users takes both."
        )


def takes(inputs: Sequence[TensorSpec], name: str) -> bool:
    return any(spec.name == name for spec in inputs)


def check_one_time_each(items: int, timestamps: int) -> None:
    if items != timestamps:
        raise RecpodError(f"The history has {items} items but {timestamps} timestamps.")
