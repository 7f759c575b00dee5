"""The models without gradients as baselines: tuned on validation, and fitted on all before test."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from recpod.data.events.histories import Catalogue
from recpod.data.events.log import EventLog
from recpod.data.split import Split
from recpod.errors import RecpodError
from recpod.evaluation.lists import mean_ndcg
from recpod.keys.index import KeyIndex
from recpod.models.base import DataStats, FittedModel, Interactions, ModelConfig, SequenceModel
from recpod.models.registry import MODELS
from recpod.models.spec import ModelSpec
from recpod.schema import Seen
from recpod.tasks.next_item.batches import TrainingEvents
from recpod.tasks.next_item.evaluation.list_cases import ListCases
from recpod.tasks.next_item.scoring.fitted import FittedScorer
from recpod.tasks.next_item.scoring.scorer import SequenceScorer
from recpod.tasks.next_item.tuning import suitable_baselines, tune

log = logging.getLogger(__name__)

_MOST_EVENTS, _MOST_ITEMS = 1 << 21, 100_000
"""Of a larger log, a baseline is given a sample of the users, and their most frequent items."""


@dataclass(frozen=True)
class FittingData:
    """Some events of a log, as a model without gradients is given them."""

    catalogue: Catalogue
    events: Interactions
    seen: Seen

    @staticmethod
    def of(
        events: EventLog, positions: np.ndarray, catalogue: Catalogue, seen: Seen
    ) -> "FittingData":
        targets = TrainingEvents.of(events, positions, None, catalogue).targets(events.scratch)
        return FittingData(catalogue, targets.interactions(catalogue.counts), seen)

    @staticmethod
    def bounded(events: EventLog, positions: np.ndarray, seen: Seen) -> "FittingData":
        positions = events.of_some_users(positions, _MOST_EVENTS)
        whole, kept = Catalogue.of(events, positions, events.is_target), slice(_MOST_ITEMS)
        catalogue = Catalogue(whole.ids[kept], KeyIndex(whole.index.keys[kept]), whole.counts[kept])
        return FittingData.of(events, positions, catalogue, seen)

    @property
    def stats(self) -> DataStats:
        has_times, lengths = self.events.seconds is not None, np.diff(self.events.starts)
        return DataStats(has_times, lengths=lengths, items=len(self.events.counts), seen=self.seen)

    def scorer(self, name: str, model: FittedModel) -> FittedScorer:
        return FittedScorer(name, model, self.catalogue.counts, self.seen)

    def fitted(self, spec: ModelSpec, config: ModelConfig) -> FittedScorer | SequenceScorer:
        assert spec.fit
        model = spec.restore(config, (), checked_weights(spec.name, spec.fit(config, self.events)))
        if isinstance(model, FittedModel):
            return self.scorer(spec.name, model)
        assert isinstance(model, SequenceModel)
        counts = self.catalogue.counts
        return SequenceScorer(model, counts[:, None].astype(np.float32), counts, self.seen)

    def tuned(self, spec: ModelSpec, config: ModelConfig, cases: ListCases | None) -> ModelConfig:
        """Without cases, each open setting keeps the first value that would be tried."""
        if cases is None:
            return tune(spec, config, self.stats, self.events, lambda model: 0.0)
        histories, targets = cases.asked(self.catalogue, timed=True)

        def score(model: FittedModel) -> float:
            return mean_ndcg(self.scorer(spec.name, model).ranks(histories, targets), cases.lists)

        return tune(spec, config, self.stats, self.events, score)


def simple_methods(
    events: EventLog, split: Split, validation: ListCases | None, seen: Seen, leave_out: str
) -> Iterator[tuple[str, FittedScorer | SequenceScorer, Catalogue]]:
    """Each one that suits the data, by its name."""
    training = known = FittingData.bounded(events, split.train, seen)
    if not len(training.events.items):
        return
    if split.periods:
        known = FittingData.bounded(events, split.before_test(events), seen)
    names = [*suitable_baselines(training.stats), "markov"]
    if not training.stats.has_times:
        names.append("popularity")
    for spec in (MODELS[name] for name in names if name != leave_out):
        log.info(f"Tuning and scoring the baseline {spec.name}.")
        config = training.tuned(spec, spec.config(), validation)
        yield spec.name, known.fitted(spec, config), known.catalogue


def checked_weights(model: str, weights: Any) -> dict[str, np.ndarray]:
    def is_array(value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim > 0

    if not isinstance(weights, Mapping) or not all(
        isinstance(name, str) and is_array(array) for name, array in weights.items()
    ):
        raise RecpodError(
            f"The `fit` of {model} must return a dict from names to NumPy arrays of numbers, each "
            "with at least one axis."
        )
    return dict(weights)
