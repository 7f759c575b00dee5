"""The kernels that read requests, against the way that training reads a table."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.inference.cells import read_ids, role_for
from recpod.inference.tensors import DTYPES, Tensors, to_bytes
from recpod.io.cells.ids import NO_ID, respell, to_ids
from recpod.io.frame import Column
from recpod.keys.scheme import key_of
from recpod.serving.backends.bundle import open_bundle

EDGES = [
    f"{sign}{n}{end}"
    for n in (0, 7, 2**63 - 1, 2**63, 10**19, 2**64 + 5, "07", "")
    for sign in "-+ "
    for end in ("", ".0")
]
ids = (
    st.sampled_from([*EDGES, "True", "fAlse", "a|b", " | c |", "NULL", "3.00"])
    | st.text(max_size=4)
    | st.text("aé ", max_size=80)
)


def keys_of(values, spelling=None):
    data = np.frombuffer(to_bytes(np.array(values, object)), np.uint8)
    return read_ids(data, len(values), role_for(spelling))


def check_keys(values):
    plain, keys, present = keys_of(values)
    trimmed = pc.utf8_trim_whitespace(pa.array(values, pa.string())).to_pylist()
    assert plain and present.tolist() == list(map(bool, trimmed))
    assert keys.tolist() == [key_of(id_) for id_ in trimmed if id_]


@given(st.lists(ids, max_size=20))
def test_bytes_get_the_key_of_their_text(values):
    check_keys([*values, *EDGES])


@given(
    st.lists(st.text("-.017 ", max_size=6) | st.sampled_from([*NO_ID, "na"]) | ids),
    st.sampled_from(["whole", "id", "exact"]),
)
def test_bytes_are_respelt_as_a_table_is(values, spelling):
    wanted = respell(to_ids(Column("", pa.array(values, pa.large_string()), str)), spelling)
    _, keys, present = keys_of(values, spelling)
    assert present.tolist() == wanted.is_valid().to_pylist()
    assert keys.tolist() == list(map(key_of, wanted.drop_null().to_pylist()))


def test_exactly_arrows_white_space_is_trimmed():
    check_keys([chr(point) for point in range(sys.maxunicode + 1) if point >> 11 != 0x1B])


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xef\xf0\xf4\xf5"), max_size=4
    ).map(bytes)
)
def test_exactly_utf8_is_taken(raw):
    assert keys_of([raw])[0] == (raw.decode(errors="ignore").encode() == raw)


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    random, run = np.random.default_rng(0), tmp_path_factory.mktemp("cells") / "run"
    some = random.integers(0, 5, (6, 400))
    columns = {
        "number": some[0] / 2,
        "text": [f"a{n}" for n in some[1]],
        "whole": some[2],
        "flag": some[3] > 2,
    }
    columns |= {
        "bag": [f"a{n}|b" for n in some[4]],
        "listed": some[:2].T.tolist(),
        "label": some[5] % 2,
    }
    roles = {
        "numeric_cols": ["number"],
        "categorical_cols": ["text", "whole", "flag"],
        "multi_hot_cols": ["bag", "listed"],
    }
    recpod.train(columns, run, epochs=1, **roles)
    return open_bundle(run)


@st.composite
def column(draw, shape):
    dtype, count = (
        DTYPES[draw(st.sampled_from(["BYTES"] * 6 + sorted(DTYPES)))],
        int(np.prod(shape)),
    )
    if dtype.hasobject:
        values = ids
    elif dtype.kind == "f":
        values = st.floats(width=8 * dtype.itemsize) | st.sampled_from([0, 3, -2, 2048, np.nan])
    else:
        values = (
            st.booleans()
            if dtype.kind == "b"
            else st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
    return np.array(draw(st.lists(values, min_size=count, max_size=count)), dtype).reshape(shape)


def content(work):
    numbers, cells, keys = work.content
    return np.nan_to_num(numbers, nan=-1e-30).tolist(), [
        keys[a : a + n].tolist() for a, n in cells.reshape(-1, 2)
    ]


def test_the_kernel_reads_rows_as_predict_does(backend):
    taken = []

    @settings(max_examples=600)
    @given(st.data(), st.integers(1, 3), st.integers(0, 3))
    def check(data, rows, width):
        arrays = {spec.name: np.ones((rows, 1), np.int8) for spec in backend.inputs}
        name = data.draw(st.sampled_from(sorted(arrays)))
        arrays[name] = data.draw(column((rows, width if name in ("bag", "listed") else 1)))
        tensors = Tensors.of(dict(data.draw(st.permutations(list(arrays.items())))))
        quick = backend.admit_quickly(tensors)
        taken.append(quick is not None)
        try:
            assert quick is None or content(quick) == content(
                backend.predictor.reader.read_plainly(tensors)
            )
        except RecpodError:
            pytest.fail("the kernel took what the reference refuses")

    check()
    assert np.mean(taken) > 0.6
