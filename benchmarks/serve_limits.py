"""Requests past each stated limit: how soon they are refused, and what they cost meanwhile."""

import contextlib
import functools
import gzip
import json
import os
import re
import resource
import threading
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path

import grpc
import numpy as np
import pyarrow.csv
from tritonclient.grpc import service_pb2

from harness import print_table
from serve_servers import Running, ask, started

ROOM = 1 << 30
"""The server may allocate this much more than it had when it was ready."""
MANY = 16_000_000
Send = Callable[[Running], str]
"""Returns the status."""


def made_up_files(folder: Path) -> tuple[Path, Path]:
    """Labelled rows with a multi-hot column, and events with an action."""
    chance, count = np.random.default_rng(0), 4000
    tags = ["|".join(f"t{tag}" for tag in bag) for bag in chance.integers(50, size=(count, 3))]
    label, users, items = (chance.integers(high, size=count) for high in (2, 100, 200))
    tables = {
        "bags.csv": {"label": label, "price": chance.random(count), "tags": tags},
        "events.csv": {"user": users, "item": items, "liked": label},
    }
    for name, columns in tables.items():
        pyarrow.csv.write_csv(pyarrow.table(columns), folder / name)
    return folder / "bags.csv", folder / "events.csv"


def repeated(value: bytes, count: int) -> bytes:
    return b"[" + (value + b",") * (count - 1) + value + b"]"


def json_tensor(name: str, datatype: str, shape: list[int], value: bytes) -> bytes:
    head = json.dumps({"name": name, "datatype": datatype, "shape": shape})[:-1].encode()
    return head + b',"data":' + repeated(value, int(np.prod(shape))) + b"}"


def http_cases() -> Iterator[tuple[str, str, bytes, dict[str, str]]]:
    """Each is a name, a path, a body and headers."""
    recommend, rank = "/v1/models/hstu/recommend", "/v1/models/bags/rank"
    for count in (MANY, 4_000_000):
        ids, pairs = repeated(b"10", count), repeated(b'{"a":1}', count // 2)
        for name, path, body in [
            ("history", recommend, b'{"history":%b}' % ids),
            ("history after NaN", recommend, b'{"timeout":NaN,"history":%b}' % ids),
            ("allow", recommend, b'{"history":[],"allow":%b}' % ids),
            (
                "candidates",
                "/v1/models/actions/candidates",
                b'{"history":[],"actions":[],"candidates":%b}' % ids,
            ),
            ("withdraw", "/v1/models/hstu/withdraw", b'{"items":%b}' % ids),
            ("restore", "/v1/models/hstu/restore", b'{"items":%b}' % ids),
            ("rows", rank, b'{"rows":%b}' % pairs),
            ("a bag", rank, b'{"rows":[{"price":1,"tags":%b}]}' % ids),
            ("inputs", "/v2/models/hstu/infer", b'{"inputs":%b}' % pairs),
            ("a shape", "/v2/models/hstu/infer", b'{"inputs":[{"shape":%b}]}' % ids),
        ]:
            yield f"{name}, {count:,} values", path, body, {}
    for route in ("index", "models/hstu/load", "models/hstu/unload", "models/hstu/rollback"):
        yield route, f"/v2/repository/{route}", b'{"parameters":%b}' % repeated(b"[]", MANY), {}
    yield "UTF-16", recommend, ('{"history":[' + "1," * MANY + "1]}").encode("utf-16"), {}
    yield "a body", recommend, bytes(256 << 20), {}
    listed = repeated(b'"ab"', 1 << 20)
    yield "k", recommend, b'{"history":[],"allow":%b,"block":%b,"k":1001}' % (listed, listed), {}
    context = b'"context":{"price":1,"tags":%b}' % repeated(b"1", 1000)
    yield "bags by a context", rank, b'{"rows":%b,%b}' % (repeated(b"{}", 16_000), context), {}
    text = b'"context":{"price":1,"tags":"%b"}' % (b"a|" * 1000)
    yield "bags as text", rank, b'{"rows":%b,%b}' % (repeated(b"{}", 30_000), text), {}
    history = functools.partial(json_tensor, "history", "BYTES", value=b'"ab"')
    price = json_tensor("price", "FP32", [4000, 1], b"1")
    for name, model, tensors in [
        ("a tensor's length", "hstu", [history([1, 4_000_000])]),
        ("a tensor's rows", "hstu", [history([4000, 1000])]),
        ("k as a tensor", "hstu", [history([64, 60_000]), json_tensor("k", "INT32", [1], b"1001")]),
        ("bags as a tensor", "bags", [price, json_tensor("tags", "BYTES", [4000, 1000], b'"ab"')]),
    ]:
        yield name, f"/v2/models/{model}/infer", b'{"inputs":[%b]}' % b",".join(tensors), {}
    for name, model, tensors in binary_cases():
        inputs = [
            {
                "name": n,
                "datatype": kind,
                "shape": shape,
                "parameters": {"binary_data_size": len(blob)},
            }
            for n, kind, shape, blob in tensors
        ]
        head = json.dumps({"inputs": inputs}).encode()
        body = b"".join([head, *(tensor[3] for tensor in tensors)])
        length = {"Inference-Header-Content-Length": str(len(head))}
        yield f"binary {name}", f"/v2/models/{model}/infer", body, length


def binary_cases() -> Iterator[tuple[str, str, list[tuple[str, str, list[int], bytes]]]]:
    def ids(name: str, *shape: int) -> tuple[str, str, list[int], bytes]:
        return name, "INT16", list(shape), b"\1\0" * int(np.prod(shape))

    price = "price", "FP16", [16_000, 1], bytes(32_000)
    yield "length", "hstu", [("history", "BYTES", [1, MANY], bytes(4 * MANY))]
    yield "elements", "hstu", [ids("history", 500, 60_000)]
    yield "allow", "hstu", [ids("history", 256, 60_000), ids("allow", 1, 8_000_000)]
    yield "k", "hstu", [ids("history", 256, 60_000), ("k", "INT16", [1], b"\0\x7f")]
    yield (
        "candidates",
        "actions",
        [ids("history", 1, 1), ids("actions", 1, 1), ids("candidates", 1, MANY)],
    )
    yield "bags", "bags", [price, ids("tags", 16_000, 1000)]
    yield "rows", "bags", [("price", "FP16", [MANY, 1], bytes(2 * MANY)), ids("tags", MANY, 1)]


def grpc_cases() -> Iterator[tuple[str, str, bytes]]:
    """Each is a name, a method and a message."""

    def request(model: str, *inputs: dict, **fields: object) -> bytes:
        message = service_pb2.ModelInferRequest(model_name=model, inputs=inputs, **fields)
        return message.SerializeToString()

    for name, model, tensors in binary_cases():
        inputs = [{"name": n, "datatype": kind, "shape": shape} for n, kind, shape, _ in tensors]
        yield (
            name,
            "ModelInfer",
            request(model, *inputs, raw_input_contents=[t[3] for t in tensors]),
        )
    for count in (MANY, 4_000_000):
        contents = {"bytes_contents": [b"ab"] * count}
        history = {
            "name": "history",
            "datatype": "BYTES",
            "shape": [1, count],
            "contents": contents,
        }
        yield f"{count:,} typed values", "ModelInfer", request("hstu", history)
    inputs = request("hstu") + b"\x2a\0" * (2 * MANY)
    yield "inputs", "ModelInfer", inputs
    yield "inputs in a stream", "ModelStreamInfer", inputs
    yield "parameters", "RepositoryModelLoad", b"\x1a\0" * (2 * MANY)
    yield "a message", "ModelInfer", bytes(512 << 20)


def over_http(path: str, body: bytes, headers: dict[str, str], server: Running) -> str:
    with contextlib.closing(HTTPConnection("127.0.0.1", server.http, timeout=600)) as link:
        link.request("POST", path, body, headers)
        return str(link.getresponse().status)


def over_grpc(method: str, message: bytes, compression: grpc.Compression, server: Running) -> str:
    name = f"/inference.GRPCInferenceService/{method}"
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc}", compression=compression) as channel:
        try:
            if method != "ModelStreamInfer":
                channel.unary_unary(name)(message, timeout=600)
                return "OK"
            (reply,) = channel.stream_stream(name)(iter([message]), timeout=600)
            refused = service_pb2.ModelStreamInferResponse.FromString(reply).error_message
            return "an error" if refused else "OK"
        except grpc.RpcError as error:
            return error.code().name


def cases() -> Iterator[tuple[str, Send]]:
    for name, path, body, headers in http_cases():
        yield f"HTTP {name}", functools.partial(over_http, path, body, headers)
        packed = gzip.compress(body, 1), {**headers, "Content-Encoding": "gzip"}
        yield f"HTTP {name}, gzip", functools.partial(over_http, path, *packed)
    for name, method, message in grpc_cases():
        send = functools.partial(over_grpc, method, message)
        yield f"gRPC {name}", functools.partial(send, grpc.Compression.NoCompression)
        yield f"gRPC {name}, gzip", functools.partial(send, grpc.Compression.Gzip)


def memory(server: Running, field: str) -> int:
    status = Path(f"/proc/{server.process}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def processor_seconds(server: Running) -> float:
    """The time of a gRPC call includes its compression, which is the client's work."""
    fields = Path(f"/proc/{server.process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(server: Running, send: Send) -> dict:
    done, checks = threading.Event(), []

    def check_health() -> None:
        while not checks or not done.wait(0.01):
            began = time.perf_counter()
            healthy = ask(server.http, "/v2/health/live")[0] == 200
            checks.append(time.perf_counter() - began if healthy else np.inf)

    Path(f"/proc/{server.process}/clear_refs").write_text("5")  # the peak starts again from here
    before, checker = memory(server, "VmRSS"), threading.Thread(target=check_health)
    checker.start()
    began, spent = time.perf_counter(), processor_seconds(server)
    status = send(server)
    seconds, spent = time.perf_counter() - began, processor_seconds(server) - spent
    done.set()
    checker.join()
    return {
        "status": status,
        "seconds": round(seconds, 2),
        "the server's CPU, s": round(spent, 2),
        "more MB": round((memory(server, "VmHWM") - before) / 1e6),
        "slowest health check, s": round(max(checks), 2),
    }


def limits(runs: dict[str, Path], folder: Path) -> dict:
    """The server keeps the memory that it frees, so its growth over all cases is reported too."""
    with started("recpod", runs, 1, folder / "limits") as server:
        cap, ready, peak = memory(server, "VmData") + ROOM, memory(server, "VmRSS"), 0
        resource.prlimit(server.process, resource.RLIMIT_DATA, (cap, cap))
        results = {}
        for name, send in cases():
            results[name] = measure(server, send)
            peak = max(peak, memory(server, "VmHWM"))
    header = ["", *next(iter(results.values()))]
    print_table([header, *([name, *map(str, each.values())] for name, each in results.items())])
    print(f"Over all {len(results)} requests, the peak was {(peak - ready) / 1e6:.0f} MB higher.")
    return {"cases": results, "more_mb_in_all": round((peak - ready) / 1e6)}
