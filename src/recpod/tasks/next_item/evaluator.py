"""Scoring held-out cases, and laying the results out as `metrics.json` has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from recpod.data.events.histories import Catalogue, Histories
from recpod.data.events.log import EventLog
from recpod.data.shuffling import shuffle
from recpod.data.split import Split
from recpod.distributed.devices import Devices
from recpod.errors import RecpodError
from recpod.evaluation.metrics.clicks import click_metrics
from recpod.evaluation.metrics.estimate import Estimate
from recpod.evaluation.metrics.ranks import MISS, rank_metrics
from recpod.io.settings import DataConfig
from recpod.models.registry import MODELS
from recpod.schema import Seen
from recpod.tasks.next_item.baselines import count_steps, counting_ranks
from recpod.tasks.next_item.recommender import Recommender

Scores = Mapping[str, Estimate]


class Ranks(Protocol):
    seen: Seen

    def ranks(self, histories: Histories, targets: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Cases:
    """Events to predict, each from all that its user did before it, and at its own time."""

    histories: Histories
    targets: np.ndarray  # catalogue positions; -1 for an item that the model does not know
    counts: np.ndarray  # each target's training events
    users: np.ndarray

    @staticmethod
    def of(log: EventLog, events: np.ndarray, catalogue: Catalogue, timed: bool = True) -> "Cases":
        """`events` rise."""
        places, users = catalogue.index.find(log.item_keys), log.users_at(events)
        histories, targets = Histories.before(log, events, places, timed), places[log.items[events]]
        counts = np.where(targets < 0, 0, catalogue.counts[targets])
        return Cases(histories, targets, counts, log.people[users])

    def ranks(self, scorer: Ranks) -> np.ndarray:
        return scorer.ranks(self.histories, self.targets)

    def counted(self, ranks: np.ndarray) -> np.ndarray:
        """A target without a training event is a miss, even if its attributes gave it a rank."""
        return np.where(self.counts > 0, ranks, MISS)

    def score(self, scorer: Ranks) -> Scores:
        return rank_metrics(self.counted(self.ranks(scorer)), self.users)


class Judged(NamedTuple):
    """A sequence model, as far as its evaluation goes."""

    scorer: Ranks
    catalogue: Catalogue
    reads_time: bool
    has_times: bool
    devices: Devices | None = None
    """If the hosts share the work."""

    @staticmethod
    def of(loaded: Recommender) -> "Judged":
        reads = reads_time(*map(loaded.bundle.manifest.get, ("model", "config")))
        return Judged(loaded.scorer, loaded.catalogue, reads, loaded.has_times)


def reads_time(name: Any, config: Any) -> bool:
    """Whether a model can learn from times. A user's own may."""
    return name not in MODELS or bool(config.get("time_bias") or config.get("repeat_term"))


def time_protocol(log: EventLog, split: Split, config: DataConfig, read: bool) -> dict[str, Any]:
    return {
        "ties": config.ties,
        "tied_target_share": float(log.tied(split.test).mean()),
        "uses_target_time": read and log.times is not None,
    }


def evaluate_events(
    judged: Judged, log: EventLog, split: Split, config: DataConfig
) -> tuple[dict[str, Scores], dict[str, Scores], dict[str, Any], pa.Table]:
    """The model's scores by part, the baselines', the protocol of both, and each case's ranks."""
    scorer, catalogue, reads, has_times, devices = judged
    cases, names = Cases.of(log, split.test, catalogue, has_times), list[str]()
    counts = catalogue.counts, count_steps(log, split.train, catalogue)

    def count(at: Any) -> list[np.ndarray]:
        own = counting_ranks(cases.histories[at], cases.targets[at], *counts, scorer.seen)
        names.extend(own)
        return list(own.values())

    counted = devices.share_out(len(cases.targets), count) if devices else count(slice(None))
    ranks = dict(zip(names, map(cases.counted, counted), strict=True))
    unknown = int((cases.counts == 0).sum())
    protocol = {
        **split.protocol,
        "seen": scorer.seen,
        "items_ranked": len(catalogue.counts),
        "test_cases": len(cases.targets),
        "targets_not_in_training": unknown,
        "targets_excluded_as_seen": int((ranks["popularity"] == MISS).sum()) - unknown,
        "empty_histories": int((cases.histories.lengths == 0).sum()),
        **time_protocol(log, split, config, reads and has_times),
    }
    baselines: dict[str, Scores] = {n: rank_metrics(r, cases.users) for n, r in ranks.items()}
    found = cases.ranks(scorer)
    parts: dict[str, Scores] = {"test": rank_metrics(cases.counted(found), cases.users)}
    if (new := (cases.counts == 0) & (cases.targets >= 0)).any():
        parts["new_items"] = rank_metrics(found[new], cases.users[new])
        protocol["new_item_cases"] = int(new.sum())
    columns = {"position": split.test, "user": cases.users, "rank": cases.counted(found), **ranks}
    columns |= {"history_length": cases.histories.lengths, "item_count": cases.counts}
    return parts, baselines, protocol, pa.table(columns)


def base_rate_scores(rate: float, labels: np.ndarray) -> Scores:
    """The baseline that gives every row the training share of positives."""
    return click_metrics(np.full(len(labels), np.log(rate / (1 - rate))), labels)


def check_both_labels(
    positives: int, count: int, column: str, rows: str, flag: str = "--label-col"
) -> None:
    if positives in (0, count):
        found = f"is {positives // count} in all {count:,} of" if count else "has none of"
        raise RecpodError(
            f"The label {column!r} {found} {rows}, and needs both values there. Check {flag}, "
            "give more rows, or shuffle a file that is sorted by label."
        )


def lay_out(parts: Mapping[str, Scores], baselines: Mapping[str, Scores]) -> dict[str, Any]:
    """Plain values under each part and `baselines`, and their `intervals` in the same shape."""

    def tree(pick: Any) -> dict[str, Any]:
        def each(groups: Mapping[str, Scores]) -> dict[str, Any]:
            return {
                group: {n: pick(e) for n, e in scores.items()} for group, scores in groups.items()
            }

        return {**each(parts), "baselines": each(baselines)}

    return {**tree(lambda e: e.value), "intervals": tree(lambda e: [e.low, e.high])}


def sample(positions: np.ndarray, size: int | None) -> np.ndarray:
    """At most `size` of the positions: the same ones every time, and in their order."""
    chosen = shuffle(len(positions), [0])(np.arange(min(len(positions), size or len(positions))))
    return positions[np.sort(chosen)]
