"""A request past a limit is refused before it is decoded, by counts that match the decoders'."""

import gzip
import json
import struct

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from clients import connect, infer, row_tensors, send
from recpod import RecpodError
from recpod.inference import cells
from recpod.inference.json_outline import outline_of, stub_of
from recpod.inference.limits import MAX_VALUES
from recpod.inference.tensors import join_texts
from recpod.serving.proto import messages
from recpod.serving.protocols.grpc import infer as grpc_infer
from recpod.serving.protocols.grpc import proto_sizes, service
from recpod.serving.protocols.http import infer as http_infer
from recpod.serving.settings import LARGE_BODY
from samples import shop_rows

awkward = st.text('a,:[]{}"\\ né', max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | awkward
values = st.recursive(
    scalars, lambda x: st.lists(x, max_size=4) | st.dictionaries(awkward, x, max_size=3)
)


def children(value):
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def lists_in(value):
    inner = [each for child in children(value) for each in lists_in(child)]
    return [value, *inner] if isinstance(value, list) else inner


@settings(max_examples=300)
@given(st.dictionaries(awkward, values, max_size=4), st.sampled_from([None, 1]), st.booleans())
def test_an_outline_has_the_counts_of_the_decoded_value(value, indent, escaped):
    members = outline_of(json.dumps(value, indent=indent, ensure_ascii=escaped).encode())
    assert [member.name for member in members] == list(value)
    assert json.dumps(json.loads(stub_of(members))) == json.dumps(value)
    for member, wanted in zip(members, value.values(), strict=True):
        assert member.length == len(children(wanted))
        listed = [each for nested in lists_in(wanted) for each in nested]
        empty = [each for each in listed if each in ("", None) or isinstance(each, list | dict)]
        assert member.filled == len(listed) - len(empty)
        inner = [nested for child in children(wanted) for nested in lists_in(child)]
        if not any(isinstance(each, list | dict) for nested in inner for each in nested):
            assert member.longest == max(map(len, inner), default=0)
            assert member.extra == sum(len(nested) - 1 for nested in inner if nested)


@settings(max_examples=500)
@given(st.text('[]{}",:\\1 ', max_size=12))
def test_an_outline_of_any_text_stays_inside_it(text):
    members = outline_of(text.encode())
    assert all(0 <= member.start <= member.end <= len(text) for member in members)
    assert stub_of(members).startswith(b"{")


contents = st.fixed_dictionaries(
    {
        "int64_contents": st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5),
        "fp32_contents": st.lists(st.floats(width=32), max_size=5),
        "fp64_contents": st.lists(st.floats(), max_size=5),
        "bytes_contents": st.lists(st.binary(max_size=3), max_size=5),
    }
)


@given(st.lists(contents, max_size=3), st.integers(1, 100))
def test_a_message_is_counted_as_protobuf_reads_it(tensors, cut):
    inputs = [{"shape": [1, 300], "contents": each} for each in tensors]
    raw = service_pb2.ModelInferRequest(model_name="m", inputs=inputs).SerializeToString()
    typed = sum(len(each) for tensor in tensors for each in tensor.values())
    kind = messages.InferRequest
    assert proto_sizes.count(raw, kind) == (2 * len(tensors), 1 + 2 * len(tensors) + typed)
    try:
        service._parse(kind, raw[:-cut])
    except RecpodError:
        assert proto_sizes.count(raw[:-cut], kind)[0] == -1
    else:
        assert proto_sizes.count(raw[:-cut], kind)[0] >= 0


@given(
    st.lists(st.lists(st.text("ab|; ", max_size=6), min_size=2, max_size=2), min_size=1),
    st.sampled_from(["", "|", "|;"]),
)
def test_ids_in_bags_are_counted_as_they_are_split(rows, separator):
    def count(cell):
        return sum(bool(part.strip()) for part in (cell.split(separator) if separator else [cell]))

    counts = [sum(map(count, row)) for row in rows]
    arrays = (join_texts(cell for row in rows for cell in row), separator.encode())
    data, marks = (np.frombuffer(each, np.uint8) for each in arrays)
    assert cells.count_ids(data, len(rows), 2, marks) == (sum(counts), max(counts))


def many(value, count):
    return b"[" + b",".join([value] * count) + b"]"


def tensor(name, datatype, shape, value):
    head = json.dumps({"name": name, "datatype": datatype, "shape": shape})[:-1].encode()
    return head + b', "data": ' + many(value, int(np.prod(shape))) + b"}"


def inputs(*tensors):
    return b'{"inputs": [%b]}' % b",".join(tensors)


def rows_with_tags(rows, width):
    others = [tensor(name, "INT8", [rows, 1], b"1") for name in ("price", "shop_id", "device")]
    return inputs(*others, tensor("tags", "INT8", [rows, width], b"1"))


RECOMMEND, RANK = "/v1/models/shop/recommend", "/v1/models/rows/rank"
PAST_A_LIMIT = {
    "4,194,304 values": (RECOMMEND, lambda: b'{"history": %b}' % many(b"1", MAX_VALUES)),
    "'history' may have at most 65,536": (
        RECOMMEND,
        lambda: b'{"timeout": 1, "hist\\u006fry": %b}' % many(b"NaN", 70_000),
    ),
    "'block' may have at most 1,048,576": (
        RECOMMEND,
        lambda: (b'{"history": [], "block": %b}' % many(b"1", 1 + 2**20)).decode().encode("utf-16"),
    ),
    "`int` <= 1000": (RECOMMEND, lambda: b'{"allow": %b, "k": 1001}' % many(b"10", 10**5)),
    "'items' may have at most": (
        "/v1/models/shop/withdraw",
        lambda: b'{"items": %b}' % many(b"1", 1 + 2**20),
    ),
    "1 to 65,536 rows": (RANK, lambda: b'{"rows": %b}' % many(b"{}", 10**5)),
    "than the 1,024": (RANK, lambda: b'{"rows": [{"tags": %b}]}' % many(b"10", 10**5)),
    "1,048,576 ids in all": (
        RANK,
        lambda: b'{"rows": %b}' % many(b'{"tags": %b}' % many(b"1", 1000), 1100),
    ),
    "at most 65,536, not [1, 100000]": (
        "/v2/models/shop/infer",
        lambda: inputs(tensor("history", "INT8", [1, 10**5], b"10")),
    ),
    "'k' must be one integer": (
        "/v2/models/shop/infer",
        lambda: inputs(
            tensor("history", "INT8", [100, 1000], b"10"), tensor("k", "INT32", [1], b"1001")
        ),
    ),
    "A shape may have 8": (
        "/v2/models/shop/infer",
        lambda: inputs(b'{"shape": %b}' % many(b"10", 10**5)),
    ),
    "may have 32,768 members": ("/v2/models/shop/infer", lambda: inputs(*[b"{}"] * 10**5)),
    "beyond one in each cell": ("/v2/models/rows/infer", lambda: rows_with_tags(1100, 1000)),
    "A cell of 'tags'": ("/v2/models/rows/infer", lambda: rows_with_tags(100, 2000)),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_json_past_a_limit_is_refused_without_being_decoded(server, monkeypatch, message):
    decoded, decode = [0], http_infer._decode
    monkeypatch.setattr(
        http_infer, "_decode", lambda text, kind: decoded.append(len(text)) or decode(text, kind)
    )
    path, body = PAST_A_LIMIT[message]
    status, reply = send(server, path, gzip.compress(body(), 1), {"Content-Encoding": "gzip"})
    assert status == (413 if "values" in message else 400) and message in reply["error"]
    assert max(decoded) < LARGE_BODY


def test_a_context_cannot_multiply_a_request_past_a_limit(server):
    context = {"price": 1, "shop_id": 1, "device": 1, "tags": [1] * 1000}
    status, reply = send(server, RANK, {"rows": [{}] * 1100, "context": context})
    assert status == 400 and "1,048,576 ids in all" in reply["error"]
    rows = [{"tags": [1] * 1000}, *[{"tags": []}] * 20_000]
    status, reply = send(server, RANK, {"rows": rows, "context": context})
    assert status == 400 and "16,777,216 elements" in reply["error"]


def test_a_large_request_within_the_limits_gets_the_answer_of_a_small_one(server):
    tensors = row_tensors(shop_rows(10_000))
    with connect(server) as client:
        as_json, binary = (
            infer(client, "rows", tensors, form).as_numpy("probability") for form in (False, True)
        )
    np.testing.assert_allclose(as_json, binary, atol=1e-6)
    asked = {"history": ["sku-é1"], "k": 3}
    wanted = send(server, RECOMMEND, asked)[1]["items"]
    long = json.dumps(asked | {"block": ['a,"]'] * 60_000})
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert send(server, RECOMMEND, long.encode(encoding))[1]["items"] == wanted


def test_grpc_past_a_limit_is_refused_without_being_read(server, monkeypatch):
    def typed(*shape):
        contents = {"int64_contents": [1] * int(np.prod(shape))}
        history = {"name": "history", "datatype": "INT64", "shape": shape, "contents": contents}
        request = service_pb2.ModelInferRequest(model_name="shop", inputs=[history])
        return request.SerializeToString()

    with grpc.insecure_channel(server.grpc_url) as channel:
        call = channel.unary_unary(f"/{service.SERVICE}/ModelInfer")
        reply = service_pb2.ModelInferResponse.FromString(call(typed(5, 60_000), timeout=60))
        assert [output.shape for output in reply.outputs] == [[5, 10]] * 2
        monkeypatch.setattr(grpc_infer, "from_values", None)
        for raw, message in [
            (typed(1, 300_000), "at most 65,536"),
            (typed(1, MAX_VALUES), "4,194,304 typed values"),
            (b"\x2a\0" * 200_000, "131,072 tensors"),
            (struct.pack("B", 0x2B) * 300_000, "not a protobuf message"),
        ]:
            with pytest.raises(grpc.RpcError, match=message):
                call(raw, timeout=60)
