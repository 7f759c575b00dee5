"""What a plain JSON route is: its bodies, and how they become tensors and back."""

import abc
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np
from msgspec import Meta

from recpod.errors import RecpodError, quote
from recpod.inference.json_outline import Outline
from recpod.inference.limits import MAX_VALUES
from recpod.inference.live import History
from recpod.inference.tensors import Header, Result, Tensors, TensorSpec, from_values

Id = str | int | float
Timeout = Annotated[float, Meta(gt=0, le=86400, description="The request's deadline, in seconds.")]
RequestId = Annotated[
    str, Meta(description="Your id for the request. The reply and the request log repeat it.")
]
ModelName = Annotated[str, Meta(description="The name of the model that answered.")]
ModelVersion = Annotated[str, Meta(description="The version that answered.")]
EchoedId = Annotated[str, Meta(description="The `id` of the request, if it had one.")]
Weights = Annotated[
    dict[str, Annotated[float, Meta(ge=-1e12, le=1e12)]],
    Meta(description="The weight of each label or goal in the sum that orders the items."),
]
USER = "user"
"""An input of a model of histories that was trained with a file of users."""
WITHDRAWN_AT = "withdrawn_at"
"""A reply's parameter: the flat positions of the request's items that are withdrawn."""


class Rules(TypedDict, total=False):
    """The keyword arguments `**rules`, which [control how a list is made](docs/rules.md#rules)."""

    allow: Sequence[Id] | None
    """Choose only among these items."""
    block: Sequence[Id] | None
    """Never choose these items."""
    new_only: bool
    """Leave out the items in the user's history."""
    where: Sequence[str] | None
    """Conditions on the items' attributes, such as `["stock>0"]`."""
    cap: Mapping[str, int] | None
    """With `{"category": 3}`, a list has at most three items from one category."""
    context: Mapping[str, Any] | None
    """The request's [context](docs/features.md#context), for a model that was trained with it."""
    weights: Mapping[str, float] | None
    """What each [goal](docs/two-stages.md#goals) is worth, as in `{"bought": 5}`."""


def id_text(id_: Id) -> str:
    """A whole float is its integer, as in a table."""
    if not isinstance(id_, float):
        return str(id_)
    if abs(id_) >= 2**53:
        raise RecpodError(f"{id_} is a float too large to be an exact id. Send ids as text.")
    return str(int(id_) if id_.is_integer() else id_)


def about(text: str) -> Meta:
    return Meta(description=text)


class JsonRoute(abc.ABC):
    """`POST /v1/models/MODEL/<name>`. Its `request` has the fields `id` and `timeout`."""

    name: str
    summary: str
    request: type[msgspec.Struct]
    reply: type[msgspec.Struct]

    @abc.abstractmethod
    def check(self, members: list[Outline], most_rows: int) -> None:
        """Refuse a large body that is past a limit, before it is decoded."""

    @abc.abstractmethod
    def to_tensors(self, body: Any, inputs: Sequence[TensorSpec], most_rows: int) -> Tensors:
        """`body` is a `request`."""

    def user_of(self, body: Any) -> Id | None:
        """The user whom it names in place of a history. The server then calls `put_history`."""
        return None

    def put_history(self, body: Any, history: History, keeps_user: bool) -> None:
        """If it `keeps_user`, the model also looks up what it has stored about them."""
        raise NotImplementedError

    @abc.abstractmethod
    def reply_fields(self, body: Any, result: Result) -> dict[str, Any]:
        """Those of the `reply`, except for `model`, `version` and `id`."""


def check_lengths(members: list[Outline], longest: Mapping[str, int]) -> None:
    for member in members:
        most = longest.get(member.name, MAX_VALUES)
        if member.length > most:
            raise RecpodError(
                f"{member.name!r} may have at most {most:,} entries, not {member.length:,}."
            )


def encode_values(values: Mapping[Header, list[Any]]) -> dict[Header, bytes]:
    for (name, _, _), cells in values.items():
        if cells and isinstance(cells[0], list):  # which `from_values` would take for a row
            raise RecpodError(f"The column {name!r} takes one value, not {quote(cells[0])}.")
    return {header: from_values(header, cells) for header, cells in values.items()}


def tensors_of(blobs: Mapping[Header, bytes]) -> Tensors:
    return Tensors.joined(tuple(blobs), list(blobs.values()))


def best_first(probabilities: np.ndarray, result: Result) -> list[int]:
    """The positions of `probabilities` in falling order, without those of withdrawn items."""
    order = np.argsort(-probabilities, kind="stable")
    if WITHDRAWN_AT in result.parameters:
        order = order[~np.isin(order, withdrawn_positions(result))]
    return order.tolist()


def withdrawn_parameters(is_withdrawn: np.ndarray) -> dict[str, int | str]:
    """What a reply says of the request's items that are withdrawn, if there are any."""
    positions = np.flatnonzero(is_withdrawn).tolist()
    return {WITHDRAWN_AT: ",".join(map(str, positions))} if positions else {}


def withdrawn_positions(result: Result) -> np.ndarray:
    listed = str(result.parameters.get(WITHDRAWN_AT, ""))
    return np.array(listed.split(",") if listed else [], np.int64)
