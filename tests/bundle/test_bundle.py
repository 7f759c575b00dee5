import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recpod
from recpod import RecpodError
from recpod.fs.atomic import publishing
from recpod.keys.scheme import key_of
from recpod.store import Tiers
from samples import shop_rows


@pytest.fixture
def bundle(shop_run, tmp_path):
    return shutil.copytree(shop_run / "bundle", tmp_path / "bundle")


def test_a_bundle_needs_nothing_else(bundle, shop_run):
    assert recpod.load(bundle).recommend(["sku-é1"]) == recpod.load(shop_run).recommend(["sku-é1"])


def test_a_ranker_scores_alike_through_tiers(rows_run, redis):
    model = recpod.load(rows_run, tiers=Tiers(cache="5 rows", ram=redis.url))
    assert (model.predict(shop_rows(500)) == recpod.predict(rows_run, shop_rows(500))).all()
    tiers = model.tables["device"].counters()["tiers"]
    assert tiers["cache"]["hit"] and tiers["ram"]["hit"] and not tiers["disk"]["requested"]
    for table in model.tables.values():
        table.close()


def test_tables_hold_keys_with_the_hottest_first(bundle):
    popular = recpod.load(bundle).recommend([], k=20)["items"]
    keys = np.fromfile(bundle / "tables/0/key", "<i8")
    assert keys[:20].tolist() == [key_of(item["id"]) for item in popular]


def test_any_changed_or_missing_file_is_named(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file()]
    assert len(files) == 8
    for path in files:
        whole = path.read_bytes()
        flipped = (
            whole.replace(b"0.1", b"0.2")
            if path.suffix == ".json"
            else whole[:-1] + bytes([whole[-1] ^ 1])
        )
        for damaged in (flipped, whole[: len(whole) // 2], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(RecpodError, match=f"damaged: .*{path.name}"):
                recpod.load(bundle)
        path.write_bytes(whole)


def test_a_later_format_asks_for_an_upgrade(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    (bundle / "manifest.json").write_text(json.dumps({**manifest, "format": 2}))
    with pytest.raises(RecpodError, match="format 2.*Upgrade"):
        recpod.load(bundle)


def test_exports_get_the_next_numbers_even_at_once(rows_run, tmp_path):
    (tmp_path / "ctr/9").mkdir(parents=True)
    (tmp_path / "ctr/notes").mkdir()
    with ThreadPoolExecutor(3) as pool:
        paths = list(pool.map(lambda _: recpod.export(rows_run, tmp_path, "ctr"), range(3)))
    assert sorted(path.name for path in paths) == ["10", "11", "12"]
    assert (recpod.predict(paths[0], shop_rows(9)) == recpod.predict(rows_run, shop_rows(9))).all()


@pytest.mark.parametrize("name", ["../out", "a/b", "", ".hidden"])
def test_a_name_cannot_leave_the_repository(rows_run, tmp_path, name):
    with pytest.raises(RecpodError, match="cannot be a model's name"):
        recpod.export(rows_run, tmp_path / "repository", name)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    def write_half():
        with publishing(tmp_path / "file") as draft:
            draft.write_text("new")
            raise OSError(28, "No space left on device")

    (tmp_path / "file").write_text("old")
    with pytest.raises(RecpodError, match="No space left"):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
