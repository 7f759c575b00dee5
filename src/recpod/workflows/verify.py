"""`recpod verify`: a server's replies, or those of its log, against the offline scores."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.bundle import heldout
from recpod.bundle.format import is_run_or_bundle
from recpod.bundle.repository import check_name
from recpod.errors import RecpodError, quote
from recpod.inference.refusal import RefusedError
from recpod.serving.client import Client
from recpod.serving.telemetry import request_log
from recpod.tasks.actions.ranker import ActionRanker
from recpod.tasks.histories.arguments import oldest_first
from recpod.tasks.next_item.predictor import ITEMS, SCORES
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.next_item.scoring.selection import ItemFilter
from recpod.tasks.registry import load
from recpod.tasks.rows.ranker import Ranker
from recpod.tasks.rows.scoring.requests import PROBABILITY
from recpod.tasks.rows.scoring.scorer import probabilities

_ROWS_IN_TURN = (1, 3, 20, 100)
"""Requests of several sizes meet several compiled shapes."""
_SHOWN = 5


@dataclass(frozen=True)
class Limits:
    rows: int
    tolerance: float
    min_recall: float

    def __post_init__(self) -> None:
        if not (self.rows >= 1 and 0 <= self.tolerance < math.inf and 0 <= self.min_recall <= 1):
            raise RecpodError(
                "--rows is at least 1, --tolerance at least 0, and --min-recall 0 to 1."
            )


class _Server(NamedTuple):
    client: Client
    name: str
    version: str

    @property
    def route(self) -> str:
        return f"/v2/models/{self.name}/versions/{self.version}"


class _Outcome(NamedTuple):
    """Of one case. `found` of the `wanted` best items were in the reply."""

    difference: float
    account: str
    found: int = 0
    wanted: int = 0


def verify(
    run: Path,
    source: Path,
    client: Client | None,
    name: str | None,
    version: int | None,
    limits: Limits,
) -> dict[str, Any]:
    model, from_run = load(run), is_run_or_bundle(source)
    if client is None and from_run:
        raise RecpodError("Give --url, or give --cases a model's request log.")
    cases = (
        heldout.read(source)[: limits.rows]
        if from_run
        else _logged(source, limits.rows, None if client else version)
    )
    columns = {*cases.column_names}
    of_events = ActionRanker if "actions" in columns else Recommender
    if not isinstance(model, of_events if columns & {ITEMS, heldout.TARGET} else Ranker):
        raise RecpodError(f"The cases of {source} are for another kind of model than {run}.")
    with contextlib.closing(client) if client else contextlib.nullcontext():
        server = client and _locate(client, name, version, run)
        checks = {Ranker: _check_rows, Recommender: _check_histories, ActionRanker: _check_actions}
        check: Any = checks[type(model)]
        try:
            outcomes = list(check(model, cases, server, limits.tolerance))
        except RefusedError as error:
            if error.status != 400:
                raise
            outcomes = [_Outcome(math.inf, str(error))]
    wrong = [at for at, each in enumerate(outcomes) if not each.difference <= limits.tolerance]
    found, wanted = (sum(each[field] for each in outcomes) for field in (2, 3))
    recall = {"recall": found / wanted} if wanted else {}
    low = recall.get("recall", 1) < limits.min_recall
    short = [at for at, each in enumerate(outcomes) if each.found < each.wanted] if low else []
    largest = max(each.difference for each in outcomes)
    versions = [] if server else cases[request_log.VERSION].unique().to_pylist()
    return {
        "passed": not wrong and not low,
        "model": server.name if server else source.resolve().name,
        "version": server.version if server else ", ".join(map(str, sorted(versions))),
        "cases": len(cases),
        "largest_difference": largest if math.isfinite(largest) else None,
        **recall,
        "differences": [f"Case {at}: {outcomes[at].account}" for at in (wrong or short)[:_SHOWN]],
    }


def _locate(client: Client, name: str | None, version: int | None, run: Path) -> _Server:
    """It fixes the version, so that a swap meanwhile is an error and not a mixed verdict."""
    if name is None:
        entries = client.call("/v2/repository/index", b"{}")
        names = sorted({entry["name"] for entry in entries if entry.get("state") == "READY"})
        if len(names) != 1 and run.resolve().name not in names:
            raise RecpodError(f"Give --name. The server has: {', '.join(names) or 'no model'}.")
        name = names[0] if len(names) == 1 else run.resolve().name
    route = f"/v2/models/{check_name(name)}" + ("" if version is None else f"/versions/{version}")
    newest = max(map(int, client.call(route)["versions"]))
    return _Server(client, name, str(version or newest))


def _logged(folder: Path, rows: int, version: int | None) -> pa.Table:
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
        tables += [table] * bool(len(table))
        if sum(map(len, tables)) >= rows:
            break
    if not tables:
        which = "" if version is None else f" of version {version}"
        raise RecpodError(
            f"{folder} is not a run, and holds no requests{which}. A log is in FOLDER/MODEL."
        )
    return pa.concat_tables(tables[::-1], promote_options="default")[-rows:]


def _padded(lists: list[Any], filler: Any) -> np.ndarray:
    width = max(1, *(len(each or ()) for each in lists))
    rows = [[*(each or ()), *[filler] * (width - len(each or ()))] for each in lists]
    return np.array(rows, object if filler == "" else np.int64)


def _check_rows(
    model: Ranker, cases: pa.Table, server: _Server | None, _: float
) -> Iterator[_Outcome]:
    offline, roles = probabilities(model.scorer.score(model.features(cases))[0]), model.roles
    served = [] if server else cases[PROBABILITY].to_pylist()
    most = server and server.client.call(f"{server.route}/config").get("max_batch_size")
    sizes = itertools.cycle(min(size, most or size) for size in _ROWS_IN_TURN)
    while server and len(part := cases.slice(len(served), next(sizes))):
        arrays = {
            **{n: part[n].to_numpy().astype(np.float32)[:, None] for n in roles.numeric},
            **{n: part[n].fill_null("").to_numpy()[:, None] for n in roles.categorical},
            **{n: _padded(part[n].to_pylist(), "") for n in roles.multi_hot},
        }
        reply = server.client.infer(server.route, arrays).get("probability", [])
        served += reply if len(reply) == len(part) else [None] * len(part)
    for ours, theirs in zip(offline.tolist(), served, strict=True):
        difference = math.inf if theirs is None else abs(ours - theirs)
        yield _Outcome(difference, f"the probability is {theirs}, and offline {ours}.")


def _check_actions(
    model: ActionRanker, cases: pa.Table, server: _Server, _: float
) -> Iterator[_Outcome]:
    """Offline, the target is one more event of its history, as it was in evaluation."""
    for case in cases.to_pylist():
        times, asked = case.get("timestamps"), case.get("request_time")
        ids, actions = [*case["history"], case[heldout.TARGET]], [*case["actions"], 0]
        times = None if times is None else [*times, asked]
        log = model.request(pa.array(ids, pa.large_string()), ids, actions, None, times, None)
        bounds = np.array([0]), np.array([len(ids) - 1])
        offline = probabilities(model.scorer.of_events(log.history, *bounds, log.has_times))[0]
        arrays = _arrays(case | {"candidates": ids[-1:]})
        served = server.client.infer(server.route, arrays).get("probabilities", [])
        difference = abs(offline - served).max() if len(served) == len(offline) else math.inf
        yield _Outcome(float(difference), f"the probabilities are {served}, and offline {offline}.")


def _check_histories(
    model: Recommender, cases: pa.Table, server: _Server | None, tolerance: float
) -> Iterator[_Outcome]:
    """Each served item must have its offline score, and be as good as the offline last."""

    def positions(ids: list[str] | None) -> Any:
        return None if ids is None else model.positions(pa.array(ids, pa.large_string()))

    withdrawn = np.zeros(len(model.catalogue.ids) + 1, bool)
    with contextlib.suppress(RefusedError):  # Triton has no such route
        if server:
            withdrawn[
                positions(server.client.call(f"/v1/models/{server.name}/withdrawn")["items"])
            ] = True
    for case in cases.to_pylist():
        ids, scores = _reply(server, case) if server else (case[ITEMS], case[SCORES])
        times, asked, k = case.get("timestamps"), case.get("request_time"), case.get("k", 10)
        events = pa.array(case["history"], pa.large_string())
        if times is not None:
            times = np.array(times, np.int64)
            order = oldest_first(times, np.ones(len(times), bool))
            events, times = events.take(order), times[order]
        history = model.histories(
            events,
            np.array([0, len(events)]),
            times,
            None if asked is None else np.array([asked]),
        )
        choice, given = (
            ItemFilter.of(positions(case.get("allow")), positions(case.get("block"))),
            positions(ids),
        )
        theirs = given if choice.allowed is None else np.intersect1d(given, choice.allowed)
        choices = [choice, ItemFilter.of(theirs, choice.blocked)]
        items, offline = model.scorer.top(
            history[np.zeros(2, int)], max(k, len(ids)), choices, withdrawn[:-1]
        )
        exact = dict(zip(items[1][items[1] >= 0].tolist(), offline[1].tolist(), strict=False))
        own, best = (
            np.array([exact.pop(at, -np.inf) for at in given.tolist()]),
            offline[0][items[0] >= 0][:k],
        )
        apart = np.abs(own - np.array(scores, float))
        found = int((own >= best.min(initial=np.inf) - tolerance).sum())
        account = f"{found} of the best {len(best)} items are in the reply."
        if (np.diff(scores) > 0).any():
            yield _Outcome(math.inf, "the items are not in the order of their scores.")
            continue
        if not (apart <= tolerance).all():
            at = int(apart.argmax())
            instead = (
                f"offline {own[at]:.6g}" if np.isfinite(own[at]) else "offline is not eligible"
            )
            account = f"{quote(ids[at])} has the score {scores[at]:.6g}, and {instead}."
        yield _Outcome(float(apart.max(initial=0)), account, min(found, len(best)), len(best))


def _arrays(case: dict[str, Any]) -> dict[str, np.ndarray]:
    fillers: dict[str, Any] = dict.fromkeys(("history", "allow", "block", "candidates"), "")
    fillers |= {"timestamps": 0, "actions": 0}
    arrays = {
        n: _padded([case[n]], filler) for n, filler in fillers.items() if case.get(n) is not None
    }
    for name, kind in (("request_time", np.int64), ("k", np.int32)):
        if case.get(name) is not None:
            arrays[name] = np.full((1, 1), case[name], kind)
    return arrays


def _reply(server: _Server, case: dict[str, Any]) -> tuple[list[str], list[float]]:
    reply = server.client.infer(server.route, _arrays(case))
    pairs = [pair for pair in zip(reply["items"], reply["scores"], strict=True) if pair[0]]
    return [id_ for id_, _ in pairs], [score for _, score in pairs]
