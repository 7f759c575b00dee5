"""Training on an event log: from the split to the bundle and its scores."""

import functools
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.bundle import heldout
from recpod.bundle.format import Contents
from recpod.config import with_defaults
from recpod.data.dataset import Dataset
from recpod.data.events.log import EventLog
from recpod.data.events.repeats import count_repeats
from recpod.data.split import split_events
from recpod.errors import RecpodError
from recpod.evaluation.findings import Findings, sample_recommendations
from recpod.evaluation.metrics.ranks import rank_metrics
from recpod.io import spool
from recpod.models.counting.popularity import PopularityConfig
from recpod.models.registry import find_loss, find_model
from recpod.models.sequence.bert4rec import BERT4RecConfig
from recpod.models.weights import named_weights
from recpod.schema import RESERVED_ROWS, Seen
from recpod.tasks import defaults
from recpod.tasks.items import WEIGHT, WithAttributes
from recpod.tasks.next_item.batches import Sampling, SequenceBatches
from recpod.tasks.next_item.catalogue import trained_catalogue, with_new_items
from recpod.tasks.next_item.evaluator import (
    Cases,
    Judged,
    Ranks,
    evaluate_events,
    lay_out,
    reads_time,
    sample,
)
from recpod.tasks.next_item.objective import NextItem
from recpod.tasks.next_item.recommender import ITEMS, Recommender
from recpod.tasks.next_item.scoring.scorer import SequenceScorer
from recpod.tasks.next_item.scoring.sharded import ShardedScorer
from recpod.tasks.next_item.training_events import TrainingEvents
from recpod.training.settings import TrainConfig
from recpod.training.step import Trained
from recpod.training.warm_start import watermark as learned
from recpod.training.warm_start.pretrained import InitialWeights, load_pretrained
from recpod.training.warm_start.source import LAST_SEEN, SourceRun

_SAMPLED_CASES, _SAMPLED_ITEMS = 2000, 2_000_000
"""For the report. A job on several devices loads no larger catalogue on one."""


class EventTask:
    """See `Task`."""

    def __init__(
        self,
        dataset: Dataset,
        name: str,
        model: Any,
        train: TrainConfig,
        previous: SourceRun | None,
        everything: bool,
    ) -> None:
        assert isinstance(dataset.content, EventLog)
        self._log, self._previous, self._items = dataset.content, previous, dataset.items
        log, before = self._log, previous.carried if previous else {}
        fresh = previous.fresh(learned.learned_events(log, before)) if previous else None
        self._split = split = split_events(log, dataset.config, fresh)
        self.heldout = heldout.of_events(log, split.validation)
        events = spool.where(log.scratch, len(log.items)) if everything else split.train
        new = events if fresh is None else spool.among(log.scratch, events, fresh.__getitem__)
        if not len(new):  # more epochs on the same data
            new, fresh = events, None
        self._catalogue, seen_at = trained_catalogue(log, new, previous, train.retire)
        self._rows, given = len(self._catalogue.counts), len(events)
        stale = previous and previous.protocol.get("trained_on")
        self._carried = (
            learned.unchanged(before) if stale else learned.record_events(log, events, before)
        )
        self._carried |= {} if seen_at is None else {LAST_SEEN + ITEMS: seen_at}
        training = TrainingEvents.of(log, events, None if fresh is None else new, self._catalogue)
        repeats = count_repeats(training.items, training.starts, self._rows) / len(training.items)
        self.seen: Seen = dataset.config.seen or (
            "allow" if repeats >= defaults.REPEAT_SHARE else "exclude"
        )
        self.data = with_defaults(dataset.config, seen=self.seen, split="last")
        # Only a cut in time ends all users' training at one moment.
        ended = everything or self.data.split == "time"
        self._until = training.until if ended else None
        self.notes = [
            f"Split {self.data.split}: {len(new):,} {'new ' * (fresh is not None)}events train, "
            f"{len(split.validation):,} validate, {len(split.test):,} test.",
            f"Seen items: {self.seen} ({repeats:.1%} of training events repeat an item).",
        ]
        if retired := given - len(training.items):
            self.notes.append(f"{retired:,} old events are left out: their items have no row.")
        if previous and (absent := learned.absent_users(log, before)):
            self.notes.append(
                f"DATA lacks {absent:,} earlier users. Training, --user and --all know only the "
                "histories in it."
            )
        if (
            previous
            and dataset.config.visit_gap
            and previous.bundle.manifest["trained_until"] is None
        ):
            self.notes.append(
                f"{previous.name} held out the end of each visit, and only that of a user's latest "
                "counts as new. Start a chain of warm starts with --refit or --split time."
            )
        self._name, self.model, self.train = name, model, train
        self.objective: NextItem | WithAttributes | None = None
        self._join_items()
        if not isinstance(model, PopularityConfig):
            self._plan(name, training)
        self.pretrained = self._pretrained()

    def validate(self, trained: Trained) -> dict[str, float]:
        scores = self._watched.score(self._scorer(trained))
        return {name: scores[name].value for name in ("ndcg@10", "hr@10", "mrr")}

    def contents(self, trained: Trained | None) -> Contents:
        catalogue = self._catalogue
        counts = np.append(np.zeros(RESERVED_ROWS), catalogue.counts)[:, None].astype(np.float32)
        dense = named_weights(trained.model) if trained else {}
        titles = self._items and self._items.titles_of(catalogue.index.keys)
        columns = {"id": catalogue.ids, "count": catalogue.counts}
        return Contents(
            {"seen": self.seen, "trained_until": self._until},
            {name: weight for name, weight in dense.items() if name != WEIGHT},
            {ITEMS: catalogue.index.keys},
            self._with_attributes(trained).read
            if trained
            else lambda rows: {ITEMS: counts[rows[ITEMS]]},
            pa.table(columns if titles is None else columns | {"title": titles}),
        )

    def carried(self, trained: Trained | None) -> dict[str, np.ndarray]:
        dense = named_weights(trained.model) if trained else {}
        return self._carried | ({WEIGHT: np.asarray(dense[WEIGHT])} if WEIGHT in dense else {})

    def evaluate(self, model: Recommender | Trained, load: Callable[[], Any]) -> Findings:
        log, split = self._log, self._split
        if isinstance(model, Trained):
            reads = reads_time(self._name, asdict(self.model))
            facts = self._catalogue, reads, log.times is not None
            judged = Judged(self._scorer(model), *facts, model.devices)
        else:
            judged = Judged.of(model)
        validation = self._cases(split.validation)
        parts, baselines, protocol, cases = evaluate_events(judged, log, split, self.data)
        protocol["validation_cases"] = len(validation.targets)
        protocol |= self._previous.protocol if self._previous else {}
        parts = {"validation": validation.score(judged.scorer), **parts}
        if self._previous and not isinstance(model, Trained):
            old = Recommender(self._previous.bundle)
            own = Cases.of(log, split.test, old.catalogue, old.has_times)
            baselines["previous_run"] = rank_metrics(own.counted(own.ranks(old.scorer)), own.users)
        findings = Findings({"protocol": protocol, **lay_out(parts, baselines)}, cases)
        if isinstance(model, Trained) and (model.devices.hosts.rank or self._rows > _SAMPLED_ITEMS):
            return findings
        loaded, some = load(), sample(split.test, _SAMPLED_CASES)
        own = Cases.of(log, some, loaded.catalogue, loaded.has_times)
        return findings._replace(shown=sample_recommendations(loaded, log, some, own.histories))

    def _join_items(self) -> None:
        if not (items := self._items):
            return
        if isinstance(self.model, PopularityConfig):
            self._items = items = replace(items, numbers=None, kinds={})
        self._catalogue = with_new_items(self._catalogue, items)
        lacking = int((items.index.find(self._catalogue.index.keys) < 0).sum())
        kinds = ", ".join(f"{name} ({kind})" for name, kind in list(items.kinds.items())[:20])
        self.notes.append(
            f"Items: {'titles' if items.titles else 'no titles'}; attributes: {kinds or 'none'}. "
            f"The file lacks {lacking:,} of the log's, and adds "
            f"{len(self._catalogue.counts) - self._rows:,} that have no training event."
        )

    def _plan(self, name: str, training: TrainingEvents) -> None:
        log, counts = self._log, self._catalogue.counts[: self._rows]
        spans = np.diff(training.starts)
        if (new := training.new) is not None:
            spans = np.minimum(spans, new + self.model.max_length // 2) * (new > 0)
        shape = defaults.LogShape(spans, len(counts), log.times is not None, self.seen)
        if not shape.targets:
            raise RecpodError(
                "No user has two training events, so there is no next item to learn from. "
                "Give longer histories, or use --model popularity."
            )
        if self.train.pretrained:  # or a candidate's vector would not be the one given
            self.model = with_defaults(self.model, tied=True)
        self.model = model = defaults.model_defaults(self.model, shape)
        self.train = train = defaults.sequence_defaults(self.train, shape)
        assert model.max_length and train.batch_size and train.negatives
        own = train.negatives // 4 if self.seen == "allow" else 0
        batches = SequenceBatches(
            training.items,
            training.seconds,
            training.starts,
            counts,
            length=model.max_length,
            batch_size=train.batch_size,
            sampling=Sampling() if train.loss == "full" else Sampling(train.negatives, own),
            recency=bool(model.repeat_term),
            seed=train.seed,
            spans=spans,
            scratch=log.scratch,
            masked=model.masked if isinstance(model, BERT4RecConfig) else 0.0,
            fading=train.recency or 0.0,
            alpha=train.stochastic_length,
        )
        create = functools.partial(find_model(name).create, model)
        sizes = len(counts), model.table_width
        self.objective = NextItem(create, batches, *sizes, self.seen, find_loss(train.criterion))
        if self._items and self._items.kinds:
            self.objective = WithAttributes(self.objective, self._items, self._catalogue.index.keys)
        self._watched = self._cases(sample(self._split.validation, train.validation_size))
        read = np.minimum(self._watched.histories.lengths, model.max_length).sum()
        self.train = defaults.sequence_pace(train, batches.steps_per_epoch, read / shape.targets)

    def _pretrained(self) -> InitialWeights:
        keys, objective = {ITEMS: self._catalogue.index.keys[: self._rows]}, self.objective
        if not self._previous:
            widths = {self.model.width, self.model.table_width} if objective else set[int]()
            return load_pretrained(self.train, keys, widths, ITEMS)
        starts, weight = self._previous.starts(keys), self._previous.carried.get(WEIGHT)
        if getattr(weight, "shape", None) != getattr(objective, "shape", None):
            raise RecpodError(
                f"{self._previous.name} was trained with other attributes, or with none. Give "
                "--items and the items. settings as for that run, or train a new one."
            )
        if weight is None or not isinstance(objective, WithAttributes):
            return starts
        start = starts.starts[ITEMS]  # its vectors are sums, of which a row is one part

        def rows(part: slice) -> np.ndarray:
            return start.vectors(part) - objective.mapped(start.rows[part], weight)

        dense = {**starts.dense, f"dense-{WEIGHT}": weight}
        return replace(starts, starts={ITEMS: start._replace(vectors=rows)}, dense=dense)

    def _with_attributes(self, trained: Trained) -> Trained:
        attributed = self.objective
        return attributed.summed(trained) if isinstance(attributed, WithAttributes) else trained

    def _scorer(self, trained: Trained) -> Ranks:
        counts, trained = self._catalogue.counts, self._with_attributes(trained)
        if trained.large:
            return ShardedScorer(trained, counts, self.seen)
        vectors = trained.read({ITEMS: np.arange(len(counts)) + RESERVED_ROWS})[ITEMS]
        return SequenceScorer(trained.model, vectors, counts, self.seen)

    def _cases(self, events: np.ndarray) -> Cases:
        return Cases.of(self._log, events, self._catalogue)
