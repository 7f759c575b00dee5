"""Kernels that read a request's bytes as numbers and keys, with no Python object for a cell.

They take only the usual cases. For any other they return False, and their reference,
`read_features`, gives the value or the error.
"""

import numpy as np

from recpod.data.rows.labelled import MAX_BAG
from recpod.io.cells.ids import NO_ID
from recpod.kernel_cache import inlined, kernel
from recpod.keys.machine import (
    address_of,
    load_float32,
    load_float64,
    load_int64,
    load_uint8,
    load_uint32,
)
from recpod.keys.scheme import key_of
from recpod.keys.text import is_whole_number, key_of_bytes, trimmed

KIND, ITEM_BYTES, PER_ROW, COLUMN, ROLE, SEPARATOR = range(6)
"""The columns of a plan, which has a row for each tensor. A separator of -1 is none."""
KINDS = "Obiuf"
"""NumPy's letters for the kinds of element. A plan's `KIND` is an index into this."""
_TEXT, _BOOL, _SIGNED, _UNSIGNED, _FLOAT = range(5)
NUMBER, ID, WHOLE_ID, NULLABLE_ID, BOOLEAN_ID = range(5)
"""A plan's `ROLE`. A whole id may end in ".0", and a nullable one may also be a word for none. A
boolean id is true or false in any case."""
_NO_ID_KEYS = np.sort([key_of(word) for word in NO_ID])
_TRUE, _FALSE = key_of("true"), key_of("false")
_UNUSUAL, _MISSING, _PRESENT = range(3)
"""What an element holds. An unusual one is left to the reference."""
_DOT, _ZERO = b".0"
_SPACE = ord(" ")


def role_for(spelling: str | None) -> int:
    """Of a column of ids with this spelling."""
    return {"whole": WHOLE_ID, "id": NULLABLE_ID, "boolean": BOOLEAN_ID}.get(spelling or "", ID)


@kernel
def read_rows(
    data: np.ndarray, sizes: np.ndarray, plan: np.ndarray, numbers: np.ndarray, cells: np.ndarray
) -> tuple[bool, np.ndarray]:
    """Fill the arrays of a `Packed`. Returns whether that worked, and the keys."""
    capacity = 0
    for tensor, spec in enumerate(plan):
        elements = len(cells) * spec[PER_ROW]
        if elements * spec[ITEM_BYTES] > sizes[tensor]:
            return False, np.empty(0, np.int64)
        capacity += sizes[tensor] // 2 if spec[SEPARATOR] >= 0 else elements
    keys = np.empty(capacity + 1, np.int64)
    count, offset = 0, 0
    for tensor, spec in enumerate(plan):
        end = offset + sizes[tensor]
        kind, item_bytes, column, role = spec[KIND], spec[ITEM_BYTES], spec[COLUMN], spec[ROLE]
        for row in range(len(cells)):
            if role == NUMBER:
                numbers[row, column] = _number(address_of(data) + offset, kind, item_bytes)
                offset += item_bytes
                if np.isinf(numbers[row, column]):
                    return False, keys
                continue
            first = count
            for _ in range(spec[PER_ROW]):
                if kind == _TEXT:
                    offset, count = _read_text(
                        data, offset, end, role, spec[SEPARATOR], keys, count
                    )
                else:
                    state, keys[count] = _key(address_of(data) + offset, kind, item_bytes)
                    offset = -1 if state == _UNUSUAL else offset + item_bytes
                    count += state == _PRESENT
                if offset < 0 or count - first > MAX_BAG:
                    return False, keys
            cells[row, column, 0] = first
            cells[row, column, 1] = count - first
        if offset != end:
            return False, keys
    return True, keys[:count]


@kernel
def read_ids(data: np.ndarray, count: int, role: int) -> tuple[bool, np.ndarray, np.ndarray]:
    """Read one BYTES tensor. Returns whether that worked, the keys, and which elements have one."""
    capacity = min(count, len(data) // 4)
    keys = np.empty(capacity + 1, np.int64)
    present = np.empty(capacity, np.bool_)
    offset, key_count = 0, 0
    for element in range(capacity):
        offset, new_count = _read_text(data, offset, len(data), role, -1, keys, key_count)
        if offset < 0:
            break
        present[element] = new_count > key_count
        key_count = new_count
    return capacity == count and offset == len(data), keys[:key_count], present


@kernel
def count_ids(data: np.ndarray, rows: int, per_row: int, separator: np.ndarray) -> tuple[int, int]:
    """Count the ids in a BYTES tensor of bags, and in its fullest row. `separator` may be empty."""
    offset, total, most = 0, 0, 0
    for _ in range(rows):
        count = 0
        for _ in range(per_row):
            if offset + 4 > len(data):
                return total, most
            end = min(offset + 4 + int(np.int64(load_uint32(address_of(data) + offset))), len(data))
            offset += 4
            in_id = False
            while offset < end:
                matched = 0
                while (
                    matched < min(len(separator), end - offset)
                    and data[offset + matched] == separator[matched]
                ):
                    matched += 1
                if 0 < matched == len(separator):
                    offset += matched
                    in_id = False
                    continue
                if data[offset] > _SPACE and not in_id:
                    count += 1
                    in_id = True
                offset += 1
        total += count
        most = max(most, count)
    return total, most


@inlined
def _read_text(
    data: np.ndarray,
    offset: int,
    limit: int,
    role: int,
    separator: int,
    keys: np.ndarray,
    count: int,
) -> tuple[int, int]:
    """Add one element's keys. Returns where the next starts, or -1; and the new count."""
    end = limit + 1
    if offset + 4 <= limit:
        end = offset + 4 + int(np.int64(load_uint32(address_of(data) + offset)))
    next_offset = end if end <= limit else -1
    offset += 4
    while next_offset >= 0 and offset < end:
        stop = end if separator < 0 else offset
        while stop < end and data[stop] != separator:
            stop += 1
        first, last = trimmed(data, offset, stop)
        if role in (WHOLE_ID, NULLABLE_ID):
            last = _end_of_whole_part(data, first, last)
        if first < 0:
            next_offset = -1
        elif first < last:
            if role == BOOLEAN_ID:
                state, keys[count] = _boolean(address_of(data) + first, last - first)
                if state == _UNUSUAL:
                    next_offset = -1
            else:
                keys[count] = key_of_bytes(data, first, last)
            count += not (role == NULLABLE_ID and _is_no_id(keys[count], data[last - 1]))
        offset = stop + 1
    return int(next_offset), count


@inlined
def _end_of_whole_part(data: np.ndarray, first: int, last: int) -> int:
    """Where the `7` of `7.00` ends. For any other id it is `last`."""
    point = last - 1
    while point > first and data[point] == _ZERO:
        point -= 1
    has_zeros = first < point < last - 1 and data[point] == _DOT
    return point if has_zeros and is_whole_number(data, first, point) else last


@inlined
def _is_no_id(key: int, last_byte: int) -> bool:
    if _ZERO <= last_byte <= _ZERO + 9:  # no such word ends in a digit
        return False
    return bool(_NO_ID_KEYS[np.searchsorted(_NO_ID_KEYS[:-1], key)] == key)


@inlined
def _boolean(address: int, size: int) -> tuple[int, int]:
    word = 0
    for offset in range(size if size <= 5 else 0):
        word = word << 8 | load_uint8(address + offset) | 0x20  # in lower case
    if word == 0x74727565:  # "true"
        return _PRESENT, _TRUE
    if word == 0x66616C7365:  # "false"
        return _PRESENT, _FALSE
    return _UNUSUAL, _FALSE


@inlined
def _integer(address: int, kind: int, size: int) -> int:
    if size == 8:
        return int(load_int64(address))
    value = 0
    for offset in range(size):
        value |= load_uint8(address + offset) << 8 * offset
    if kind == _BOOL:
        return int(value != 0)
    if kind == _SIGNED:
        sign_bit = value >> (8 * size - 1)
        return value - (sign_bit << 8 * size)
    return value


@inlined
def _number(address: int, kind: int, size: int) -> float:
    if kind == _FLOAT:
        return np.float64(load_float32(address)) if size == 4 else load_float64(address)
    value = _integer(address, kind, size)
    return np.float64(np.uint64(value)) if kind == _UNSIGNED else np.float64(value)


@inlined
def _key(address: int, kind: int, size: int) -> tuple[int, int]:
    if kind == _FLOAT:
        number = _number(address, kind, size)
        if abs(number) < (2.0**24 if size == 4 else 2.0**53) and number == np.floor(number):
            return _PRESENT, int(number)
        return (_MISSING if np.isnan(number) else _UNUSUAL), 0
    value = _integer(address, kind, size)
    if kind == _BOOL:
        return _PRESENT, _TRUE if value else _FALSE
    if kind == _UNSIGNED and value < 0:  # it is beyond int64
        return _UNUSUAL, value
    return _PRESENT, value
