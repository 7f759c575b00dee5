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
    """From a log of what users did to a served recommender. Try `recpod demo`."""


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder.")] = Path("runs/demo"),
    epochs: Annotated[int | None, Option(metavar="N", help="The most passes over the log.")] = None,
) -> None:
    """Train on a real grocery log, recommend, and query a server."""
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
        int | None, Option(metavar="N", help="Rows to show. By default 5, and none with --json.")
    ] = None,
    where: options.Where = None,
    skip_bad: options.SkipBad = False,
    rejects: Annotated[
        Path | None, Option(metavar="FILE", help="Skip unreadable rows, and list them here.")
    ] = None,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Show how data is read: its columns' roles, what is dropped, and a few rows."""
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
    out: Annotated[str, Option(metavar="FOLDER", help="What `train` then takes as its DATA.")],
    memory: Annotated[str, Option(metavar="SIZE", help="The most memory to use.")] = "2GB",
    workers: Annotated[
        int | None, Option(metavar="N", help="Threads. By default, one for each core, up to 8.")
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
    """Make data that is larger than memory ready to train. Repeating the command resumes it."""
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
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder.")],
    data: Annotated[
        list[str] | None,
        Argument(metavar="DATA...", help="Files, folders or globs. A preset can do without."),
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
        str | None, Option(metavar="RUN", help="Go on from that run, with what is new in DATA.")
    ] = None,
    retriever: Annotated[
        str | None, Option(metavar="RUN", help="Learn to rank that run's candidates.")
    ] = None,
    refit: Annotated[
        bool, Option("--refit", help="After scoring, train on all rows. A log split in time does.")
    ] = False,
    split: Annotated[
        Literal["last", "time"] | None,
        Option(help="Hold out each user's last events, or the latest times."),
    ] = None,
    horizon: Annotated[
        str | None, Option(metavar="TIME", help="How far ahead lists look, such as 14d or 12h.")
    ] = None,
    seen: Annotated[
        Literal["exclude", "allow"] | None,
        Option(help="Whether an item the user had can be recommended."),
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="The most passes over the data.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Seeds weights, order and sampling.")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="First trace some steps, and say what limits them.")
    ] = False,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Train a model and score it beside baselines. Repeating the command resumes it."""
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
    out: Annotated[Path, Option(metavar="FOLDER", help="FOLDER/best will be the winner's run.")],
    minutes: Annotated[float, Option(metavar="N", help="How long to search.")] = 20,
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
    """Search for better settings on validation data. Repeating the command resumes it."""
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
        list[str] | None, Argument(metavar="[DATA...]", help="Other data to score.")
    ] = None,
    lists: Annotated[
        str | None,
        Option(metavar="FILE", help="Another system's lists, to score on the run's test cases."),
    ] = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Show a run's scores, score its model on other data, or compare it with other lists."""
    options.tune_process()
    metrics = api.evaluate(run, data or None, lists=lists, settings=parse_assignments(settings))
    output.show(metrics, output.scores if lists is None else output.given_lists, as_json)


@app.command()
def compare(
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="The first is the baseline.")],
    as_json: options.Json = False,
) -> None:
    """Show how runs' test scores differ, case by case, with intervals."""
    output.show(api.compare(*runs), output.comparison, as_json)


app.command()(lists.recommend)
app.command()(lists.similar)


@app.command()
def rank(
    run: options.Run,
    candidates: Annotated[str, Option(metavar="ID,ID,...", help="The items to put in order.")],
    user: options.UserId = None,
    history: options.History = None,
    actions: Annotated[
        str | None,
        Option(metavar="N,N,...", help="Each event's: 1 for the first, plus 2 for the second, ..."),
    ] = None,
    timestamps: options.Timestamps = None,
    request_time: options.RequestTime = None,
    request_context: options.RequestContext = None,
    as_json: options.Json = False,
) -> None:
    """Order candidates for a user, by a model trained with --action. For rows, use predict."""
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
    """Write each row's probability, in input order."""
    options.tune_process(for_scoring=True)
    result = api.predict(run, data, out=out, settings=parse_assignments(settings), ray=ray)
    print(f"Wrote {result if ray else len(result):,} probabilities to {out}.")


for command in (serving.export, serving.serve, serving.verify, serving.prune):
    app.command()(command)
app.command()(accelerators.plan)
app.command()(accelerators.doctor)
