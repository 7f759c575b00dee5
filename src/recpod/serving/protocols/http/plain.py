"""The plain JSON routes: their bodies, and how those become tensors and back."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from recpod.errors import RecpodError, quote, suggest
from recpod.inference.json_outline import Outline
from recpod.inference.limits import (
    MAX_BODY,
    MAX_LENGTH,
    MAX_LISTED,
    MAX_VALUES,
    check_bag,
    check_extra_ids,
    check_rows,
)
from recpod.inference.tensors import (
    MAX_ELEMENTS,
    Header,
    InferRequest,
    Result,
    Tensors,
    from_values,
    join_texts,
)
from recpod.serving.control.decisions import MOST_WITHDRAWN
from recpod.serving.protocols.http.infer import decode_json
from recpod.serving.runtime.served import Served

Id = str | int
Cell = str | int | float | bool | list[Id] | None
Seconds = Annotated[int, Meta(ge=-(10**18), le=10**18)]
Timeout = Annotated[float, Meta(gt=0, le=86400, description="Seconds to the deadline.")]
_LONGEST = {
    **dict.fromkeys(("history", "timestamps", "actions"), MAX_LENGTH),
    **dict.fromkeys(("allow", "block", "candidates"), MAX_LISTED),
    "items": MOST_WITHDRAWN,
}


def _about(text: str) -> Meta:
    return Meta(description=text)


class RecommendRequest(msgspec.Struct, forbid_unknown_fields=True):
    history: Annotated[list[Id], _about("Item ids, oldest first.")]
    k: Annotated[int, Meta(ge=1, le=1000)] = 10
    timestamps: Annotated[list[Seconds] | None, _about("Epoch seconds, one for each item.")] = None
    request_time: Annotated[Seconds | None, _about("Epoch seconds. It needs timestamps.")] = None
    allow: Annotated[list[Id] | None, _about("Only these items can be chosen.")] = None
    block: Annotated[list[Id] | None, _about("None of these items is chosen.")] = None
    id: Annotated[str, _about("Goes to the reply and the request log.")] = ""
    timeout: Timeout | None = None


class Item(msgspec.Struct):
    id: str
    score: float


class RecommendReply(msgspec.Struct, omit_defaults=True):
    model: str
    version: str
    items: Annotated[list[Item], _about("Best first. Fewer than k if too few are eligible.")]
    unknown: Annotated[int, _about("Items of the history that the model has never seen.")]
    popular: Annotated[bool, _about("No item was known, so the scores are training counts.")]
    id: str = ""
    unknown_allow: Annotated[int | None, _about("Ids in `allow` that it has never seen.")] = None
    unknown_block: Annotated[int | None, _about("Ids in `block` that it has never seen.")] = None


class RankRequest(msgspec.Struct, forbid_unknown_fields=True):
    rows: Annotated[list[dict[str, Cell]], _about("Raw values by column. null is a missing one.")]
    context: Annotated[dict[str, Cell], _about("Values for every row that lacks them.")] = {}
    id: Annotated[str, _about("Goes to the reply and the request log.")] = ""
    timeout: Timeout | None = None


class RankReply(msgspec.Struct, omit_defaults=True):
    model: str
    version: str
    probabilities: Annotated[list[float], _about("One for each row, in their order.")]
    order: Annotated[list[int], _about("The rows' positions from 0, the most probable first.")]
    unknown: Annotated[int, _about("Ids that have no vector of their own.")]
    id: str = ""


class CandidatesRequest(msgspec.Struct, forbid_unknown_fields=True):
    candidates: list[Id]
    history: Annotated[list[Id], _about("Item ids, oldest first.")]
    actions: Annotated[
        list[Annotated[int, Meta(ge=0, le=255)]],
        _about("For each item: 1 for the first action, plus 2 for the second, and so on."),
    ]
    timestamps: Annotated[list[Seconds] | None, _about("Epoch seconds, one for each item.")] = None
    request_time: Annotated[Seconds | None, _about("Epoch seconds. It needs timestamps.")] = None
    id: Annotated[str, _about("Goes to the reply.")] = ""
    timeout: Timeout | None = None


class CandidatesReply(msgspec.Struct, omit_defaults=True):
    model: str
    version: str
    probabilities: Annotated[list[list[float]], _about("For each candidate, each action's.")]
    order: Annotated[list[int], _about("Their positions from 0, by the first action, best first.")]
    unknown: Annotated[int, _about("Ids that have no vector of their own.")]
    id: str = ""


class Items(msgspec.Struct, forbid_unknown_fields=True):
    items: list[Id]


class Rollback(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[
        Annotated[int, Meta(ge=1, le=10**18)]
        | Annotated[str, Meta(pattern="^[0-9]{1,18}$")]
        | None,
        _about("The newest version to serve. By default the one before the current one."),
    ] = None


def check_route(served: Served, route: str) -> None:
    routes = {"items": "recommend", "probability": "rank", "probabilities": "candidates"}
    own = routes[served.backend.outputs[0].name] if served.backend.manifest else "infer"
    if own != route:
        instead = (
            f"/v2/models/{served.name}/infer"
            if own == "infer"
            else f"/v1/models/{served.name}/{own}"
        )
        raise RecpodError(f"{served.name} is another kind of model. Use {instead}.")


def decode_recommend(served: Served, body: bytes) -> InferRequest:
    asked = decode_json(body, RecommendRequest, _check_lists)
    values = _of_history(asked, "allow", "block") | {("k", "INT32", (1, 1)): [asked.k]}
    return InferRequest(_tensors(values), asked.id, timeout=asked.timeout)


def decode_candidates(served: Served, body: bytes) -> InferRequest:
    asked = decode_json(body, CandidatesRequest, _check_lists)
    values = _of_history(asked, "candidates")
    values["actions", "INT32", (1, len(asked.actions))] = asked.actions
    return InferRequest(_tensors(values), asked.id, timeout=asked.timeout)


def decode_items(body: bytes) -> list[str]:
    ids = (str(id_).strip() for id_ in decode_json(body, Items, _check_lists).items)
    return list(filter(None, ids))


def _check_lists(members: list[Outline]) -> None:
    for member in members:
        if member.length > (most := _LONGEST.get(member.name, MAX_VALUES)):
            raise RecpodError(
                f"{member.name!r} may have at most {most:,} entries, not {member.length:,}."
            )


def _of_history(asked: Any, *lists: str) -> dict[Header, list[Any]]:
    values: dict[Header, list[Any]] = {}
    for name in ("history", *lists):
        if (ids := getattr(asked, name)) is not None:
            values[name, "BYTES", (1, len(ids))] = list(map(str, ids))
    if asked.timestamps is not None:
        if len(asked.timestamps) != len(asked.history):
            count = len(asked.timestamps)
            raise RecpodError(f"The history has {len(asked.history)} items but {count} timestamps.")
        values["timestamps", "INT64", (1, len(asked.history))] = asked.timestamps
    if asked.request_time is not None:
        values["request_time", "INT64", (1, 1)] = [asked.request_time]
    return values


def encode_recommend(served: Served, request: InferRequest, result: Result) -> bytes:
    ids, scores = (result.outputs[name][0].tolist() for name in ("items", "scores"))
    items = [Item(id_, score) for id_, score in zip(ids, scores, strict=True) if id_]
    facts = int(result.parameters["unknown_ids"]), bool(result.parameters["popular_rows"])
    listed: Any = [result.parameters.get(f"unknown_{name}") for name in ("allow", "block")]
    return msgspec.json.encode(
        RecommendReply(served.name, served.version, items, *facts, request.id, *listed)
    )


def encode_candidates(served: Served, request: InferRequest, result: Result) -> bytes:
    found, unknown = result.outputs["probabilities"][0], int(result.parameters["unknown_ids"])
    ranked = found.tolist(), np.argsort(-found[:, 0], kind="stable").tolist()
    reply = CandidatesReply(served.name, served.version, *ranked, unknown, request.id)
    return msgspec.json.encode(reply)


def decode_rank(served: Served, body: bytes) -> InferRequest:
    def check(members: list[Outline]) -> None:
        for member in members:
            if member.name == "rows":
                check_rows(member.length, most_rows)
            check_bag(member.name, member.longest)
            check_extra_ids(member.extra)

    specs, most_rows = served.backend.inputs, served.most_rows
    asked = decode_json(body, RankRequest, check)
    check_rows(rows := len(asked.rows), most_rows)
    if rows * len(msgspec.json.encode(asked.context)) > MAX_BODY or rows * len(specs) > MAX_VALUES:
        raise RecpodError(
            f"With the context in each, the rows are over {MAX_BODY >> 20} MiB or "
            f"{MAX_VALUES:,} cells. Send fewer rows at once."
        )
    names = {spec.name for spec in specs}
    for name in set(asked.context).union(*asked.rows) - names:
        raise RecpodError(
            f"The model has no column {quote(name)}. {suggest(name[:256], sorted(names))}"
        )
    columns = {spec.name: _cells(asked, spec.name) for spec in specs}
    bags = _bags({spec.name: columns[spec.name] for spec in specs if spec.shape[1] < 0}, rows)
    values = {}
    for name, datatype, *_ in specs:
        if name in bags:
            continue
        if datatype == "FP32" and not any(isinstance(cell, str) for cell in columns[name]):
            values[name, "FP64", (rows, 1)] = [+c if type(c) is bool else c for c in columns[name]]
        else:
            values[name, "BYTES", (rows, 1)] = list(map(_text, columns[name]))
    return InferRequest(_tensors(values, bags), asked.id, timeout=asked.timeout)


def _cells(asked: RankRequest, name: str) -> list[Any]:
    try:
        return [row[name] if name in row else asked.context[name] for row in asked.rows]
    except KeyError:
        at = next(at for at, row in enumerate(asked.rows) if name not in row)
        raise RecpodError(f"Row {at} lacks {name!r}. Give null for a missing value.") from None


def _bags(cells: dict[str, list[Any]], rows: int) -> dict[str, tuple[Header, bytes]]:
    """Each multi-hot column as a padded tensor. All are measured before any is made."""
    columns, extra, padded = {}, 0, 0
    for name, column in cells.items():
        bags = [cell if isinstance(cell, list) else [cell] for cell in column]
        check_bag(name, width := max(map(len, bags)))
        check_extra_ids(extra := extra + sum(map(len, bags)) - rows)
        if (padded := padded + rows * width) > MAX_ELEMENTS:
            raise RecpodError(
                f"Padded to each column's longest, the bags have over {MAX_ELEMENTS:,} elements. "
                "Send fewer rows at once."
            )
        columns[name] = bags, width
    tensors: dict[str, tuple[Header, bytes]] = {}
    for name, (bags, width) in columns.items():
        parts = (join_texts(map(_text, bag)) + bytes(4 * (width - len(bag))) for bag in bags)
        tensors[name] = (name, "BYTES", (rows, width)), b"".join(parts)
    return tensors


def encode_rank(served: Served, request: InferRequest, result: Result) -> bytes:
    found = result.outputs["probability"].ravel()
    order, unknown = np.argsort(-found, kind="stable"), int(result.parameters["unknown_ids"])
    reply = RankReply(
        served.name, served.version, found.tolist(), order.tolist(), unknown, request.id
    )
    return msgspec.json.encode(reply)


def _text(cell: Any) -> Any:
    """As a table's cell is read: a whole float is the integer. A list is left, to be refused."""
    if isinstance(cell, float):
        if abs(cell) >= 2**53:
            raise RecpodError(f"{cell} is a float too large to be an exact id. Send it as text.")
        return "" if cell != cell else str(int(cell)) if cell.is_integer() else str(cell)
    if isinstance(cell, int):
        return str(cell).lower()
    return "" if cell is None else cell


def _tensors(
    values: Mapping[Any, list[Any]], ready: Mapping[str, tuple[Header, bytes]] | None = None
) -> Tensors:
    for (name, *_), cells in values.items():
        if cells and isinstance(cells[0], list):  # which `from_values` would take for a row
            raise RecpodError(f"The column {name!r} takes one value, not {quote(cells[0])}.")
    blobs = {header: from_values(header, cells) for header, cells in values.items()}
    blobs |= (ready or {}).values()
    return Tensors.joined(tuple(blobs), list(blobs.values()))
