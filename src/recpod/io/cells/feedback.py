"""What a log's outcome columns say of each event: whether it happened, and was wanted."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io import column_names as names
from recpod.io.cells.values import label_codes, mask, matches, number_text, rewritten, to_text
from recpod.io.frame import Column, Frame


class Meaning(enum.Enum):
    """Each value lists the names of such columns, without an `is` or a `was`."""

    RATING = "rating ratings stars overall score vote reviewscore userrating bookrating starrating"
    QUANTITY = "quantity qty units qtyordered orderqty quantityordered orderquantity"
    AMOUNT = "amount total linetotal ordertotal totalprice revenue sales salesvalue netsales"
    STATUS = (
        "event eventtype eventname type action actiontype behavior behaviour behaviortype feedback "
        "feedbacktype interactiontype transactiontype status orderstatus financialstatus reaction"
    )
    DONE = (
        "label target click clicked view viewed watched played listened read purchase purchased "
        "buy bought ordered converted conversion interaction interacted"
    )
    LIKED = "like liked recommended votedup thumbsup"
    UNDONE = "return returned refund refunded cancelled canceled dislike disliked hate"


ITEM_WORDS = "item product movie film book song"
_OF_AN_ORDER = "order line item product transaction payment total net sold value"
_QUALIFIERS = {
    Meaning.RATING: f"{ITEM_WORDS} my user customer review given value",
    Meaning.QUANTITY: f"{_OF_AN_ORDER} purchased",
    Meaning.AMOUNT: f"{_OF_AN_ORDER} purchase sales paid",
    Meaning.STATUS: "order line transaction payment",
    Meaning.UNDONE: "order item flag",
}
"""Words that leave a name's meaning as it is, as in `movie_rating` or `return_flag`."""
UNNAMED_RATING = "c2"
UNRATED = -1
"""On a scale that has no negative ratings."""
_UNWANTED = (
    "return returned returns refund refunded cancel cancelled canceled cancellation chargeback "
    "dislike disliked unlike hate thumbsdown downvote notinterested removefromcart cartremove"
)
_NOT_HAPPENED = "failed declined void voided impression notclicked noclick notpurchased"
_RATING = r"^(?i)(?P<number>[-+]?[0-9]{1,9}(?:[.,][0-9]+)?)(?: ?(?:/|out of|stars?\b).*)?$"


def meaning_of(name: str) -> Meaning | None:
    words = [word for word in names.words(name) if word not in ("is", "was", "has")]
    if words[-1:] == ["interaction"]:
        return Meaning.DONE
    for meaning in Meaning:
        bare = [word for word in words if word not in _QUALIFIERS.get(meaning, "").split()]
        if not {"".join(words), "".join(bare)}.isdisjoint(meaning.value.split()):
            return meaning
    return None


def meaning_of_outcome(name: str, scale: Sequence[float] | None) -> Meaning:
    """Without a header, the third column is a rating. Ratings that have no scale are words."""
    meaning = Meaning.RATING if name == UNNAMED_RATING else meaning_of(name)
    return (
        Meaning.STATUS if meaning is None or (meaning is Meaning.RATING and not scale) else meaning
    )


def marks_targets(outcomes: Sequence[str]) -> bool:
    return any(meaning_of(name) is not Meaning.DONE for name in outcomes)


def has_known_word(cells: Column) -> bool:
    return bool(_is_one_of(cells, f"{_UNWANTED} {_NOT_HAPPENED}").any())


def happened(frame: Frame, outcomes: Sequence[str], scale: Sequence[float] | None) -> np.ndarray:
    """False for a quantity of 0, a failure, or a row whose flags of doing all say no."""
    result = np.ones(len(frame.table), bool)
    says_no, says_yes = np.zeros((2, len(frame.table)), bool)
    for name in outcomes:
        column, meaning = frame.column(name), meaning_of_outcome(name, scale)
        if meaning is Meaning.QUANTITY:
            result &= ~_test(column, lambda cells: matches(cells.values, "^[-+]?0+([.,]0*)?$"))
        elif meaning is Meaning.STATUS:
            result &= ~_test(column, lambda cells: _is_one_of(cells, _NOT_HAPPENED))
        elif meaning is Meaning.DONE:
            says_no |= _test(column, lambda cells: label_codes(cells) == 0)
            says_yes |= _test(column, lambda cells: label_codes(cells) != 0)
    return result & (says_yes | ~says_no)


def is_target(frame: Frame, outcomes: Sequence[str], scale: Sequence[float] | None) -> np.ndarray:
    """False for a return, a cancellation or a dislike."""
    tests: dict[Meaning, Callable[[Column], np.ndarray]] = {
        Meaning.RATING: lambda cells: _checked_dislikes(cells, scale or ()),
        Meaning.QUANTITY: _is_negative,
        Meaning.AMOUNT: _is_negative,
        Meaning.STATUS: lambda cells: _is_one_of(cells, _UNWANTED),
        Meaning.LIKED: lambda cells: label_codes(cells) == 0,
        Meaning.UNDONE: lambda cells: label_codes(cells) == 1,
    }
    result = np.ones(len(frame.table), bool)
    for name in outcomes:
        if test := tests.get(meaning_of_outcome(name, scale)):
            result &= ~_test(frame.column(name), test)
    return result


def describe_rule(outcomes: Sequence[str], scale: Sequence[float] | None) -> str:
    """What makes an event no target, in words."""
    phrases = {
        Meaning.RATING: f"is below {sum(scale or ()) / 2:g}",
        Meaning.QUANTITY: "is negative",
        Meaning.AMOUNT: "is negative",
        Meaning.STATUS: "names a return, a cancellation or a dislike",
        Meaning.LIKED: "says no",
        Meaning.UNDONE: "says yes",
    }
    meanings = {name: meaning_of_outcome(name, scale) for name in outcomes}
    return ", or ".join(f"{name} {phrases[m]}" for name, m in meanings.items() if m in phrases)


def to_ratings(text: pa.Array) -> np.ndarray:
    """NaN for a cell that holds none. `4,5`, `4 out of 5 stars` and `up` or `true` are ratings."""
    text = rewritten(text, ("^(?i)(true|yes|up)$", "1"), ("^(?i)(false|no|down)$", "0"))
    numbers = pc.struct_field(pc.extract_regex(text, _RATING), "number")
    return pc.replace_substring(numbers, ",", ".").cast(pa.float64()).to_numpy(False)


def is_disliked(name: str, ratings: np.ndarray, scale: Sequence[float]) -> np.ndarray:
    lowest, highest = scale
    unrated = (ratings == UNRATED) & (lowest >= 0) & (highest >= 5)
    if names.plain(name) == "bookrating":  # Book-Crossing writes 0 for a book that was only read
        unrated = ratings == 0
    return (ratings < (lowest + highest) / 2) & ~unrated


def _checked_dislikes(cells: Column, scale: Sequence[float]) -> np.ndarray:
    ratings = to_ratings(number_text(cells))
    cells.require(
        ~np.isnan(ratings) | mask(number_text(cells).is_null()),
        "is not a rating. Mend it, or leave the column out with --ignore-col.",
    )
    for row in np.flatnonzero(ratings > scale[1])[:1]:
        cells.refuse(
            row,
            f"is above the ratings' scale, which was taken to end at {scale[1]:g}. Give the scale, "
            "as in --set data.rating_scale=1,10, or leave the column out with --ignore-col.",
        )
    return is_disliked(cells.name, ratings, scale)


def _is_negative(cells: Column) -> np.ndarray:
    return matches(number_text(cells), r"^[^0-9]*-[^1-9]*[1-9]")


def _is_one_of(cells: Column, words: str) -> np.ndarray:
    """`Order cancelled`, `payment_failed` and `Cancelled by buyer` count by their verb."""
    around_the_verb = "^(order|item|product|payment|transaction)|(order|item|by[a-z]+)$"
    letters = rewritten(pc.utf8_lower(cells.values), ("[^a-z]", ""), (around_the_verb, ""))
    return mask(pc.is_in(letters, pa.array(words.split())))


def _test(column: Column, test: Callable[[Column], np.ndarray]) -> np.ndarray:
    """The test of each row, which is false for an empty cell. It is run once for each value."""
    encoded = to_text(column).cast(pa.large_string()).dictionary_encode()
    codes = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    values = Column(
        column.name, encoded.dictionary, lambda code: column.locate(int(np.argmax(codes == code)))
    )
    return np.append(test(values), False)[codes]
