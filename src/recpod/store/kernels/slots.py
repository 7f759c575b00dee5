"""The kernels of a bounded tier: a fixed number of rows, read without a lock.

One writer at a time changes it, in this process or another. Each row has a sequence number that is
odd while the row changes, so a reader that races the writer sees a miss, never a wrong row.

- `state`: the words named below.
- `slots`: linear probing. The high half of a key's hash, over its row plus one; 0 if empty.
- `owners`: each row's key, sequence number and score. A row is free if its sequence number is 0
  modulo 4, in use if 2.
- `free`: a stack of rows that were used and dropped.
- `sketch`: a count-min sketch of the keys that missed lately, a cache line for each key.
"""

import numpy as np

from recpod.kernel_cache import inlined, kernel
from recpod.keys.buckets import AHEAD, LINE, hashed
from recpod.keys.machine import address_of, copy_bytes, fence, prefetch, scale

VERSION, STAMP, BUSY, CAPACITY, USED, FREED, TICK, RANDOM, SKETCHED, HAND = range(10)
STATE_WORDS = 16
OWNER = np.dtype([("key", "<i8"), ("sequence", "<u4"), ("score", "<u4")])
LEAST_USED, OLDEST, ANY = range(3)  # in the order of `settings.POLICIES`

_TOP_COUNT = 15
_SAMPLES = 8
_LOW = 0xFFFFFFFF
_RING = 2 * AHEAD


@inlined
def _tag(key: int) -> int:
    return int(np.int64(hashed(key)) & ~_LOW)


@inlined
def _home(slots: np.ndarray, entry: int) -> int:
    return int(scale(np.uint64(entry & ~_LOW), len(slots)))


@inlined
def _after(slots: np.ndarray, slot: int) -> int:
    return slot + 1 if slot + 1 < len(slots) else 0


@kernel
def _slot_of(slots: np.ndarray, owners: np.ndarray, key: int) -> int:
    """The slot that holds `key`, or the empty one where it belongs. For the writer."""
    tag = _tag(key)
    slot = _home(slots, tag)
    while slots[slot] and (
        slots[slot] & ~_LOW != tag or owners[(slots[slot] & _LOW) - 1].key != key
    ):
        slot = _after(slots, slot)
    return slot


@kernel
def read(
    state: np.ndarray,
    slots: np.ndarray,
    owners: np.ndarray,
    rows: np.ndarray,
    policy: int,
    keys: np.ndarray,
    out: np.ndarray,
    places: np.ndarray,
) -> None:
    """Copy the rows that are here into `out`. `places` gets their numbers, and -1 for a miss."""
    count, size = len(keys), rows.shape[1]
    ring = np.empty(_RING, np.int64)  # the rows of keys that are prefetched and not yet copied
    state[TICK] += 1
    tick = np.uint32(state[TICK])
    for position in range(-2 * AHEAD, count):
        if position + 2 * AHEAD < count:
            prefetch(address_of(slots) + 8 * _home(slots, _tag(keys[position + 2 * AHEAD])))
        if 0 <= position + AHEAD < count:
            tag = _tag(keys[position + AHEAD])
            slot = _home(slots, tag)
            entry = slots[slot]
            while entry and entry & ~_LOW != tag:
                slot = _after(slots, slot)
                entry = slots[slot]
            row = (entry & _LOW) - 1
            if row >= 0:
                prefetch(address_of(owners) + 16 * row)
                for offset in range(0, min(size, 8 * LINE), LINE):
                    prefetch(address_of(rows) + size * row + offset)
            ring[(position + AHEAD) & (_RING - 1)] = row
        if position < 0:
            continue
        row = ring[position & (_RING - 1)]
        places[position] = -1
        if row >= 0 and owners[row].key != keys[position]:  # two keys share the high half of a hash
            row = _search(slots, owners, keys[position])
        if row < 0:
            continue
        owner = owners[row]
        sequence = owner.sequence
        fence()
        if sequence & 3 == 2 and owner.key == keys[position]:
            copy_bytes(address_of(out) + size * position, address_of(rows) + size * row, size)
            fence()
            if owner.sequence == sequence:
                places[position] = row
                if policy == LEAST_USED and owner.score < _TOP_COUNT:
                    owner.score += 1
                elif policy == OLDEST:
                    owner.score = tick


@kernel
def surely_absent(slots: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The positions of the keys that no slot points at. It reads no row."""
    absent, count = np.empty(len(keys), np.int64), 0
    for position in range(len(keys)):
        if position + 2 * AHEAD < len(keys):
            prefetch(address_of(slots) + 8 * _home(slots, _tag(keys[position + 2 * AHEAD])))
        tag = _tag(keys[position])
        slot = _home(slots, tag)
        while slots[slot] and slots[slot] & ~_LOW != tag:
            slot = _after(slots, slot)
        absent[count] = position
        count += slots[slot] == 0
    return absent[:count]


@kernel
def _search(slots: np.ndarray, owners: np.ndarray, key: int) -> int:
    """`key`'s row or -1. It reads each slot once, since the writer may be moving them."""
    slot = _home(slots, _tag(key))
    while True:
        row = (slots[slot] & _LOW) - 1
        fence()
        if row < 0 or owners[row].key == key:
            return int(row)
        slot = _after(slots, slot)


@kernel
def _write(owners: np.ndarray, rows: np.ndarray, row: int, key: int, source: int) -> None:
    owner = owners[row]
    sequence = owner.sequence & ~3
    owner.sequence = sequence + 3
    fence()
    owner.key = key
    copy_bytes(address_of(rows) + rows.shape[1] * row, source, rows.shape[1])
    fence()
    owner.sequence = sequence + 6


@kernel
def _vacate(slots: np.ndarray, owners: np.ndarray, hole: int) -> None:
    """Free a slot's row, and move later entries back so that no probe meets a gap."""
    owners[(slots[hole] & _LOW) - 1].sequence += 2
    slot = _after(slots, hole)
    while slots[slot]:
        home = _home(slots, slots[slot])
        if (home <= hole or home > slot) if hole < slot else (slot < home <= hole):
            slots[hole], hole = slots[slot], slot
        slot = _after(slots, slot)
    slots[hole] = 0


@kernel
def _count_miss(state: np.ndarray, sketch: np.ndarray, key: int) -> int:
    """Count a miss of `key`, and estimate how many it has had lately."""
    state[SKETCHED] += 1
    if state[SKETCHED] >= sketch.size // 8:
        state[SKETCHED] = 0
        sketch >>= np.uint8(1)
    bits = np.int64(hashed(key) >> np.uint64(8))
    line = sketch[scale(hashed(key), len(sketch))]
    cells = (bits & 15, 16 + (bits >> 4 & 15), 32 + (bits >> 8 & 15), 48 + (bits >> 12 & 15))
    count = min(min(line[cells[0]], line[cells[1]], line[cells[2]], line[cells[3]]) + 1, _TOP_COUNT)
    for cell in cells:
        line[cell] = max(line[cell], count)
    return int(count)


@kernel
def _victim(state: np.ndarray, owners: np.ndarray, policy: int) -> int:
    """The least valuable of a few rows, starting from a random one."""
    state[RANDOM] += 1
    first = best = scale(hashed(state[RANDOM]), len(owners))
    coming = address_of(owners) + 16 * scale(hashed(state[RANDOM] + AHEAD), len(owners))
    for offset in range(0, 16 * _SAMPLES + 1, LINE):
        prefetch(coming + offset)
    lowest = np.int64(1) << 40
    # Neighbours share cache lines, but arrive together, so ages are sampled far apart.
    stride = 1 if policy == LEAST_USED else len(owners) // _SAMPLES + 1
    for step in range(1 if policy == ANY else _SAMPLES):
        row = first + step * stride
        row = row if row < len(owners) else row % len(owners)
        score = np.int64(owners[row].score)
        value = score if policy == LEAST_USED else -((state[TICK] - score) & _LOW)
        if value < lowest:
            best, lowest = row, value
    return int(best)


@kernel
def _age(state: np.ndarray, owners: np.ndarray, repeats: int) -> None:
    """Keys that miss again and again wear the scores down, so yesterday's hot rows give way.

    Each repeated miss ages two rows. A new hot set then takes over in about ten uses of it, and
    under a steady Zipf law the hit rate is within a point of the best fixed choice of rows.
    """
    for _ in range(2 * repeats):
        state[HAND] = state[HAND] + 1 if state[HAND] + 1 < len(owners) else 0
        owner = owners[state[HAND]]
        owner.score -= owner.score > 0


@kernel
def admit(
    state: np.ndarray,
    slots: np.ndarray,
    owners: np.ndarray,
    rows: np.ndarray,
    free: np.ndarray,
    sketch: np.ndarray,
    policy: int,
    keys: np.ndarray,
    offered: np.ndarray,
    insist: bool,
    places: np.ndarray,
) -> None:
    """Take in the rows that deserve it, or with `insist` all. `places` gets where each went.

    Under `LEAST_USED` a key displaces a row only if it missed more often than that row was hit.
    So a key seen once displaces only a row that was never hit, and a scan cannot flush the tier.
    """
    for position in range(len(keys)):
        if position + AHEAD < len(keys):
            prefetch(address_of(slots) + 8 * _home(slots, _tag(keys[position + AHEAD])))
            prefetch(address_of(sketch) + LINE * scale(hashed(keys[position + AHEAD]), len(sketch)))
        key = keys[position]
        places[position] = -1
        if slots[_slot_of(slots, owners, key)]:
            continue
        count = 2 if insist or policy != LEAST_USED else _count_miss(state, sketch, key)
        if state[FREED]:
            state[FREED] -= 1
            row = np.int64(free[state[FREED]])
        elif state[USED] < len(owners):
            row = state[USED]
            state[USED] += 1
        else:
            row = _victim(state, owners, policy)
            if policy == LEAST_USED:
                stays = not insist and owners[row].score >= count
                _age(state, owners, count - 1)
                if stays:
                    continue
            _vacate(slots, owners, _slot_of(slots, owners, owners[row].key))
        _write(owners, rows, row, key, address_of(offered) + rows.shape[1] * position)
        owners[row].score = count - 1 if policy == LEAST_USED else state[TICK]
        slots[_slot_of(slots, owners, key)] = _tag(key) | (row + 1)
        places[position] = row


@kernel
def overwrite(
    slots: np.ndarray, owners: np.ndarray, rows: np.ndarray, keys: np.ndarray, new: np.ndarray
) -> None:
    """Replace the rows of those keys that are here."""
    for position in range(len(keys)):
        row = (slots[_slot_of(slots, owners, keys[position])] & _LOW) - 1
        if row >= 0:
            _write(owners, rows, row, keys[position], address_of(new) + rows.shape[1] * position)


@kernel
def drop(
    state: np.ndarray, slots: np.ndarray, owners: np.ndarray, free: np.ndarray, keys: np.ndarray
) -> None:
    for key in keys:
        slot = _slot_of(slots, owners, key)
        if slots[slot]:
            free[state[FREED]] = (slots[slot] & _LOW) - 1
            state[FREED] += 1
            _vacate(slots, owners, slot)
