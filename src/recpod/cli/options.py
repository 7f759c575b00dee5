"""Arguments and flags that several commands share."""

import csv
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from recpod import api
from recpod.errors import RecpodError, quote


def _column(flag: str, what: str) -> Any:
    return Option(f"--{flag}-col", metavar="COLUMN", help=what, show_default=False)


Data = Annotated[
    list[str],
    Argument(
        metavar="DATA...",
        help="Files, folders or globs, in text, JSON Lines, xlsx or Parquet format.",
    ),
]
Run = Annotated[
    Path, Argument(metavar="RUN", help="A folder that `train` wrote, or an exported bundle.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Config = Annotated[
    Path | None, Option(metavar="FILE.toml", help="Read settings from this TOML file.")
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="a.b=value", help="Change one setting by its full name. Repeatable."),
]

User = Annotated[
    str | None,
    _column("user", "The column of user ids. Give any column by name, or by position from 0."),
]
Item = Annotated[str | None, _column("item", "The column of item ids.")]
Session = Annotated[str | None, _column("session", "The column that identifies a guest's session.")]
Time = Annotated[
    str | None,
    _column("time", "The column of times. Without one, the rows are taken to be in time order."),
]
Label = Annotated[
    list[str] | None,
    _column("label", "A column to predict, such as a 0 or 1 for a click. Repeatable."),
]
Weight = Annotated[
    str | None, _column("weight", "The column that gives each labelled row a weight in training.")
]
Categorical = Annotated[
    list[str] | None,
    _column("categorical", "A feature column with one id in each cell. Repeatable."),
]
Numeric = Annotated[
    list[str] | None, _column("numeric", "A feature column of numbers. Repeatable.")
]
MultiHot = Annotated[
    list[str] | None,
    _column("multi-hot", "A feature column with several ids in each cell. Repeatable."),
]
Ignore = Annotated[list[str] | None, _column("ignore", "A column to leave out. Repeatable.")]
Items = Annotated[
    str | None, Option(metavar="FILE", help="A file with the items' titles and attributes.")
]
Users = Annotated[str | None, Option(metavar="FILE", help="A file with the users' attributes.")]
Test = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Test on this file instead of the end of DATA. Repeatable."),
]
OUT_HELP = "The .csv or .parquet file to write. With --ray, give a new folder."
Ray = Annotated[
    str | None, Option(metavar="ADDRESS|local", help="Spread the work over a Ray cluster.")
]
Where = Annotated[
    list[str] | None,
    Option(
        metavar="CONDITION",
        help="Keep only rows that match, as in 'rating>=4' or 'type=buy|cart'. Repeatable.",
    ),
]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out rows that cannot be read.")]
Actions = Annotated[
    list[str] | None,
    Option(
        "--action",
        metavar="CONDITION",
        help="An action to predict and rank by, such as 'rating>=4'. Repeatable.",
    ),
]

_MODELS = (
    "The model to train. By default it is chosen from the data. For the next "
    "item: hstu, sasrec, bert4rec, mamba4rec, trending, again, itemknn, ease, "
    "als, popularity, markov or most_frequent. For actions: hstu-rank. For "
    "labelled rows: dlrm or dcnv2. You can also name a model of your own."
)
Model = Annotated[str | None, Option(metavar="NAME", help=_MODELS)]
Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="Start from a named set of settings, such as hstu-ml1m."),
]

UserId = Annotated[str | None, Option(metavar="ID", help="The user whose history to use.")]
History = Annotated[
    str | None,
    Option(
        metavar="ID,ID,...", help="The items of a history, oldest first. Quote an id as in CSV."
    ),
]
HistoryLength = Annotated[int, Option(metavar="N", help="The most events to keep for each user.")]
Timestamps = Annotated[
    str | None,
    Option(
        metavar="T,T,...", help="The time of each item in --history, as epoch seconds or a date."
    ),
]
RequestTime = Annotated[
    str | None, Option(metavar="T", help="The time at which the list is requested.")
]
RequestContext = Annotated[
    list[str] | None,
    Option(
        "--context",
        metavar="NAME=VALUE",
        help="A value of the request's context, such as device=phone. Repeatable.",
    ),
]


def context_of(flags: list[str] | None) -> dict[str, str] | None:
    context: dict[str, str] = {}
    for text in flags or ():
        name, equals, value = text.partition("=")
        if not equals or context.setdefault(name.strip(), value) != value:
            raise RecpodError(f"--context is like device=phone, once a name, not {quote(text)}.")
    return context or None


def listed(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [field for row in csv.reader(text.splitlines(), skipinitialspace=True) for field in row]


def tune_process(for_scoring: bool = False) -> None:
    from recpod.hardware.allocator import keep_heap
    from recpod.hardware.start_up import start_quickly

    keep_heap()
    if for_scoring:
        start_quickly()


def columns(context: Context) -> dict[str, Any]:
    flags = {name: context.params.get(name) for name in api.Columns.__annotations__}
    return {name: value for name, value in flags.items() if value}
