"""`recpod evaluate`: a finished run's scores, or its model's on other data."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recpod.bundle.format import METRICS, Bundle, find_bundle
from recpod.bundle.restoring import reading_config
from recpod.data import prepared
from recpod.data.dataset import load_dataset, read_content
from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import BLOCK, LabelledRows
from recpod.data.split import Split, split_events, split_rows
from recpod.errors import RecpodError
from recpod.evaluation.metrics.clicks import click_metrics
from recpod.fs.folder import Folder
from recpod.io.cells.times import isoformat
from recpod.io.settings import DataConfig
from recpod.io.spool import parts
from recpod.tasks.actions.evaluator import ActionCases
from recpod.tasks.actions.ranker import ActionRanker
from recpod.tasks.next_item.evaluator import (
    Judged,
    base_rate_scores,
    check_both_labels,
    evaluate_events,
    lay_out,
)
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.registry import load
from recpod.tasks.rows.ranker import Ranker
from recpod.training.run_folder import read_json

log = logging.getLogger(__name__)


def rescore(run: Path, data: Any, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if data is None:
        if Bundle(find_bundle(run)).source == run or settings:
            raise RecpodError(
                "Give the data to score: only a run holds scores, under its settings."
            )
        return read_json(Folder(run), METRICS)
    loaded = load(run)
    model = {"model": loaded.bundle.manifest["model"]}
    if isinstance(loaded, Ranker):
        return model | _rescore_rows(loaded, data, settings)
    if isinstance(loaded, ActionRanker):
        return model | _rescore_actions(loaded, data, settings)
    return model | _rescore_events(loaded, data, settings)


def _rescore_events(
    loaded: Recommender, data: Any, settings: Mapping[str, Any] | None
) -> dict[str, Any]:
    config = reading_config(loaded.bundle, settings)
    if config.seen != loaded.scorer.seen:
        raise RecpodError("data.seen is part of the model. Train another run to change it.")
    summary, events, split = _read_events(loaded.bundle, data, config)
    parts, baselines, protocol, _ = evaluate_events(Judged.of(loaded), events, split, config)
    return {"data": summary, "protocol": protocol, **lay_out(parts, baselines)}


def _rescore_actions(
    loaded: ActionRanker, data: Any, settings: Mapping[str, Any] | None
) -> dict[str, Any]:
    config = reading_config(loaded.bundle, settings)
    if len(config.actions) != len(loaded.actions):
        raise RecpodError(f"The model has {len(loaded.actions)} actions. Give as many.")
    summary, events, split = _read_events(loaded.bundle, data, config)
    cases = ActionCases(events, config.actions, loaded.index)
    rates = loaded.bundle.manifest["base_rates"]
    test, baselines, protocol, _ = cases.evaluate(loaded.scorer, split, rates, config)
    return {"data": summary, "protocol": protocol, **lay_out({"test": test}, baselines)}


def _read_events(bundle: Bundle, data: Any, config: DataConfig) -> tuple[Any, EventLog, Split]:
    dataset = load_dataset(data, config, "events")
    events = dataset.content
    assert isinstance(events, EventLog)
    split = split_events(events, config)
    _warn_if_early(bundle, None if events.times is None else events.times[split.test])
    _warn_if_learned(bundle, dataset.summary["fingerprint"])
    return dataset.summary, events, split


def _warn_if_early(bundle: Bundle, times: np.ndarray | None) -> None:
    until = bundle.manifest["trained_until"]
    if times is not None and until is not None and times.min() <= until:
        log.warning(
            f"{(times <= until).sum():,} cases are no later than {isoformat(until)}, when the "
            "training data ends. The model may have been trained on them."
        )


def _warn_if_learned(bundle: Bundle, fingerprint: str) -> None:
    facts = bundle.manifest
    if fingerprint == facts["fingerprint"] and (facts["refitted"] or facts["warm_start"]):
        log.warning(
            "The model was refitted or warm-started on this data, so it has been trained on rows "
            "that are scored here. Its run holds the fair scores."
        )


def _rescore_rows(loaded: Ranker, data: Any, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    config, roles, manifest = (
        reading_config(loaded.bundle, settings),
        loaded.roles,
        loaded.bundle.manifest,
    )
    assert roles.label
    if prepared.find(data):
        dataset = load_dataset(data, config, "rows", roles, loaded.spellings)
        rows, summary = dataset.content, dataset.summary
    else:
        frame = loaded.read(data, config, roles.label)
        time = roles.time if roles.time in frame.names else None
        rows, summary, *_ = read_content(frame, replace(roles, time=time), config, loaded.spellings)
        summary["fingerprint"] = rows.fingerprint()
    assert isinstance(rows, LabelledRows)
    if summary["fingerprint"] == manifest["fingerprint"]:  # only the test rows are new to it
        _warn_if_learned(loaded.bundle, manifest["fingerprint"])
        split = split_rows(rows, reading_config(loaded.bundle, None))
        scored, protocol = split.test, split.protocol
    else:
        _warn_if_early(loaded.bundle, rows.times)
        scored, protocol = np.arange(len(rows.labels)), {"split": "none: every row"}
    labels = rows.labels[scored]
    check_both_labels(rows.positives(scored), len(scored), roles.label, "the rows")
    found = (loaded.scorer.score(rows.features.take(part)) for part in parts(scored, BLOCK))
    logits, unknown = map(np.concatenate, zip(*found, strict=True))
    test = click_metrics(logits, labels)
    baselines = {"base_rate": base_rate_scores(manifest["base_rate"], labels)}
    facts = {"test_cases": len(labels), "unknown_ids": int(unknown.sum())}
    return {"data": summary, "protocol": protocol | facts, **lay_out({"test": test}, baselines)}
