"""`recpod verify`: a server's replies, or those of its log, against the offline scores."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.bundle import heldout
from recpod.bundle.format import is_run_or_bundle
from recpod.bundle.repository import check_name
from recpod.errors import RecpodError
from recpod.inference.exchanges import REPLY, Arrays, replay
from recpod.inference.live import LIVE
from recpod.inference.refusal import RefusedError
from recpod.inference.tensors import DTYPES
from recpod.io.cells.id_normalization import keys_by_spelling
from recpod.serving.client import Client
from recpod.serving.telemetry import request_log
from recpod.tasks.predictor import Predictor, Verdict
from recpod.tasks.registry import load

_ROWS_IN_TURN = (1, 3, 20, 100)
"""Requests of several sizes meet several compiled shapes."""
_SHOWN_DIFFERENCES = 5


@dataclass(frozen=True)
class Criteria:
    rows: int
    tolerance: float
    min_recall: float

    def __post_init__(self) -> None:
        if not (self.rows >= 1 and 0 <= self.tolerance < math.inf and 0 <= self.min_recall <= 1):
            raise RecpodError(
                "--rows is at least 1, --tolerance at least 0, and --min-recall 0 to 1."
            )


def verify(
    run: Path,
    source: Path,
    client: Client | None,
    name: str | None,
    version: int | None,
    criteria: Criteria,
) -> dict[str, Any]:
    """The cases are those of `source`, a run or a request log. Without a client, the log's own
    replies are checked."""
    predictor = load(run)
    if not is_run_or_bundle(source):
        cases = _read_log(source, criteria.rows, None if client else version)
    elif client:
        cases = heldout.read(source)[: criteria.rows]
    else:
        raise RecpodError("Give --url, or give --cases a model's request log.")
    live_cases = 0
    if not client and predictor.live and LIVE in cases.column_names:
        is_live = cases[LIVE].fill_null(0).to_numpy() == 1
        cases, live_cases = cases.filter(~is_live), int(is_live.sum())
        if not len(cases):
            raise RecpodError(
                f"Events or items that the server was sent shaped all of the last {live_cases:,} "
                "replies, and the log does not hold those. Give --url to ask the server again."
            )
    cases = predictor.requests_of(cases)
    needed = [spec.name for spec in predictor.inputs if not spec.optional]
    needed += [] if client else [REPLY + spec.name for spec in predictor.outputs]
    if lacking := [column for column in needed if column not in cases.column_names]:
        raise RecpodError(
            f"The cases of {source} are for another kind of model than {run}: they lack "
            f"{lacking[0]!r}."
        )
    if client:
        with contextlib.closing(client):
            name, served_version = _locate(client, name, version, run)
            verdicts = _check_server(predictor, cases, client, name, served_version, criteria)
        versions = [served_version]
    else:
        name, versions = source.resolve().name, cases[request_log.VERSION].unique().to_pylist()
        verdicts = list(predictor.check_replies(cases, criteria.tolerance))
    described = {
        "model": name,
        "version": ", ".join(map(str, sorted(versions))),
        "cases": len(cases),
    }
    if live_cases:
        described["live_cases_left_out"] = live_cases
    return _summary(verdicts, criteria, described)


def _summary(
    verdicts: list[Verdict], criteria: Criteria, described: dict[str, Any]
) -> dict[str, Any]:
    failed = [case for case, v in enumerate(verdicts) if not v.difference <= criteria.tolerance]
    hits, wanted = sum(v.hits for v in verdicts), sum(v.wanted for v in verdicts)
    recall = {"recall": hits / wanted} if wanted else {}
    if not failed and recall.get("recall", 1) < criteria.min_recall:
        failed = [case for case, verdict in enumerate(verdicts) if verdict.hits < verdict.wanted]
    largest = float(np.max([verdict.difference for verdict in verdicts]))
    return {
        "passed": not failed,
        **described,
        "largest_difference": largest if math.isfinite(largest) else None,
        **recall,
        "differences": [
            f"Case {case}: {verdicts[case].account}" for case in failed[:_SHOWN_DIFFERENCES]
        ],
    }


def _locate(client: Client, name: str | None, version: int | None, run: Path) -> tuple[str, int]:
    """It fixes the version, so that a swap meanwhile is an error and not a mixed verdict."""
    if name is None:
        entries = client.call("/v2/repository/index", b"{}")
        names = sorted({entry["name"] for entry in entries if entry.get("state") == "READY"})
        if len(names) != 1 and run.resolve().name not in names:
            raise RecpodError(f"Give --name. The server has: {', '.join(names) or 'no model'}.")
        name = names[0] if len(names) == 1 else run.resolve().name
    route = f"/v2/models/{check_name(name)}" + ("" if version is None else f"/versions/{version}")
    newest = max(map(int, client.call(route)["versions"]))
    return name, version or newest


def _check_server(
    predictor: Predictor,
    cases: pa.Table,
    client: Client,
    name: str,
    version: int,
    criteria: Criteria,
) -> list[Verdict]:
    route = f"/v2/models/{name}/versions/{version}"
    with contextlib.suppress(RefusedError):  # Triton has no such route
        withdrawn = client.call(f"/v1/models/{name}/withdrawn")["items"]
        predictor.withdraw(keys_by_spelling(withdrawn)[predictor.item_spelling])
    config = client.call(f"{route}/config")
    most_rows = config.get("max_batch_size") or predictor.max_rows
    if predictor.live and any(tensor["name"] == LIVE for tensor in config.get("input", ())):
        others = cases.select([column for column in cases.column_names if column != LIVE])
        cases = others.append_column(LIVE, pa.array(np.zeros(len(cases), np.int32)))

    def answer(arrays: Arrays, rows: int) -> Arrays:
        reply, outputs = client.infer(route, arrays), {}
        for spec in predictor.outputs:
            marker = spec.padded_like if spec.padded_like in arrays else None
            length = arrays[marker].shape[1] if marker else spec.shape[1]
            try:
                values = np.array(reply[spec.name], DTYPES[spec.datatype])
                outputs[spec.name] = values.reshape(rows, length, *spec.shape[2:])
            except (KeyError, ValueError):
                raise RefusedError(
                    400, f"the reply has no {spec.name!r} of this model's shape."
                ) from None
        return outputs

    sizes = [min(size, most_rows) for size in _ROWS_IN_TURN]
    try:
        exchanges = replay(predictor.inputs, predictor.outputs, cases, answer, sizes)
    except RefusedError as error:
        if error.status != 400:
            raise
        return [Verdict(math.inf, str(error))]
    return list(predictor.check_replies(exchanges, criteria.tolerance))


def _read_log(folder: Path, rows: int, version: int | None) -> pa.Table:
    """The latest rows."""
    tables: list[pa.Table] = []
    for file in [folder] if folder.is_file() else sorted(folder.glob("*.parquet"), reverse=True):
        try:
            table = pyarrow.parquet.ParquetFile(file).read()
        except (OSError, pa.ArrowException) as error:
            raise RecpodError(f"Cannot read {file}: {error}") from None
        if not request_log.FORMAT.items() <= (table.schema.metadata or {}).items():
            raise RecpodError(f"{file} is not a request log of this recpod's format.")
        if version is not None:
            table = table.filter(table[request_log.VERSION].to_numpy() == version)
        if len(table):
            tables.append(table)
        if sum(map(len, tables)) >= rows:
            break
    if not tables:
        which = "" if version is None else f" of version {version}"
        raise RecpodError(
            f"{folder} is not a run, and holds no requests{which}. A log is in FOLDER/MODEL."
        )
    return pa.concat_tables(tables[::-1], promote_options="default")[-rows:]
