import gzip
import json
import random
import socket
import struct

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from clients import connect, history, infer, row_tensors, send
from recpod.inference.tensors import DATATYPES, Tensors, to_bytes
from recpod.serving.protocols.http import bodies, connections
from recpod.serving.runtime import worker
from samples import shop_rows

SHOP = "/v2/models/shop/infer"
HISTORY = {"name": "history", "datatype": "BYTES", "shape": [1, 2], "data": ["sku-é1", "sku-é2"]}
K = {"name": "k", "datatype": "INT32", "shape": [1], "data": [3]}
TIMES = {"name": "timestamps", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]}


def binary_history(blob, size=None, data=None, **others):
    parameters = {"binary_data_size": size or len(blob), **others}
    tensor = {**HISTORY, "data": data, "parameters": parameters}
    head = json.dumps({"inputs": [tensor]}).encode()
    return head + blob, {"Inference-Header-Content-Length": str(len(head))}


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b"", {}, "not valid JSON"),
        (b'{"a":' + b"[" * 100_000, {}, "not valid JSON"),
        ([], {}, "Expected `object`"),
        ({}, {}, "missing required field `inputs`"),
        ({"inputs": []}, {}, "lacks the input 'history'"),
        ({"inputs": [HISTORY, HISTORY]}, {}, "given twice"),
        ({"inputs": [{**HISTORY, "name": "histroy"}]}, {}, "Did you mean 'history'"),
        ({"inputs": [{**HISTORY, "shape": [1, 3]}]}, {}, "needs 3 values, and 2"),
        ({"inputs": [{**HISTORY, "shape": [2]}]}, {}, "must be [batch, length]"),
        ({"inputs": [{**HISTORY, "shape": [2**20, 2**20]}]}, {}, "more than"),
        ({"inputs": [{**HISTORY, "datatype": "STRING"}]}, {}, "unknown datatype"),
        ({"inputs": [{**HISTORY, "data": [1, 2]}]}, {}, "1 is not a BYTES value"),
        ({"inputs": [{**HISTORY, "data": ["\ud800", ""]}]}, {}, "not valid JSON"),
        ({"inputs": [HISTORY, {**K, "data": [0]}]}, {}, "from 1 to 1000"),
        ({"inputs": [HISTORY, {**K, "data": [2**40]}]}, {}, "out of range for INT32"),
        ({"inputs": [HISTORY, {**TIMES, "shape": [2]}]}, {}, "with the shape [1, 2]"),
        ({"inputs": [HISTORY, {**TIMES, "data": [1, 17 * 10**11]}]}, {}, "seconds since 1970"),
        ({"inputs": [HISTORY], "outputs": [{"name": "score"}]}, {}, "Did you mean 'scores'"),
        ({"inputs": [HISTORY]}, {"Inference-Header-Content-Length": "9999"}, "the body has"),
        ({"inputs": [HISTORY]}, {"Content-Encoding": "gzip"}, "not valid gzip"),
        (*binary_history(b"\1\0\0\0a", 99), "5 bytes are left"),
        (*binary_history(struct.pack("<I", 50) + b"short"), "4-byte length"),
        (*binary_history(b"\1\0\0\0\xff\0\0\0\0"), "not UTF-8"),
        (*binary_history(bytes(9), 8), "1 bytes follow"),
        (*binary_history(bytes(8), data=["a", "b"]), "one of data and binary_data_size"),
        (*binary_history(bytes(8), shared_memory_region="in"), "is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_gets_a_400_and_the_server_goes_on(server, body, headers, message):
    status, reply = send(server, SHOP, body, headers)
    assert status == 400
    assert message in reply["error"]
    assert send(server, SHOP, {"inputs": [HISTORY]})[0] == 200


def exchange(server, raw):
    """All that the server says to these bytes before it closes the connection."""
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=30) as link:
        link.sendall(raw)
        return b"".join(iter(lambda: link.recv(65536), b""))


def test_limits_and_routes(server, monkeypatch):
    assert send(server, "/v2/nothing")[0] == 404
    assert send(server, SHOP)[0] == 405
    assert send(server, SHOP, b"x", {"Content-Encoding": "br"})[0] == 415
    bomb = gzip.compress(bytes(bodies.MAX_BODY + 1), 1)
    assert send(server, SHOP, bomb, {"Content-Encoding": "gzip"})[0] == 413
    with connect(server, "grpc") as client, pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        infer(
            client, "rows", {"price": np.zeros(1 + (1 << 24), "f4")}, compression_algorithm="gzip"
        )
    with connect(server) as client:
        with pytest.raises(Exception, match="at most 65,536"):
            infer(client, "cycle", history(*["i1"] * 65_537))
        with pytest.raises(Exception, match="1 to 1,024 rows"):
            infer(client, "cycle", {"history": np.zeros((1025, 1), np.int64)})
    assert exchange(server, b"\x16\x03\x01 hello").startswith(b"HTTP/1.1 400")
    assert exchange(server, b"GET /v2 HTTP/1.1\r\nA: " + b"a" * connections.MAX_HEAD).startswith(
        b"HTTP/1.1 431"
    )
    monkeypatch.setattr(connections, "TRANSFER_SECONDS", 0.1)
    for unfinished in (
        b"GET /v2 HT",
        f"POST {SHOP} HTTP/1.1\r\nContent-Length: 5\r\n\r\n{{".encode(),
    ):
        assert exchange(server, unfinished).startswith(b"HTTP/1.1 408")
    monkeypatch.setattr(worker, "MAX_HELD", 5)
    assert send(server, SHOP, bytes(6))[0] == 503
    assert send(server, SHOP, bytes(5))[0] == 400  # so no earlier request is still counted


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
anything = st.recursive(
    scalars,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x),
    max_leaves=4,
)


@st.composite
def tensor(draw):
    """Well formed in itself, and mostly not what the model wants."""
    shape = draw(st.lists(st.integers(0, 2), max_size=2))
    kinds = {
        "BYTES": st.text(max_size=3),
        "BOOL": st.booleans(),
        "INT64": st.integers(),
        "UINT64": st.integers(0),
    }
    kinds |= {"FP16": st.floats(width=16), "FP64": st.floats(), "INT8": st.integers(-128, 127)}
    datatype, size = draw(st.sampled_from(sorted(kinds))), int(np.prod(shape))
    return {
        "shape": shape,
        "datatype": datatype,
        "data": draw(st.lists(kinds[datatype], min_size=size, max_size=size)),
    }


def check_answered(status, reply):
    assert status == 200 or (status in (400, 404) and reply["error"]), reply


@settings(max_examples=400)
@given(st.data(), st.booleans())
def test_no_json_tensor_causes_a_server_error(server, data, ranking):
    cell = {"datatype": "BYTES", "shape": [1, 1], "data": ["1"]}
    columns = [{**cell, "name": name} for name in ("price", "shop_id", "device", "tags")]
    request_time = {**TIMES, "name": "request_time", "shape": [1], "data": [9]}
    lists = [{**HISTORY, "name": name} for name in ("history", "allow", "block")]
    inputs = columns if ranking else [*lists, dict(K), dict(TIMES), request_time]
    fields = st.sampled_from(["name", "shape", "datatype", "data", "parameters"])
    data.draw(st.sampled_from(inputs)).update(
        data.draw(tensor() | st.dictionaries(fields, anything, max_size=1))
    )
    check_answered(
        *send(server, f"/v2/models/{'rows' if ranking else 'shop'}/infer", {"inputs": inputs})
    )


@settings(max_examples=300)
@given(st.data(), st.booleans())
def test_no_plain_request_causes_a_server_error(server, data, ranking):
    row = {"price": 1, "shop_id": 2, "device": "d1", "tags": ["t1"]}
    asked = {
        "history": ["sku-é1"],
        "k": 2,
        "timestamps": [1],
        "request_time": 2,
        "allow": None,
        "block": [],
    }
    changed = row if ranking else asked
    changed[data.draw(st.sampled_from(sorted(changed)))] = data.draw(anything)
    route, body = ("rows/rank", {"rows": [row, row]}) if ranking else ("shop/recommend", asked)
    check_answered(*send(server, f"/v1/models/{route}", body))


def mutants(count):
    """Requests with one tensor of another type or shape, or with other bytes."""
    chance = random.Random(0)
    good = {
        "rows": row_tensors(shop_rows(2)),
        "shop": history("sku-é1", "") | {"timestamps": np.int64([[1, 2]])},
    }
    good["shop"] |= {
        "k": np.int32([2]),
        "allow": good["shop"]["history"],
        "request_time": np.int64([3]),
    }
    for _ in range(count):
        model = chance.choice(sorted(good))
        layout, blobs = (
            list(Tensors.of(good[model]).layout),
            list(map(to_bytes, good[model].values())),
        )
        index = chance.randrange(len(layout))
        name, datatype, shape = layout[index]
        if chance.random() < 0.4:
            shape = [
                chance.choice([0, 1, 2, 2, -1, 2**24, 2**62]) for _ in range(chance.randrange(4))
            ]
        if chance.random() < 0.5:
            dtype, datatype = chance.choice([*DATATYPES.items(), (np.dtype("u2"), "BF16")])
            blobs[index] = chance.randbytes(dtype.itemsize * good[model][name].size)
        else:
            blobs[index] = damaged(blobs[index], chance)
        layout[index] = name, datatype, shape
        yield model, layout, blobs, chance


def damaged(raw, chance):
    offset = chance.randrange(len(raw))
    return (
        raw[:offset]
        + chance.randbytes(chance.randrange(3))
        + raw[offset + chance.choice([0, 1, 1, 2, 99]) :]
    )


def test_no_binary_request_causes_a_server_error(server):
    statuses = set()
    for model, layout, blobs, chance in mutants(1500):
        inputs = [
            {
                "name": name,
                "datatype": datatype,
                "shape": shape,
                "parameters": {"binary_data_size": len(blob)},
            }
            for (name, datatype, shape), blob in zip(layout, blobs, strict=True)
        ]
        head = json.dumps({"inputs": inputs}).encode()
        head = damaged(head, chance) if chance.random() < 0.2 else head
        headers = {"Inference-Header-Content-Length": str(len(head))}
        status, reply = send(server, f"/v2/models/{model}/infer", head + b"".join(blobs), headers)
        check_answered(status, reply)
        statuses.add(status)
    assert statuses == {200, 400}


def test_no_grpc_request_causes_a_server_error(server):
    codes, service = set(), service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    others = [method.name for method in service.methods if method.name != "ModelStreamInfer"]
    with grpc.insecure_channel(server.grpc_url) as channel:
        for model, layout, blobs, chance in mutants(1500):
            inputs = [
                dict(zip(("name", "datatype", "shape"), each, strict=True)) for each in layout
            ]
            raw = service_pb2.ModelInferRequest(
                model_name=model,
                inputs=inputs,
                raw_input_contents=blobs[: chance.choice([0, 1, *[9] * 8])],
            ).SerializeToString()
            raw = damaged(raw, chance) if chance.random() < 0.2 else raw
            method = chance.choice(others) if chance.random() < 0.1 else "ModelInfer"
            try:
                channel.unary_unary(f"/{service.full_name}/{method}")(raw, timeout=30)
                codes.add("OK")
            except grpc.RpcError as error:
                codes.add(error.details() and error.code().name)
    assert codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED"}


def test_an_offer_of_http2_loses_no_body_and_whole_headers_have_a_limit(server):
    body = json.dumps({"inputs": [HISTORY]}).encode()
    head = f"POST {SHOP} HTTP/1.1\r\nContent-Length: {len(body)}\r\n".encode()
    offer = head + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n\r\n" + body
    assert (
        exchange(server, offer + head + b"Connection: close\r\n\r\n" + body).count(b" 200 OK") == 2
    )
    long = b"A: " + b"a" * connections.MAX_HEAD + b"\r\n\r\n"
    assert exchange(server, head + long + body).startswith(b"HTTP/1.1 431")
    assert exchange(server, b"CONNECT a:1 HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 400")


def test_bags_have_a_limit(server):
    tensors = row_tensors(shop_rows(1100)) | {"tags": np.ones((1100, 1024), np.int8)}
    with connect(server) as client, pytest.raises(Exception, match="1,048,576 ids in all"):
        infer(client, "rows", tensors)
