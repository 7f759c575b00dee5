"""Kernels that read a request's bytes as numbers and keys, with no Python object for a cell.

They take only what is plainly right. For all else they return False, and `data.read_features`,
their reference, gives the value or the error.
"""

import numpy as np

from recpod.data.rows.labelled import MAX_BAG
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
"""A plan has these for each tensor. A separator of -1 is none."""
KINDS = "Obiuf"
_TEXT, _BOOL, _SIGNED, _UNSIGNED, _FLOAT = range(5)
NUMBER, ID, WHOLE_ID, BOOLEAN_ID = range(4)
_TRUE, _FALSE = key_of("true"), key_of("false")
_ODD, _MISSING, _PRESENT = range(3)


@kernel
def read_rows(
    data: np.ndarray, sizes: np.ndarray, plan: np.ndarray, numbers: np.ndarray, cells: np.ndarray
) -> tuple[bool, np.ndarray]:
    """Fill the arrays of a `Packed`. Returns whether that worked, and the keys."""
    room = 0
    for tensor, own in enumerate(plan):
        elements = len(cells) * own[PER_ROW]
        if elements * own[ITEM_BYTES] > sizes[tensor]:
            return False, np.empty(0, np.int64)
        room += sizes[tensor] // 2 if own[SEPARATOR] >= 0 else elements
    keys, count, at = np.empty(room + 1, np.int64), 0, 0
    for tensor, own in enumerate(plan):
        end = at + sizes[tensor]
        for row in range(len(cells)):
            if own[ROLE] == NUMBER:
                numbers[row, own[COLUMN]] = _number(
                    address_of(data) + at, own[KIND], own[ITEM_BYTES]
                )
                at += own[ITEM_BYTES]
                if np.isinf(numbers[row, own[COLUMN]]):
                    return False, keys
                continue
            first = count
            for _ in range(own[PER_ROW]):
                if own[KIND] == _TEXT:
                    at, count = _read_text(data, at, end, own[ROLE], own[SEPARATOR], keys, count)
                else:
                    state, keys[count] = _key(address_of(data) + at, own[KIND], own[ITEM_BYTES])
                    at, count = at + own[ITEM_BYTES] if state else -1, count + (state == _PRESENT)
                if at < 0 or count - first > MAX_BAG:
                    return False, keys
            cells[row, own[COLUMN], 0], cells[row, own[COLUMN], 1] = first, count - first
        if at != end:
            return False, keys
    return True, keys[:count]


@kernel
def read_ids(data: np.ndarray, count: int) -> tuple[bool, np.ndarray, np.ndarray]:
    """Of one BYTES tensor: whether that worked, the keys, and which elements have one."""
    room = min(count, len(data) // 4)
    keys, present, at, found = np.empty(room + 1, np.int64), np.empty(room, np.bool_), 0, 0
    for element in range(room):
        at, after = _read_text(data, at, len(data), ID, -1, keys, found)
        if at < 0:
            break
        present[element], found = after > found, after
    return room == count and at == len(data), keys[:found], present


@kernel
def count_ids(data: np.ndarray, rows: int, per_row: int, separator: np.ndarray) -> tuple[int, int]:
    """The ids in a BYTES tensor of bags, and in its fullest row. An empty separator is none."""
    at, total, most = 0, 0, 0
    for _ in range(rows):
        count = 0
        for _ in range(per_row):
            if at + 4 > len(data):
                return total, most
            end = min(at + 4 + int(np.int64(load_uint32(address_of(data) + at))), len(data))
            at, inside = at + 4, False
            while at < end:
                matched = 0
                while (
                    matched < min(len(separator), end - at)
                    and data[at + matched] == separator[matched]
                ):
                    matched += 1
                if 0 < matched == len(separator):
                    at, inside = at + matched, False
                    continue
                if data[at] > 32 and not inside:
                    count, inside = count + 1, True
                at += 1
        total, most = total + count, max(most, count)
    return total, most


@inlined
def _read_text(
    data: np.ndarray, at: int, limit: int, role: int, separator: int, keys: np.ndarray, count: int
) -> tuple[int, int]:
    """Add one element's keys. Returns where the next starts, or -1; and the new count."""
    end = (
        at + 4 + int(np.int64(load_uint32(address_of(data) + at))) if at + 4 <= limit else limit + 1
    )
    after, at = end if end <= limit else -1, at + 4
    while after >= 0 and at < end:
        stop = end if separator < 0 else at
        while stop < end and data[stop] != separator:
            stop += 1
        first, last = trimmed(data, at, stop)
        if role == WHOLE_ID and last - first > 2 and data[last - 2] == 46 and data[last - 1] == 48:
            last -= 2 * is_whole_number(data, first, last - 2)  # without its ".0"
        if first < 0:
            after = -1
        elif first < last:
            if role == BOOLEAN_ID:
                state, keys[count] = _boolean(address_of(data) + first, last - first)
                after = after if state else -1
            else:
                keys[count] = key_of_bytes(data, first, last)
            count += 1
        at = stop + 1
    return int(after), count


@inlined
def _boolean(address: int, size: int) -> tuple[int, int]:
    word = 0
    for at in range(size if size <= 5 else 0):
        word = word << 8 | load_uint8(address + at) | 0x20
    if word == 0x74727565:  # "true"
        return _PRESENT, _TRUE
    return _PRESENT if word == 0x66616C7365 else _ODD, _FALSE


@inlined
def _integer(address: int, kind: int, size: int) -> int:
    if size == 8:
        return int(load_int64(address))
    value = 0
    for at in range(size):
        value |= load_uint8(address + at) << 8 * at
    if kind == _BOOL:
        return int(value != 0)
    return value - (value >> (8 * size - 1) << 8 * size if kind == _SIGNED else 0)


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
        return _ODD if number == number else _MISSING, 0
    value = _integer(address, kind, size)
    if kind == _BOOL:
        return _PRESENT, _TRUE if value else _FALSE
    return _ODD if kind == _UNSIGNED and value < 0 else _PRESENT, value
