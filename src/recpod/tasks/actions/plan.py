"""Training on an event log's actions: from the split to the bundle and its scores."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from recpod.bundle import heldout
from recpod.bundle.format import Contents
from recpod.config import with_defaults
from recpod.data.dataset import Dataset
from recpod.data.events.histories import Catalogue
from recpod.data.events.log import EventLog
from recpod.data.events.windows import Windows
from recpod.data.split import split_events
from recpod.errors import RecpodError
from recpod.evaluation.findings import Findings
from recpod.keys.index import KeyIndex
from recpod.models.registry import find_loss, find_model
from recpod.models.weights import named_weights
from recpod.tasks import defaults
from recpod.tasks.actions.batches import ActionBatches, ActionLog
from recpod.tasks.actions.evaluator import ActionCases
from recpod.tasks.actions.ranker import ActionRanker
from recpod.tasks.actions.scorer import ActionScorer
from recpod.tasks.next_item.evaluator import lay_out, sample
from recpod.tasks.next_item.objective import Actions
from recpod.tasks.next_item.recommender import ITEMS
from recpod.training.settings import TrainConfig
from recpod.training.step import Trained
from recpod.training.warm_start.pretrained import load_pretrained
from recpod.training.warm_start.source import SourceRun


class ActionTask:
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
        log, names = dataset.content, dataset.config.actions
        assert isinstance(log, EventLog)
        if previous or dataset.items or dataset.config.seen:
            raise RecpodError(f"{name} takes none of --warm-start, --items and --seen.")
        self.data = data = with_defaults(dataset.config, split="last", min_count=2)
        self._split = split = split_events(log, data)
        events = np.arange(len(log.items)) if everything else split.train
        catalogue = Catalogue.of(log, events)
        self._keys = catalogue.index.keys[: max((catalogue.counts >= data.min_count).sum(), 1)]
        self._cases = cases = ActionCases(log, names, KeyIndex(self._keys))
        self._rates = cases.checked(events, "training").mean(0, np.float64).tolist()
        ended = log.times is not None and (everything or data.split == "time")
        self._until = int(log.times[events].max()) if ended else None  # type: ignore[index]
        self.heldout = heldout.of_events(log, split.validation)

        spans = np.diff(np.searchsorted(events, log.starts))
        starts, timed = np.append(0, spans[spans > 0].cumsum()), log.times is not None
        shape = defaults.LogShape(np.diff(starts), len(self._keys), timed, "exclude")
        model, train = defaults.action_defaults(model, train, shape)
        self.model = model
        assert train.batch_size
        sizes = model.max_length, train.batch_size, train.seed, train.stochastic_length
        windows = Windows(starts[:-1], shape.lengths, *sizes)
        acted = ActionLog(*(own[events] for own in cases.acted))
        self.objective = Actions(
            functools.partial(find_model(name).create, model, len(names)),
            ActionBatches(acted, starts, len(names), timed, windows),
            len(self._keys),
            model,
            find_loss(train.criterion),
        )
        self._watched = sample(split.validation, train.validation_size)
        cases.checked(self._watched, "validation")
        cases.checked(split.test, "test")
        read = np.minimum(self._watched - cases.firsts(self._watched) + 1, model.max_length).sum()
        self.train = defaults.sequence_pace(train, windows.steps_per_epoch, read / len(events))
        self.pretrained = load_pretrained(train, {ITEMS: self._keys}, {model.width}, ITEMS)
        shares = (f"{own} in {rate:.1%}" for own, rate in zip(names, self._rates, strict=True))
        self.notes = [
            f"Split {data.split}: {len(events):,} events train, {len(split.validation):,} "
            f"validate, {len(split.test):,} test.",
            f"Actions: {', '.join(shares)}. {len(self._keys):,} items have vectors of their own.",
        ]

    def validate(self, trained: Trained) -> dict[str, float]:
        scores = self._cases.score(self._scorer(trained), self._watched)
        return {name: score.value for name, score in scores.items()}

    def contents(self, trained: Trained | None) -> Contents:
        assert trained
        description = {"base_rates": self._rates, "trained_until": self._until}
        keys = {ITEMS: self._keys}
        return Contents(description, named_weights(trained.model), keys, trained.read)

    def carried(self, trained: Trained | None) -> dict[str, np.ndarray]:
        return {}

    def evaluate(self, model: ActionRanker | Trained, load: Callable[[], Any]) -> Findings:
        scorer = self._scorer(model) if isinstance(model, Trained) else model.scorer
        validation = self._cases.score(scorer, self._split.validation)
        found = self._cases.evaluate(scorer, self._split, self._rates, self.data)
        test, baselines, protocol, cases = found
        protocol["validation_cases"] = len(self._split.validation)
        scores = lay_out({"validation": validation, "test": test}, baselines)
        return Findings({"protocol": protocol, **scores}, cases)

    def _scorer(self, trained: Trained) -> ActionScorer:
        """Every host scores every case, and so reads the same rows."""

        def lookup(rows: np.ndarray) -> np.ndarray:
            distinct, places = np.unique(rows, return_inverse=True)
            return trained.read({ITEMS: distinct})[ITEMS][places.reshape(rows.shape)]

        if trained.large:
            return ActionScorer(trained.model, lookup)
        whole = lookup(np.arange(self.objective.tables[0].rows))
        return ActionScorer(trained.model, whole.__getitem__)
