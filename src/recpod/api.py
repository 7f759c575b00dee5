"""Many calls share these arguments.

- `data`, `items`, `users` and `test` take a file, a folder, a glob or a `synthetic:` name. They
  also take a pandas, Polars or Arrow table, a dict of columns, or a list of any of these.
- `run` is a folder that `train` wrote, or an exported bundle.
- `settings` maps dotted names to values, as in `{"train.epochs": 5}`, and `config` is a TOML file
  of settings. Named arguments override `settings`, which override `config`.
- `where` keeps only the rows that meet its conditions, such as `["rating>=4"]`. In a call that
  makes lists, it is one of the `Rules` instead.
- `skip_bad` leaves out the rows that cannot be read.
- `ray` spreads the work over [a Ray cluster](docs/ray.md). Give its address, or `"local"`.
- `quiet` turns off progress messages.
- An `Id` is text or a number. A `Time` is epoch seconds, ISO 8601 text or a datetime.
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
    """The keyword arguments `**columns`. Give each column by its name, or by its position from 0.

    Columns that you do not name are detected from the data.
    """

    user_col: str | int | None
    """The column of user ids."""
    item_col: str | int | None
    """The column of item ids."""
    session_col: str | int | None
    """The column that identifies a guest's session."""
    time_col: str | int | None
    """The column of times."""
    label_col: str | int | Sequence[str | int] | None
    """The column to predict, or a list of them."""
    weight_col: str | int | None
    """The column that gives each labelled row a weight in training."""
    categorical_cols: Sequence[str | int] | None
    """Feature columns that hold one id in each cell."""
    numeric_cols: Sequence[str | int] | None
    """Feature columns that hold numbers."""
    multi_hot_cols: Sequence[str | int] | None
    """Feature columns that hold several ids in each cell."""
    ignore_cols: Sequence[str | int] | None
    """Columns to leave out."""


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
    """Read `data` as `train` would, and report how it was understood.

    `rejects` is a CSV or Parquet file in which to list the rows that cannot be read. It implies
    `skip_bad`. The result has these keys:

    - `rows`, `first_time` and `last_time` give the size and the time span of the data.
    - `columns`, `ignored` and `dropped` give the columns' roles and what was left out.
    - `positives` is present for labelled rows.
    - `users` and `items` are present for an event log, which may also have `visits`, `guests` and
      `non_targets`.
    - `item_file` and `user_file` describe the tables that you gave as `items` and `users`.
    - `preview` shows as many rows as you asked for with `rows`.

    For example:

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
    """Read data of any size into the folder `out`, from which `train` can [stream
    it](docs/large.md).

    It returns the same keys as `inspect`. If it is killed, repeat the call to resume. `memory` is
    the most memory to use, as a size or in bytes, and `workers` is the number of threads. With
    `ray`, `memory` applies to each core. `actions` are as for `train`.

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
    """Train a model into the folder `out`, and return the contents of its
    [`metrics.json`](docs/formats.md).

    - `model` is a model's name, or a class of your own.
    - `preset` names a recipe, which your other settings override. With a preset, `data` may be
      None.
    - `items` and `users` are tables of attributes.
    - `test` is data to score on, in place of the end of `data`.
    - `actions` are conditions such as `["rating>=4"]`, which the model learns to predict for
      `rank`.
    - `warm_start` is an earlier run to continue from.
    - `retriever` is a run whose candidates the model learns to rank. Any `actions` are then its
      goals.
    - `refit` ends the run by training on all rows.
    - `split`, `horizon`, `seen`, `epochs` and `seed` set the settings of the same names.
    - `profile` first traces some steps, and reports what limits their speed.

    Repeat the same call on the same data to resume an unfinished run. A different call on that
    folder is refused. On SIGTERM, training saves and raises `TrainingStoppedError`. On several
    hosts, no error is raised: `train` prints the cause and ends every process.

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
    """[Search for better settings](docs/tuning.md) on the validation data, for the given `minutes`.

    The search starts from the defaults, and leaves alone whatever `settings` fixes. The winner's
    run is `out/best`. If the search is killed, repeat the call to resume. The other arguments are
    as for `train`. The result has these keys:

    - `metrics` holds the winner's metrics, as `train` returns them.
    - `best` is the winning trial, with its `settings`, and `trials` lists all trials.
    - `default_score` is the validation score of the defaults.
    - `importance` says how much each setting mattered.

    For example:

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
    """Compile the training step for an accelerator that you need not have, to see whether it fits.

    `slices` counts TPU slices, or hosts of GPUs. Without `data`, it plans for the preset's own
    data. [TPUs and GPUs](docs/accelerators.md#plan-before-you-pay) lists the result's keys.

        recpod.plan(preset="dlrm-mlperf", accelerator="v6e-16")["fits"]
    """
    from recpod.config import gather
    from recpod.planning.launch import PlanRequest, make_report

    sections = gather(config, settings or {}, _column_settings(columns))
    with showing_logs():
        return Result(make_report(PlanRequest(data, model, preset, sections), accelerator, slices))


@naming_arguments()
def doctor() -> dict[str, Any]:
    """Check this machine's versions, permissions and devices, and test each kernel.

    The result has `passed` and a list of `checks`. Each check has a `name`, a `status` (`ok`,
    `note` or `failed`), what it `found`, and a `remedy`.
    """
    from recpod.checks.examination import examine

    with showing_logs():
        return examine()


@naming_arguments()
def join() -> tuple[int, int]:
    """Join the other hosts of a job, and return this host's rank and the number of hosts.

    Call it in [a program of your own](docs/pod.md#your-own-launcher-or-program) before you use JAX.
    `jax.devices()` then lists the devices of all hosts. On a single host it returns `(0, 1)`.
    `train` calls it for you.
    """
    from recpod.distributed import startup

    with showing_logs():
        hosts = startup.join()
    return hosts.rank, hosts.count


@naming_arguments()
def evaluate(
    run: PathLike, data: Any = None, *, lists: Any = None, settings: Settings = None
) -> Scores:
    """Return a run's scores, score its model on other data, or score another system's lists.

    The result has the `protocol`, the model's `test` scores, those of the `baselines`, and their
    `intervals`. Without `data`, these are the scores from training, because the test set is scored
    only once. With `data`, an event log is split as in training and its test part is scored. New
    labelled rows are all scored.

    **Scoring another system's lists.** `lists` are scored on the test cases of the run's horizon.
    They must have been made at the time `result["horizon"]["from"]`, from earlier events alone.
    Lists that were made later have seen the answers, and score too high.

        result = recpod.evaluate("runs/first", lists="present_system.csv")
        result["given"]["test"]["ndcg@10"]  # the other system
        result["horizon"]["test"]["ndcg@10"]  # the model

    `lists` takes the same kinds of input as `data`. It needs a user column and an item column,
    under their usual names or those of the run's log. A cell may hold a whole list of items. Each
    list is ordered by a `rank` column if there is one, or else by a `score` column with the highest
    first, or else by the order of the rows. `settings` such as `data.user_col`, `data.item_col` and
    `data.separator` say how the file is written. The result then has these keys:

    - `model` and `horizon` are as in [`metrics.json`](docs/formats.md), with the scores of the
      model and its baselines.
    - `lead` has the model's NDCG@10 as `score`, and that of the lists as `rival_score`. It also has
      their `difference`, its paired 95% `interval`, and the number of `users`.
    - `given` has the lists' `test`, `repeat`, `new` and `intervals`, as in `horizon`. Its
      `ordered_by` names the column that ordered the lists.

    `given` also has these counts:

    - `users_without_list` counts the test users who have no list. Each of them scores 0.
    - `untested_users` counts the lists' users who are not among the test cases, and `unknown_users`
      counts those who are not in the run at all. Both kinds are left out.
    - `unknown_items` counts the distinct items that the run does not know. They keep their places
      in a list.
    - `duplicates` counts the repeats of an item within a list. The item counts once, at its best
      place, and later items move up.
    - `rows_left_out` counts the rows without a user or an item, and those that `data.skip_bad`
      skipped.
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
    """Compare the test scores of several runs with those of the first, case by case.

    Runs on different data or under different protocols are refused. The result has the `protocol`
    and a list of `runs`, each with these keys:

    - `run`, `model` and `test` give its folder, its model and its test scores.
    - `difference` and `intervals` give its paired differences from the first run, with 95%
      intervals. The first run lacks these keys.
    - `horizon` is present if the runs scored lists over a horizon. It has the `score`, and the
      `difference` from the first run with its `interval`.

    For example:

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
    """Load the model of a finished run or a bundle, so that you can query it many times.

    A next-item model loads as a `Recommender`, a model of actions as an `ActionRanker`, and a model
    of labelled rows as a `Ranker`. Each has the attribute `tables`, a dict of read-only `Table`s by
    column name. An event log's table is called `items`. Use it to read a table's counters or to
    close it.

    The tables are memory-mapped, unless you put [`tiers`](docs/store.md#tiers) in front of them. A
    `Recommender` also reads the events, items and erasures in a server's `histories`. By default
    these are the run's own histories. It never lists the items that a server of `path` had
    withdrawn when it was loaded.
    """
    from recpod.tasks import registry
    from recpod.workflows.histories import follow_server, follow_withdrawals

    served, local = Path(path).expanduser(), _readable(path)
    model = registry.load(local, tiers)
    if model.live:
        with showing_logs():
            follow_server(model, served, _place(histories))
            follow_withdrawals(model, served, local)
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
    """Recommend `k` items for one `user`, for one `history`, or for `all_users`.

    For one user or history, the arguments and the result are those of `Recommender.recommend`. For
    all users, it writes the CSV or Parquet file `out` and returns its path. Without `out`, it
    returns an Arrow table. With `ray`, `out` is a new folder for Parquet files.

    `items` is a file or a table with today's attributes, and `settings` say how to read it.
    `histories` is as for `load`.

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
    """List the items that go with [one item or a basket](docs/rules.md#similar-items-and-baskets).

    The result is that of `Recommender.similar`. With `all_items`, every item in the catalogue gets
    a list. The other arguments are as for `recommend`.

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
    """Fill [a server's histories](docs/live.md#where-histories-are-kept) from an event log.

    The log is read as `train` would read it. `histories` is a SQLite file or a Redis URL, and
    `history_length` is how many of each user's latest events to take from the log. Nothing is
    deleted. Events that are already stored are skipped, and so are those of erased users. The
    result counts the `users`, the events `added` and `not_added`, the `erased_users` and the
    `guest_events`.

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
    """Write a server's stored events to a CSV or Parquet log, and return their number.

    Events before `since` are left out. That time is in UTC unless it names a zone.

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
    """Give the probability of each action on each candidate, for a model trained with `actions`.

    The arguments and the result are those of `ActionRanker.rank`. For labelled rows, use `predict`.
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
    """Return each row's probability as a float32 array, in the order of the input.

    For a model with several labels, the array has the shape `[rows, labels]`. `out` is a CSV or
    Parquet file that also receives the probabilities, with each row's `title` if the run has
    titles. With `ray`, `out` is a new folder for Parquet files, and the call returns only the
    number of rows.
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
    """Write a run's model as the next version of `name` in the repository `to`.

    It returns the new version's path, or its URL on object storage.

    - `format` is `recpod`, `triton` for a version that Triton can serve too, or `onnx` for the
      dense part as ONNX.
    - `quantize` stores the tables' rows as int8, and `index` adds an approximate index of the
      items. Their effect is measured on the run's held-out cases, printed, and kept in the
      manifest.
    - `delta` writes only the rows that differ from the model's latest version.
    - `force` skips [the gate](docs/exports.md#the-gate). The gate refuses a model whose task,
      inputs or outputs differ from the latest version's. It also refuses a model that is clearly
      worse than that version or a baseline, or that has lost much of its items or data.
    """
    from recpod.exports.version import export_version

    with showing_logs():
        local, source, target = _readable(run), Path(run).expanduser(), Path(to).expanduser()
        return export_version(source, local, target, name, format, quantize, index, delta, force)


@naming_arguments()
def prune(repository: PathLike, *, keep: int = 3, name: str | None = None) -> list[Path | str]:
    """Delete all but the `keep` newest versions of each model, or only of the model `name`.

    It returns the deleted paths, or their URLs on object storage. A version stays if a server holds
    it, or if a server that started now would serve it. A version also stays if recpod cannot read
    it, or if it contains a file that recpod did not write.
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

    The arguments match the flags of [`recpod serve`](docs/reference/commands.md#recpod-serve),
    except for these:

    - `token` and `admin_token` are the tokens themselves. They default to `RECPOD_TOKEN` and
      `RECPOD_ADMIN_TOKEN`.
    - `tiers` replaces `--cache`, `--ram` and `--ram-size`.
    - `hps_config` is the file that `--backend-config` names.

    Port 0 picks a free port. The server stops at the end of a `with` block:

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
    """Replay up to `rows` held-out cases through the server at `url`, and compare it with `run`.

    `cases` takes the cases from another run or from a request log instead. Without a `url`, the
    replies in that log are compared. A score may differ by `tolerance`, and the server must return
    the share `min_recall` of the run's best items. `tls_ca` is a certificate to trust.

    The result has `passed`, the `model` and `version` that answered, the number of `cases`, the
    `largest_difference` and the `differences`. For a sequence model it also has the `recall`, and
    may have `live_cases_left_out`.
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
