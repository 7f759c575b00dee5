"""Which columns of an event log are its user, its item and its guests' session."""

from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io.cells.times import looks_like_times
from recpod.io.cells.values import matches
from recpod.io.evidence.counts import ENOUGH, Counts
from recpod.io.readers import published
from recpod.io.roles import cannot_tell

_FEW = 21
"""The most values that a rating or a kind of event has."""
_STARS, _FRACTION = r"^[0-5]([.,][05]0*)?$", r"^-?[0-9]*[.,][0-9]*[1-9]"
_SMALL_NUMBER = r"^-?[0-9]([.,]0+)?$"


def named_entity(counts: Counts, role: str, free: list[str]) -> str:
    """The user or the item of a table with a header."""
    groups = names.candidate_groups(role, free)
    plausible = [[name for name in group if _repeats(counts, name)] for group in groups]
    first, *later = [group for group in plausible if group] or groups or [[]]
    if not first or not all(_are_equivalent(counts, first[0], other) for other in first[1:]):
        raise cannot_tell(counts.frame, role, first)
    chosen = first[0]
    rivals = [name for group in later for name in group if names.role_of(name) == role]
    for rival in rivals:
        has_more_ids = counts.distinct(rival) > counts.distinct(chosen)
        if has_more_ids and counts.determines(rival, chosen, tolerance=0.2) is False:
            why = f"{rival!r} has more ids than {chosen!r}, and the two are unrelated."
            raise cannot_tell(counts.frame, role, [chosen, rival], why)
    others = [name for name in free if name != chosen]
    if role == "item" and counts.never_repeats(chosen):
        unclaimed = [name for name in others if not names.candidates("user", [name])]
        if ids := [n for n in unclaimed if names.names_an_id(n) and _repeats(counts, n)]:
            raise cannot_tell(counts.frame, role, [chosen, *ids], f"No {chosen!r} occurs twice.")
    rivals = others if names.names_a_basket(chosen) else []
    if buyers := [name for name in rivals if _may_be_buyer(counts, chosen, name)]:
        raise cannot_tell(counts.frame, role, [chosen, *buyers])
    return chosen


def guest_session(counts: Counts, free: list[str]) -> str | None:
    named = [name for group in names.candidate_groups("session", free) for name in group]
    usable = (name for name in named if counts.distinct(name) and not counts.never_repeats(name))
    return next(usable, None)


def unnamed_entities(
    counts: Counts, chosen: dict[str, str], free: list[str], has_time: bool
) -> dict[str, str]:
    """`chosen` with the user and the item of a table without a header.

    They are the columns that can hold ids, in that order, if there are just enough of those.
    """
    frame = counts.frame
    roles = [role for role in ("user", "item") if role not in chosen]
    if not roles:
        return chosen
    if len(roles) == 2 and published.items_come_first(frame):
        return {"item": frame.names[0], "user": frame.names[1]}
    ids = _id_columns(counts, free, len(roles))
    too_little = len(frame.table) < ENOUGH and len(frame.names) > 4
    if len(ids) < len(roles) or too_little:
        raise cannot_tell(frame, roles[0], free)
    if len(ids) > len(roles):
        what = "--item-col" if has_time else "--time-col, --item-col"
        raise RecpodError(
            f"Cannot tell what column {frame.names.index(ids[-1])} of {frame.source} is, since "
            f"{', '.join(ids)} could all hold ids. Name the columns with --user-col, {what} or "
            "--ignore-col. If each line is a user and their items, add --set data.layout=lists."
        )
    entities = chosen | dict(zip(roles, ids, strict=True))
    item = entities["item"]
    is_stars = matches(counts.values(item), _STARS).all() and counts.filled(item) >= 10 * ENOUGH
    if "item" in roles and is_stars:
        why = f"{item} holds only numbers up to 5, like ratings."
        raise cannot_tell(frame, "item", free, why)
    return entities


def _id_columns(counts: Counts, free: list[str], wanted: int) -> list[str]:
    """Columns are set aside for one reason after another, until no more than `wanted` are left."""
    if len(counts.frame.table) < ENOUGH:
        return free[:wanted]
    ids = list(free)
    for is_no_id in (_is_constant, _holds_fractions, _is_row_number, _is_amount, _has_few_values):
        for name in reversed(free):
            if len(ids) > wanted and name in ids and is_no_id(counts, name):
                ids.remove(name)
    return ids


def _is_constant(counts: Counts, name: str) -> bool:
    """The first column may hold one long history."""
    return counts.distinct(name) < 2 and name != counts.frame.names[0]


def _holds_fractions(counts: Counts, name: str) -> bool:
    return counts.share(name, matches(counts.values(name), _FRACTION)) > 0.1


def _is_row_number(counts: Counts, name: str) -> bool:
    others_repeat = sum(not counts.never_repeats(other) for other in counts.frame.names) >= 2
    return name == counts.frame.names[0] and counts.never_repeats(name) and others_repeat


def _is_amount(counts: Counts, name: str) -> bool:
    """A rating or a count, in its usual place after the user and the item."""
    is_small = matches(counts.values(name), _SMALL_NUMBER)
    return counts.frame.names.index(name) >= 2 and counts.share(name, is_small) > 0.5


def _has_few_values(counts: Counts, name: str) -> bool:
    """In the first two places, numbered ids may be few too, and only words are set aside."""
    is_words = not matches(counts.values(name), "[0-9]").any()
    if counts.frame.names.index(name) >= 2:
        return counts.distinct(name) <= _FEW
    return is_words and counts.distinct(name) <= _FEW // 2


def _repeats(counts: Counts, name: str) -> bool:
    """Whether it has several ids, which occur several times. A few rows cannot show otherwise."""
    if len(counts.frame.table) < ENOUGH:
        return counts.distinct(name) > 0
    return counts.distinct(name) > 1 and not counts.never_repeats(name)


def _are_equivalent(counts: Counts, name: str, other: str) -> bool:
    is_as_full = counts.filled(name) >= counts.filled(other)
    return bool(is_as_full and counts.determines(name, other) and counts.determines(other, name))


def _may_be_buyer(counts: Counts, basket: str, name: str) -> bool:
    """Whether it is the same through each basket, and has many values that span several."""
    baskets = counts.distinct(basket)
    if not max(baskets / 50, ENOUGH / 2) <= counts.distinct(name) < baskets:
        return False
    is_id = not (_holds_fractions(counts, name) or looks_like_times(counts.frame.column(name)))
    return is_id and bool(counts.determines(basket, name))
