"""The Python call behind each command. Each imports what it needs only when it is called.

`data` is a file, folder or glob, a `synthetic:` name, a pandas, Polars or Arrow table, or a list
of these. `settings` maps dotted names to values, as `--set` does. A mistake raises `RecpodError`.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, cast

from recpod.errors import RecpodError, import_extra, suggest
from recpod.fs.mirror import local_copy
from recpod.fs.objects import Url
from recpod.inference.live import HISTORY_LENGTH
from recpod.messages import showing_logs
from recpod.python_errors import naming_arguments
from recpod.results import Candidates, Comparison, Result, Scores, Trials

if TYPE_CHECKING:
    from recpod.inference.routes import Id, Rules
    from recpod.serving.server import Server
    from recpod.store import Tiers
    from recpod.tasks.actions.ranker import ActionRanker
    from recpod.tasks.histories.arguments import Time
    from recpod.tasks.next_item.recommender import Recommender
    from recpod.tasks.rows.ranker import Ranker

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


class Columns(TypedDict, total=False):
    """The column flags: each a name, or a position from 0."""

    user_col: str | int | None
    item_col: str | int | None
    session_col: str | int | None
    time_col: str | int | None
    label_col: str | int | Sequence[str | int] | None
    weight_col: str | int | None
    categorical_cols: Sequence[str | int] | None
    numeric_cols: Sequence[str | int] | None
    multi_hot_cols: Sequence[str | int] | None
    ignore_cols: Sequence[str | int] | None


@naming_arguments()
def inspect(
    data: Any,
    *,
    items: Any = None,
    users: Any = None,
    rows: int = 0,
    where: Sequence[str] | None = None,
    skip_bad: bool = False,
    rejects: PathLike | None = None,
    config: PathLike | None = None,
    settings: Settings = None,
    **columns: Unpack[Columns],
) -> Result:
    """Read `data` as `train` would, and report its rows, its columns' roles and what was dropped.

    `where` has conditions such as "rating>=4". `skip_bad` leaves out the rows that cannot be read,
    and so does `rejects`, which lists them in that CSV or Parquet file. Tables of `items` and of
    `users` are reported under `item_file` and `user_file`. `rows` adds a `preview` of so many rows,
    as they were understood.

        recpod.inspect("events.csv", user_col="customer")["users"]
    """
    from recpod.config import build, gather
    from recpod.data.dataset import load_dataset
    from recpod.data.inspection import inspect_side_file
    from recpod.io.output import check_target, write_rows
    from recpod.io.rejects import COLUMNS, as_table
    from recpod.io.settings import DataConfig, ItemsConfig, UsersConfig

    target = None if rejects is None else check_target(_path(rejects), COLUMNS, data)
    flags = _reading_settings(where, skip_bad or bool(target))
    sections = gather(config, settings or {}, flags, _column_settings(columns))
    with showing_logs():
        dataset = load_dataset(data, build(DataConfig, sections["data"], "data"))
        report = dataset.summary | ({"preview": dataset.preview(rows)} if rows > 0 else {})
        for side, kind in ((items, ItemsConfig), (users, UsersConfig)):
            if side is not None:
                reading = build(kind, sections[f"{kind.role}s"], f"{kind.role}s")
                report[f"{kind.role}_file"] = inspect_side_file(dataset, side, reading)
    if target:
        write_rows(target, [as_table(dataset.rejects)])
    return Result(report)


@naming_arguments()
def prepare(
    data: Any,
    out: PathLike,
    *,
    actions: Sequence[str] | None = None,
    where: Sequence[str] | None = None,
    skip_bad: bool = False,
    memory: str | int = "2GB",
    workers: int | None = None,
    ray: str | None = None,
    config: PathLike | None = None,
    settings: Settings = None,
    quiet: bool = False,
    **columns: Unpack[Columns],
) -> Result:
    """Read data of any size into the folder `out`, which `train` then streams from disk.

    It returns what `inspect` does. The same call resumes after a kill. `memory` is a size or a
    number of bytes. `actions` are as for `train`. With `ray`, a cluster's address or "local", the
    work is spread over its cores, and `memory` is that of each.

        recpod.prepare("logs/*.csv.gz", "prepared/logs", memory="4GB")["rows"]
    """
    from recpod.config import build, gather
    from recpod.data.prepare import budget, job
    from recpod.io.settings import DataConfig

    if Url.of(out) and not ray:
        raise RecpodError(f"Without --ray, --out {out} must be on a local or mounted disk.")
    if workers is not None and ray:
        raise RecpodError("With --ray, the cluster's cores do the work. Leave --workers out.")
    flags = _reading_settings(where, skip_bad, actions)
    sections = gather(config, settings or {}, flags, _column_settings(columns))
    reading = build(DataConfig, sections["data"], "data")
    limits = budget.Budget(memory, workers, reading.shapes_events)
    with showing_logs(quiet):
        if ray:
            from recpod.data.prepare.spread.job import prepare_on
            from recpod.distributed.cluster import connected

            target = Url.of(out) or Path(out).expanduser().absolute()
            return Result(prepare_on(lambda: connected(ray), data, target, reading, limits))
        return Result(job.prepare(data, Path(out).expanduser(), reading, limits))


@naming_arguments()
def train(
    data: Any,
    out: PathLike,
    *,
    model: str | type | None = None,
    preset: str | None = None,
    items: Any = None,
    users: Any = None,
    test: Any = None,
    actions: Sequence[str] | None = None,
    where: Sequence[str] | None = None,
    skip_bad: bool = False,
    warm_start: PathLike | None = None,
    retriever: PathLike | None = None,
    refit: bool = False,
    split: Literal["last", "time"] | None = None,
    horizon: str | None = None,
    seen: Literal["exclude", "allow"] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    settings: Settings = None,
    profile: bool = False,
    quiet: bool = False,
    **columns: Unpack[Columns],
) -> Scores:
    """Train a model into the folder `out`, and return what its `metrics.json` holds.

    The same call on the same data resumes an unfinished run. Any other is refused. Arguments win
    over `settings`, those over the TOML file `config`, and that over a `preset`, which can do
    with None for `data`. `profile` first traces some steps. SIGTERM saves, and raises
    `TrainingStoppedError`. On several hosts, an error ends every process and is not raised.

    `model` is a name, or a class of your own. `items` and `users` are tables of attributes.
    `warm_start` is a run to go on from, and `refit` ends by training on all rows. `where` and
    `skip_bad` are as for `inspect`. `actions` are conditions like those of `where`, for a model
    that learns to `rank` by them. `test` is data to score on, in place of the end of `data`.
    `horizon`, such as "14d", is how far ahead the lists are meant to look. `retriever` is a run
    whose candidates the model learns to rank, and any `actions` are then its goals.

        recpod.train("events.csv", "runs/first")["test"]["ndcg@10"]
    """
    from recpod.config import gather
    from recpod.distributed import startup

    with showing_logs(quiet):
        hosts = startup.join()  # first, so that a slow import is not taken for a missing host
    from recpod.workflows import presets
    from recpod.workflows.train import RunInputs
    from recpod.workflows.train import train as train_run

    flags: dict[str, Any] = {
        "data.split": split,
        "data.horizon": horizon,
        "data.seen": seen,
        "train.epochs": epochs,
        "train.seed": seed,
        "train.warm_start": warm_start and str(warm_start),
        "train.retriever": retriever and str(retriever),
        "train.refit": refit or None,
    }
    flags = {name: value for name, value in flags.items() if value is not None}
    flags |= _reading_settings(where, skip_bad, actions)
    with showing_logs(quiet or hosts.rank > 0), hosts.together():
        sections = gather(config, settings or {}, flags, _column_settings(columns))
        recipe, model, sections = presets.under_preset(preset, model, sections)
        data = presets.made_up_data(recipe, sections) if data is None else data
        inputs = RunInputs(data, items, users, test, model)
        return Scores(train_run(inputs, Path(out).expanduser(), sections, hosts, profile))


@naming_arguments()
def tune(
    data: Any,
    out: PathLike,
    *,
    minutes: float = 20,
    model: str | type | None = None,
    items: Any = None,
    users: Any = None,
    test: Any = None,
    actions: Sequence[str] | None = None,
    where: Sequence[str] | None = None,
    skip_bad: bool = False,
    ray: str | None = None,
    config: PathLike | None = None,
    settings: Settings = None,
    quiet: bool = False,
    **columns: Unpack[Columns],
) -> Trials:
    """Search the model's settings on validation data for so many `minutes`, from the defaults on.

    The winner's run is `out/best`. The result has its `metrics`, the `best` trial, all `trials`
    and each setting's `importance`. The same call resumes after a kill. What `settings` give is
    not searched. `ray` is a cluster's address, or "local". The rest is as for `train`.

        recpod.tune("events.csv", "tuning/first", minutes=20)["best"]["settings"]
    """
    from recpod.config import gather
    from recpod.distributed import startup

    import_extra("optuna", "tune")
    from recpod.workflows.train import RunInputs
    from recpod.workflows.tuning import search

    flags = _reading_settings(where, skip_bad, actions)
    sections = gather(config, settings or {}, flags, _column_settings(columns))
    inputs = RunInputs(data, items, users, test, model)
    with showing_logs(quiet):
        return Trials(search.tune(inputs, _path(out), sections, minutes, ray, startup.join()))


@naming_arguments()
def plan(
    data: Any = None,
    *,
    accelerator: str,
    slices: int = 1,
    model: str | type | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Settings = None,
    **columns: Unpack[Columns],
) -> Result:
    """Compile the step that `train` would run, for an accelerator that need not be here.

    Without `data` it plans for the preset's own. docs/accelerators.md describes the result.

        recpod.plan(preset="dlrm-mlperf", accelerator="v6e-16")["fits"]
    """
    from recpod.config import gather
    from recpod.planning.launch import PlanRequest, make_report

    sections = gather(config, settings or {}, _column_settings(columns))
    with showing_logs():
        return Result(make_report(PlanRequest(data, model, preset, sections), accelerator, slices))


@naming_arguments()
def doctor() -> dict[str, Any]:
    """Check this machine: versions, permissions, devices, and each kernel against the plain path.

    The result has `passed`, and `checks`: each with `name`, `status`, `found` and `remedy`.
    """
    from recpod.checks.examination import examine

    with showing_logs():
        return examine()


@naming_arguments()
def join() -> tuple[int, int]:
    """Join the other hosts that `recpod pod` started, and return this one's rank and their number.

    Call it before using JAX in a program of your own: `jax.devices()` then has all hosts' devices.
    Alone, it returns `(0, 1)`. `train` calls it itself.
    """
    from recpod.distributed import startup

    with showing_logs():
        hosts = startup.join()
    return hosts.rank, hosts.count


@naming_arguments()
def evaluate(
    run: PathLike, data: Any = None, *, lists: Any = None, settings: Settings = None
) -> Scores:
    """A run's scores beside the baselines', with their protocol and intervals.

    Without `data`, these are the scores from training: test is scored once. With it, an event log
    is split as in training and its test part is scored, and new labelled rows are all scored.

    `lists` is a file or a table of another system's users and items, which is scored on the test
    cases of the run's horizon. They must have been made when that horizon began.

        recpod.evaluate("runs/first", lists="present_system.csv")["lead"]["interval"]
    """
    from recpod.workflows.evaluate import score_other_data, stored_scores
    from recpod.workflows.given_lists import score_given_lists

    if lists is not None and data is not None:
        raise RecpodError("--lists is scored on the run's own test cases. Leave out DATA.")
    with showing_logs():
        if lists is not None:
            return Scores(score_given_lists(_readable(run), lists, settings))
        if data is None:
            return Scores(stored_scores(_readable(run), settings))
        return Scores(score_other_data(_readable(run), data, settings))


@naming_arguments()
def compare(*runs: PathLike) -> Comparison:
    """Each run's test scores, and their paired differences from the first's, with 95% intervals.

    Runs on other data or under another protocol are refused.

        recpod.compare("runs/first", "runs/wider")["runs"][1]["intervals"]["ndcg@10"]
    """
    from recpod.workflows.compare import compare as compare_runs

    if len(runs) < 2:
        raise RecpodError("Give two or more runs to compare.")
    with showing_logs():
        return Comparison(compare_runs([(str(run), _readable(run)) for run in runs]))


@naming_arguments()
def load(
    path: PathLike, *, tiers: Tiers | None = None, histories: PathLike | None = None
) -> Recommender | ActionRanker | Ranker:
    """The model of a finished run or a bundle, which can `recommend`, `rank` or `predict`.

    `tiers` stand in front of its tables, which are otherwise memory-mapped. A model that recommends
    also knows the events, items and erasures in a server's `histories`, by default the run's own.
    """
    from recpod.tasks import registry
    from recpod.workflows.histories import follow_server

    model = registry.load(_readable(path), tiers)
    if model.live:
        with showing_logs():
            follow_server(model, Path(path).expanduser(), _place(histories))
    return cast("Recommender | ActionRanker | Ranker", model)


@naming_arguments()
def recommend(
    run: PathLike,
    *,
    user: Id | None = None,
    history: Sequence[Id] | None = None,
    all_users: bool = False,
    k: int = 10,
    timestamps: Sequence[Time] | None = None,
    request_time: Time | None = None,
    out: PathLike | None = None,
    items: Any = None,
    settings: Settings = None,
    histories: PathLike | None = None,
    ray: str | None = None,
    **rules: Unpack[Rules],
) -> Any:
    """Recommend for one `user` or one `history`, as `load(run).recommend` does, or for `all_users`.

    All users' rows go to the CSV or Parquet file `out`, or without it come back as an Arrow table.
    `items` is a file or a table with today's attributes, which `settings` say how to read.
    `histories` is as for `load`. With `ray`, a cluster's address or "local", its nodes share the
    users, and `out` is a new folder for Parquet files.

        recpod.recommend("runs/first", all_users=True, where=["stock>0"], out="mail.csv")
    """
    from recpod.tasks.predictor import BatchRequest
    from recpod.workflows.batch import ListSource, all_lists, lists_on_ray

    if (user is not None or history is not None) == all_users:
        raise RecpodError("Give one of --user, --history and --all.")
    if (out is not None or ray) and not all_users:
        raise RecpodError(
            "--out and --ray go with --all. One user's or history's list needs neither."
        )
    if all_users and (timestamps is not None or request_time is not None):
        raise RecpodError("Times go with --user or --history, not with --all.")
    with showing_logs():
        if ray:
            source = ListSource(_recommender, run, items, settings, _place(histories))
            return lists_on_ray(ray, source, "score_batch", BatchRequest(k=k, rules=rules), out)
        model = _recommender(run, items, settings, histories)
        if all_users:
            lists = model.score_batch(BatchRequest(k=k, rules=rules))
            return all_lists(lists, model.batch_columns, None if out is None else _path(out))
        times = {"timestamps": timestamps, "request_time": request_time}
        return model.recommend(history, user=user, k=k, **times, **rules)


@naming_arguments(all="all_items")
def similar(
    run: PathLike,
    item: Id | Sequence[Id] | None = None,
    *,
    all_items: bool = False,
    k: int = 10,
    out: PathLike | None = None,
    items: Any = None,
    settings: Settings = None,
    histories: PathLike | None = None,
    ray: str | None = None,
    **rules: Unpack[Rules],
) -> Any:
    """The items that go with one `item` or a list of them, as `load(run).similar` gives them.

    With `all_items`, each item of the catalogue gets a list. The rest is as for `recommend`.

        recpod.similar("runs/first", ["sku-1", "sku-7"], k=5)["items"]
    """
    from recpod.io.output import SIMILAR_ITEMS
    from recpod.tasks.predictor import BatchRequest
    from recpod.workflows.batch import ListSource, all_lists, lists_on_ray

    if (item is not None) == all_items:
        raise RecpodError("Give one of --item and --all.")
    if (out is not None or ray) and not all_items:
        raise RecpodError(
            "--out and --ray go with --all. One item's or basket's list needs neither."
        )
    with showing_logs():
        if ray:
            source = ListSource(_recommender, run, items, settings, _place(histories))
            return lists_on_ray(ray, source, "similar_batch", BatchRequest(k=k, rules=rules), out)
        model = _recommender(run, items, settings, histories)
        if not all_items:
            return model.similar(item, k=k, **rules)
        lists = model.similar_batch(BatchRequest(k=k, rules=rules))
        return all_lists(lists, SIMILAR_ITEMS, None if out is None else _path(out))


@naming_arguments()
def import_histories(
    data: Any,
    histories: PathLike,
    *,
    history_length: int = HISTORY_LENGTH,
    where: Sequence[str] | None = None,
    skip_bad: bool = False,
    config: PathLike | None = None,
    settings: Settings = None,
    **columns: Unpack[Columns],
) -> dict[str, int]:
    """Fill a server's histories from a log, which is read as `train` would read it.

    `histories` is a SQLite file or a Redis URL. Events that are there already are not added again,
    nor are those of an erased user. The result counts `users`, `added`, `not_added`,
    `erased_users` and `guest_events`.

        recpod.import_histories("events.csv", "histories.sqlite")["added"]
    """
    from recpod.config import build, gather
    from recpod.io.settings import DataConfig
    from recpod.serving.users.store import Limits
    from recpod.workflows.histories import import_log

    if history_length < 1:
        raise RecpodError(f"--history-length must be at least 1, not {history_length}.")
    flags = _reading_settings(where, skip_bad)
    sections = gather(config, settings or {}, flags, _column_settings(columns))
    with showing_logs():
        reading = build(DataConfig, sections["data"], "data")
        return import_log(data, reading, os.fspath(histories), Limits(history_length))


@naming_arguments()
def export_histories(histories: PathLike, out: PathLike, *, since: Time | None = None) -> int:
    """Write a server's stored events as a CSV or Parquet log to train on. Returns their number.

    With `since`, a time in UTC unless it names a zone, earlier events are left out.

        recpod.export_histories("histories.sqlite", "live.parquet", since="2026-01-31")
    """
    from recpod.workflows.histories import export_events

    with showing_logs():
        return export_events(os.fspath(histories), _path(out), since)


@naming_arguments()
def rank(
    run: PathLike,
    candidates: Sequence[Id],
    *,
    user: Id | None = None,
    history: Sequence[Id] | None = None,
    actions: Sequence[int] | None = None,
    timestamps: Sequence[Time] | None = None,
    request_time: Time | None = None,
    context: Mapping[str, Any] | None = None,
) -> Candidates:
    """Each action's probability for each candidate, as `load(run).rank` gives them.

    It is for a model that was trained with `actions`. For labelled rows, use `predict`.
    """
    asked = {"timestamps": timestamps, "request_time": request_time, "context": context}
    return _load_for(run, "rank").rank(candidates, history, actions, user=user, **asked)


@naming_arguments()
def predict(
    run: PathLike,
    data: Any,
    *,
    out: PathLike | None = None,
    settings: Settings = None,
    ray: str | None = None,
) -> Any:
    """Each row's probability, in input order. `out` also writes them as CSV or Parquet.

    A model of several labels gives an array of `[rows, labels]`. With `ray`, `out` is a new folder
    for Parquet files, and only the number of rows is returned.
    """
    from recpod.tasks.predictor import BatchRequest
    from recpod.workflows.batch import batch_output, note_unknown, predictions_on_ray

    if ray:
        load_model = functools.partial(_load_for, call="predict")
        with showing_logs():
            return predictions_on_ray(ray, load_model, run, BatchRequest(data, settings), out)
    target = None if out is None else _path(out)
    with showing_logs():
        model = _load_for(run, "predict")
        results = model.score_batch(BatchRequest(data, settings))
        parts = batch_output(results, model.batch_columns, target, keep=True, data=data)
        note_unknown(model.unknown_in_batches)
    return model.as_array(parts)


@naming_arguments()
def export(
    run: PathLike,
    to: PathLike,
    name: str,
    *,
    format: Literal["recpod", "triton", "onnx"] = "recpod",
    quantize: Literal["int8"] | None = None,
    index: bool = False,
    delta: bool = False,
    force: bool = False,
) -> Path | str:
    """Write a run's model as the next version of `name` in the repository `to`. Returns its path,
    or on object storage its URL.

    `quantize` makes the tables' rows int8, and `index` adds an approximate index of the items. What
    either changes is measured on the run's held-out cases, printed, and kept in the manifest.
    `delta` writes only the rows that differ from the model's latest version. A model of another
    task, or with other inputs or outputs than that version, is refused without `force`. So is one
    that is clearly worse than it or than a baseline, or that has lost much of its items or data.
    """
    from recpod.exports.version import export_version

    with showing_logs():
        local, source, target = _readable(run), Path(run).expanduser(), Path(to).expanduser()
        return export_version(source, local, target, name, format, quantize, index, delta, force)


@naming_arguments()
def prune(repository: PathLike, *, keep: int = 3, name: str | None = None) -> list[Path | str]:
    """Delete all but the `keep` newest versions of each model, or of `name`. Returns their paths,
    or on object storage their URLs.

    A version stays if a server holds it, or if one that started now would serve it. So does one
    that recpod cannot read, or that holds a file which recpod did not write.
    """
    from recpod.serving.control.pruning import prune_repository

    with showing_logs():
        return prune_repository(Path(repository).expanduser(), keep, name)


@naming_arguments()
def serve(
    path: PathLike,
    *,
    name: str | None = None,
    host: str = "127.0.0.1",
    http_port: int = 8000,
    grpc_port: int | None = None,
    metrics_port: int | None = None,
    model_control_mode: Literal["none", "explicit", "poll"] = "none",
    load_models: Sequence[str] = (),
    poll_seconds: float = 2.0,
    workers: int = 1,
    deadline: float = 5.0,
    max_queue: int = 4096,
    tiers: Tiers | None = None,
    hps_config: PathLike | None = None,
    token: str | None = None,
    admin_token: str | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    tls_client_ca: PathLike | None = None,
    request_log: PathLike | None = None,
    log_share: float = 1.0,
    histories: PathLike | None = None,
    history_length: int = HISTORY_LENGTH,
    history_age: str | None = None,
) -> Server:
    """Start serving a run, a bundle, a repository or an HPS config, and return once it is ready.

    Port 0 takes a free one. Beside HTTP on 8000, gRPC and metrics have Triton's ports; beside any
    other, gRPC takes a free one. Tokens default to `RECPOD_TOKEN` and `RECPOD_ADMIN_TOKEN`.
    `histories` is a SQLite file or a Redis URL for users' events, of which each user keeps
    `history_length`, and none older than `history_age`, such as "90d". docs/serving.md describes
    the rest. The server has `url`, `grpc_url`, `metrics_url`, `wait()` and `stop()`, and stops at
    the end of a `with` block.

        with recpod.serve("runs/first", http_port=0) as server:
            print(server.url)
    """
    from recpod.config import seconds_of
    from recpod.serving import settings
    from recpod.serving.server import Server
    from recpod.store import Tiers

    def file(given: PathLike | None) -> Path | None:
        return None if given is None else _path(given).absolute()

    usual = http_port == 8000
    chosen = settings.Settings(
        host=settings.numeric_host(host),
        http_port=http_port,
        grpc_port=8001 * usual if grpc_port is None else grpc_port,
        metrics_port=8002 if usual and metrics_port is None else metrics_port,
        model_control_mode=model_control_mode,
        load_models=(load_models,) if isinstance(load_models, str) else tuple(load_models),
        poll_seconds=poll_seconds,
        workers=workers,
        deadline=deadline,
        max_queue=max_queue,
        tiers=tiers or Tiers(),
        hps_config=file(path if Path(path).expanduser().is_file() else hps_config),
        token=settings.token_from(token, "RECPOD_TOKEN"),
        admin_token=settings.token_from(admin_token, "RECPOD_ADMIN_TOKEN"),
        tls_cert=file(tls_cert),
        tls_key=file(tls_key),
        tls_client_ca=file(tls_client_ca),
        request_log=file(request_log),
        log_share=log_share,
        histories=_place(histories),
        history_length=history_length,
        history_age=None if history_age is None else seconds_of(history_age, "--history-age"),
    )
    with showing_logs():
        return Server(Path(path).expanduser(), name, chosen)


@naming_arguments()
def verify(
    run: PathLike,
    url: str | None = None,
    *,
    name: str | None = None,
    version: int | None = None,
    cases: PathLike | None = None,
    rows: int = 1000,
    tolerance: float = 1e-4,
    min_recall: float = 1.0,
    token: str | None = None,
    tls_ca: PathLike | None = None,
) -> Result:
    """Replay up to `rows` held-out cases through the server at `url`, against `run`'s scores.

    `cases` replaces them with another run's, or with a request log. Without a `url`, the log's own
    replies are compared. The result has `passed`, `cases`, `largest_difference`, `differences`,
    `model` and `version`, and for a sequence model `recall`.
    """
    from recpod.serving.client import Client
    from recpod.serving.settings import token_from
    from recpod.workflows import verify as verification

    trusted = None if tls_ca is None else _path(tls_ca)
    client = Client(url, token_from(token, "RECPOD_TOKEN"), trusted) if url else None
    criteria = verification.Criteria(rows, tolerance, min_recall)
    with showing_logs():
        folder = _readable(run)
        source = folder if cases is None else _readable(cases)
        return Result(verification.verify(folder, source, client, name, version, criteria))


def _path(path: PathLike) -> Path:
    if url := Url.of(path):
        raise RecpodError(f"{url} is on object storage, and this must be a local path.")
    return Path(path).expanduser()


def _place(histories: PathLike | None) -> str | None:
    """The environment's keeps a password off the command line."""
    return os.environ.get("RECPOD_HISTORIES") if histories is None else os.fspath(histories)


def _recommender(run: PathLike, items: Any, settings: Settings, histories: PathLike | None) -> Any:
    model = _load_for(run, "recommend", histories)
    if items is not None:
        model.update_items(items, settings)
    elif settings:
        raise RecpodError("Here --set says how to read --items, so it needs that.")
    return model


def _readable(path: PathLike) -> Path:
    """What is on object storage is first copied here."""
    return local_copy(Path(path).expanduser())


def _load_for(run: PathLike, call: str, histories: PathLike | None = None) -> Any:
    """The run's model, which must be one that has this call."""
    from recpod.tasks.registry import TASKS, task_of

    predictor = load(run, histories=histories)
    task = task_of(predictor.bundle.manifest)
    if task.call != call:
        asked = next(other for other in TASKS.values() if other.call == call)
        raise RecpodError(
            f"{run} holds a {predictor.bundle.manifest['model']} model. Use `{task.call}`, which "
            f"{task.purpose}. `{call}` is for a model that {asked.purpose}."
        )
    return predictor


def _reading_settings(
    where: Sequence[str] | None, skip_bad: bool, actions: Sequence[str] | None = None
) -> dict[str, Any]:
    flags = {
        "data.where": [where] if isinstance(where, str) else where,
        "data.actions": [actions] if isinstance(actions, str) else actions,
        "data.skip_bad": skip_bad,
    }
    return {name: value for name, value in flags.items() if value}


def _column_settings(columns: Mapping[str, Any]) -> dict[str, Any]:
    for name in columns:
        if name not in Columns.__annotations__:
            raise RecpodError(
                f"Unknown argument {name!r}. {suggest(name, Columns.__annotations__)}"
            )
    named = {name: value for name, value in columns.items() if value is not None}
    if isinstance(named.get("label_col"), list | tuple) and named["label_col"]:
        named["label_col"], *others = named["label_col"]
        named |= {"other_label_cols": others} if others else {}
    return {f"data.{name}": value for name, value in named.items()}
