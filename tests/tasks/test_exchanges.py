"""Requests as a table, against the tensors that they came from."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from recpod.inference.exchanges import replay, schema_of, to_columns
from recpod.inference.tensors import TensorSpec

INPUTS = (
    TensorSpec("history", "BYTES", (-1, -1)),
    TensorSpec("times", "INT64", (-1, -1), optional=True, padded_like="history"),
    TensorSpec("k", "INT32", (-1, 1), optional=True, default=10),
    TensorSpec("allow", "BYTES", (-1, -1), optional=True),
)
OUTPUTS = (TensorSpec("sizes", "INT64", (-1, -1), padded_like="history"),)
IDS = st.lists(st.text("aé7", min_size=1, max_size=3), max_size=4)


@given(
    st.lists(st.tuples(IDS, st.booleans(), st.integers(9, 10), st.none() | IDS), min_size=1),
    st.lists(st.integers(1, 5), min_size=1),
)
def test_replaying_sends_every_row_as_it_was_logged_and_keeps_its_reply(cases, sizes):
    rows = [
        {"history": ids, "times": list(range(len(ids))) if timed else None, "k": k, "allow": allow}
        for ids, timed, k, allow in cases
    ]
    sent = []

    def answer(arrays, count):
        assert len(set(arrays["k"].ravel())) == 1 and count <= max(sizes)
        sent.extend(pa.table(to_columns(INPUTS, arrays, count), schema_of(INPUTS, [])).to_pylist())
        lengths = [[len(id_) for id_ in row] for row in arrays["history"]]
        return {"sizes": np.array(lengths)}

    requests = pa.Table.from_pylist(rows, schema_of(INPUTS, []))
    exchanges = replay(INPUTS, OUTPUTS, requests, answer, sizes)
    assert sent == rows
    wanted = [[len(id_) for id_ in row["history"]] for row in rows]
    assert exchanges["recpod_sizes"].to_pylist() == wanted
