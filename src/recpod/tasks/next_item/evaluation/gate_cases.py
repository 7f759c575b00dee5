"""The latest test cases as requests, and two models' replies to them side by side."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.bundle.heldout import QUESTION, TARGET, TARGETS, USER
from recpod.data.events.log import EventLog
from recpod.data.split import Split
from recpod.evaluation.comparison import SINGLE_CASES, Comparison
from recpod.evaluation.evaluate import latest, sample
from recpod.evaluation.lists import NEXT_STEP, NEXT_VISIT, Targets, lead
from recpod.evaluation.metrics.ranks import MISS
from recpod.inference.exchanges import REPLY
from recpod.tasks.histories.plan import latest_cases
from recpod.tasks.next_item.evaluation.list_cases import ListCases, tested_lists

_MOST_EVENTS, _MOST_LISTS, _EVENTS_PER_VISIT = 50_000, 2000, 4


def gate_cases(log: EventLog, split: Split) -> pa.Table | None:
    """Lists for a visit or a step. Those over a horizon all begin before yesterday's model ends.

    The signals answer for a visit almost alone, so single events test the sequence model.
    """
    tested = split.tested(log)
    if tested.times is not None:
        split = replace(split, test=latest(split.test, tested.times, _MOST_EVENTS))
    lists = tested_lists(log, split)
    if visits := lists.get(NEXT_VISIT):
        events = np.sort(sample(visits.targets, min(_EVENTS_PER_VISIT * len(visits), _MOST_LISTS)))
        singles = ListCases(tested, events, events, np.arange(len(events)))
        tables = [_requests(visits, NEXT_VISIT), _requests(singles, SINGLE_CASES)]
        return pa.concat_tables(tables, promote_options="default")
    return _requests(lists[NEXT_STEP], NEXT_STEP) if NEXT_STEP in lists else None


def _requests(cases: ListCases, question: str) -> pa.Table:
    log, bounds = cases.log, cases.lists.searchsorted(np.arange(len(cases) + 1))
    firsts = np.minimum.reduceat(cases.targets, bounds[:-1])
    table, kept = latest_cases(log, firsts, cases.history_ends[bounds[:-1]], _MOST_LISTS)
    targets = pa.LargeListArray.from_arrays(bounds, log.item_ids.take(log.items[cases.targets]))
    columns = {
        QUESTION: pa.repeat(question, len(kept)),
        USER: cases.people[bounds[kept]],
        TARGETS: targets.take(kept),
    }
    unasked = (TARGET,) if question == SINGLE_CASES else (TARGET, "request_time")
    return pa.table(
        {name: table[name] for name in table.column_names if name not in unasked} | columns
    )


def compare_lists(replies: pa.Table, rival: pa.Table) -> dict[str, Comparison]:
    comparisons = {}
    for question in pc.unique(replies[QUESTION]).to_pylist():
        asked, rival_asked = (t.filter(pc.field(QUESTION) == question) for t in (replies, rival))
        lists = asked[TARGETS].combine_chunks().value_parent_indices().to_numpy()
        targets = Targets(lists, asked[USER].to_numpy()[lists], np.zeros(len(lists), bool))
        comparisons[question] = Comparison.of_lead(
            lead(targets, _ranks(asked), _ranks(rival_asked))
        )
    return comparisons


def _ranks(replies: pa.Table) -> np.ndarray:
    pairs = zip(replies[TARGETS].to_pylist(), replies[REPLY + "items"].to_pylist(), strict=True)
    return np.array(
        [items.index(id_) + 1 if id_ in items else MISS for ids, items in pairs for id_ in ids]
    )
