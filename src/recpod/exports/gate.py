"""Whether a run is fit to go live: against its baselines, and against the version it replaces."""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.bundle import deltas, heldout, scorecard
from recpod.bundle.format import METRICS, OTHER_SPLITS, SELECTION, Bundle, find_bundle
from recpod.bundle.scorecard import Scorecard
from recpod.errors import RecpodError, quote
from recpod.evaluation.comparison import (
    BY_GUESSING,
    ENOUGH_USERS,
    FEWEST_USERS,
    SINGLE_CASES,
    Comparison,
)
from recpod.evaluation.lists import HORIZON, NEXT_STEP, NEXT_VISIT, QUESTIONS, TWO_STAGES
from recpod.evaluation.metrics.estimate import Estimate
from recpod.exports import destination
from recpod.fs.folder import Folder, ObjectFolder, open_folder
from recpod.fs.mirror import local_copy, mirror
from recpod.io.settings import SPLITTING
from recpod.schema import SECOND
from recpod.tasks.registry import predictor_of, task_of
from recpod.training.run_folder import read_json

log = logging.getLogger(__name__)

_MOST_LOST_IDS, _LEAST_DATA = 1 / 3, 1 / 2
_LOG_LOSS = "logloss"
_QUESTIONS = {
    HORIZON: "lists for the next days",
    NEXT_VISIT: "lists for the next visit",
    NEXT_STEP: "lists for the next step",
    SINGLE_CASES: "single cases",
}
_SAME_CASES = ("split", "test_from", "test_cases", "test_file")


class Finding(NamedTuple):
    text: str
    refuses: bool = False


@dataclass(frozen=True)
class Candidate:
    """What is to be exported. A bare bundle has no metrics."""

    path: Path
    """As the user gave it, perhaps on object storage."""
    bundle: Bundle
    metrics: Mapping[str, Any] | None

    @staticmethod
    def of(path: Path, local: Path) -> "Candidate":
        bundle = Bundle(find_bundle(local))
        is_run = bundle.source != local
        return Candidate(path, bundle, read_json(Folder(local), METRICS) if is_run else None)

    @property
    def lead(self) -> Mapping[str, Any] | None:
        """Over the best baseline. Release 0.1.0 recorded none."""
        return self.metrics and self.metrics.get("headline", self.metrics.get("lead"))

    @property
    def card(self) -> Scorecard | None:
        if self.metrics is None:
            return None
        metrics, data, protocol = self.metrics, self.metrics["data"], self.metrics["protocol"]
        metric = next(name for name in BY_GUESSING if name in metrics["test"])
        sections = {name: metrics[name] for name in QUESTIONS if name in metrics}
        return Scorecard(
            self.bundle.manifest["sha256"],
            max(data["rows"], protocol.get("earlier_rows", 0)),
            data.get("last_time"),
            " ".join([data["fingerprint"], *(str(protocol.get(fact)) for fact in _SAME_CASES)]),
            self.lead["users"] if self.lead else protocol["test_cases"],
            metric,
            {
                name: [section["test"][metric], *section["intervals"]["test"][metric]]
                for name, section in (sections | {SINGLE_CASES: metrics}).items()
                if not protocol.get("trained_on")
            },
        )


def check(new: Candidate, model: Folder) -> None:
    """Says what it found, and raises if any of it speaks against the export."""
    findings = [*_against_baselines(new), *_against_version(new, model)]
    for finding in findings:
        if not finding.refuses:
            log.info(finding.text)
    if reasons := [finding.text for finding in findings if finding.refuses]:
        remedy = "Check the run's data and settings, or give --force to export it anyway."
        raise RecpodError(
            "\n".join([f"{open_folder(new.path)} was not exported.", *reasons, remedy])
        )


def _against_baselines(new: Candidate) -> Iterator[Finding]:
    card, metrics = new.card, new.metrics
    if not (card and metrics):
        yield Finding("A bundle holds no test cases, so its scores are not checked. A run's are.")
        return
    if not (metrics["train"]["steps"] and card.scores):  # a simple model is the user's choice
        return
    if new.lead:
        rival, result = new.lead["rival"], Comparison.of_lead(new.lead)
    else:
        rivals, metric = metrics["baselines"], card.metric
        rival = max(rivals.keys() - {"previous_run"}, key=lambda name: rivals[name][metric])
        best = Estimate(rivals[rival][metric], *metrics["intervals"]["baselines"][rival][metric])
        result = Comparison.unpaired(metric, Estimate(*card.scores[SINGLE_CASES]), best, card.users)
    yield _judged(f"the baseline {rival}", result)
    if not new.bundle.manifest["data"].get("weight_col"):  # weights move probabilities on purpose
        yield from _miscalibrated(metrics)
    if TWO_STAGES in metrics:
        yield _judged("its retriever alone", Comparison.of_lead(metrics[TWO_STAGES]))


def _miscalibrated(metrics: Mapping[str, Any]) -> Iterator[Finding]:
    """AUC does not show it. Even a constant probability should have no clearly lower log loss."""
    spans, loss = metrics["intervals"], metrics["test"].get(_LOG_LOSS)
    rivals = [span for name, span in spans["baselines"].items() if name != "previous_run"]
    highest = max((span[_LOG_LOSS][1] for span in rivals if _LOG_LOSS in span), default=None)
    if highest is not None and spans["test"][_LOG_LOSS][0] > highest:
        text = f"Its probabilities are off: the log loss of {loss:.4f} is above every baseline's."
        yield Finding(text, refuses=True)


def _against_version(new: Candidate, model: Folder) -> Iterator[Finding]:
    newest = destination.newest_version(model)
    if newest is None:
        return
    (number, signature), card = newest, new.card
    name, file = f"version {number}", f"{number}/{scorecard.FILE}"
    old_card = Scorecard.parse(model.read(file)) if model.has(file) else None
    if old_card and old_card.bundle == new.bundle.manifest["sha256"]:
        return
    try:
        old = _open_version(model, number) if signature else None
    except RecpodError as error:
        yield Finding(f"It is not compared with {name}, which cannot be read. {error}")
        return
    if old and old.manifest["sha256"] == new.bundle.manifest["sha256"]:
        return
    if old:
        yield from _lost_ids(new.bundle, old, name)
    counted = task_of(old.manifest).counted_events(old) if old else 0
    old_rows = old_card.rows if old_card else counted
    if card and card.rows < _LEAST_DATA * old_rows:
        text = f"It learned from {card.rows:,} rows of data, and {name} from {old_rows:,}."
        yield Finding(text, refuses=True)
    if card:
        yield from _compare_scores(new, card, old, old_card, name)


def _open_version(model: Folder, number: str) -> Bundle:
    if not isinstance(model, ObjectFolder):
        return Bundle(model.local / number)
    is_delta = model.has(f"{number}/{deltas.FILE}")
    return Bundle(mirror(model.url) / number if is_delta else mirror(model.url / number))


def _lost_ids(new: Bundle, old: Bundle, name: str) -> Iterator[Finding]:
    """Of several columns, one may change daily, as visitors do. Most of them must not."""
    task, losses = task_of(old.manifest), []
    tables = task.catalogue_tables(old)
    for table in tables:
        keys = np.asarray(old.rows(table).keys)
        has_table = any(entry["name"] == table for entry in new.manifest["tables"])
        lost = int((new.index(table).find(keys) < 0).sum()) if has_table else len(keys)
        if lost > _MOST_LOST_IDS * len(keys):
            losses.append(f"{lost:,} of its {len(keys):,} ids in {quote(table)}")
    if 2 * len(losses) > len(tables):
        text = f"It has lost much of the catalogue of {name}: {', '.join(losses[:3])}."
        yield Finding(text, refuses=True)


def _compare_scores(
    new: Candidate, card: Scorecard, old: Bundle | None, old_card: Scorecard | None, name: str
) -> list[Finding]:
    """On cases that neither trained on, or else by what each scored on its own test."""
    obstacle = "There are too few cases that neither model can have trained on."
    try:
        findings = list(_on_unseen_cases(new, old, old_card, name))
    except RecpodError as error:
        findings, obstacle = [], str(error)
    if findings:
        return findings
    old_scores = old_card.scores if old_card and old_card.metric == card.metric else {}
    results = {
        _QUESTIONS[question]: Comparison.unpaired(
            card.metric, Estimate(*score), Estimate(*old_scores[question]), card.users
        )
        for question, score in card.scores.items()
        if question in old_scores
    }
    if results and old_card and old_card.test_cases == card.test_cases:
        rival = f"the test score of {name}, on the same"
        return [_judged(f"{rival} {question}", result) for question, result in results.items()]
    is_far_worse = all(result.is_far_worse for result in results.values())
    verdict = "It is less than half as good as" if is_far_worse else "Against"
    return [
        Finding(f"It is not scored beside {name}. {obstacle}"),
        *(
            Finding(f"{verdict} {name}, each on its own {question}: {result}.", is_far_worse)
            for question, result in results.items()
        ),
    ]


def _on_unseen_cases(
    new: Candidate, old: Bundle | None, old_card: Scorecard | None, name: str
) -> Iterator[Finding]:
    """A refitted model has trained on every case, so the one before its refit stands in for it.

    After a full retrain, that one lacks the last days that the old model knows, and may lose for
    that reason alone. So its loss counts only if the refitted model loses too.
    """
    if old is None:
        raise RecpodError("An ONNX version has no tables to score cases with.")
    run = new.bundle.source.parent
    if not (run / heldout.GATE_FILE).exists():
        raise RecpodError("The run has kept no cases for that.")
    cases = _unseen(heldout.read(run, heldout.GATE_FILE), new, old, old_card)
    if len(cases) < FEWEST_USERS:
        return
    from recpod.exports.measuring import replies

    old_replies = replies(predictor_of(old), cases)

    @functools.cache
    def against_old(bundle: Bundle) -> dict[str, Comparison]:
        new_replies = replies(predictor_of(bundle), cases)
        return task_of(bundle.manifest).compare_replies(new_replies, old_replies)

    tested = new.bundle
    if tested.manifest["refitted"]:
        tested = Bundle(find_bundle(local_copy(new.path / SELECTION)))
    ends = tested.manifest["trained_until"], old.manifest["trained_until"]
    is_behind = None not in ends and ends[0] < ends[1]
    for question, result in against_old(tested).items():
        rival = f"{name}, on {_QUESTIONS[question]} that neither trained on"
        finding = _judged(rival, result)
        if finding.refuses and is_behind and not against_old(new.bundle)[question].is_clearly_worse:
            yield Finding(
                f"Against {rival}: {result}. That was before its refit, when it lacked the last "
                f"days that {name} knows. The refit closes the gap."
            )
        elif result.users >= FEWEST_USERS:
            yield finding


def _unseen(cases: pa.Table, new: Candidate, old: Bundle, old_card: Scorecard | None) -> pa.Table:
    """Those that neither model can have trained on. A version does not list what it learned."""
    before, now = old.manifest, new.bundle.manifest
    if new.metrics and new.metrics["protocol"].get("trained_on"):
        return cases[:0]
    goes_on_from_old = now["warm_start"] == (old_card.bundle if old_card else before["sha256"])
    has_same_test_file = now.get("test_file") and now["test_file"] == before.get("test_file")
    has_same_split = (
        before["fingerprint"] == now["fingerprint"]
        and all(before["data"].get(setting) == now["data"].get(setting) for setting in SPLITTING)
        and not before["refitted"]
        and not any(side.get(fact) for side in (before, now) for fact in OTHER_SPLITS)
    )
    if goes_on_from_old or has_same_test_file or has_same_split:
        return cases
    until = before["trained_until"]
    if until is None and old_card and old_card.last_time:
        until = (int(datetime.fromisoformat(old_card.last_time).timestamp()) + 1) * SECOND - 1
    if until is None or heldout.TIME not in cases.column_names:
        return cases[:0]
    return cases.filter(pc.field(heldout.TIME) > until)


def _judged(rival: str, result: Comparison) -> Finding:
    if result.is_clearly_worse:
        return Finding(f"It is clearly worse than {rival}: {result}.", refuses=True)
    caveat = ""
    if result.users < FEWEST_USERS:
        caveat = " Those are too few to judge by."
    elif result.users < ENOUGH_USERS:
        caveat = " Those are too few to show any but a large loss."
    return Finding(f"Against {rival}: {result}.{caveat}")
