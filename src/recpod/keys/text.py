"""From an id's UTF-8 bytes to its key, for use inside kernels. `scheme.key_of` is the reference.

An id is `data[start:end]`, of a uint8 array.
"""

import numpy as np

from recpod.kernel_cache import inlined, kernel
from recpod.keys.machine import address_of, load_int64, load_uint8, load_uint32

_U = np.uint64
_P1, _P2, _P3 = _U(0x9E3779B185EBCA87), _U(0xC2B2AE3D27D4EB4F), _U(0x165667B19E3779F9)
_P4, _P5 = _U(0x85EBCA77C2B2AE63), _U(0x27D4EB2F165667C5)
_MINUS, _ZERO = ord("-"), ord("0")


@inlined
def key_of_bytes(data: np.ndarray, start: int, end: int) -> np.int64:
    if end - start <= 20 and is_whole_number(data, start, end):
        negative, number = data[start] == _MINUS, _U(0)
        for offset in range(start + negative, end):
            number = number * _U(10) + _U(data[offset] - _ZERO)
        if end - start - negative <= 19 and number <= _U(2**63 - 1) + _U(negative):
            return np.int64(_U(0) - number if negative else number)
    return np.int64(_xxh64(address_of(data) + start, end - start))


@inlined
def is_whole_number(data: np.ndarray, start: int, end: int) -> bool:
    """Whether the text is an integer of any size, without a plus sign or leading zeros."""
    first = start + (start < end and data[start] == _MINUS)
    whole = first < end and (data[first] != _ZERO or end - start == 1)
    while whole and first < end:
        whole = _ZERO <= data[first] <= _ZERO + 9
        first += 1
    return bool(whole)


@inlined
def trimmed(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """The bounds of the text without surrounding white space, or (-1, -1) if it is not UTF-8."""
    all_bits = 0
    for offset in range(start, end):
        all_bits |= data[offset]
    if all_bits < 0x80 and (start == end or (data[start] > 32 and data[end - 1] > 32)):
        return start, end
    return _trimmed(address_of(data), start, end)


@kernel
def _trimmed(address: int, start: int, end: int) -> tuple[int, int]:
    first, last, offset = end, end, start
    while offset < end:
        lead = np.int64(load_uint8(address + offset))
        size = 1 if lead < 0x80 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
        if 0x80 <= lead < 0xC2 or lead > 0xF4 or offset + size > end:
            return -1, -1
        point = lead if size == 1 else lead & (0x7F >> size)
        for following in range(offset + 1, offset + size):
            byte = np.int64(load_uint8(address + following))
            if byte >> 6 != 2:
                return -1, -1
            point = point << 6 | byte & 0x3F
        if point < (0, 0x80, 0x800, 0x10000)[size - 1] or point > 0x10FFFF or point >> 11 == 0x1B:
            return -1, -1
        if not _is_space(point):
            first, last = min(first, offset), offset + size
        offset += size
    return first, last


@inlined
def _is_space(point: int) -> bool:
    """As Arrow's `utf8_trim_whitespace` has it."""
    if 9 <= point <= 13 or 28 <= point <= 32 or 0x2000 <= point <= 0x200A:
        return True
    return point in (0x85, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)


@inlined
def _rotated(value: np.uint64, bits: int) -> np.uint64:
    return value << _U(bits) | value >> _U(64 - bits)


@inlined
def _round(state: np.uint64, word: np.uint64) -> np.uint64:
    return _rotated(state + word * _P2, 31) * _P1


@kernel
def _xxh64(address: int, size: int) -> np.uint64:
    """XXH64 with seed 0, from its specification."""
    end, state = address + size, _P5
    if size >= 32:
        a, b, c, d = _P1 + _P2, _P2, _U(0), _U(0) - _P1
        while address + 32 <= end:
            a, b = _round(a, _U(load_int64(address))), _round(b, _U(load_int64(address + 8)))
            c, d = _round(c, _U(load_int64(address + 16))), _round(d, _U(load_int64(address + 24)))
            address += 32
        state = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(_U(0), lane)) * _P1 + _P4
    state += _U(size)
    while address + 8 <= end:
        state = _rotated(state ^ _round(_U(0), _U(load_int64(address))), 27) * _P1 + _P4
        address += 8
    if address + 4 <= end:
        state = _rotated(state ^ _U(load_uint32(address)) * _P1, 23) * _P2 + _P3
        address += 4
    for byte in range(address, end):
        state = _rotated(state ^ _U(load_uint8(byte)) * _P5, 11) * _P1
    state = (state ^ state >> _U(33)) * _P2
    state = (state ^ state >> _U(29)) * _P3
    return state ^ state >> _U(32)
