"""The ranks that the models `popularity`, `markov` and `most_frequent` give, found quickly.

Every run is compared with them. Scoring the catalogue for each case, as those models do, would take
as long as the run's own evaluation, so a kernel visits only the items that a history lifts.
"""

from __future__ import annotations

import numpy as np
import scipy

from recpod.data.events.histories import Catalogue, Histories
from recpod.data.events.log import EventLog
from recpod.evaluation.metrics.ranks import MISS
from recpod.io import spool
from recpod.kernel_cache import kernel
from recpod.models.counting.markov import MOST_TRANSITIONS, count_transitions
from recpod.schema import Seen

_EXCLUDES, _IGNORES, _LIFTS = -1, 0, 1
"""What a baseline does with the items of a history."""


def baseline_names(seen: Seen) -> list[str]:
    """Where seen items are excluded, `most_frequent` would be `popularity`."""
    return ["popularity", "markov"] + (["most_frequent"] if seen == "allow" else [])


def transitions_of(
    log: EventLog, train: np.ndarray, catalogue: Catalogue
) -> scipy.sparse.csr_array:
    """As `markov` counts them in the training events: from each target to the user's next."""
    if log.is_target is not None:
        train = spool.among(log.scratch, train, log.is_target.__getitem__)
    step = max(-(-len(train) // MOST_TRANSITIONS), 1)
    later = np.arange(step, len(train), step)
    events = np.stack([train[later - 1], train[later]])
    events = events[:, events[0] >= log.starts[log.users_at(events[1])]]
    pairs = catalogue.index.find(log.item_keys)[log.items[events]]
    before, after = pairs[:, (pairs >= 0).all(0)]
    return count_transitions(before, after, len(catalogue.counts))


def counting_ranks(
    histories: Histories,
    targets: np.ndarray,
    counts: np.ndarray,
    transitions: scipy.sparse.csr_array,
    seen: Seen,
) -> dict[str, np.ndarray]:
    """The targets' ranks under each baseline. As for a model, a tie goes against the target."""
    seen_rule = _EXCLUDES if seen == "exclude" else _IGNORES
    ways = {
        "popularity": (seen_rule, False),
        "markov": (seen_rule, True),
        "most_frequent": (_LIFTS, False),
    }
    events = histories.items, histories.starts, histories.ends
    matrix = [
        array.astype(np.int64, copy=False)
        for array in (transitions.indptr, transitions.indices, transitions.data)
    ]
    return {
        name: _ranks(*events, targets, counts, *matrix, *ways[name])
        for name in baseline_names(seen)
    }


@kernel
def _ranks(
    items: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    targets: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    followers: np.ndarray,
    steps: np.ndarray,
    history_rule: int,
    follows_last_item: bool,
) -> np.ndarray:
    """Each event of the history, or each step from its last, lifts an item past all others.

    Consecutive cases that extend one history read only their new events.
    """
    lift = counts.max() + 1
    sorted_counts = np.sort(counts)
    ranks = np.full(len(targets), MISS)
    # Each distinct item of the history has a slot in the first `held` entries of three arrays.
    slots, held_items = np.full(len(counts), -1), np.empty(len(counts), np.int64)
    held_counts, held_scores = np.empty_like(held_items), np.empty_like(held_items)
    held, start, read_to = 0, -1, -1
    for case, target in enumerate(targets):
        if starts[case] != start or ends[case] < read_to:
            slots[held_items[:held]] = -1
            held, start, read_to = 0, starts[case], starts[case]
        for item in items[read_to : read_to if history_rule == _IGNORES else ends[case]]:
            if slots[item] < 0:
                slots[item], held_items[held] = held, item
                held_counts[held] = held_scores[held] = counts[item]
                held += 1
            if history_rule == _EXCLUDES:
                held_scores[slots[item]] = -1
            else:
                held_scores[slots[item]] += lift
        read_to = ends[case]
        if target < 0 or (history_rule == _EXCLUDES and slots[target] >= 0):
            continue
        first = stop = 0
        if follows_last_item and read_to > start:
            last = items[read_to - 1]
            first, stop = bounds[last], bounds[last + 1]
        score = counts[target] if slots[target] < 0 else held_scores[slots[target]]
        for step in range(first, stop):
            score += lift * steps[step] if followers[step] == target else 0
        rank = len(counts) - np.searchsorted(sorted_counts, score)
        for slot in range(held):
            rank += int(held_scores[slot] >= score) - int(held_counts[slot] >= score)
        for step in range(first, stop):
            if slots[followers[step]] < 0:
                count = counts[followers[step]]
                rank += int(count + lift * steps[step] >= score) - int(count >= score)
        ranks[case] = rank
    return ranks
