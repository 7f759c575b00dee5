import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recpod import RecpodError
from recpod.keys import buckets
from recpod.keys.scheme import key_of
from recpod.store import Store, Table, Tiers
from recpod.store.chain import Chain
from recpod.store.kernels.group import Group
from recpod.store.ledgers.files import open_files, write_files
from recpod.store.ledgers.memory import FixedLedger
from recpod.store.spec import DTYPES, TableSpec
from tables import holds, made_up, pooled_reference


@pytest.fixture
def table():
    return Store().add("m/t", ([1, 2, 2**40], [[3, 4], [6, 8], [0, 1]]), default=[-1, 9])


def test_only_an_absent_key_gets_the_default_and_is_counted(table):
    vectors, found = table.lookup([[2**40, 0], [1, 2**40 + 2**32]], return_found=True)
    assert vectors.tolist() == [[[0, 1], [-1, 9]], [[3, 4], [-1, 9]]]
    assert found.tolist() == [[True, False], [True, False]]
    assert (table.counters()["requested"], table.counters()["defaulted"]) == (4, 2)


@pytest.mark.parametrize("cache", [None, "2 rows"])
def test_a_group_answers_and_counts_as_its_tables_would(tmp_path, cache):
    keys, vectors = np.array([1, 2**40]), np.array([[127, 4], [0, -127]])
    tables = []
    for default, dtype in enumerate(DTYPES):
        spec = TableSpec.of(f"m/{dtype}", 2, default, dtype)
        write_files(tmp_path / dtype, [(keys, spec.encode(keys, vectors))], dtype)
        ledger = FixedLedger(spec, open_files(tmp_path / dtype, 2, spec.row_bytes), 1)
        tables.append(Table(Chain(ledger, Tiers(cache=cache))))
    asked = np.array([1, 9, 9, 2**40, 2**40, 9, 1])
    out, hits = Group(tables, 2).lookup(asked, np.array([0, 2, 4, 7]))
    assert out.tolist() == [[127, 4], [0, 0], [1, 1], [0, -127], [0, -127], [2, 2], [127, 4]]
    assert hits.tolist() == (asked != 9).tolist()
    assert [table.counters()["requested"] for table in tables] == [2, 2, 3]
    assert [table.counters()["defaulted"] for table in tables] == [1, 1, 1]


def test_keys_come_in_any_shape_and_integer_type_or_as_ids(table):
    table.upsert(["sku-é", 2**64 - 1], [[5, 5], [7, 7]])
    asked = np.array([2, 9, 1, 9])
    assert table.lookup(asked[::2]).tolist() == [[6, 8], [3, 4]]
    assert table.lookup(asked).shape == (4, 2) and asked.flags.writeable
    assert table.lookup(2).tolist() == table.lookup(np.array(2, ">u2")).tolist() == [6, 8]
    assert table.lookup([]).shape == (0, 2)
    assert table.lookup([-1, 2**64 - 1, key_of("sku-é")]).tolist() == [[7, 7], [7, 7], [5, 5]]
    assert table.lookup([" sku-é", "2", "02"]).tolist() == [[5, 5], [6, 8], [-1, 9]]


@given(
    st.sampled_from(DTYPES),
    st.sampled_from([1, 3, 4, 16, 23, 128, 150]),
    st.sampled_from([None, "20 rows"]),
    st.lists(st.integers(0, 40), max_size=6),
    st.sampled_from(["sum", "mean", "sqrtn"]),
    st.sampled_from([None, 0, 1.5]),
    st.booleans(),
)
def test_the_kernels_equal_a_plain_reference(dtype, width, cache, lengths, how, limit, weighted):
    keys, vectors = made_up(60, width)
    table = Store(tiers=Tiers(cache=cache)).add(
        "m/t", (keys[:50], vectors[:50]), dtype=dtype, default=0.5
    )
    spec, random = table.chain.spec, np.random.default_rng(len(lengths))
    stored = np.vstack(
        [spec.decode(spec.encode(keys[:50], vectors[:50])), np.full((10, width), 0.5)]
    )
    at, offsets = random.integers(60, size=sum(lengths)), np.cumsum([0, *lengths])
    weights = random.choice([-1, 0, 0.25, 1, 2], len(at)) if weighted else None
    assert (table.lookup(keys[at]) == stored[at]).all()

    pooled, found = table.pooled(
        keys[at], offsets, weights=weights, combiner=how, max_norm=limit, return_found=True
    )
    ones = np.ones(len(at))
    wanted = pooled_reference(stored[at], offsets, weights if weighted else ones, how, limit)
    np.testing.assert_allclose(pooled, wanted, atol=1e-4, rtol=1e-4)
    assert (found == (at < 50)).all()
    clipped = pooled_reference(stored[at], np.arange(len(at) + 1), ones, "sum", limit)
    np.testing.assert_allclose(table.lookup(keys[at], max_norm=limit), clipped, rtol=1e-5)


def test_without_offsets_the_last_axis_is_the_bag(table):
    assert table.pooled([[[1, 2]], [[2, 2]]]).tolist() == [[[4.5, 6]], [[6, 8]]]
    assert table.pooled(np.zeros((2, 0), int)).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e4])
def test_narrow_rows_stay_within_their_stated_error(scale):
    keys, vectors = made_up(500, 33)
    vectors *= np.float32(scale)
    vectors[0] = 0
    halves, bytes_ = (Store().add("m/t", (keys, vectors), dtype=d).lookup(keys) for d in DTYPES[1:])
    assert (abs(halves - vectors) <= np.maximum(abs(vectors) * 2**-11, 2**-25)).all()
    assert (abs(bytes_ - vectors) <= abs(vectors).max(1, keepdims=True) / 253).all()


def test_32_bit_tables_take_an_int32_as_its_bits_and_never_cut_a_longer_key():
    table = Store().add("m/t", ([5, 2**32 - 3], [[1], [2]]), key_bytes=4)
    assert holds(table, np.array([5, -3], np.int32), [[1], [2]])
    assert not table.lookup(2**32 + 5, return_found=True)[1]
    with pytest.raises(RecpodError, match=f"32-bit keys.*{2**32 + 5}"):
        table.upsert([2**32 + 5], [[0]])


def test_the_index_holds_rows_above_32_bits_in_under_24_bytes_a_key():
    keys, rows = made_up(1000)[0], np.arange(1000) << 27
    index = np.zeros((buckets.buckets_for(1000), 8), np.int64)
    buckets.assign(index, keys, rows)
    assert (buckets.find(index, keys) == rows).all()
    assert dict(zip(*buckets.entries(index), strict=True)) == dict(zip(keys, rows, strict=True))
    assert index.nbytes < 24 * 1000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.lookup([1.0]), "float cannot hold"),
        (lambda t: t.lookup(np.array([True])), "not True"),
        (lambda t: t.lookup([None]), "not None"),
        (lambda t: t.lookup([2**64]), "64 bits"),
        (lambda t: t.lookup([[1], [1, 2]]), "do not make an array"),
        (lambda t: t.lookup([1], max_norm=float("nan")), "max_norm"),
        (lambda t: t.pooled([1, 2], [0, 3]), "offsets"),
        (lambda t: t.pooled([1, 2], [0, 1]), "one more than there are bags"),
        (lambda t: t.pooled([1, 2], [0, 9, 2]), "never fall"),
        (lambda t: t.pooled([1, 2], [0, 2], weights=[1]), "weights"),
        (lambda t: t.pooled([1, 2], combiner="means"), "Did you mean 'mean'"),
        (lambda t: t.upsert([1, 1], [[0, 0], [0, 0]]), "key 1 occurs twice"),
        (lambda t: t.upsert([1], [[0, 0, 0]]), r"shape \(1, 2\)"),
        (lambda t: t.upsert([1, 7], [[0, 0], [0, np.nan]]), "key 7 holds nan"),
        (lambda t: t.upsert([1], [["a", "b"]]), "must be numbers"),
        (lambda t: t.upsert([1], [[0, 0]], version=0), "from 1"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(table, call, message):
    with pytest.raises(RecpodError, match=message):
        call(table)
    assert table.version == 0 and holds(table, [1], [[3, 4]])
