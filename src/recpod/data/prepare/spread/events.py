"""An event log on many machines: the stages that follow the parsing."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recpod.data.attributes import titles
from recpod.data.events.columns import ITEMS, USERS, column_types, event_schema
from recpod.data.events.k_core import Thinning, are_rare, check_some_left
from recpod.data.events.log import fingerprinted
from recpod.data.events.reading import Totals, check_not_empty, cut_and_count, summarize
from recpod.data.events.stand_ins import check_no_future, telling_times
from recpod.data.events.stored import STARTS, column_file, ends_and_text
from recpod.data.fingerprint import digest_of, fingerprint
from recpod.data.fingerprint import joined as joined_digests
from recpod.data.prepare.events import convert_events
from recpod.data.prepare.spread import assembly, dealing
from recpod.data.prepare.spread.assembly import Assembled, Assembler, Finish, Result
from recpod.data.prepare.spread.exchange import Exchange, Workers
from recpod.data.prepare.spread.histories import (
    Histories,
    choose_buckets,
    read_bucket,
    sort_partition,
)
from recpod.data.prepare.spread.ids import Texts, check_ids
from recpod.data.prepare.spread.items import Items, number_items
from recpod.data.prepare.spread.segments import Plan, Segment
from recpod.data.prepare.tally import added
from recpod.io.filters import Dropped
from recpod.io.roles import Roles
from recpod.keys.ids import keys_of

_NEVER = np.iinfo(np.int32).max

convert, make_store = convert_events, dealing.make_store


class _Shaping(NamedTuple):
    """How far rare items and users are dropped. Each round drops the items and then the users."""

    histories: Histories
    roles: Roles
    rounds: int = 0
    rare_from: np.ndarray | None = None
    """For each item, the round that drops it."""
    is_used: np.ndarray | None = None
    """Whether each item is left at the end."""

    def thinned(self, bucket: int) -> Thinning:
        thinning = Thinning(read_bucket(self.histories, bucket), self.histories.config)
        for round_ in range(self.rounds):
            thinning.drop_items(np.asarray(self.rare_from == round_))
            thinning.drop_rare_users()
        return thinning


def finish(
    plan: Plan, segments: Sequence[Segment], job: Finish, others: dict[str, Assembler]
) -> Result:
    """`others` write further files."""
    head, exchange, workers = plan.head, plan.exchange, job.workers
    roles, config, partitions = head.roles, head.config, range(plan.partitions)
    names = [segment.name for segment in segments]
    users, items = (
        Texts.of(exchange, role, {segment.name: segment.facts[role] for segment in segments})
        for role in ("user", "item")
    )
    check_not_empty(users.bounds[-1], head.source, roles)
    first_items = number_items(Items(items, names, plan.partitions), head, workers)
    columns = list(column_types(event_schema(roles, config)))
    histories = Histories(users, names, plan.partitions, config, columns, int(first_items[-1]))
    (bucket_places,) = workers.map(choose_buckets, histories, [0])
    histories = histories._replace(bucket_places=bucket_places)
    commonest, times = zip(*workers.map(sort_partition, histories, partitions), strict=True)
    check_ids(users, commonest, head, workers)
    check_no_future(np.concatenate(times) if roles.time else None, roles, config)

    shaping = _find_rare(_Shaping(histories, roles), workers)
    totals, dropped, times = zip(*workers.map(_write_part, shaping, partitions), strict=True)
    summary = summarize(
        Totals._make(map(sum, zip(*totals, strict=True))),
        histories.items if shaping.is_used is None else int(shaping.is_used.sum()),
        np.concatenate(times) if roles.time else None,
        roles,
        head.ignored,
        job.dropped | functools.reduce(added, dropped),
        config,
    )

    parts = [f"part{bucket}" for bucket in partitions if totals[bucket].events]
    assemblers: dict[str, Assembler] = {
        name: functools.partial(
            assembly.concatenate, column_file(name), [f"{part}.{name}" for part in parts]
        )
        for name in reversed(columns)
    }
    new_items = [f"{name}.new_items" for name in names]
    assemblers |= {
        "user ids": functools.partial(_write_ids, USERS, [f"{part}.ids" for part in parts], None),
        "item ids": functools.partial(_write_ids, ITEMS, new_items, shaping.is_used),
        STARTS: functools.partial(_write_starts, [f"{part}.lengths" for part in parts]),
    }
    if head.title:
        assemblers["titles"] = functools.partial(_write_titles, [f"{n}.titles" for n in names])
    sizes, digests = assembly.assemble(job, exchange, assemblers | others)
    digested = [
        "user ids",
        "item ids",
        STARTS,
        *fingerprinted(columns, summary.get("non_targets", 0)),
    ]
    summary["fingerprint"] = joined_digests(digests.get(n) or digest_of([None]) for n in digested)
    return Result(summary, fingerprint(None), sizes)


def _find_rare(shaping: _Shaping, workers: Workers) -> _Shaping:
    """It needs a count for every item here, but no id."""
    histories = shaping.histories
    if histories.config.min_item_events == histories.config.min_user_events == 1:
        return shaping
    rare_from = np.full(histories.items, _NEVER, np.int32)
    for round_ in itertools.count():
        shaping = shaping._replace(rounds=round_, rare_from=rare_from)
        counts = np.zeros(histories.items, np.int64)
        for items, events in workers.map(_count_items, shaping, range(histories.partitions)):
            counts[items] += events
        is_rare = are_rare(counts, histories.config)
        if round_ and not is_rare.any():
            break
        rare_from[is_rare] = round_
    check_some_left(counts.sum())
    return shaping._replace(is_used=counts > 0)


def _count_items(shaping: _Shaping, bucket: int) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(shaping.thinned(bucket).log.items, return_counts=True)


def _write_part(shaping: _Shaping, bucket: int) -> tuple[Totals, Dropped, np.ndarray]:
    """Also returns its `telling_times`."""
    thinning, exchange = shaping.thinned(bucket), shaping.histories.texts.exchange
    log = thinning.log
    if not len(log.items):
        return Totals(0, 0, 0, 0, 0, 0), thinning.dropped, np.zeros(0, np.int64)
    if shaping.is_used is not None:
        numbers = shaping.is_used.cumsum(dtype=np.int32) - 1
        log = replace(log, columns={**log.columns, ITEMS: numbers[log.items]})
    log, totals = cut_and_count(log, shaping.roles, shaping.histories.config)
    for name, column in {
        **log.columns,
        "ids": log.user_ids,
        "lengths": np.diff(log.starts),
    }.items():
        exchange.write(f"part{bucket}.{name}", [{name: column}])
    times = np.zeros(0, np.int64) if log.times is None else telling_times(log.times)
    return totals, thinning.dropped, times


def _write_starts(parts: Sequence[str], exchange: Exchange, target: Exchange) -> Assembled:
    def starts() -> Iterator[np.ndarray]:
        yield (ends := np.zeros(1, np.int64))
        for lengths in assembly.values_in(exchange, parts):
            yield (ends := ends[-1] + lengths.cumsum())

    return assembly.write_array(target, STARTS, starts())


def _write_titles(parts: Sequence[str], exchange: Exchange, target: Exchange) -> Assembled:
    counts = (pa.table(section) for part in parts for section in exchange.read(part))
    with target.create(titles.FILE, durable=True) as file:
        titles.write_counts(counts, file)
        return Assembled({titles.FILE: file.tell()})


def _write_ids(
    name: str,
    parts: Sequence[str],
    is_used: np.ndarray | None,
    exchange: Exchange,
    target: Exchange,
) -> Assembled:
    with (
        target.create(f"{name}.ends", durable=True) as ends_file,
        target.create(f"{name}.text", durable=True) as text_file,
    ):

        def keys() -> Iterator[np.ndarray]:
            first = 0
            for ids in assembly.values_in(exchange, parts):
                span, first = slice(first, first + len(ids)), first + len(ids)
                kept = ids if is_used is None else ids.filter(is_used[span])
                if len(kept):
                    ends, text = ends_and_text(kept)
                    ends_file.write((ends + text_file.tell()).data)
                    text_file.write(text.data)
                    yield keys_of(kept)

        ends_file.write(np.zeros(1, np.int64).data)
        digest = digest_of(keys())
        sizes = {f"{name}.ends": ends_file.tell(), f"{name}.text": text_file.tell()}
    return Assembled(sizes, digest)
