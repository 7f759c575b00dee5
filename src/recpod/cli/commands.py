"""The commands. Each is a few lines over a call in `recpod.api`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import recpod
from recpod import api
from recpod.cli import accelerators, histories, lists, options, output, pod, serving, store
from recpod.config import parse_assignments

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing Rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.add_typer(histories.app, name="histories")
app.add_typer(pod.app, name="pod")
app.add_typer(store.app, name="store")


def _version(asked: bool) -> None:
    if asked:
        print(f"recpod {recpod.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a log of what users did into a served recommender. Try `recpod demo`."""


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="RUN", help="The folder to write the run to.")] = Path(
        "runs/demo"
    ),
    epochs: Annotated[int | None, Option(metavar="N", help="The most passes over the log.")] = None,
) -> None:
    """Train and serve a model on a grocery log."""
    from recpod.cli.demo import run_demo

    options.tune_process()
    run_demo(out, epochs)


@app.command()
def inspect(
    context: typer.Context,
    data: options.Data,
    user_col: options.User = None,
    item_col: options.Item = None,
    session_col: options.Session = None,
    time_col: options.Time = None,
    label_col: options.Label = None,
    weight_col: options.Weight = None,
    categorical_cols: options.Categorical = None,
    numeric_cols: options.Numeric = None,
    multi_hot_cols: options.MultiHot = None,
    ignore_cols: options.Ignore = None,
    items: options.Items = None,
    users: options.Users = None,
    rows: Annotated[
        int | None,
        Option(metavar="N", help="How many rows to preview. The default is 5, or 0 with --json."),
    ] = None,
    where: options.Where = None,
    skip_bad: options.SkipBad = False,
    rejects: Annotated[
        Path | None,
        Option(metavar="FILE", help="Skip rows that cannot be read, and list them in this file."),
    ] = None,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Show how recpod reads your data.

    It reports each column's role, the rows that are dropped, and a preview.
    """
    if rows is None:
        rows = 0 if as_json else 5
    summary = api.inspect(
        data,
        items=items,
        users=users,
        rows=rows,
        where=where,
        skip_bad=skip_bad,
        rejects=rejects,
        config=config,
        settings=parse_assignments(settings),
        **options.columns(context),
    )
    output.show(summary, output.inspection, as_json)


@app.command()
def prepare(
    context: typer.Context,
    data: options.Data,
    out: Annotated[
        str, Option(metavar="FOLDER", help="The folder to write. Give it to `train` as DATA.")
    ],
    memory: Annotated[
        str,
        Option(
            metavar="SIZE", help="The most memory to use. With --ray, this applies to each core."
        ),
    ] = "2GB",
    workers: Annotated[
        int | None,
        Option(
            metavar="N", help="The number of threads. The default is one for each core, up to 8."
        ),
    ] = None,
    ray: options.Ray = None,
    user_col: options.User = None,
    item_col: options.Item = None,
    session_col: options.Session = None,
    time_col: options.Time = None,
    label_col: options.Label = None,
    weight_col: options.Weight = None,
    categorical_cols: options.Categorical = None,
    numeric_cols: options.Numeric = None,
    multi_hot_cols: options.MultiHot = None,
    ignore_cols: options.Ignore = None,
    actions: options.Actions = None,
    where: options.Where = None,
    skip_bad: options.SkipBad = False,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Prepare data that is too large for memory.

    `train` can then stream the data from disk. Repeat the command to resume it after an
    interruption.
    """
    from recpod.data.dataset import describe

    summary = api.prepare(
        data,
        out,
        actions=actions,
        where=where,
        skip_bad=skip_bad,
        memory=memory,
        workers=workers,
        ray=ray,
        config=config,
        settings=parse_assignments(settings),
        **options.columns(context),
    )
    output.show(summary, describe, as_json)


@app.command()
def train(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="RUN", help="The folder to write the run to.")],
    data: Annotated[
        list[str] | None,
        Argument(
            metavar="DATA...",
            help="Files, folders or globs. With --preset, you can leave them out.",
        ),
    ] = None,
    model: options.Model = None,
    preset: options.Preset = None,
    user_col: options.User = None,
    item_col: options.Item = None,
    session_col: options.Session = None,
    time_col: options.Time = None,
    label_col: options.Label = None,
    weight_col: options.Weight = None,
    categorical_cols: options.Categorical = None,
    numeric_cols: options.Numeric = None,
    multi_hot_cols: options.MultiHot = None,
    ignore_cols: options.Ignore = None,
    items: options.Items = None,
    users: options.Users = None,
    test: options.Test = None,
    actions: options.Actions = None,
    where: options.Where = None,
    skip_bad: options.SkipBad = False,
    warm_start: Annotated[
        str | None,
        Option(
            metavar="RUN",
            help="Continue from this earlier run, and train only on the new rows of DATA.",
        ),
    ] = None,
    retriever: Annotated[
        str | None,
        Option(metavar="RUN", help="Train a second stage that ranks this run's candidates."),
    ] = None,
    refit: Annotated[
        bool,
        Option(
            "--refit",
            help="After scoring, train on all rows. This is the default for a next-item log "
            "that is split by time.",
        ),
    ] = False,
    split: Annotated[
        Literal["last", "time"] | None,
        Option(help="Hold out each user's last events, or the latest stretch of time."),
    ] = None,
    horizon: Annotated[
        str | None,
        Option(metavar="TIME", help="How far ahead a list should look, such as 14d or 12h."),
    ] = None,
    seen: Annotated[
        Literal["exclude", "allow"] | None,
        Option(help="Whether a list may include items that the user has already had."),
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="The most passes over the data.")
    ] = None,
    seed: Annotated[
        int | None,
        Option(
            metavar="N", help="The seed for the initial weights, the order of batches and sampling."
        ),
    ] = None,
    profile: Annotated[
        bool,
        Option("--profile", help="First trace some steps, and report what limits their speed."),
    ] = False,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Train a model and score it against baselines.

    Repeat the command to resume an interrupted run.
    """
    options.tune_process()
    metrics = api.train(
        data or None,
        out,
        model=model,
        preset=preset,
        items=items,
        users=users,
        test=test or None,
        actions=actions,
        where=where,
        skip_bad=skip_bad,
        warm_start=warm_start,
        retriever=retriever,
        refit=refit,
        profile=profile,
        split=split,
        horizon=horizon,
        seen=seen,
        epochs=epochs,
        seed=seed,
        config=config,
        settings=parse_assignments(settings),
        **options.columns(context),
    )
    if api.join()[0] == 0:
        output.show(metrics, output.scores, as_json)


@app.command()
def tune(
    context: typer.Context,
    data: options.Data,
    out: Annotated[
        Path,
        Option(
            metavar="FOLDER", help="The folder for the search. The best run goes to FOLDER/best."
        ),
    ],
    minutes: Annotated[float, Option(metavar="N", help="How many minutes to search for.")] = 20,
    model: options.Model = None,
    user_col: options.User = None,
    item_col: options.Item = None,
    session_col: options.Session = None,
    time_col: options.Time = None,
    label_col: options.Label = None,
    weight_col: options.Weight = None,
    categorical_cols: options.Categorical = None,
    numeric_cols: options.Numeric = None,
    multi_hot_cols: options.MultiHot = None,
    ignore_cols: options.Ignore = None,
    items: options.Items = None,
    users: options.Users = None,
    test: options.Test = None,
    actions: options.Actions = None,
    where: options.Where = None,
    skip_bad: options.SkipBad = False,
    ray: options.Ray = None,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Search for better settings on the validation data.

    Repeat the command to resume an interrupted search.
    """
    options.tune_process()
    result = api.tune(
        data,
        out,
        minutes=minutes,
        model=model,
        items=items,
        users=users,
        test=test or None,
        actions=actions,
        where=where,
        skip_bad=skip_bad,
        ray=ray,
        config=config,
        settings=parse_assignments(settings),
        **options.columns(context),
    )
    output.show(result, output.tuning, as_json)


@app.command()
def evaluate(
    run: options.Run,
    data: Annotated[
        list[str] | None, Argument(metavar="[DATA...]", help="Other data to score the model on.")
    ] = None,
    lists: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A file of another system's lists, to score on the run's test cases.",
        ),
    ] = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Show a run's scores, or score other data or lists.

    With DATA, it scores the run's model on that data. With --lists, it compares another system's
    lists with the model's.
    """
    options.tune_process()
    metrics = api.evaluate(run, data or None, lists=lists, settings=parse_assignments(settings))
    output.show(metrics, output.scores if lists is None else output.given_lists, as_json)


@app.command()
def compare(
    runs: Annotated[
        list[str],
        Argument(
            metavar="RUN RUN...", help="Two or more runs. The others are compared with the first."
        ),
    ],
    as_json: options.Json = False,
) -> None:
    """Compare the test scores of several runs.

    The runs are compared case by case, and each difference has a 95% interval.
    """
    output.show(api.compare(*runs), output.comparison, as_json)


app.command()(lists.recommend)
app.command()(lists.similar)


@app.command()
def rank(
    run: options.Run,
    candidates: Annotated[str, Option(metavar="ID,ID,...", help="The items to rank.")],
    user: options.UserId = None,
    history: options.History = None,
    actions: Annotated[
        str | None,
        Option(
            metavar="N,N,...",
            help="A number for each event of --history: 1 if it had the first action, plus 2 "
            "for the second, 4 for the third, and so on.",
        ),
    ] = None,
    timestamps: options.Timestamps = None,
    request_time: options.RequestTime = None,
    request_context: options.RequestContext = None,
    as_json: options.Json = False,
) -> None:
    """Rank candidate items for a user or a history.

    It needs a model that was trained with --action. For labelled rows, use `predict`.
    """
    options.tune_process(for_scoring=True)
    numbers = [
        int(text) if text.strip().isdecimal() else -1 for text in options.listed(actions) or ()
    ]
    result = api.rank(
        run,
        options.listed(candidates) or [],
        user=user,
        history=options.listed(history),
        actions=None if actions is None else numbers,
        timestamps=options.listed(timestamps),
        request_time=request_time,
        context=options.context_of(request_context),
    )
    output.show(result, output.ranking, as_json)


@app.command()
def predict(
    run: options.Run,
    data: options.Data,
    out: Annotated[str, Option(metavar="FILE", help=options.OUT_HELP)],
    ray: options.Ray = None,
    settings: options.Set = None,
) -> None:
    """Write the probability of each row, in input order."""
    options.tune_process(for_scoring=True)
    result = api.predict(run, data, out=out, settings=parse_assignments(settings), ray=ray)
    print(f"Wrote {result if ray else len(result):,} probabilities to {out}.")


for command in (serving.export, serving.serve, serving.verify, serving.prune):
    app.command()(command)
app.command()(accelerators.plan)
app.command()(accelerators.doctor)
