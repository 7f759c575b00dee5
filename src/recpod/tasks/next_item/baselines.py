"""Simple models that every run is compared with."""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.special

from recpod.data.events.histories import Catalogue, Histories
from recpod.data.events.log import EventLog
from recpod.evaluation.metrics.ranks import MISS
from recpod.io import spool
from recpod.kernel_cache import kernel
from recpod.schema import Seen

LOGISTIC_ROWS = 500_000
"""The logistic regression is fitted on at most so many rows: the latest, or a sample of events."""
MARKOV_EVENTS = 1 << 22

_PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3)


def count_steps(log: EventLog, train: np.ndarray, catalogue: Catalogue) -> scipy.sparse.csr_array:
    """How often each item follows each other in the training events, or in a sample of them."""
    events, places = spool.thin(train, MARKOV_EVENTS), catalogue.index.find(log.item_keys)
    events = events[events > log.starts[log.users_at(events)]]
    pairs = places[log.items[np.stack([events - 1, events])]]
    pairs, size = pairs[:, (pairs >= 0).all(0)], len(catalogue.counts)
    return scipy.sparse.csr_array((np.ones(pairs.shape[1], np.int64), pairs), (size, size))


def counting_ranks(
    histories: Histories,
    targets: np.ndarray,
    counts: np.ndarray,
    steps: scipy.sparse.csr_array,
    seen: Seen,
) -> dict[str, np.ndarray]:
    """The targets' ranks by popularity, by the `steps` from the last item and, where repeats are
    allowed, by the user's own counts.

    Popularity breaks the others' ties. As for a model, a tie that is left goes against the target.
    """
    own, events = -int(seen == "exclude"), (histories.items, histories.starts, histories.ends)
    ways = {"popularity": (own, 0), "markov": (own, 1)} | ({} if own else {"most_frequent": (1, 0)})
    chain = (
        part.astype(np.int64, copy=False) for part in (steps.indptr, steps.indices, steps.data)
    )
    given = *events, targets, counts, *chain
    return {name: _ranks(*given, *weights) for name, weights in ways.items()}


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
    by_history: int,
    by_step: int,
) -> np.ndarray:
    """Each event of the history, and each step from its last, lifts an item past all others.

    Consecutive cases that extend one history read only their new events.
    """
    lift, ordered, ranks = counts.max() + 1, np.sort(counts), np.full(len(targets), MISS)
    # Each distinct item of the history has a slot in the first `held` entries of three arrays.
    slots, held_items = np.full(len(counts), -1), np.empty(len(counts), np.int64)
    held_counts, held_scores = np.empty_like(held_items), np.empty_like(held_items)
    held, start, done = 0, -1, -1
    for case, target in enumerate(targets):
        if starts[case] != start or ends[case] < done:
            slots[held_items[:held]] = -1
            held, start, done = 0, starts[case], starts[case]
        for item in items[done : ends[case] if by_history else done]:
            if slots[item] < 0:
                slots[item], held_items[held] = held, item
                held_counts[held] = held_scores[held] = counts[item]
                held += 1
            held_scores[slots[item]] = -1 if by_history < 0 else held_scores[slots[item]] + lift
        done = ends[case]
        if target < 0 or (by_history < 0 and slots[target] >= 0):
            continue
        first = stop = 0
        if by_step and done > start:
            first, stop = bounds[items[done - 1]], bounds[items[done - 1] + 1]
        score = counts[target] if slots[target] < 0 else held_scores[slots[target]]
        for step in range(first, stop):
            score += lift * steps[step] if followers[step] == target else 0
        rank = len(counts) - np.searchsorted(ordered, score)
        for slot in range(held):
            rank += int(held_scores[slot] >= score) - int(held_counts[slot] >= score)
        for step in range(first, stop):
            if slots[followers[step]] < 0:
                count = counts[followers[step]]
                rank += int(count + lift * steps[step] >= score) - int(count >= score)
        ranks[case] = rank
    return ranks


def logistic_regression(
    train: scipy.sparse.csr_array,
    labels: np.ndarray,
    validation: scipy.sparse.csr_array,
    validation_labels: np.ndarray,
) -> Callable[[scipy.sparse.csr_array], np.ndarray]:
    """What gives rows their logits, with the L2 penalty of the lowest validation log loss."""
    used = np.unique(train.indices)  # any other column would keep a weight of 0
    train, validation = train[:, used], validation[:, used]
    # Scaling by the diagonal of the Hessian lets L-BFGS treat rare and common ids alike.
    curvature = 0.2 * np.append((train * train).sum(0), len(labels))

    def objective(
        scaled: np.ndarray, scale: np.ndarray, penalty: float
    ) -> tuple[float, np.ndarray]:
        weights = scaled * scale
        logits = train @ weights[:-1] + weights[-1]
        errors = scipy.special.expit(logits) - labels
        gradient = np.append(train.T @ errors + penalty * weights[:-1], errors.sum())
        return _loss(logits, labels) + penalty / 2 * (weights[:-1] ** 2).sum(), gradient * scale

    best, lowest = np.zeros(train.shape[1] + 1), np.inf
    for penalty in _PENALTIES:
        scale = (curvature + penalty) ** -0.5
        options = {"maxiter": 100, "ftol": 1e-6}
        found = scipy.optimize.minimize(
            objective, best / scale, (scale, penalty), "L-BFGS-B", jac=True, options=options
        )
        weights = found.x * scale
        loss = _loss(validation @ weights[:-1] + weights[-1], validation_labels)
        if loss >= lowest:
            break
        best, lowest = weights, loss
    return lambda rows: rows[:, used] @ best[:-1] + best[-1]


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float((np.logaddexp(0, logits) - labels * logits).sum())
