"""Scoring held-out rows, beside a logistic regression on the same inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from recpod.data.rows.labelled import LabelledRows
from recpod.data.rows.transforms import Transforms
from recpod.data.split import Split
from recpod.distributed.devices import Devices
from recpod.evaluation.evaluate import Evaluator, Scores, SplitResults, sample
from recpod.evaluation.labels import LOGISTIC_ROWS, label_lead, logistic_regression
from recpod.io import spool
from recpod.keys.index import KeyIndex
from recpod.schema import MISSING, RESERVED_ROWS
from recpod.tasks.rows.batches import cells_as_rows
from recpod.tasks.rows.goals import EXPLAINED, Goals
from recpod.tasks.rows.scoring.scorer import RankingScorer

VALIDATION_ROWS = 200_000
"""The most that choose the logistic regression's penalty, and by default a model's epoch."""
_ROWS_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class RowEvaluator(Evaluator):
    rows: LabelledRows
    scorer: RankingScorer
    transforms: Transforms
    vocabularies: Mapping[str, KeyIndex]
    goals: Goals
    user_column: str | None
    devices: Devices | None = None
    """If the hosts share the work."""

    def score(self, positions: np.ndarray) -> Scores:
        logits, _ = self._logits(positions)
        return self.goals.metrics(logits, self.rows.labels_at(positions), self._users(positions))

    def weighted_scores(self, positions: np.ndarray) -> dict[str, float]:
        """`EXPLAINED`, in which rows count by any weights, and then one score of each label."""
        (logits, _), labels = self._logits(positions), self.rows.labels_at(positions)
        weights = None if self.rows.weights is None else self.rows.weights[positions]
        scores = self.goals.metrics(logits, labels, None)
        return {
            EXPLAINED: self.goals.explained(logits, labels, weights),
            **{n: score.value for n, score in scores.items() if not n.startswith("logloss")},
        }

    def test(self, split: Split) -> SplitResults:
        tested = replace(self, rows=split.tested(self.rows))
        labels, users = tested.rows.labels_at(split.test), tested._users(split.test)
        logits, unknown_ids = tested._logits(split.test)
        rivals = {}
        if len(split.train) and not (self.devices and self.devices.hosts.rank):
            rivals["logistic_regression"] = self._logistic(split, tested)
        rivals["base_rate"] = np.broadcast_to(self.goals.constant_logits, labels.shape)
        baselines: dict[str, Scores] = {
            name: self.goals.metrics(rival, labels, users) for name, rival in rivals.items()
        }
        cases = self.goals.cases(split.test, logits, labels)
        parts: dict[str, Scores] = {"test": self.goals.metrics(logits, labels, users)}
        lead = label_lead(
            logits[:, 0], {n: rival[:, 0] for n, rival in rivals.items()}, labels[:, 0]
        )
        protocol: dict[str, Any] = {"unknown_ids": unknown_ids}
        if len(self.goals.names) > 1:
            protocol["labels"] = list(self.goals.names)
        return SplitResults(parts, baselines, protocol, cases, lead)

    def _users(self, positions: np.ndarray) -> np.ndarray | None:
        """Each row's user as a number, or -1 if it has none."""
        if self.user_column is None:
            return None
        parts = spool.parts(positions, _ROWS_AT_ONCE)
        cells = [self.rows.features.take(part).cells[self.user_column] for part in parts]
        has_user = np.concatenate([part.counts > 0 for part in cells])
        users = np.full(len(positions), -1)
        users[has_user] = np.unique(np.concatenate([p.keys for p in cells]), return_inverse=True)[1]
        return users

    def _logits(self, positions: np.ndarray) -> tuple[np.ndarray, int]:
        """With the number of ids that have no vector of their own."""
        scored = [self._shared_logits(part) for part in spool.parts(positions, _ROWS_AT_ONCE)]
        logits, unknown = zip(*scored, strict=True)
        return np.concatenate(logits), sum(int(counts.sum()) for counts in unknown)

    def _shared_logits(self, positions: np.ndarray) -> list[np.ndarray]:
        def score(share: slice | np.ndarray) -> list[np.ndarray]:
            return list(self.scorer.score(self.rows.features.take(positions[share])))

        return self.devices.share_out(len(positions), score) if self.devices else score(slice(None))

    def _logistic(self, split: Split, tested: RowEvaluator) -> np.ndarray:
        """`[rows, labels]`, with NaN for an amount."""
        train, validation = split.train[-LOGISTIC_ROWS:], sample(split.validation, VALIDATION_ROWS)
        train_design, validation_design = self._design(train), self._design(validation)
        train_labels, validation_labels = map(self.rows.labels_at, (train, validation))
        regressions = {
            label: logistic_regression(
                train_design, train_labels[:, label], validation_design, validation_labels[:, label]
            )
            for label in np.flatnonzero(~self.goals.is_amount)
        }
        logits = np.full((len(split.test), len(self.goals.names)), np.nan)
        for span in spool.slices(len(split.test), _ROWS_AT_ONCE):
            design = tested._design(split.test[span])
            for label, predict in regressions.items():
                logits[span, label] = predict(design)
        return logits

    def _design(self, positions: np.ndarray) -> scipy.sparse.csr_array:
        """The same inputs for a linear model: the numbers, and a column for each table row."""
        features = self.transforms.apply(self.rows.features.take(positions))
        blocks = [scipy.sparse.csr_array(features.numbers.astype(np.float64))]
        for table, cells in cells_as_rows(features, self.vocabularies).items():
            empty = np.flatnonzero(cells.counts == 0)
            rows = np.append(np.repeat(np.arange(len(positions)), cells.counts), empty)
            columns = np.append(cells.keys, np.full(len(empty), MISSING))
            shape = len(positions), RESERVED_ROWS + len(self.vocabularies[table])
            blocks.append(
                scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)
            )
        return scipy.sparse.hstack(blocks, format="csr")
