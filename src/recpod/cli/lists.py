"""The commands that make lists, and the rules that they share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from recpod import api
from recpod.cli import options, output
from recpod.config import parse_assignments
from recpod.errors import RecpodError, quote

if TYPE_CHECKING:
    from recpod.inference.routes import Rules

Out = Annotated[str | None, Option(metavar="FILE", help=options.OUT_HELP)]
K = Annotated[int, Option("-k", metavar="N", help="The number of items in a list.")]
Allow = Annotated[
    list[str] | None,
    Option(
        metavar="IDS|@FILE", help="Choose only among these items. Give ids with commas, or @FILE."
    ),
]
Block = Annotated[
    list[str] | None,
    Option(metavar="IDS|@FILE", help="Never choose these items. Give ids with commas, or @FILE."),
]
NewOnly = Annotated[
    bool, Option("--new-only", help="Leave out the items that the user has already had.")
]
Where = Annotated[
    list[str] | None,
    Option(
        metavar="CONDITION",
        help="Choose only items that match, as in 'stock>0' or 'brand=a|b'. Repeatable.",
    ),
]
Cap = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=N",
        help="Allow at most N items with the same value of an attribute, as in category=3. "
        "Repeatable.",
    ),
]
Weights = Annotated[
    list[str] | None,
    Option("--weight", metavar="GOAL=N", help="What a goal is worth, as in bought=5. Repeatable."),
]
Items = Annotated[
    str | None,
    Option(metavar="FILE", help="A file with today's attributes and titles, and any new items."),
]
Histories = Annotated[
    str | None,
    Option(
        metavar="FILE|URL",
        help="Also use the events and items that a server keeps in this file or Redis.",
    ),
]


def recommend(
    context: Context,
    run: options.Run,
    user: options.UserId = None,
    history: options.History = None,
    all_users: Annotated[
        bool, Option("--all", help="Make a list for every user. It needs --out.")
    ] = False,
    out: Out = None,
    k: K = 10,
    timestamps: options.Timestamps = None,
    request_time: options.RequestTime = None,
    request_context: options.RequestContext = None,
    weights: Weights = None,
    allow: Allow = None,
    block: Block = None,
    new_only: NewOnly = False,
    where: Where = None,
    cap: Cap = None,
    items: Items = None,
    histories: Histories = None,
    ray: options.Ray = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Recommend items for a user, a history or all users."""
    _check_out(all_users and not ray, out)
    options.tune_process(for_scoring=True)
    result = api.recommend(
        run,
        user=user,
        history=options.listed(history),
        all_users=all_users,
        k=k,
        timestamps=options.listed(timestamps),
        request_time=request_time,
        out=out,
        items=items,
        settings=parse_assignments(settings),
        histories=histories,
        ray=ray,
        **_rules(context),
    )
    if all_users:
        output.show({"out": str(out)}, lambda _: [f"Wrote {out}."], as_json)
    else:
        output.show(result, output.recommendations, as_json)


def similar(
    context: Context,
    run: options.Run,
    item: Annotated[
        list[str] | None, Option(metavar="ID,ID,...", help="One item, or the items of a basket.")
    ] = None,
    all_items: Annotated[
        bool, Option("--all", help="Make a list for every item. It needs --out.")
    ] = False,
    out: Out = None,
    k: K = 10,
    allow: Allow = None,
    block: Block = None,
    new_only: Annotated[bool, Option("--new-only", hidden=True)] = False,
    where: Where = None,
    cap: Cap = None,
    items: Items = None,
    histories: Histories = None,
    ray: options.Ray = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """List the items that go with an item or a basket."""
    _check_out(all_items and not ray, out)
    options.tune_process(for_scoring=True)
    result = api.similar(
        run,
        options.listed("\n".join(item)) if item else None,
        all_items=all_items,
        k=k,
        out=out,
        items=items,
        settings=parse_assignments(settings),
        histories=histories,
        ray=ray,
        **_rules(context),
    )
    if all_items:
        output.show({"out": str(out)}, lambda _: [f"Wrote {out}."], as_json)
    else:
        output.show(result, lambda listed: output.recommendations(listed, "With"), as_json)


def _check_out(is_for_all: bool, out: str | None) -> None:
    if is_for_all and out is None:
        raise RecpodError("--all needs --out FILE, ending in .csv or .parquet.")


def _rules(context: Context) -> "Rules":
    flags, caps = context.params, {}
    for text in flags["cap"] or ():
        name, _, most = text.rpartition("=")
        if not (name.strip() and most.strip().isdecimal()):
            raise RecpodError(f"--cap is like category=3, not {quote(text)}.")
        caps[name.strip()] = int(most)
    return {
        "allow": _ids(flags["allow"]),
        "block": _ids(flags["block"]),
        "new_only": flags["new_only"],
        "where": flags["where"] or None,
        "cap": caps or None,
        "context": options.context_of(flags.get("request_context")),
        "weights": dict(map(_weight, flags.get("weights") or ())) or None,
    }


def _weight(text: str) -> tuple[str, float]:
    goal, _, number = text.rpartition("=")
    try:
        return goal, float(number)
    except ValueError:
        raise RecpodError(f"--weight is like bought=5, not {quote(text)}.") from None


def _ids(flags: list[str] | None) -> list[str] | None:
    if not flags:
        return None
    from recpod.data.id_lists import read_id_list

    ids = []
    for text in flags:
        is_file = text.startswith("@")
        ids += read_id_list(Path(text[1:]).expanduser()) if is_file else options.listed(text) or []
    return ids
