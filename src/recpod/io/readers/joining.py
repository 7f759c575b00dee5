"""Several files as one frame, though their columns drift in order, spelling, type and number."""

import bisect
import logging
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io.cells.values import blank, decimal_mark, number_text, to_ids, to_text
from recpod.io.frame import Column, Frame

log = logging.getLogger(__name__)


def join(frames: list[Frame]) -> Frame:
    """A column that a file lacks is empty there, and is listed in `lacking`."""
    rejects = tuple(reject for frame in frames for reject in frame.rejects)
    frames = [frame for frame in frames if len(frame.table)]
    first = frames[0]
    known, aligned = list(first.names), [first]
    for frame in frames[1:]:
        own = match_names(frame, known, first)
        known = list(dict.fromkeys([*known, *own]))
        aligned.append(replace(frame, table=frame.table.rename_columns(own)))
    columns = {name: _join_column(name, aligned) for name in known}
    ends = list(accumulate(len(frame.table) for frame in frames))

    def locate(row: int) -> str:
        at = bisect.bisect_right(ends, row)
        return frames[at].locate(row - (ends[at - 1] if at else 0))

    lacking = {n: frame.source for frame in aligned[::-1] for n in known if not frame.has(n)}
    source = f"{first.source} and {len(frames) - 1} more"
    return Frame(pa.table(columns), source, locate, first.named, rejects, lacking)


def match_names(frame: Frame, known: list[str], first: Frame) -> list[str]:
    """Its columns' names in the files before it, where they had them."""
    if first.named and frame.named:
        found = {name: name for name in known if frame.has(name)}
        for meaning in (names.plain, names.role_of):
            left = [name for name in frame.names if name not in found]
            if not left:
                break
            earlier = {meaning(name): name for name in known}
            alike, rivals = (Counter(map(meaning, own)) for own in (known, frame.names))
            for name in left:
                # A click and a conversion are both labels, and are not the same.
                by_role = meaning is names.role_of
                if (
                    meaning(name)
                    and alike[meaning(name)] == rivals[meaning(name)] == 1
                    and not (by_role and meaning(name) == "label")
                ):
                    found[name] = earlier[meaning(name)]
                    if by_role:
                        log.warning(f"{frame.source}: {name!r} is taken for {found[name]!r}.")
        if 2 * len(found) > min(len(frame.names), len(first.names)):
            return [found.get(name, name) for name in frame.names]
    elif not frame.named and len(frame.names) == len(first.names):  # as `split` leaves a file
        return first.names
    raise RecpodError(
        f"{frame.source} has the columns {', '.join(frame.names)}, but {first.source} has "
        f"{', '.join(first.names)}. Name only files of one log."
    )


def _join_column(name: str, frames: list[Frame]) -> pa.ChunkedArray:
    """Text is the one type that files of differing types can share without rounding an id."""
    found = {at: frame.column(name) for at, frame in enumerate(frames) if frame.has(name)}
    if len({part.values.type for part in found.values()}) == 1:
        parts = {at: part.values for at, part in found.items()}
    elif any(part.is_list for part in found.values()):
        parts = {at: _as_lists(part) for at, part in found.items()}
    else:
        parts = _as_text(name, found)
    kind = next(iter(parts.values())).type
    return pa.chunked_array(
        parts[at] if at in parts else pa.nulls(len(frame.table), kind)
        for at, frame in enumerate(frames)
    )


def _as_text(name: str, found: dict[int, Column]) -> dict[int, pa.Array]:
    """Floats take the decimal mark of the files that are text."""
    convert = to_ids if names.names_an_id(name) else to_text
    parts = {at: convert(part) for at, part in found.items()}
    floats = [at for at, part in found.items() if pa.types.is_floating(part.values.type)]
    texts = (part for part in found.values() if part.is_text)
    if floats and any(decimal_mark(number_text(part)) == "comma" for part in texts):
        parts |= {at: pc.replace_substring(parts[at], ".", ",") for at in floats}
    return parts


def _as_lists(part: Column) -> pa.Array:
    lists = pa.large_list(pa.large_string())
    if not part.is_list and not (empty := blank(part)).all():
        part.refuse(int(empty.argmin()), "is not a list, as that column is in other files.")
    return part.values.cast(lists) if part.is_list else pa.nulls(len(part.values), lists)
