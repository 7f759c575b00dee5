"""The back end of a bundle."""

from pathlib import Path

from recpod.bundle.format import Bundle, find_bundle
from recpod.models.registry import find_model
from recpod.serving.backends.base import Backend
from recpod.store.settings import Tiers
from recpod.tasks.actions.predictor import ActionBackend
from recpod.tasks.actions.ranker import ActionRanker
from recpod.tasks.next_item.predictor import SequenceBackend
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.rows.ranker import Ranker
from recpod.tasks.rows.scoring.requests import RankingBackend


def open_bundle(path: Path, tiers: Tiers | None = None) -> Backend:
    """Not yet warm. Only a ranking model has tiers."""
    bundle = Bundle(find_bundle(path))
    if (reads := find_model(bundle.manifest["model"]).reads) == "rows":
        return RankingBackend(Ranker(bundle, tiers or Tiers()))
    if reads == "actions":
        return ActionBackend(ActionRanker(bundle))
    return SequenceBackend(Recommender(bundle))
