"""The Python calls of a loaded model of labelled rows."""

from typing import Any

import numpy as np

from recpod.python_errors import naming_arguments
from recpod.tasks.predictor import BatchRequest, Settings
from recpod.tasks.rows.predictor import RowPredictor


class Ranker(RowPredictor):
    """Gives each row's probability. `recpod.load` makes one."""

    @naming_arguments()
    def predict(self, data: Any, *, settings: Settings = None) -> np.ndarray:
        """One float32 probability for each row of `data`, in its order, or one for each label.

        `data` needs the feature columns of training, and no label. `settings` takes `data.`
        settings for a file that is written differently from the training data.

            recpod.load("run").predict("tomorrow.csv")
        """
        return self.as_array(self.score_batch(BatchRequest(data, settings)))

    def dense_inputs(self, data: Any, *, settings: Settings = None) -> dict[str, np.ndarray]:
        """What the model's ONNX export takes for `data`: `numbers`, `vectors` and any history."""
        inputs = self._dense_inputs(self.read_rows(data, settings))
        return {name: array for name, array in inputs.items() if array.shape[1]}
