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
    Argument(metavar="DATA...", help="Files, folders or globs: text, JSON Lines, xlsx or Parquet."),
]
Run = Annotated[Path, Argument(metavar="RUN", help="A folder that `train` wrote, or a bundle.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="a.b=value", help="One setting. Can be repeated.")
]

User = Annotated[str | None, _column("user", "Who acted. A name, or a position from 0.")]
Item = Annotated[str | None, _column("item", "What they acted on.")]
Session = Annotated[str | None, _column("session", "What stands for the user of a guest's events.")]
Time = Annotated[str | None, _column("time", "When. Without one, file order is time order.")]
Label = Annotated[list[str] | None, _column("label", "The 0 or 1 to predict. Repeatable.")]
Weight = Annotated[str | None, _column("weight", "How much a labelled row counts in training.")]
Categorical = Annotated[list[str] | None, _column("categorical", "A feature of ids. Repeatable.")]
Numeric = Annotated[list[str] | None, _column("numeric", "A feature of numbers. Repeatable.")]
MultiHot = Annotated[list[str] | None, _column("multi-hot", "Several ids a cell. Repeatable.")]
Ignore = Annotated[list[str] | None, _column("ignore", "A column to leave out. Repeatable.")]
Items = Annotated[str | None, Option(metavar="FILE", help="The items' titles and attributes.")]
Users = Annotated[str | None, Option(metavar="FILE", help="The users' attributes.")]
Test = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Score on this file, and not on the end of DATA. Repeatable."),
]
OUT_HELP = "A .csv or .parquet file. With --ray, a new folder."
Ray = Annotated[
    str | None, Option(metavar="ADDRESS|local", help="Spread the work over a Ray cluster.")
]
Where = Annotated[
    list[str] | None,
    Option(
        metavar="CONDITION", help="Keep rows such as 'rating>=4' or 'type=buy|cart'. Repeatable."
    ),
]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out rows that cannot be read.")]
Actions = Annotated[
    list[str] | None,
    Option("--action", metavar="CONDITION", help="Learn to rank by, say, 'rating>=4'. Repeatable."),
]

_MODELS = (
    "hstu, sasrec, bert4rec, mamba4rec, trending, again, itemknn, ease, als, popularity, markov or "
    "most_frequent for events; hstu-rank for their actions; dlrm or dcnv2 for labelled rows; or "
    "your own."
)
Model = Annotated[str | None, Option(metavar="NAME", help=_MODELS)]
Preset = Annotated[str | None, Option(metavar="NAME", help="A recipe, such as hstu-ml1m.")]

UserId = Annotated[str | None, Option(metavar="ID", help="A user of the training log.")]
History = Annotated[
    str | None, Option(metavar="ID,ID,...", help="Items, oldest first. Quote an id as in CSV.")
]
HistoryLength = Annotated[int, Option(metavar="N", help="The most events to keep of each user.")]
Timestamps = Annotated[str | None, Option(metavar="T,T,...", help="The history's times.")]
RequestTime = Annotated[str | None, Option(metavar="T", help="When the items are wanted.")]
RequestContext = Annotated[
    list[str] | None,
    Option("--context", metavar="NAME=VALUE", help="Such as device=phone. Repeatable."),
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
