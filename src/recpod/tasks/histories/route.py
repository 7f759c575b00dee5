"""The part of a plain JSON request that every model of histories takes."""

from typing import Annotated, Any

from msgspec import Meta

from recpod.errors import RecpodError
from recpod.inference.limits import MAX_LENGTH
from recpod.inference.routes import Id, about, id_text
from recpod.inference.tensors import Header

Seconds = Annotated[int, Meta(ge=-(10**18), le=10**18)]
History = Annotated[list[Id], about("Item ids, oldest first.")]
Timestamps = Annotated[list[Seconds] | None, about("Epoch seconds, one for each item.")]
RequestTime = Annotated[Seconds | None, about("Epoch seconds. It needs timestamps.")]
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


def check_one_time_each(items: int, timestamps: int) -> None:
    if items != timestamps:
        raise RecpodError(f"The history has {items} items but {timestamps} timestamps.")
