"""From `Tiers` to the tiers themselves, or to the memory that they would take."""

from collections.abc import Iterator

from recpod.errors import RecpodError
from recpod.keys.buckets import LINE, buckets_for
from recpod.store.ledgers import rocks
from recpod.store.ledgers.base import Ledger
from recpod.store.ledgers.rows import MutableRows
from recpod.store.locks import Mutex
from recpod.store.settings import MOST_ROWS, Tiers, is_redis, rows_within
from recpod.store.spec import TableSpec
from recpod.store.tiers import slots
from recpod.store.tiers.base import Tier
from recpod.store.tiers.bounded import BoundedTier
from recpod.store.tiers.segment import Segment
from recpod.store.tiers.slots import Slots
from recpod.store.tiers.whole import WholeTier

REDIS_OVERHEAD = 96
"""Bytes that Redis takes beside a row in a hash. Its allocator also rounds each row up."""
_WORK_OVERHEAD = 64


def arrange(ledger: Ledger, config: Tiers) -> Iterator[Tier]:
    spec, count = ledger.spec, ledger.count
    if capacity := cache_rows(config, spec, count):
        yield BoundedTier("cache", Slots(capacity, spec.row_bytes, "least_used"), Mutex(spec.name))
    if config.ram is None or ledger.tier == "ram":
        return
    limit = ram_rows(config, spec, count)
    if is_redis(config.ram):
        from recpod.store.redis.tier import RedisTier

        yield RedisTier(spec, ledger.identity, config, limit)
    elif limit is None:
        yield WholeTier()
    elif config.ram == "private":
        yield BoundedTier("ram", Slots(limit, spec.row_bytes, config.eviction), Mutex(spec.name))
    else:
        name = f"{ledger.identity} {config.ram_size}"
        segment = Segment(name, limit, spec.row_bytes, config.eviction)
        yield BoundedTier("ram", segment.slots, segment)


def check_without_disk(config: Tiers) -> None:
    if config.ram == "shared":
        raise RecpodError(
            "Processes that share RAM need a folder in common. Give the store a path: one under "
            "/dev/shm keeps it off the disk."
        )
    if config.ram_size is not None:
        raise RecpodError("With no disk behind it, RAM cannot evict. Give the store a path.")


def cache_rows(config: Tiers, spec: TableSpec, count: int) -> int:
    if config.cache is None:
        return 0
    per_row = spec.row_bytes + slots.OVERHEAD
    return rows_within("cache", config.cache, count, per_row, slots.FIXED_BYTES)


def ram_rows(config: Tiers, spec: TableSpec, count: int) -> int | None:
    """None if it holds all rows, however many come."""
    if config.ram_size is None:
        return min(count + count // 16 + 1024, MOST_ROWS) if config.ram == "shared" else None
    if is_redis(config.ram):
        return rows_within("ram_size", config.ram_size, count, _redis_row(spec, config))
    per_row = spec.row_bytes + slots.OVERHEAD
    return rows_within("ram_size", config.ram_size, count, per_row, slots.FIXED_BYTES)


def memory_needed(
    spec: TableSpec, count: int, disk: str, config: Tiers, keys: int
) -> dict[str, dict[str, int]]:
    """Bytes by place and part. `work` is for each call under way, of `keys` keys."""
    needs: dict[str, dict[str, int]] = {"process": {}, "shared": {}, "redis": {}, "disk": {}}
    if capacity := cache_rows(config, spec, count):
        needs["process"]["cache"] = slots.bytes_for(capacity, spec.row_bytes)
    limit = ram_rows(config, spec, count)
    if is_redis(config.ram):
        needs["redis"]["ram"] = min(limit or count, count) * _redis_row(spec, config)
    elif limit is not None:
        place = "shared" if config.ram == "shared" else "process"
        needs[place]["ram"] = slots.bytes_for(limit, spec.row_bytes)
    elif config.ram:
        room = MutableRows.room_for(count)
        needs["process"]["ram"] = room * spec.row_bytes + buckets_for(room) * LINE
    if disk == "rocksdb":
        needs["process"]["rocksdb"] = rocks.BLOCK_CACHE_BYTES + count * (2 + spec.row_bytes // 200)
        needs["disk"]["rows"] = count * (spec.row_bytes + 32)
    else:
        needs["disk"] = {"rows": count * (8 + spec.row_bytes), "index": buckets_for(count) * LINE}
    direct = not capacity and limit is None and not is_redis(config.ram)
    direct = direct and (disk == "files" or config.ram is not None)
    scratch = 0 if direct else 4 * spec.row_bytes + _WORK_OVERHEAD
    needs["process"]["work"] = keys * (4 * spec.width + scratch)
    return {place: parts for place, parts in needs.items() if parts}


def _redis_row(spec: TableSpec, config: Tiers) -> int:
    scored = config.ram_size is not None and config.eviction != "random"
    return spec.row_bytes * 5 // 4 + REDIS_OVERHEAD * (2 if scored else 1)
