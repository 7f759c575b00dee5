"""Fitting the signals beside a trained sequence model, and weighing the two on validation."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import scipy.optimize

from recpod.data.events.histories import Catalogue
from recpod.data.events.log import EventLog
from recpod.data.split import Split
from recpod.keys.index import KeyIndex
from recpod.schema import RESERVED_ROWS, SECOND, UNKNOWN, Seen
from recpod.tasks.histories.task import ITEMS
from recpod.tasks.next_item.batches import TrainingEvents
from recpod.tasks.next_item.scoring.fetched import FetchingScorer
from recpod.tasks.next_item.signals.blend import PRIOR, Blend
from recpod.tasks.next_item.signals.fitting import (
    FEWEST_CASES,
    Choices,
    examples_of,
    fit_networks,
    sample_choices,
)
from recpod.tasks.next_item.signals.model import Signals
from recpod.tasks.next_item.signals.network import Examples
from recpod.tasks.next_item.signals.snapshot import Question, Snapshot
from recpod.training.step import TrainedModel

log = logging.getLogger(__name__)

_MOST_EVENTS = 1 << 22
_WEIGHED_CASES, _SAMPLED_ITEMS, _AVERAGED_STATES = 1500, 256, 500
_USUAL_WEIGHTS = np.array([[1.0, 0.3, 0.7], [1.0, 1.0, 0.0]])
"""By question. With few validation cases, the weights stay near these."""
_PULL = 5.0
_LOWEST_PRIOR_WEIGHT = 0.1
_LATE_ITEM_BIAS = -20.0


@dataclass(frozen=True)
class Blender:
    """Times are nanoseconds. Every host must make each call."""

    events: EventLog
    catalogue: Catalogue
    seen: Seen
    horizon: int
    seed: int
    served: TrainedModel

    def fit(self, until: int, users_return: bool) -> Blend | None:
        """From the events before `until`, with the usual weights. None if they are too few."""
        log.info("Fitting the signals: what is popular now, bought again and bought together.")
        events = self._events_before(until)
        snapshot = self._snapshot(events, until)
        asked = list(Question) if users_return else [Question.NEXT_EVENT]
        networks = fit_networks(events, snapshot, asked, self.seen == "allow", self.seed)
        if Question.NEXT_EVENT not in networks:
            return None
        signals = Signals(snapshot, networks, self.seen == "allow")
        scorer, weights = self._scorer(), _USUAL_WEIGHTS[: len(networks)].astype(np.float32)
        mean_state = scorer.states(events.latest_histories(_AVERAGED_STATES)).mean(0)
        return Blend(signals, mean_state, weights)

    def weigh(self, blend: Blend, until: int) -> Blend:
        """With the weights that best explain what happened from its `now` to `until`."""
        events, weights = self._events_before(until), blend.weights.copy()
        signals, random = blend.signals, np.random.default_rng(self.seed)
        period = signals.snapshot.now, -(-until // SECOND)
        for question in signals.networks:
            choices = sample_choices(events, *period, question, _WEIGHED_CASES, random)
            if len(choices.histories) >= FEWEST_CASES:
                examples = self._terms(blend, choices, question, random)
                weights[question] = _best_weights(examples, _USUAL_WEIGHTS[question])
        agreed = self.served.devices.hosts.gather("weighing the signals", weights.tolist())[0]
        return replace(blend, weights=np.array(agreed, np.float32))

    def recount(self, blend: Blend, until: int) -> Blend:
        """The same networks and weights, with the counts as they stood at a later time."""
        snapshot = self._snapshot(self._events_before(until), until)
        return replace(blend, signals=replace(blend.signals, snapshot=snapshot))

    def _terms(
        self, blend: Blend, choices: Choices, question: Question, random: np.random.Generator
    ) -> Examples:
        """Each row's signals are the three terms of its score."""
        signals, histories = blend.signals, choices.histories
        items, examples = examples_of(
            choices, signals.snapshot, question, signals.with_own, _SAMPLED_ITEMS, random
        )
        if question == Question.NEXT_EVENT:  # as a caller asks who gives no request time
            signals = replace(signals, networks={question: signals.networks[question]})
        personal = self._scorer().scores_of(
            histories,
            np.split(items, examples.bounds[1:-1]),
            replace(blend, signals=signals).weighted(0, 0, 1),
        )
        priors = signals.priors[question, items]
        lifts = signals.networks[question].logits(examples.signals) - priors
        is_eligible = np.isfinite(personal)
        return Examples(
            examples.bounds,
            np.stack([priors, lifts, np.where(is_eligible, personal, 0)], 1),
            np.where(is_eligible, examples.offsets, -1e4),
            examples.labels * is_eligible,
        )

    def _scorer(self) -> FetchingScorer:
        return FetchingScorer(self.served, self.catalogue.counts, self.seen)

    def _events_before(self, until: int) -> TrainingEvents:
        positions = self.events.of_some_users(self.events.before(until), _MOST_EVENTS)
        return TrainingEvents.of(self.events, positions, None, self.catalogue)

    def _snapshot(self, events: TrainingEvents, until: int) -> Snapshot:
        now, horizon = -(-until // SECOND), max(self.horizon // SECOND, 1)
        return Snapshot.of(events, len(self.catalogue.counts), now, horizon)


def with_late_items(catalogue: Catalogue, events: EventLog, split: Split) -> Catalogue:
    """Those that first occur in the validation period. Only the signals know them."""
    known = Catalogue.of(events, split.before_test(events))
    is_late = catalogue.index.find(known.index.keys) < 0
    ids = pa.concat_arrays([catalogue.ids, known.ids.filter(is_late).cast(catalogue.ids.type)])
    keys = np.append(catalogue.index.keys, known.index.keys[is_late])
    return Catalogue(ids, KeyIndex(keys), np.pad(catalogue.counts, (0, is_late.sum())))


def with_late_vectors(trained: TrainedModel, first_late: int) -> TrainedModel:
    """A late item has no personal score, and the sequence model alone ranks it last."""

    def read(wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if ITEMS not in wanted:
            return trained.read(wanted)
        is_late = wanted[ITEMS] >= RESERVED_ROWS + first_late
        vectors = trained.read({ITEMS: np.where(is_late, UNKNOWN, wanted[ITEMS])})[ITEMS]
        if not is_late.any():
            return {ITEMS: vectors}
        late = np.append(np.zeros(vectors.shape[-1] - 1), _LATE_ITEM_BIAS).astype(vectors.dtype)
        return {ITEMS: np.where(is_late[..., None], late, vectors)}

    return trained._replace(read=read)


def _best_weights(examples: Examples, usual: np.ndarray) -> np.ndarray:
    """Softmax regression on the three terms. Only their ratios matter, so the prior's becomes 1."""
    firsts, terms = examples.bounds[:-1], examples.signals.astype(float)
    owners = np.repeat(np.arange(len(firsts)), np.diff(examples.bounds))
    chosen = np.add.reduceat(examples.labels, firsts)[owners]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = terms @ weights + examples.offsets
        scores -= np.maximum.reduceat(scores, firsts)[owners]
        scores -= np.log(np.add.reduceat(np.exp(scores), firsts))[owners]
        gradient = (chosen * np.exp(scores) - examples.labels) @ terms
        shift = weights - usual
        return _PULL * shift @ shift - examples.labels @ scores, gradient + 2 * _PULL * shift

    bounds = [(_LOWEST_PRIOR_WEIGHT, None), (0, None), (0, None)]
    weights = scipy.optimize.minimize(loss, usual, jac=True, bounds=bounds).x
    return weights / weights[PRIOR]
