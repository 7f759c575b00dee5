"""`recpod evaluate`: a finished run's scores, or its model's on other data."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recpod.bundle.format import METRICS, Bundle, find_bundle
from recpod.errors import RecpodError
from recpod.evaluation.evaluate import evaluate
from recpod.fs.folder import Folder
from recpod.io.cells.times import isoformat
from recpod.tasks.predictor import OtherData, Settings
from recpod.tasks.registry import load
from recpod.training.run_folder import read_json

log = logging.getLogger(__name__)


def stored_scores(run: Path, settings: Settings) -> dict[str, Any]:
    if Bundle(find_bundle(run)).source == run or settings:
        raise RecpodError("Give the data to score: only a run holds scores, under its settings.")
    return read_json(Folder(run), METRICS)


def score_other_data(run: Path, data: Any, settings: Settings) -> dict[str, Any]:
    predictor = load(run)
    manifest = predictor.bundle.manifest
    other = predictor.read_other_data(data, settings)
    _warn_if_trained_on(manifest, other, is_split_alike=not settings)
    evaluator = predictor.evaluator(other.content, other.config)
    findings = evaluate(evaluator, other.split, with_validation=False)
    return {"model": manifest["model"], "data": other.summary, **findings.scores}


def _warn_if_trained_on(
    manifest: Mapping[str, Any], other: OtherData, is_split_alike: bool
) -> None:
    is_training_data = other.summary["fingerprint"] == manifest["fingerprint"]
    if is_training_data and (manifest["refitted"] or manifest["warm_start"]):
        log.warning(
            "The model was refitted or warm-started on this data, so it has been trained on rows "
            "that are scored here. Its run holds the fair scores."
        )
    times, until = other.content.times, manifest["trained_until"]
    if times is None or until is None or (is_training_data and is_split_alike):
        return
    if early := int((times[other.split.test] <= until).sum()):
        log.warning(
            f"{early:,} cases are no later than {isoformat(until)}, when the training data ends. "
            "The model may have been trained on them."
        )
