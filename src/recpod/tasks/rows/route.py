"""The plain JSON route `rank`, which answers as the command `predict` does."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from recpod.errors import RecpodError, quote, suggest
from recpod.inference.json_outline import Outline
from recpod.inference.limits import MAX_BODY, MAX_VALUES, check_bag, check_extra_ids, check_rows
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
    best_first,
    encode_values,
    id_text,
    tensors_of,
)
from recpod.inference.tensors import MAX_ELEMENTS, Header, Result, Tensors, TensorSpec, join_texts

Cell = str | int | float | bool | list[Id] | None
FIRST_LABEL = "first_label"
"""A parameter of a reply with several labels. The others' names are in those of their outputs."""


class RankRequest(msgspec.Struct, forbid_unknown_fields=True):
    rows: Annotated[
        list[dict[str, Cell]],
        about(
            "Objects of raw values by column. `null` is a missing value, and a multi-hot "
            "cell is a list."
        ),
    ]
    context: Annotated[
        dict[str, Cell], about("Values for the columns that rows leave out, such as the user's.")
    ] = {}
    weights: Weights = {}
    id: RequestId = ""
    timeout: Timeout | None = None


class RankReply(msgspec.Struct, omit_defaults=True):
    model: ModelName
    version: ModelVersion
    probabilities: Annotated[
        list[float], about("Each row's probability, in the order of the request.")
    ]
    order: Annotated[
        list[int],
        about("The rows' positions from 0, best first. Withdrawn items are left out."),
    ]
    unknown: Annotated[int, about("The number of ids that have no embedding of their own.")]
    id: EchoedId = ""
    labels: Annotated[
        dict[str, list[float]], about("With several labels, the rows' values for each label.")
    ] = {}
    scores: Annotated[list[float], about("With `weights`, each row's weighted sum.")] = []


class RankRoute(JsonRoute):
    name = "rank"
    summary = "Give the probability of each row, as `recpod predict` does."
    request, reply = RankRequest, RankReply

    def check(self, members: list[Outline], most_rows: int) -> None:
        for member in members:
            if member.name == "rows":
                check_rows(member.length, most_rows)
            check_bag(member.name, member.longest)
            check_extra_ids(member.extra)

    def to_tensors(
        self, body: RankRequest, inputs: Sequence[TensorSpec], most_rows: int
    ) -> Tensors:
        rows = len(body.rows)
        check_rows(rows, most_rows)
        context_bytes = rows * len(msgspec.json.encode(body.context))
        if context_bytes > MAX_BODY or rows * len(inputs) > MAX_VALUES:
            raise RecpodError(
                f"With the context in each, the rows are over {MAX_BODY >> 20} MiB or "
                f"{MAX_VALUES:,} cells. Send fewer rows at once."
            )
        names = {spec.name for spec in inputs}
        for name in set(body.context).union(*body.rows) - names:
            raise RecpodError(
                f"The model has no column {quote(name)}. {suggest(name[:256], sorted(names))}"
            )
        values: dict[Header, list[Any]] = {}
        bags = {}
        for spec in inputs:
            cells = _cells(body, spec.name)
            if spec.shape[1] < 0:
                bags[spec.name] = [cell if isinstance(cell, list) else [cell] for cell in cells]
            elif spec.datatype == "FP32" and not any(isinstance(cell, str) for cell in cells):
                numbers = [int(cell) if type(cell) is bool else cell for cell in cells]
                values[spec.name, "FP64", (rows, 1)] = numbers
            else:
                values[spec.name, "BYTES", (rows, 1)] = list(map(_text, cells))
        bag_blobs = _encode_bags(bags, rows)
        return tensors_of(encode_values(values) | bag_blobs)

    def reply_fields(self, body: RankRequest, result: Result) -> dict[str, Any]:
        scores = result.outputs["probability"].ravel()
        fields: dict[str, Any] = {"probabilities": scores.tolist()}
        labels = _by_label(result)
        if labels:
            fields["labels"] = {name: values.tolist() for name, values in labels.items()}
        if body.weights:
            scores = _weighted_sum(labels, body.weights)
            fields["scores"] = scores.tolist()
        unknown = result.parameters["unknown_ids"]
        return fields | {"order": best_first(scores, result), "unknown": unknown}


def _by_label(result: Result) -> dict[str, np.ndarray]:
    """Empty for a model of one label."""
    if FIRST_LABEL not in result.parameters:
        return {}
    first = str(result.parameters[FIRST_LABEL])
    return {n.partition("_")[2] or first: values.ravel() for n, values in result.outputs.items()}


def _weighted_sum(labels: dict[str, np.ndarray], weights: dict[str, float]) -> np.ndarray:
    if not labels:
        raise RecpodError("The model has one label, so it takes no `weights`.")
    for name in weights.keys() - labels.keys():
        raise RecpodError(f"The model has no label {quote(name)}. {suggest(name[:256], labels)}")
    return np.array(list(weights.values())) @ np.array([labels[name] for name in weights])


def _cells(body: RankRequest, name: str) -> list[Cell]:
    try:
        return [row[name] if name in row else body.context[name] for row in body.rows]
    except KeyError:
        first = next(number for number, row in enumerate(body.rows) if name not in row)
        raise RecpodError(f"Row {first} lacks {name!r}. Give null for a missing value.") from None


def _encode_bags(columns: dict[str, list[list[Any]]], rows: int) -> dict[Header, bytes]:
    """Each multi-hot column as a padded tensor. All are measured before any is made."""
    widths = {name: max(map(len, bags)) for name, bags in columns.items()}
    for name, width in widths.items():
        check_bag(name, width)
    check_extra_ids(sum(sum(map(len, bags)) - rows for bags in columns.values()))
    if rows * sum(widths.values()) > MAX_ELEMENTS:
        raise RecpodError(
            f"Padded to each column's longest, the bags have over {MAX_ELEMENTS:,} elements. "
            "Send fewer rows at once."
        )
    blobs: dict[Header, bytes] = {}
    for name, width in widths.items():
        padded = (join_texts(map(_text, b)) + bytes(4 * (width - len(b))) for b in columns[name])
        blobs[name, "BYTES", (rows, width)] = b"".join(padded)
    return blobs


def _text(cell: Any) -> Any:
    """As a table's cell is read: a whole float is the integer. A list is left, to be refused."""
    if isinstance(cell, float):
        return id_text(cell) if cell == cell else ""
    if isinstance(cell, int):
        return str(cell).lower()
    return "" if cell is None else cell
