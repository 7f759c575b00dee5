"""The Python calls of a loaded model of labelled rows."""

from typing import Any

import numpy as np

from recpod.python_errors import naming_arguments
from recpod.tasks.predictor import BatchRequest, Settings
from recpod.tasks.rows.predictor import RowPredictor


class Ranker(RowPredictor):
    """A loaded model of labelled rows. `recpod.load` returns one."""

    @naming_arguments()
    def predict(self, data: Any, *, settings: Settings = None) -> np.ndarray:
        """Return a float32 probability for each row of `data`, or one for each row and label.

        `data` needs the feature columns of training, but no label. If a file is written differently
        from the training data, describe it with `data.` settings.

            recpod.load("run").predict("tomorrow.csv")
        """
        return self.as_array(self.score_batch(BatchRequest(data, settings)))

    def dense_inputs(self, data: Any, *, settings: Settings = None) -> dict[str, np.ndarray]:
        """Return the inputs of the model's ONNX export: `numbers`, `vectors` and any history."""
        inputs = self._dense_inputs(self.read_rows(data, settings))
        return {name: array for name, array in inputs.items() if array.shape[1]}
