"""The scoring kernels against plain NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recpod.data.rows.labelled import Cells, Features
from recpod.data.rows.transforms import Categorical, Numeric, Transforms
from recpod.inference.programs import blocks, sizes_up_to
from recpod.tasks.next_item.scoring.selection import best_of
from recpod.tasks.rows.scoring.packed import Packed, as_arrays, assemble, transform

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(1, 40), st.integers(1, 50))
def test_the_best_are_those_of_a_stable_sort(seed, items, k):
    random = np.random.default_rng(seed)
    scores = random.choice(np.float32([-np.inf, -3e38, -1, -0.0, 0, 1e-40, 2, 3e38]), (3, items))
    barred = random.random(items) < 0.2
    for row, found, best in zip(
        np.where(barred, -np.inf, scores), *best_of(scores, k, barred), strict=True
    ):
        wanted = [at for at in np.argsort(-row, kind="stable")[:k] if row[at] > -np.inf]
        assert found.tolist() == wanted + [-1] * (k - len(wanted))
        assert best.tolist() == [*row[wanted], *[-np.inf] * (k - len(wanted))]


@given(st.integers(0, 2000), st.integers(2, 600))
def test_blocks_cover_each_row_once_and_are_half_full(count, largest):
    spans = list(blocks(count, sizes := sizes_up_to(largest)))
    assert [row for span, _ in spans for row in range(count)[span]] == list(range(count))
    assert all(size in sizes and size / 2 <= span.stop - span.start <= size for span, size in spans)


@given(seeds, st.integers(2, 9))
def test_packed_rows_get_the_transforms_of_training(seed, rows):
    random = np.random.default_rng(seed)
    numeric = [
        Numeric("a", 0.5, 0.1, [-1, 0, 2.5]),
        Numeric("b", 0, 1, None),
        Numeric("c", 1, 2, []),
    ]
    ids = [Categorical("d", None, None), Categorical("e", 7, "sum"), Categorical("f", None, "mean")]
    transforms, sizes = (
        Transforms(numeric, ids),
        [random.integers(most, size=rows) for most in (2, 4, 4)],
    )
    cells = {
        c.name: Cells(random.integers(-(2**63), 2**63 - 1, n.sum()), n)
        for c, n in zip(ids, sizes, strict=True)
    }
    raw = Features(random.choice(np.float32([np.nan, -1, 0, 0.3, 2.5, 1e30]), (rows, 3)), cells)
    packed = Packed.join([Packed.of(raw.take(part)) for part in np.split(np.arange(rows), [1])])
    numbers, counts, wanted = (
        np.empty((rows, 3), "f4"),
        np.empty((5, rows), np.int64),
        transforms.apply(raw),
    )
    keys, bounds = transform(*packed, *as_arrays(transforms), numbers, counts)
    np.testing.assert_allclose(numbers, wanted.numbers, rtol=1e-6)
    found, known = random.random((len(keys), 2), "f4"), random.random(len(keys)) < 0.5
    missing, vectors, unknown = (
        random.random((5, 2), "f4"),
        np.empty((rows, 5, 2), "f4"),
        np.zeros(rows),
    )
    counted = assemble(found, known, counts, missing, np.arange(5) == 4, vectors)
    for table, name in enumerate(transforms.tables):
        own = wanted.cells[name]
        assert keys[bounds[table] : bounds[table + 1]].tolist() == own.keys.tolist()
        for row, (first, count) in enumerate(
            zip(bounds[table] + own.firsts, own.counts, strict=True)
        ):
            bag = found[first : first + count] if count else missing[[table]]
            np.testing.assert_allclose(
                vectors[row, table], bag.mean(0) if name == "f" else bag.sum(0), rtol=1e-6
            )
            unknown[row] += (~known[first : first + count]).sum()
    assert counted.tolist() == unknown.tolist()
