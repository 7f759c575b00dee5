"""Training on labelled rows: from the split to the bundle and its scores."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from recpod.bundle import heldout
from recpod.bundle.format import Contents
from recpod.config import with_defaults
from recpod.data.dataset import Dataset
from recpod.data.rows.labelled import LabelledRows
from recpod.data.rows.transforms import Transforms
from recpod.data.split import split_rows
from recpod.evaluation.findings import Findings
from recpod.evaluation.metrics.clicks import click_metrics
from recpod.io import spool
from recpod.models.registry import find_loss, find_model
from recpod.models.weights import named_weights
from recpod.schema import MISSING, UNKNOWN
from recpod.store.settings import Tiers
from recpod.tasks import defaults
from recpod.tasks.next_item.baselines import LOGISTIC_ROWS, logistic_regression
from recpod.tasks.next_item.evaluator import base_rate_scores, check_both_labels, lay_out, sample
from recpod.tasks.next_item.objective import Label
from recpod.tasks.rows.batches import RowBatches, encode, table_rows
from recpod.tasks.rows.ranker import Ranker
from recpod.tasks.rows.scoring.scorer import RankingScorer
from recpod.tasks.rows.vocabularies import fit_vocabularies
from recpod.training.settings import TrainConfig
from recpod.training.step import Trained
from recpod.training.warm_start import watermark as learned
from recpod.training.warm_start.pretrained import load_pretrained
from recpod.training.warm_start.source import SourceRun

_FITTED_ROWS = 1 << 19
"""Means, scales and bucket edges come from at most so many rows, evenly spaced."""
_SCORED_ROWS = 1 << 17


class RowTask:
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
        assert isinstance(dataset.content, LabelledRows) and dataset.roles.label
        self._rows = rows = dataset.content
        self._spellings, self._previous = dataset.spellings, previous
        before = previous.carried if previous else {}
        fresh = previous.fresh(learned.learned_rows(rows, before)) if previous else None
        split = split_rows(rows, dataset.config, fresh)
        if everything:
            whole = (
                part
                for own in (split.train, split.validation, split.test)
                for part in spool.parts(own)
            )
            split = replace(split, train=spool.spooled(rows.scratch, np.int64, whole))
        self._split = split
        self.data = with_defaults(
            dataset.config, min_count=defaults.min_count_for(len(split.train))
        )
        self.model, train = model, defaults.ranking_defaults(train, max(len(split.train), 1))
        self._watched = sample(split.validation, train.validation_size)
        parts = {"training": split.train, "validation": self._watched, "test": split.test}
        label = dataset.roles.label
        check_both_labels(dataset.summary["positives"], len(rows.labels), label, "the rows")
        positives = {part: rows.positives(positions) for part, positions in parts.items()}
        for part, positions in parts.items():
            check_both_labels(positives[part], len(positions), label, f"the {part} rows")
        self._base_rate = positives["training"] / len(split.train)

        kept, separator = sample(split.validation, heldout.MOST_ROWS), self.data.multi_hot_separator
        self.heldout = heldout.of_rows(dataset.frame, rows, kept, dataset.roles, separator)

        self._transforms = transforms = (
            Transforms.from_json(previous.bundle.manifest["transforms"])
            if previous
            else Transforms.fit(
                rows.features.take(spool.thin(split.train, _FITTED_ROWS)), dataset.roles, self.data
            )
        )
        self._vocabularies, self._carried = fit_vocabularies(
            transforms, rows, split.train, self.data.min_count or 1, previous, train.retire
        )
        stale = previous and previous.protocol.get("trained_on")
        self._carried |= (
            learned.unchanged(before) if stale else learned.record_rows(rows, split.train, before)
        )
        assert train.batch_size
        pooling, encoded = (
            transforms.tables,
            encode(rows, split.train, transforms, self._vocabularies),
        )
        batches = RowBatches(
            *encoded, batch_size=train.batch_size, seed=train.seed, penalty=train.table_penalty
        )
        sizes = {table: len(vocabulary.index) for table, vocabulary in self._vocabularies.items()}
        create = functools.partial(
            find_model(name).create, model, len(transforms.numeric), len(sizes)
        )
        self.objective = Label(
            create, batches, sizes, pooling, model.width, find_loss(train.criterion)
        )
        self.train = defaults.ranking_pace(train, batches.steps_per_epoch)
        keys = {table: vocabulary.index.keys for table, vocabulary in self._vocabularies.items()}
        listed = {c.name: keys[c.name] for c in transforms.categorical if not c.hash_buckets}
        self.pretrained = (
            previous.starts(keys) if previous else load_pretrained(train, listed, {model.width})
        )
        self.notes = [
            f"Split in {'file' if rows.times is None else 'time'} order: {len(split.train):,} "
            f"{'new ' * bool(previous)}rows train, {len(split.validation):,} validate, "
            f"{len(split.test):,} test.",
            f"{len(sizes)} tables with {sum(sizes.values()):,} rows in all.",
        ]
        if fresh is not None and (left := len(fresh) - np.count_nonzero(fresh)):
            self.notes.append(f"{left:,} rows are not new, and are left out.")

    def validate(self, trained: Trained) -> dict[str, float]:
        return {name: score.value for name, score in self._score(trained, self._watched).items()}

    def contents(self, trained: Trained | None) -> Contents:
        assert trained
        until = self._carried.get(learned.UNTIL)
        description = {
            "transforms": self._transforms.to_json(),
            "base_rate": self._base_rate,
            "spellings": self._spellings,
            "trained_until": None if until is None else int(until[0]),
        }
        keys = {table: vocabulary.index.keys for table, vocabulary in self._vocabularies.items()}
        return Contents(description, named_weights(trained.model), keys, trained.read)

    def carried(self, trained: Trained | None) -> dict[str, np.ndarray]:
        return self._carried

    def evaluate(self, model: Ranker | Trained, load: Callable[[], Any]) -> Findings:
        split, labels = self._split, self._rows.labels
        validation = self._score(model, split.validation)
        logits, unknown = self._logits(model, split.test)
        test = click_metrics(logits, labels[split.test])
        cases = pa.table({"position": split.test, "label": labels[split.test], "logit": logits})
        if isinstance(model, Trained) and model.devices.hosts.rank:
            return Findings({}, cases)
        train = split.train[-LOGISTIC_ROWS:]
        predict = logistic_regression(
            self._design(train), labels[train], self._design(self._watched), labels[self._watched]
        )
        logistic = np.concatenate(
            [predict(self._design(own)) for own in spool.parts(split.test, _SCORED_ROWS)]
        )
        baselines = {
            "logistic_regression": click_metrics(logistic, labels[split.test]),
            "base_rate": base_rate_scores(self._base_rate, labels[split.test]),
        }
        if self._previous and not isinstance(model, Trained):
            old = Ranker(self._previous.bundle, Tiers())
            baselines["previous_run"] = self._score(old, split.test)
        protocol = {
            **split.protocol,
            **(self._previous.protocol if self._previous else {}),
            "validation_cases": len(split.validation),
            "test_cases": len(split.test),
            "unknown_ids": unknown,
        }
        scores = lay_out({"validation": validation, "test": test}, baselines)
        return Findings({"protocol": protocol, **scores}, cases)

    def _score(self, model: Ranker | Trained, rows: np.ndarray) -> dict[str, Any]:
        return click_metrics(self._logits(model, rows)[0], self._rows.labels[rows])

    def _logits(self, model: Ranker | Trained, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """With the number of unknown ids."""
        scorer = self._scorer(model) if isinstance(model, Trained) else model.scorer

        def score(part: np.ndarray) -> Any:
            def own(at: Any) -> Any:
                return scorer.score(self._rows.features.take(part[at]))

            if isinstance(model, Trained):
                return model.devices.share_out(len(part), own)
            return own(slice(None))

        logits, unknown = zip(*map(score, spool.parts(rows, _SCORED_ROWS)), strict=True)
        return np.concatenate(logits), sum(int(own.sum()) for own in unknown)

    def _scorer(self, trained: Trained) -> RankingScorer:
        tables, none = self._vocabularies, np.zeros((0, self.model.width), np.float32)

        def lookup(keys: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            spans = zip(tables.items(), pairwise(bounds), strict=True)
            rows = {table: own.rows(keys[first:end]) for (table, own), (first, end) in spans}
            known = np.concatenate([np.zeros(0, np.int32), *rows.values()]) != UNKNOWN
            return np.concatenate([none, *map(trained.read(rows).__getitem__, tables)]), known

        missing = trained.read(dict.fromkeys(tables, np.array([MISSING])))
        vectors = np.concatenate([none, *map(missing.__getitem__, tables)])
        return RankingScorer(trained.model, self._transforms, lookup, vectors)

    def _design(self, rows: np.ndarray) -> scipy.sparse.csr_array:
        """The same inputs for a linear model: the numbers, and a column for each table row."""
        features = self._transforms.apply(self._rows.features.take(rows))
        blocks = [scipy.sparse.csr_array(features.numbers.astype(np.float64))]
        for table, cells in zip(
            self.objective.tables, table_rows(features, self._vocabularies).values(), strict=True
        ):
            empty = np.flatnonzero(cells.counts == 0)
            at = np.append(np.repeat(np.arange(len(rows)), cells.counts), empty)
            columns = np.append(cells.keys, np.full(len(empty), MISSING))
            entries = (np.ones(len(at)), (at, columns))
            blocks.append(scipy.sparse.csr_array(entries, shape=(len(rows), table.rows)))
        return scipy.sparse.hstack(blocks, format="csr")
