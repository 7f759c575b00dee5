"""How much a large protobuf message holds, found before it is parsed.

A field of two bytes can take a hundred when parsed, so a message within the limit on bytes could
still fill the memory.
"""

import functools

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from recpod.errors import RecpodError
from recpod.inference.limits import MAX_VALUES
from recpod.inference.refusal import RefusedError
from recpod.kernel_cache import inlined, kernel

MOST_MESSAGES = 1 << 17
NOT_PROTOBUF = "The request is not a protobuf message of this method's type."
_FIELDS, _DEEPEST = 16, 8
"""No request has a field with so high a number, or messages that nest so deep."""
_TEXT, _VARINTS, _FOUR_BYTES, _EIGHT_BYTES = -1, -2, -4, -8
"""What a field with a length holds. A number from 0 is the row of another message's type."""
_WIRE_VARINT, _WIRE_64_BITS, _WIRE_LENGTH, _WIRE_32_BITS = 0, 1, 2, 5
_KINDS = {
    FieldDescriptor.TYPE_STRING: _TEXT,
    FieldDescriptor.TYPE_BYTES: _TEXT,
    FieldDescriptor.TYPE_FLOAT: _FOUR_BYTES,
    FieldDescriptor.TYPE_DOUBLE: _EIGHT_BYTES,
}


def check_sizes(raw: bytes, message_type: type[Message]) -> None:
    messages, values = count(raw, message_type)
    if messages < 0:
        raise RecpodError(NOT_PROTOBUF)
    if messages > MOST_MESSAGES:
        raise RefusedError(413, f"A request may have {MOST_MESSAGES:,} tensors and parameters.")
    if values > MAX_VALUES:
        raise RefusedError(
            413,
            f"A request may have {MAX_VALUES:,} typed values. Send fewer rows at once, or send "
            "raw_input_contents.",
        )


def count(raw: bytes, message_type: type[Message]) -> tuple[int, int]:
    """The messages inside it, or -1 if it is malformed; and the other values, packed or not.

    Counting stops once either is past its limit.
    """
    table = _table(message_type.DESCRIPTOR)
    return _count(np.frombuffer(raw, np.uint8), table, MOST_MESSAGES, MAX_VALUES)


@functools.cache
def _table(message_type: Descriptor) -> np.ndarray:
    """A row for this type and for each inside it, with a column for each field's number."""
    types, rows = [message_type], []
    for descriptor in types:  # the list grows meanwhile
        row = [_TEXT] * _FIELDS
        for field in descriptor.fields:
            if field.message_type:
                row[field.number] = len(types)
                types.append(field.message_type)
            else:
                row[field.number] = _KINDS.get(field.type, _VARINTS)
        rows.append(row)
    return np.array(rows, np.int64)


@kernel
def _count(
    data: np.ndarray, table: np.ndarray, most_messages: int, most_values: int
) -> tuple[int, int]:
    types, ends = np.zeros(_DEEPEST, np.int64), np.full(_DEEPEST, len(data), np.int64)
    offset, depth, messages, values = 0, 0, 0, 0
    while offset < len(data) and messages <= most_messages and values <= most_values:
        while offset == ends[depth]:
            depth -= 1
        tag, offset = _varint(data, offset)
        number, wire_type = (tag & 0xFFFFFFFF) >> 3, tag & 7
        kind, size = _TEXT, 0
        if wire_type == _WIRE_VARINT:
            offset = _varint(data, offset)[1]
        elif wire_type == _WIRE_LENGTH:
            size, offset = _varint(data, offset)
            kind = table[types[depth], number] if number < _FIELDS else _TEXT
        elif wire_type in (_WIRE_64_BITS, _WIRE_32_BITS):
            size = 8 if wire_type == _WIRE_64_BITS else 4
        else:
            return -1, 0
        if not 0 <= size <= ends[depth] - offset:
            return -1, 0
        if kind >= 0:
            depth += 1
            messages += 1
            types[depth], ends[depth] = kind, offset + size
            continue
        if kind == _VARINTS:
            for byte in data[offset : offset + size]:
                values += byte < 0x80  # the last byte of a number
            values += size == 0
        else:
            values += 1 if kind == _TEXT else max(size // -kind, 1)
        offset += size
    return messages, values


@inlined
def _varint(data: np.ndarray, offset: int) -> tuple[int, int]:
    """The number, and where the next field starts, which is past the end if it is cut short."""
    value = 0
    for shift in range(0, 70, 7):
        if offset >= len(data):
            break
        value |= (int(np.int64(data[offset])) & 0x7F) << shift
        offset += 1
        if data[offset - 1] < 0x80:
            return value, offset
    return 0, len(data) + 1
