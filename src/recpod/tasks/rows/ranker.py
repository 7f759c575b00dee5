"""A loaded ranking model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recpod.bundle.format import Bundle
from recpod.bundle.restoring import reading_config, restore, stored_roles
from recpod.data.rows.labelled import Features, read_features
from recpod.data.rows.transforms import Transforms
from recpod.errors import RecpodError, suggest
from recpod.io import sources
from recpod.io.frame import Frame
from recpod.io.settings import DataConfig
from recpod.store.kernels.group import Group
from recpod.store.settings import Tiers
from recpod.tasks.rows.scoring.packed import Packed
from recpod.tasks.rows.scoring.scorer import RankingScorer, probabilities

log = logging.getLogger(__name__)


class Ranker:
    """Gives each row's probability. `recpod.load` makes one."""

    def __init__(self, bundle: Bundle, tiers: Tiers) -> None:
        self.bundle, self.roles = bundle, stored_roles(bundle)
        self.config, self.spellings = reading_config(bundle, None), bundle.manifest["spellings"]
        transforms = Transforms.from_json(bundle.manifest["transforms"])
        width = bundle.manifest["config"]["width"]
        model = restore(bundle, len(transforms.numeric), len(transforms.tables))
        self.tables, missing = bundle.tables(tiers)
        group = Group([self.tables[name] for name in transforms.tables], width)
        vectors = np.array([missing[name] for name in transforms.tables], np.float32)
        self.scorer = RankingScorer(model, transforms, group.lookup, vectors.reshape(-1, width))

    def predict(self, data: Any, *, settings: Mapping[str, Any] | None = None) -> np.ndarray:
        """One float32 probability for each row of `data`, in its order.

        `data` needs the feature columns of training, and no label. `settings` takes `data.`
        settings for a file that is written differently from the training data.

            recpod.load("run").predict("tomorrow.csv")
        """
        logits, unknown = self.scorer.score(self.features(data, settings))
        if unknown.any():
            log.info(f"{unknown.sum():,} ids were rare or absent in training, and share a vector.")
        return probabilities(logits)

    def dense_inputs(
        self, data: Any, *, settings: Mapping[str, Any] | None = None
    ) -> dict[str, np.ndarray]:
        """What the model's ONNX export takes for `data`: `numbers`, and looked-up `vectors`."""
        packed = Packed.of(self.features(data, settings))
        numbers, vectors, _ = self.scorer.inputs(packed, len(packed.numbers))
        inputs = {"numbers": numbers, "vectors": vectors}
        return {name: array for name, array in inputs.items() if array.shape[1]}

    def features(self, data: Any, settings: Mapping[str, Any] | None = None) -> Features:
        config = replace(reading_config(self.bundle, settings), skip_bad=False)  # a row each
        return read_features(self.read(data, config), self.roles, config, self.spellings)

    def read(self, data: Any, config: DataConfig, *also: str) -> Frame:
        """`data` under the column names of training. It must have the features and `also`."""
        names = [column["name"] for column in self.bundle.manifest["source_columns"]]
        frame = sources.read(data, replace(config, layout="table"), names)
        for layout in (names, [name for name in names if name != self.roles.label]):
            if not frame.named and len(layout) == len(frame.names):
                frame = replace(frame, table=frame.table.rename_columns(layout), named=True)
        if not frame.named:
            raise RecpodError(
                f"{frame.source} has no header and {len(frame.names)} columns, and the training "
                f"data had {len(names)}. Keep those columns, with or without the label."
            )
        for name in (*self.roles.features, *also):
            if not frame.has(name):
                hint = suggest(name, frame.names)
                raise RecpodError(f"{frame.source} lacks the model's column {name!r}. {hint}")
            if name in frame.lacking:
                raise RecpodError(f"{frame.lacking[name]} lacks the model's column {name!r}.")
        return frame
