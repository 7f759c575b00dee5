"""Several files as one frame, though their columns drift in order, spelling, type and number."""

import bisect
import logging
import re
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io.cells.ids import to_ids
from recpod.io.cells.values import blank, decimal_mark, number_text, to_text
from recpod.io.frame import Column, Frame

log = logging.getLogger(__name__)

_GENERIC = {"user", "u", "item", "i", "a"}
"""What `user_id`, `uid` and the like are ids of. They stand for any user or item."""


def join(frames: list[Frame]) -> Frame:
    """A column that a file lacks is empty there, and is listed in `lacking`."""
    rejects = tuple(reject for frame in frames for reject in frame.rejects)
    frames = [frame for frame in frames if len(frame.table)] or frames[:1]
    first = frames[0]
    if len(frames) == 1:
        return replace(first, rejects=rejects)
    known = list(first.names)
    aligned = [first]
    for frame in frames[1:]:
        matched = match_names(frame, known, first)
        known = list(dict.fromkeys([*known, *matched]))
        aligned.append(replace(frame, table=frame.table.rename_columns(matched)))
    columns = {name: _join_column(name, aligned) for name in known}
    ends = list(accumulate(len(frame.table) for frame in frames))

    def locate(row: int) -> str:
        index = bisect.bisect_right(ends, row)
        return frames[index].locate(row - (ends[index - 1] if index else 0))

    lacking = {n: frame.source for frame in aligned[::-1] for n in known if not frame.has(n)}
    others = len({frame.source for frame in frames}) - 1
    separators = [frame.separator for frame in frames if frame.separator]
    return replace(
        first,
        table=pa.table(columns),
        source=f"{first.source} and {others} more" if others else first.source,
        locate=locate,
        rejects=rejects,
        lacking=lacking,
        separator=";" if ";" in separators else next(iter(separators), None),
    )


def match_names(frame: Frame, known: list[str], first: Frame) -> list[str]:
    """For each of its columns, the name that it had in the earlier files, or else its own."""
    if first.named and frame.named:
        renames = {name: name for name in known if frame.has(name)}
        for meaning in (names.plain, names.role_of):
            left = [name for name in frame.names if name not in renames]
            if not left:
                break
            earlier = {meaning(name): name for name in known}
            alike, rivals = Counter(map(meaning, known)), Counter(map(meaning, frame.names))
            for name in left:
                # A click and a conversion are both labels, and are not the same.
                by_role = meaning is names.role_of
                if (
                    meaning(name)
                    and alike[meaning(name)] == rivals[meaning(name)] == 1
                    and (not by_role or meaning(name) in ("user", "item", "time"))
                ):
                    renames[name] = earlier[meaning(name)]
                    if by_role:
                        _check_same_thing(name, frame, renames[name], first)
                        log.warning(f"{frame.source}: {name!r} is taken for {renames[name]!r}.")
        if 2 * len(renames) > min(len(frame.names), len(first.names)):
            return [renames.get(name, name) for name in frame.names]
    elif not frame.named and len(frame.names) == len(first.names):  # as `split` leaves a file
        return first.names
    raise RecpodError(
        f"{frame.source} has the columns {', '.join(frame.names)}, but {first.source} has "
        f"{', '.join(first.names)}. Name only files of one log."
    )


def _check_same_thing(name: str, frame: Frame, earlier: str, first: Frame) -> None:
    """Tracks and films are both items, and track 7 is not film 7."""
    if names.role_of(name) == "time" or _thing(name) in _GENERIC:
        return
    other, source = earlier, first.source
    if _thing(earlier) in _GENERIC:
        other, source = first.aliases.setdefault(earlier, (name, frame.source))
    if _thing(name) != _thing(other):
        raise RecpodError(
            f"{frame.source} has {name!r} where {source} has {other!r}, so their ids may be of "
            "different things. Name only files of one log, or if the ids are the same, give the "
            "column one name in both."
        )


def _thing(name: str) -> str:
    return re.sub("(id|idx|key|no|number|code)$", "", names.plain(name))


def _join_column(name: str, frames: list[Frame]) -> pa.ChunkedArray:
    """Text is the one type that files of differing types can share without rounding an id."""
    columns = {file: frame.column(name) for file, frame in enumerate(frames) if frame.has(name)}
    if len({column.values.type for column in columns.values()}) == 1:
        chunks = {file: column.values for file, column in columns.items()}
    elif any(column.is_list for column in columns.values()):
        chunks = {file: _as_lists(column) for file, column in columns.items()}
    else:
        chunks = _as_text(name, columns)
    kind = next(iter(chunks.values())).type
    return pa.chunked_array(
        chunks[file] if file in chunks else pa.nulls(len(frame.table), kind)
        for file, frame in enumerate(frames)
    )


def _as_text(name: str, columns: dict[int, Column]) -> dict[int, pa.Array]:
    """Floats take the decimal mark of the files that are text."""
    convert = to_ids if names.names_an_id(name) else to_text
    chunks = {file: convert(column) for file, column in columns.items()}
    floats = [file for file, column in columns.items() if pa.types.is_floating(column.values.type)]
    texts = (column for column in columns.values() if column.is_text)
    if floats and any(decimal_mark(number_text(column)) == "comma" for column in texts):
        chunks |= {file: pc.replace_substring(chunks[file], ".", ",") for file in floats}
    return chunks


def _as_lists(column: Column) -> pa.Array:
    lists = pa.large_list(pa.large_string())
    if column.is_list:
        return column.values.cast(lists)
    empty = blank(column)
    if not empty.all():
        column.refuse(int(empty.argmin()), "is not a list, as that column is in other files.")
    return pa.nulls(len(column.values), lists)
