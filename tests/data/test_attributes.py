"""An item's row of numbers: from a file, and for an item that is sent later."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy

from recpod import RecpodError
from recpod.data.attributes import sentence_model
from recpod.data.attributes.featurizer import Featurizer
from recpod.data.items import read_items
from recpod.io.settings import ItemsConfig

COUNT = 40
THINGS = ["dog leash", "coffee mug", "running shoes", "face cream"]
COLOURS = ["red", "green", "blue", "black", "white"]
FILE = {
    "id": [f"s{n}" for n in range(COUNT)],
    "name": [f"{COLOURS[n % 5]} {THINGS[n % 4]}".title() for n in range(COUNT)],
    "description": [f"Our {THINGS[n % 4]}, made in batch b{n}" for n in range(COUNT)],
    "brand": [f"b{n % 3}" if n else "only once" for n in range(COUNT)],
    "tags": [f"t{n % 4};t{n % 7 + 1}" for n in range(COUNT)],
    "price": [f"{n * 3},50" if n != 2 else None for n in range(COUNT)],
    "photo": [[n % 3 + 0.5, n % 5 - 0.5] for n in range(COUNT)],
}


def read(columns=FILE, earlier=None, **settings):
    return read_items(
        columns, ItemsConfig(multi_hot_separator=";", **settings), "id", None, earlier
    )


def test_a_new_item_with_only_a_description_is_read_as_if_that_were_its_title():
    featurizer = read({"id": FILE["id"], "name": FILE["name"]}).featurizer
    titled, described = (
        featurizer.rows_of_new_items(pa.table({name: pa.array(["red mug"], pa.large_string())}))
        for name in ("title", "Description")
    )
    assert titled.any() and (titled == described).all()


def stored(file):
    arrays = {n: np.ascontiguousarray(a) for n, a in file.featurizer.to_arrays().items()}
    return Featurizer.from_arrays(safetensors.numpy.load(safetensors.numpy.save(arrays)))


def sent(featurizer, **cells):
    return featurizer.rows_of_new_items(pa.table(cells))


def nearest_things(file, featurizer, titles):
    similarities = sent(featurizer, title=titles).astype(float) @ file.numbers[:-1].T
    return [THINGS[n % 4] for n in similarities.argmax(1)]


def test_a_sent_item_gets_the_row_that_it_has_in_the_file():
    file = read()
    assert file.kinds == {
        **{"brand": "categorical", "tags": "multi_hot", "price": "numeric", "photo": "vector"},
        **{"name": "text", "description": "text"},
    }
    as_in_file = {("title" if name == "name" else name): cells for name, cells in FILE.items()}
    prices = [None if n == 2 else n * 3 + 0.5 for n in range(COUNT)]
    typed = {"price": prices, "tags": [tags.split(";") for tags in FILE["tags"]]}
    as_text = {
        "price": [price and str(price) for price in prices],
        "tags": [tags.replace(";", "|") for tags in FILE["tags"]],
        "photo": ["|".join(map(str, photo)) for photo in FILE["photo"]],
    }
    featurizer = stored(file)
    for cells in (as_in_file, as_in_file | typed, as_in_file | as_text):
        np.testing.assert_array_equal(sent(featurizer, **cells), file.numbers[:-1])
        alone = featurizer.rows_of_new_items(pa.table(cells)[5:6])
        np.testing.assert_array_equal(alone, file.numbers[5:6])


def test_only_what_items_share_says_anything():
    rows = sent(
        stored(read()),
        description=["A LEASH!", "xyzzy b7", "our batch", None, None, None],
        brand=[None, None, None, "b1", "only once", "new"],
        stock=range(6),
    )
    assert rows.any(1).tolist() == [True, False, False, True, False, False]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"price": ["1", "cheap"]}, "Item 2, column 'price': 'cheap' is not a number"),
        ({"price": [float("inf")]}, "Item 1, column 'price'.* not a finite"),
        ({"photo": [[0.5, 1.5, 2.5]]}, "Item 1, column 'photo'.* not a vector of 2"),
        ({"photo": ["a|b"]}, "'photo' holds vectors, but"),
        ({"title": [["a", "b"]]}, "'title' holds list.* cannot be read as text"),
    ],
)
def test_a_bad_value_is_refused(cells, message):
    with pytest.raises(RecpodError, match=message):
        sent(read().featurizer, **cells)


def test_words_tell_what_a_title_is_like():
    file = read({name: FILE[name] for name in ("id", "name")})
    titles = ["Mug for tea", "A leash, extra long"]
    assert nearest_things(file, stored(file), titles) == ["coffee mug", "dog leash"]


def test_the_settings_choose_the_text():
    assert "text" not in read(text="off").kinds.values()
    assert not read(attributes=False).kinds
    assert read(text_cols=("brand",)).featurizer.text.columns == ["name", "brand"]
    assert read(ignore_cols=("description",)).featurizer.text.columns == ["name"]
    assert read().fingerprint != read(FILE | {"name": FILE["name"][::-1]}).fingerprint


def test_a_warm_start_keeps_the_statistics_and_learns_new_values():
    first = read()
    more = {"id": ["n1", "n2"], "brand": ["new"] * 2, "price": ["9000,0"] * 2}
    more |= {"name": ["Teapot", "Teapot"], "description": [None] * 2, "tags": [None] * 2}
    grown = {name: cells + more.get(name, [[50.5, 50.5]] * 2) for name, cells in FILE.items()}
    later, afresh = stored(read(grown, stored(first))), read(grown).featurizer
    old = {"price": ["30,5"], "photo": [[0.5, 1.5]], "brand": ["b1"]}
    np.testing.assert_array_equal(sent(later, **old), sent(first.featurizer, **old))
    assert (sent(afresh, **old) != sent(later, **old)).any()
    assert sent(later, brand=["new", None], title=[None, "teapot"]).any(1).all()
    with pytest.raises(RecpodError, match="has items.text=words, which a warm start cannot"):
        read(grown, stored(first), text="some/model")


@pytest.fixture
def with_extra(monkeypatch):
    if not sentence_model.is_installed():
        pytest.skip("needs recpod[text]")
    monkeypatch.delenv(sentence_model.VARIABLE)


@pytest.mark.slow
@pytest.mark.usefixtures("with_extra")
def test_a_sentence_model_from_the_hub_knows_what_words_mean_in_any_batch():
    file = read({name: FILE[name] for name in ("id", "name")})
    featurizer = stored(file)
    assert featurizer.text.method == sentence_model.DEFAULT_MODEL
    titles = ["Collar for puppies", "Espresso cup", "Sneakers", "Moisturiser for dry skin"]
    assert nearest_things(file, featurizer, titles) == THINGS
    rows = sent(featurizer, title=[FILE["name"][7], "word " * 999, "", "?!", *FILE["name"]])
    np.testing.assert_array_equal(rows[4:], file.numbers[:-1])
    np.testing.assert_array_equal(sent(featurizer, title=FILE["name"][7:8])[0], file.numbers[7])
    assert rows[:4].any(1).tolist() == [True, True, False, False]
    later = read({name: FILE[name][:9] for name in ("id", "name")}, featurizer)
    np.testing.assert_array_equal(later.numbers[:-1], file.numbers[:9])


@pytest.mark.slow
@pytest.mark.usefixtures("with_extra")
def test_a_server_needs_the_very_model_that_trained(tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    folder, moved = tmp_path / "model", tmp_path / "moved"
    folder.mkdir()
    with pytest.raises(RecpodError, match="lacks tokenizer.json or onnx/model.onnx"):
        read(text=str(folder))
    for name in ("tokenizer.json", "onnx/model.onnx"):
        shutil.copyfile(
            hf_hub_download(sentence_model.DEFAULT_MODEL, name), folder / Path(name).name
        )
    file = read({name: FILE[name] for name in ("id", "name")}, text=str(folder))
    folder.rename(moved)
    with pytest.raises(RecpodError, match="lacks tokenizer.json.*RECPOD_TEXT_MODEL"):
        sent(stored(file), title=["Mug"])
    monkeypatch.setenv(sentence_model.VARIABLE, str(moved))
    np.testing.assert_array_equal(sent(stored(file), title=FILE["name"]), file.numbers[:-1])
    moved.rename(folder)
    (folder / "model.onnx").write_bytes(b"another model")
    with pytest.raises(RecpodError, match="has changed since training"):
        sent(stored(file), title=["Mug"])
    with pytest.raises(RecpodError, match="is not a sentence model"):
        read(text=str(folder))
    with pytest.raises(RecpodError, match="is no folder, and the Hugging Face hub did not give"):
        read(text="not/a/valid/name")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(RecpodError, match=r"pip install 'recpod\[text\]'"):
        sent(stored(file), title=["Mug"])


def test_without_the_extra_words_are_the_default(monkeypatch):
    monkeypatch.delenv(sentence_model.VARIABLE)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert read().featurizer.text.method == "words"
