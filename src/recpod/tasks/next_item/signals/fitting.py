"""Learning what the signals foretell, by replaying the log.

At each of several past moments, the signals are counted from the events before it, and are shown
what users did in the period after it.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from recpod.data.events.histories import Histories
from recpod.io.spool import slices
from recpod.tasks.next_item.batches import TrainingEvents
from recpod.tasks.next_item.signals.items import USUAL_SHARE
from recpod.tasks.next_item.signals.network import Examples, Network, fit_network
from recpod.tasks.next_item.signals.snapshot import Question, Snapshot
from recpod.tasks.next_item.signals.together import Together, moments_alike

_MOMENTS = 14
"""They lie half a period apart."""
_FADING = 0.9
"""What a moment counts, as a share of the next one."""
_CASES_PER_MOMENT = {Question.NEXT_EVENT: 250, Question.NEXT_DAYS: 700}
FEWEST_CASES = 30
_SAMPLED_ITEMS = 32
_MOST_TARGETS = 500


class Choices(NamedTuple):
    """Histories, and the distinct items that each went on to choose."""

    histories: Histories
    owners: np.ndarray
    items: np.ndarray


def fit_networks(
    events: TrainingEvents,
    latest: Snapshot,
    questions: Sequence[Question],
    with_own: bool,
    seed: int,
) -> dict[Question, Network]:
    """`events` are those that `latest` counted. A question with too few cases gets no network."""
    random, size = np.random.default_rng(seed), len(latest.trend)
    parts: dict[Question, list[Examples]] = {question: [] for question in questions}
    periods = list(_periods(events, latest))
    togethers = _togethers(events, size, [start for start, _ in periods])
    for age, ((start, stop), together) in enumerate(zip(periods, togethers, strict=True)):
        snapshot = Snapshot.of(events.before(start), size, start, latest.horizon, together)
        for question in questions:
            choices = sample_choices(
                events, start, stop, question, _CASES_PER_MOMENT[question], random
            )
            if len(choices.histories):
                part = _examples(choices, snapshot, question, with_own, random)
                labels = part.labels * np.float32(_FADING**age)
                parts[question].append(part._replace(labels=labels))
    return {
        question: fit_network(Examples.join(examples), seed)
        for question, examples in parts.items()
        if sum(len(part.bounds) - 1 for part in examples) >= FEWEST_CASES
    }


def sample_choices(
    events: TrainingEvents,
    start: int,
    stop: int,
    question: Question,
    most: int,
    random: np.random.Generator,
) -> Choices:
    """Cases from the period between two times. All have a history and a target."""
    assert events.seconds is not None
    in_period = (events.seconds >= start) & (events.seconds < stop)
    targets = np.flatnonzero(
        in_period if events.is_target is None else in_period & events.is_target
    )
    users = events.starts.searchsorted(targets, "right") - 1
    firsts, ends = events.starts[users], targets
    if question == Question.NEXT_DAYS:
        earlier = np.append(0, (events.seconds < start).cumsum())
        ends = firsts + earlier[events.starts[users + 1]] - earlier[firsts]
    is_kept = (ends > firsts) & (targets - ends < _MOST_TARGETS)
    cases = np.sort(random.permutation(np.unique(ends[is_kept]))[:most])
    is_kept &= np.isin(ends, cases)
    pairs = np.unique(cases.searchsorted(ends[is_kept]) << 32 | events.items[targets[is_kept]])
    owners, items = pairs >> 32, (pairs & 0xFFFFFFFF).astype(np.int32)
    starts = events.starts[events.starts.searchsorted(cases - 1, "right") - 1]
    no_times, has_times = np.zeros(len(cases), np.int64), np.ones(len(cases), bool)
    histories = Histories(
        events.items, events.seconds, starts, cases, no_times, has_times, ~has_times
    )
    return Choices(histories, owners, items)


def _examples(
    choices: Choices,
    snapshot: Snapshot,
    question: Question,
    with_own: bool,
    random: np.random.Generator,
) -> Examples:
    """Each case's shortlist, its other chosen items, and a sample that stands for all the rest.

    Items that appear only later are among them, which shows the network what novelty is worth.
    """
    count, size, sampled = len(choices.histories), len(snapshot.trend), _SAMPLED_ITEMS
    listed = snapshot.shortlists(choices.histories, question, with_own)
    listed_pairs = listed.owners * size + listed.items
    chosen_pairs = choices.owners * size + choices.items
    chances = np.exp(0.75 * snapshot.item_signals[:, USUAL_SHARE].astype(float))
    chances /= chances.sum()
    points = (np.arange(sampled) + random.random((count, sampled))) / sampled
    drawn = chances.cumsum().searchsorted(points).clip(max=size - 1)
    drawn_pairs = (np.arange(count)[:, None] * size + drawn).ravel()
    certain_pairs = np.append(listed_pairs, np.setdiff1d(chosen_pairs, listed_pairs, True))
    drawn_pairs = drawn_pairs[~_is_among(drawn_pairs, np.sort(certain_pairs))]
    pairs = np.append(certain_pairs, drawn_pairs)
    owners, items = np.divmod(pairs, size)
    offsets = np.append(
        np.zeros(len(certain_pairs)), -np.log(sampled * chances[drawn_pairs % size])
    )
    # A user who chose many items says more than one who chose one, but not as much more.
    labels = _is_among(pairs, chosen_pairs) / np.sqrt(np.bincount(choices.owners))[owners]
    order = np.argsort(pairs, kind="stable")
    return Examples(
        owners[order].searchsorted(np.arange(count + 1)),
        snapshot.signals(items, listed.signals)[order],
        offsets[order].astype(np.float32),
        labels[order].astype(np.float32),
    )


def _togethers(events: TrainingEvents, size: int, moments: list[int]) -> Iterator[Together]:
    """For moments that go back in time. Another thread counts each while the last is in use."""
    groups = [moments[part] for part in slices(len(moments), moments_alike(events))]
    with ThreadPoolExecutor(1, "recpod-signals") as pool:
        jobs = (pool.submit(Together.of, events.before(group[-1]), size) for group in groups)
        job = next(jobs, None)
        for group in groups:
            assert job
            together, job = job.result(), next(jobs, None)
            yield from [together] * len(group)


def _is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered[ordered.searchsorted(values).clip(max=len(ordered) - 1)] == values


def _periods(events: TrainingEvents, latest: Snapshot) -> Iterator[tuple[int, int]]:
    """The latest first, and none in a pause. In a short log they are shorter than the horizon."""
    seconds, paused = events.seconds, 0
    assert seconds is not None
    first = int(np.quantile(seconds, 0.02, method="lower"))
    length = max(min(latest.horizon, (latest.now - first) // 3), 1)
    for moment in range(_MOMENTS):
        stop = latest.now - paused - moment * length // 2
        after_last = int(seconds.max(where=seconds < stop, initial=first)) + 1
        if after_last <= stop - length:
            paused, stop = paused + stop - after_last, after_last
        if stop - 2 * length >= first:
            yield stop - length, stop
