"""Cells as text, numbers and labels."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io.frame import Column, UndecidedError
from recpod.kernel_cache import kernel
from recpod.keys.numbering import bytes_and_bounds

NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "-")
"""How exports write a missing number. In a column of ids, each of these is an id."""

_SPACE = " '\u00a0\u202f\u2019"
_PLAIN = r"(\d+{0}?\d*|{0}\d+)([eE][-+]?\d+)?"
_POINT = rf"^[-+]?({_PLAIN.format('[.]')}|[1-9]\d?(\d|(,\d\d)*)([,{_SPACE}]\d{{3}})+(\.\d*)?)$"
_COMMA = rf"^[-+]?({_PLAIN.format(',')}|[1-9]\d?\d?([.{_SPACE}]\d{{3}})+(,\d*)?)$"
"""Arrow's cast cannot say which cells fail, nor whether groups of digits are in their places."""
_SIGN = r"%|[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN|kr\.?|zł|Kč"
_PLAINER = (
    ("\u2212", "-"),
    (rf"^([-+(]?)(?:{_SIGN})[\s\pZ]*|[\s\pZ]*(?:{_SIGN})([-)]?)$", r"\1\2"),
    (r"^-$", "0"),  # accountants write `$ -`
    (r"^\((\d.*)\)$|^(\d.*)-$", r"-\1\2"),
)
_SET_DECIMAL = "Add --set data.decimal=comma or --set data.decimal=point."
_TRUE = r"^(\+?1([.,]0*)?(e[-+]?0+)?|true|t|yes|y)$"
_FALSE = r"^((0|-1)([.,]0*)?(e[-+]?0+)?|false|f|no|n)$"


def mask(condition: pa.Array) -> np.ndarray:
    """A NumPy mask in which null is false."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return mask(pc.match_substring_regex(text, pattern))


def rewritten(text: pa.Array, *rewrites: tuple[str, str]) -> pa.Array:
    """With each pattern replaced in turn."""
    for pattern, replacement in rewrites:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def to_text(column: Column) -> pa.Array:
    """Each cell's text less surrounding spaces, and null for an empty one.

    A whole float reads as the integer, because pandas turns integer ids into floats as soon as
    one is missing.
    """
    values = column.values
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        with np.errstate(invalid="ignore"):  # as for a signalling NaN
            whole = (np.floor(numbers) == numbers) & (np.abs(numbers, dtype=np.float64) < 2.0**63)
        digits = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
        values = pc.if_else(whole, digits, pa.array(numbers, from_pandas=True).cast(pa.string()))
    elif isinstance(values.type, pa.UuidType):
        values = pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    elif column.is_text and _is_trimmed(values):
        return values
    try:
        text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
    except pa.ArrowException:
        raise RecpodError(
            f"Column {column.name!r} holds {values.type}, which cannot be read as text. "
            "Convert it, or leave it out with --ignore-col."
        ) from None
    return pc.if_else(pc.equal(text, ""), None, text)


def _is_trimmed(text: pa.Array) -> bool:
    """Whether each of many cells surely begins and ends with no space. It saves two copies."""
    if len(text) < 1 << 12 or text.null_count:
        return False
    data, bounds = bytes_and_bounds(text)
    if not (bounds[1:] > bounds[:-1]).all():
        return False
    signed = data.view(np.int8)  # what is not ASCII is negative
    return bool(min(signed.take(bounds[:-1]).min(), signed.take(bounds[1:] - 1).min()) > 32)


def blank(column: Column) -> np.ndarray:
    """Which cells are empty."""
    return mask((to_text(column) if column.is_text else column.values).is_null())


def number_text(column: Column) -> pa.Array:
    """`to_text` with null for a missing number, a leading minus, and no currency or percent."""
    text = to_text(column)
    text = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(NO_NUMBER)), None, text)
    return rewritten(text, *_PLAINER) if matches(text, r"[^-\d.,]|-$").any() else text


def whole_numbers(values: pa.Array) -> np.ndarray | None:
    """As int64, if each is an integer that fits, or text that is nothing but its digits."""
    if values.type == pa.large_string() and not values.null_count:
        numbers = np.empty(len(values), np.int64)
        return numbers if _read_digits(*bytes_and_bounds(values), numbers) else None
    try:
        return values.cast(pa.int64()).to_numpy() if pa.types.is_integer(values.type) else None
    except pa.ArrowInvalid:
        return None


@kernel
def _read_digits(text: np.ndarray, bounds: np.ndarray, numbers: np.ndarray) -> bool:
    for row in range(len(numbers)):
        number, largest = np.uint64(0), np.uint8(0)
        for place in range(np.uint64(bounds[row]), np.uint64(bounds[row + 1])):
            digit = np.uint8(text[place] - 48)
            number, largest = number * np.uint64(10) + digit, max(largest, digit)
        numbers[row] = number
        if largest > 9 or not 0 < bounds[row + 1] - bounds[row] <= 19 or numbers[row] < 0:
            return False
    return True


def looks_numeric(text: pa.Array) -> np.ndarray:
    return matches(text, _POINT) | matches(text, _COMMA)


def to_numbers(column: Column, decimal: str | None = None, dtype: str = "f4") -> np.ndarray:
    """By default float32, the precision on the wire, with NaN for a missing number.

    Without a `decimal` of `point` or `comma`, the column's own values decide. So they do with
    `trained`, for a column that showed no mark in training, but `2.250` then raises no doubt.
    """
    values = column.values
    if column.is_list or pa.types.is_temporal(values.type):
        column.refuse(0, f"is not a number. Leave it out with --ignore-col {column.name!r}.")
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if not is_number and values.type != pa.bool_():
        values = _floats(column, decimal)
    with np.errstate(over="ignore"):
        numbers = values.cast(pa.float64(), safe=False).to_numpy(False).astype(dtype)
    column.require(~np.isinf(numbers), "is not a finite float32. Mend it, or leave the cell empty.")
    return numbers


def decimal_mark(text: pa.Array) -> str | None:
    """`point` or `comma`, if more of these numbers can be read that way than the other."""
    lead = int(matches(text, _POINT).sum()) - int(matches(text, _COMMA).sum())
    if lead == 0:
        return None
    return "point" if lead > 0 else "comma"


def _floats(column: Column, decimal: str | None) -> pa.Array:
    text = to_text(column)
    with contextlib.suppress(pa.ArrowInvalid):
        floats = text.cast(pa.float64())
        if not column.chosen("sign") and _is_plain(column, text, decimal):
            _seen(column, "unsigned", floats.drop_null().to_numpy().any())
            return floats
    floats = plain_decimals(column, decimal).cast(pa.float64())
    _check_signs(column, text, mask(floats.cast("bool")))
    return floats


def _is_plain(column: Column, text: pa.Array, decimal: str | None) -> bool:
    """Whether numbers that Arrow can cast surely mean what it takes them for."""
    if column.chosen("groups"):
        return False
    is_whole = pc.all(pc.ascii_is_decimal(text)).as_py()
    if is_whole or pc.any(pc.match_substring(text, ".")).as_py() is False:
        return _seen(column, "wholes", True)
    if (decimal or column.chosen("decimal") or decimal_mark(text[:100])) != "point":
        return False
    column.choose("decimal", "point")
    return True


def plain_decimals(column: Column, decimal: str | None) -> pa.Array:
    """Text that Arrow can cast to a number."""
    text = number_text(column)
    trained = decimal == "trained"
    mark = (None if trained else decimal) or column.chosen("decimal") or decimal_mark(text)
    column.require(
        matches(text, _COMMA if mark == "comma" else _POINT) | mask(text.is_null()),
        f"is not a number with a decimal {mark or 'point'}. Mend it, set data.decimal, or "
        f"if the column holds categories, train with --categorical-col {column.name!r}.",
    )
    if mark is None:
        _check_marks_are_fractions(column, text, trained)
    elif mark == "comma" and column.chosen("groups"):
        column.refuse(0, f"follows numbers whose points were read as fractions. {_SET_DECIMAL}")
    else:
        column.choose("decimal", mark)
    if mark == "comma":
        return rewritten(text, (f"[.{_SPACE}]", ""), (",", "."))
    return rewritten(text, (f"[,{_SPACE}]", ""))


def _check_marks_are_fractions(column: Column, text: pa.Array, trained: bool) -> None:
    """For a column in which every point or comma could also mark thousands."""
    commas, points = matches(text, ","), matches(text, r"\.")
    wholes = _seen(column, "wholes", (mask(text.is_valid()) & ~points).any())
    groups = _seen(column, "groups", points.any())
    if commas.any() or (groups and not trained and (wholes or column.separator == ";")):
        marked = commas if commas.any() else points
        problem = "could be" if marked.any() else "follows numbers such as 2.250, which could be"
        problem += f" a fraction or thousands. {_SET_DECIMAL}"
        raise UndecidedError(column, int(marked.argmax()), "decimal", problem)


def _check_signs(column: Column, text: pa.Array, nonzero: np.ndarray) -> None:
    """Amounts in two currencies cannot be compared, and nor can `15%` and `0.2`."""
    signs = pc.struct_field(pc.extract_regex(text, f"(?P<sign>{_SIGN})"), "sign")
    sign = column.chosen("sign") or next(iter(signs.drop_null()[:1].to_pylist()), None)
    unsigned = nonzero & mask(signs.is_null())
    others = mask(pc.not_equal(signs, sign or "")) | (unsigned & (sign == "%"))
    if others.any() or (_seen(column, "unsigned", unsigned.any()) and sign == "%"):
        column.refuse(
            int(others.argmax()),
            f"is in a column that mixes {sign} with another unit. Convert it to one unit, or "
            f"leave it out with --ignore-col {column.name!r}.",
        )
    if sign:
        column.choose("sign", sign)


def _seen(column: Column, what: str, here: bool | np.bool_) -> bool:
    """Whether these cells or an earlier piece of the column had `what`."""
    if here:
        column.choose(what, "seen")
    return bool(here or column.chosen(what))


def label_codes(column: Column) -> np.ndarray:
    """1 or 0 for each cell, and -1 for one that is no label."""
    if column.is_list:
        return np.full(len(column.values), -1)
    text = pc.utf8_lower(to_text(column))
    return np.select([matches(text, _TRUE), matches(text, _FALSE)], [1, 0], -1)


def to_labels(column: Column) -> np.ndarray:
    codes = label_codes(column)
    column.require(
        codes >= 0, "is not a label. Labels are 1 and 0 (or -1), true and false, or yes and no."
    )
    text = to_text(column)
    minus = mask(pc.starts_with(text, "-"))
    zero = (codes == 0) & ~minus
    if minus.any() and (zero.any() or column.chosen("negative") == "0"):
        column.refuse(int(minus.argmax()), "is a third label beside 0 and 1. Keep two values.")
    if zero.any() and column.chosen("negative") == "-1":
        column.refuse(int(zero.argmax()), "is a third label beside -1 and 1. Keep two values.")
    if not codes.all():
        column.choose("negative", "0" if zero.any() else "-1")
    return codes.astype(np.float32)
