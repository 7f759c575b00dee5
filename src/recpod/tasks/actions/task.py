"""The task of predicting a user's actions on candidate items."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recpod.tasks.actions.route import CandidatesRoute
from recpod.tasks.histories.task import HistoryTask

if TYPE_CHECKING:
    from pathlib import Path

    import pyarrow as pa

    from recpod.bundle.format import Bundle
    from recpod.evaluation.comparison import Comparison
    from recpod.evaluation.metrics.estimate import Estimate
    from recpod.store.settings import Tiers
    from recpod.tasks.plan import Setup, TrainingPlan
    from recpod.tasks.predictor import Predictor


class ActionTask(HistoryTask):
    name = "actions"
    purpose = "ranks candidates by actions"
    call = "rank"
    routes = (CandidatesRoute(),)
    default_model = "hstu-rank"
    fixed_data_settings = ("actions",)
    reads_actions = True

    def plan(self, setup: Setup) -> TrainingPlan:
        from recpod.tasks.actions.plan import ActionPlan

        return ActionPlan(setup)

    def predictor(self, bundle: Bundle, tiers: Tiers, run: Path | None) -> Predictor:
        from recpod.tasks.actions.ranker import ActionRanker

        return ActionRanker(bundle, tiers, run)

    def differences(self, cases: pa.Table, base: pa.Table) -> dict[str, Estimate]:
        from recpod.evaluation import differences

        return differences.of_labels(cases, base)

    def compare_replies(self, replies: pa.Table, rival: pa.Table) -> dict[str, Comparison]:
        """By the first action, which validation watches too."""
        import numpy as np

        from recpod.bundle.heldout import LABEL
        from recpod.evaluation.labels import compare_probabilities
        from recpod.inference.exchanges import REPLY

        served = [np.array(t[REPLY + "probabilities"].to_pylist()) for t in (replies, rival)]
        labels = replies[LABEL].to_numpy() & 1
        return compare_probabilities(served[0][:, 0, 0], served[1][:, 0, 0], labels)
