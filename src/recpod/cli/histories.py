"""`recpod histories`: filling a server's histories, and writing them out."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from recpod import api
from recpod.cli import options, output
from recpod.config import parse_assignments

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Import or export the user histories of a server.",
)
At = Annotated[
    str,
    Option(
        "--at",
        metavar="FILE|URL",
        envvar="RECPOD_HISTORIES",
        help="Where the histories are kept: a SQLite file or a Redis URL.",
    ),
]


@app.command("import")
def import_(
    context: typer.Context,
    data: options.Data,
    place: At,
    history_length: Annotated[
        int, Option(metavar="N", help="How many of each user's latest events to take from DATA.")
    ] = api.HISTORY_LENGTH,
    user_col: options.User = None,
    item_col: options.Item = None,
    session_col: options.Session = None,
    time_col: options.Time = None,
    ignore_cols: options.Ignore = None,
    where: options.Where = None,
    skip_bad: options.SkipBad = False,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Add a log's events to the histories.

    You can import while a server runs. Events that are already stored are skipped.
    """
    counts = api.import_histories(
        data,
        place,
        history_length=history_length,
        where=where,
        skip_bad=skip_bad,
        config=config,
        settings=parse_assignments(settings),
        **options.columns(context),
    )
    output.show(counts, _imported, as_json)


@app.command()
def export(
    place: At,
    out: Annotated[Path, Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    since: Annotated[
        str | None, Option(metavar="TIME", help="Leave out the events before this time.")
    ] = None,
) -> None:
    """Write the stored events as a log to train on."""
    print(f"Wrote {api.export_histories(place, out, since=since):,} events to {out}.")


def _imported(counts: dict[str, int]) -> list[str]:
    lines = [f"Added {counts['added']:,} events of {counts['users']:,} users."]
    if counts["not_added"]:
        lines.append(
            f"{counts['not_added']:,} events were there already, lie past a history's length, or "
            f"are of the {counts['erased_users']:,} erased users."
        )
    if counts["guest_events"]:
        lines.append(f"{counts['guest_events']:,} events of guests have no user to go to.")
    return lines
