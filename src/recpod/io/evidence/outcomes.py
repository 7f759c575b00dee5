"""Which columns say what came of a row, and the scale of a rating."""

import numpy as np

from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io.cells import feedback
from recpod.io.cells.feedback import Meaning
from recpod.io.cells.values import label_codes, looks_numeric, matches, number_text
from recpod.io.evidence.counts import ENOUGH, Counts
from recpod.io.frame import Column
from recpod.io.settings import DataConfig

_REACTIONS = (
    "label target click clicked purchase purchased buy bought ordered convert converted conversion "
    "like liked dislike disliked hate follow followed comment commented forward share shared "
    "favorite favourite addtocart addedtocart carted checkout revenue rating stars watched played "
    "finish finished completed skip skipped install installed booked booking returned refunded "
    "longview profileenter dwell playtime watchtime viewtime readtime staytime watchratio "
    "watchduration playduration profilestay commentstay"
)
_FILLERS = "is has did was flag ms s sec secs seconds minutes"
_MEASURES = "time amount value"
_MOST_STARS = 21
"""Distinct ratings: from 0 to 10 in halves."""
_MOSTLY = 0.85
"""If more of the ratings than this would be dislikes, they are likelier counts or weights."""


def row_outcomes(counts: Counts, free: list[str], user: str | None, item: str | None) -> list[str]:
    """Those that are named as a reaction, and that describe neither the user nor the item."""
    named = [name for name in free if _names_a_reaction(name)]
    return [name for name in named if not counts.describes(name, user, item)]


def _names_a_reaction(name: str) -> bool:
    """`is_like` and `dwell_seconds` do. `likes` and `past_purchase` tell of earlier rows."""
    words = [word for word in names.words(name) if word not in _FILLERS.split()]
    subject = [word for word in words if word not in _MEASURES.split()]
    return not {"".join(words), "".join(subject)}.isdisjoint(_REACTIONS.split())


def log_outcomes(
    counts: Counts, free: list[str], user: str, item: str, conditioned: set[str], config: DataConfig
) -> list[str]:
    """Those that mark events as disliked, undone or not having happened.

    The user has taken charge of the `conditioned` columns, with --where or --action.
    """
    if config.every_row:
        return []
    meanings = {name: _meaning(counts, name, user, item, config) for name in free}
    # Flags of doing are read together, so a condition on one is a condition on all.
    unwanted = {meanings.get(name) for name in conditioned} & {Meaning.DONE, Meaning.RATING}
    if config.actions:  # such a model learns from what was not liked, and has no next item
        unwanted = {*Meaning} - {Meaning.STATUS}
    if Meaning.DONE in meanings.values():  # few clicks are liked, and the rest are no dislikes
        unwanted.add(Meaning.LIKED)
    outcomes = []
    for name, meaning in meanings.items():
        if meaning is not None and meaning not in unwanted and name not in conditioned:
            outcomes.append(name)
            unwanted |= {meaning} & {Meaning.RATING}  # there is one scale, so the first counts
    return outcomes


def _meaning(counts: Counts, name: str, user: str, item: str, config: DataConfig) -> Meaning | None:
    """What the column's name suggests, if its values bear that out."""
    values, named = Column(name, counts.values(name), str), counts.frame.named
    meaning = feedback.meaning_of(name)
    if name == feedback.UNNAMED_RATING and not named and counts.distinct(name) <= _MOST_STARS:
        meaning = Meaning.RATING
    if not counts.distinct(name) or (named and meaning is None):
        return None
    if meaning is Meaning.RATING and _holds_ratings(counts, name, config):
        # An item's average has fractions, or the item in its name. Other stars on which all users
        # agree are still theirs.
        has_fractions = (_ratings(counts, name) * 2 % 1).any()
        may_be_average = has_fractions or names.has_word(name, feedback.ITEM_WORDS)
        return None if may_be_average and counts.is_constant_for(item, name, user) else meaning
    if meaning in (None, Meaning.RATING, Meaning.STATUS):
        is_words = counts.distinct(name) <= 100 and not looks_numeric(values.values).all()
        is_status = is_words and (meaning is Meaning.STATUS or feedback.has_known_word(values))
        return Meaning.STATUS if is_status else None
    if meaning in (Meaning.QUANTITY, Meaning.AMOUNT):
        is_readable = looks_numeric(number_text(values).fill_null("0"))
    else:
        is_readable = label_codes(values) >= 0
        is_readable |= (meaning is Meaning.DONE) & matches(values.values, r"^[0-9]+(\.0+)?$")
    is_attribute = meaning is Meaning.LIKED and counts.is_constant_for(item, name, user)
    return meaning if counts.share(name, is_readable) > 0.9 and not is_attribute else None


def _holds_ratings(counts: Counts, name: str, config: DataConfig) -> bool:
    if counts.share(name, np.isfinite(feedback.to_ratings(counts.values(name)))) <= 0.9:
        return False
    if names.has_word(name, "score") and counts.distinct(name) > _MOST_STARS:
        return False
    return bool(config.rating_scale or _scale_of(_ratings(counts, name)))


def rating_scale(
    counts: Counts, outcomes: tuple[str, ...], config: DataConfig
) -> tuple[float, float] | None:
    """The lowest and the highest rating that could be given."""
    rated = [
        name
        for name in outcomes
        if feedback.meaning_of(name) in (None, Meaning.RATING)
        and _holds_ratings(counts, name, config)
    ]
    if not rated:
        return None
    name, ratings = rated[0], _ratings(counts, rated[0])
    scale = _scale_of(ratings)
    assert scale, "or it would hold no ratings"
    disliked = feedback.is_disliked(name, ratings, scale).mean()
    if len(ratings) >= ENOUGH and disliked > _MOSTLY:
        raise RecpodError(
            f"In {counts.frame.source}, {disliked:.0%} of column {name!r} is below the middle of "
            f"a scale from {scale[0]:g} to {scale[1]:g}. If it holds counts or weights, add "
            f"--ignore-col {name!r}. If it holds ratings, add "
            f"--set data.rating_scale={scale[0]:g},{scale[1]:g}."
        )
    return scale


def _ratings(counts: Counts, name: str) -> np.ndarray:
    codes = counts.codes(name)
    ratings = feedback.to_ratings(counts.values(name))[codes[codes >= 0]]
    return ratings[np.isfinite(ratings)]


def _scale_of(ratings: np.ndarray) -> tuple[float, float] | None:
    """None for counts, which have a long tail and no top."""
    lowest, highest = float(ratings.min()), float(ratings.max())
    if lowest < feedback.UNRATED or (lowest < 0 and highest < 5):
        top = float(np.ceil(max(-lowest, highest)))
        return -top, top
    if highest > 100 or (highest > 10 and np.median(ratings) < highest / 4):
        return None
    if highest <= 1:
        return 0, 1
    top = next(top for top in (5, 10, 20, 100) if highest <= top)
    if highest in (2, 3, 4, 6, 7) and len(ratings) >= 10 * ENOUGH:
        top = highest
    return min(float(ratings[ratings >= 0].min()), 1), top
