"""A sequence model's scores and the signals', as one.

    score = prior + lift weight * lift + sequence weight * personal score

The personal score is the sequence model's logit less what it gives the item for an average user.
So what is popular comes from the signals alone, which know it as of now. A new item has no lift,
so its sequence weight is 1, unless the signals are asked alone.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from recpod.bundle.format import Bundle
from recpod.data.events.histories import Histories
from recpod.kernel_cache import frozen, kernel
from recpod.schema import AnyArray
from recpod.tasks.next_item.signals.model import Lifts, Signals
from recpod.tasks.next_item.signals.snapshot import Snapshot

FILE = "signals.safetensors"
LIFT, SEQUENCE = range(2)


class Weights(NamedTuple):
    lift: float
    sequence: float


SIGNALS_ALONE = Weights(1, 0)


class BlendInputs(NamedTuple):
    """What a compiled scorer needs, for `rows` histories and `n` candidates."""

    mean_states: AnyArray  # [rows, width], all alike
    sequence_weights: AnyArray  # [rows, 1], or [rows, n] for a model that can have new items
    signal_scores: AnyArray  # [rows, n]


@dataclass(frozen=True)
class Blend:
    signals: Signals
    mean_state: np.ndarray
    """The sequence model's state for an average user."""
    weights: np.ndarray
    """A row of `Weights` for each question."""

    def weighted(self, weights: Weights) -> "Blend":
        return replace(self, weights=np.array([weights] * len(self.weights), np.float32))

    def with_snapshot(self, snapshot: Snapshot) -> "Blend":
        return replace(self, signals=replace(self.signals, snapshot=snapshot))

    def of(self, histories: Histories) -> "Blended":
        questions = self.signals.questions(histories)
        return Blended(self, questions, self.signals.lifts(histories, questions))

    @functools.cached_property
    def best_first(self) -> np.ndarray:
        """The catalogue in the order of each question's priors, and lastly of the trend."""
        scores = np.vstack([self.signals.priors, self.signals.snapshot.trend])
        return np.argsort(-scores, axis=1, kind="stable").astype(np.int32)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self.signals.to_arrays() | {"mean_state": self.mean_state}

    @staticmethod
    def of_bundle(bundle: Bundle) -> "Blend | None":
        if FILE not in bundle.manifest["files"]:
            return None
        arrays = safetensors.numpy.load_file(bundle.path / FILE)
        signals = Signals.from_arrays(arrays, with_own=bundle.manifest["seen"] == "allow")
        return Blend(signals, arrays["mean_state"], np.array(bundle.manifest["blend"], np.float32))


@dataclass(frozen=True)
class Blended:
    """A blend's share in the scores of some histories."""

    blend: Blend
    questions: np.ndarray
    lifts: Lifts

    def __getitem__(self, rows: slice | np.ndarray) -> "Blended":
        lifts = self.lifts._replace(starts=self.lifts.starts[rows], ends=self.lifts.ends[rows])
        return Blended(self.blend, self.questions[rows], lifts)

    def inputs(self, candidates: np.ndarray) -> BlendInputs:
        """`candidates` are sorted, with a row for each history or one for all."""
        weights = self.blend.weights[self.questions]
        arrays = self.blend.signals.priors, self.questions, weights, *self.lifts
        scores = _signal_scores(*map(frozen, (candidates.astype(np.int32, copy=False), *arrays)))
        mean_states = np.tile(self.blend.mean_state, (len(scores), 1))
        sequence_weights = weights[:, SEQUENCE, None]
        if self.blend.signals.new_items:
            is_new = self.blend.signals.is_new[candidates]
            sequence_weights = np.where(is_new, np.sign(sequence_weights), sequence_weights)
        return BlendInputs(mean_states, sequence_weights, scores)


@kernel
def _signal_scores(
    candidates: np.ndarray,
    priors: np.ndarray,
    questions: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    lifted: np.ndarray,
    lifts: np.ndarray,
) -> np.ndarray:
    scores = np.empty((len(questions), candidates.shape[1]), np.float32)
    for row, question in enumerate(questions):
        items = candidates[row % len(candidates)]
        for column, item in enumerate(items):
            scores[row, column] = priors[question, item]
        for entry in range(starts[row], ends[row]):
            column = np.searchsorted(items, lifted[entry])
            while column < len(items) and items[column] == lifted[entry]:
                scores[row, column] += weights[row, LIFT] * lifts[entry]
                column += 1
    return scores
