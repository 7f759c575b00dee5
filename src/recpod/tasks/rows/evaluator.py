"""Scoring held-out rows, beside a logistic regression on the same inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
import scipy.special

from recpod.data.rows.labelled import LabelledRows
from recpod.data.rows.transforms import Transforms
from recpod.data.split import Split
from recpod.distributed.devices import Devices
from recpod.evaluation.evaluate import Evaluator, Scores, SplitResults, sample
from recpod.evaluation.labels import LOGISTIC_ROWS, label_cases, label_lead, logistic_regression
from recpod.evaluation.metrics.clicks import click_metrics
from recpod.io import spool
from recpod.keys.index import KeyIndex
from recpod.schema import MISSING, RESERVED_ROWS
from recpod.tasks.rows.batches import cells_as_rows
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
    base_rate: float
    devices: Devices | None = None
    """If the hosts share the work."""

    def score(self, positions: np.ndarray) -> Scores:
        logits, _ = self._logits(positions)
        return click_metrics(logits, self.rows.labels[positions])

    def test(self, split: Split) -> SplitResults:
        tested = replace(self, rows=split.tested(self.rows))
        labels = tested.rows.labels[split.test]
        logits, unknown_ids = tested._logits(split.test)
        rivals = {}
        if len(split.train) and not (self.devices and self.devices.hosts.rank):
            rivals["logistic_regression"] = self._logistic(split, tested)
        rivals["base_rate"] = np.full(len(labels), np.log(self.base_rate / (1 - self.base_rate)))
        baselines: dict[str, Scores] = {n: click_metrics(r, labels) for n, r in rivals.items()}
        cases = label_cases(split.test, logits[:, None], labels[:, None])
        parts: dict[str, Scores] = {"test": click_metrics(logits, labels)}
        lead = label_lead(logits, rivals, labels)
        return SplitResults(parts, baselines, {"unknown_ids": unknown_ids}, cases, lead)

    def _logits(self, positions: np.ndarray) -> tuple[np.ndarray, int]:
        """With the number of ids that have no vector of their own."""
        scored = [self._shared_logits(part) for part in spool.parts(positions, _ROWS_AT_ONCE)]
        logits, unknown = zip(*scored, strict=True)
        return np.concatenate(logits), sum(int(counts.sum()) for counts in unknown)

    def _shared_logits(self, positions: np.ndarray) -> list[np.ndarray]:
        def score(share: slice | np.ndarray) -> list[np.ndarray]:
            return list(self.scorer.score(self.rows.features.take(positions[share])))

        return self.devices.share_out(len(positions), score) if self.devices else score(slice(None))

    def _logistic(self, split: Split, tested: "RowEvaluator") -> np.ndarray:
        train, validation = split.train[-LOGISTIC_ROWS:], sample(split.validation, VALIDATION_ROWS)
        labels = self.rows.labels
        predict = logistic_regression(
            self._design(train), labels[train], self._design(validation), labels[validation]
        )
        parts = spool.parts(split.test, _ROWS_AT_ONCE)
        return np.concatenate([predict(tested._design(part)) for part in parts])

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
