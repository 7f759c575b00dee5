"""Opening a run or a bundle as the kind of model it holds."""

from pathlib import Path

from recpod.bundle.format import Bundle, find_bundle
from recpod.errors import RecpodError
from recpod.models.registry import find_model
from recpod.store.settings import Tiers
from recpod.tasks.actions.ranker import ActionRanker
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.rows.ranker import Ranker


def load(path: Path, tiers: Tiers | None = None) -> Recommender | ActionRanker | Ranker:
    bundle = Bundle(find_bundle(path))
    if (reads := find_model(bundle.manifest["model"]).reads) == "rows":
        return Ranker(bundle, tiers or Tiers())
    if tiers not in (None, Tiers()):
        raise RecpodError("Only a model of labelled rows takes tiers.")
    kind = Recommender if reads == "events" else ActionRanker
    return kind(bundle, run=None if bundle.source == path else path)
