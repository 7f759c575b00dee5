"""Models of histories over the parameter server's tiers."""

import pytest

import recpod
from recpod.store import Tiers
from services import eventually


def ask(model):
    if hasattr(model, "rank"):
        return model.rank([4, 7, "new"], [1, 2, 3], [1, 2, 0])
    return model.recommend(["i1", "i2"], allow=["i3", "i9"]), model.recommend(["i5"])


@pytest.mark.parametrize("run", ["cycle_run", "rated_run"])
@pytest.mark.parametrize("tier", ["cache", "private", "shared", "redis"])
def test_each_tier_serves_the_items_and_changes_no_score(run, tier, request):
    run = request.getfixturevalue(run)
    if tier == "cache":
        tiers = Tiers(cache="50%")
    else:
        tiers = Tiers(ram=request.getfixturevalue("redis").url if tier == "redis" else tier)
    model, plain = recpod.load(run, tiers=tiers), ask(recpod.load(run))
    table = model.tables["items"]

    def is_hit():
        assert ask(model) == plain
        return next(iter(table.counters()["tiers"].values()))["hit"]

    eventually(is_hit)
    assert len(table.counters()["tiers"]) == 2
    table.close()
