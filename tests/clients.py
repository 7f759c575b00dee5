"""Talking to a server with Triton's stock clients, and with plain HTTP."""

import contextlib
import json
import signal
import subprocess
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from samples import COMMAND
from services import eventually, free_port


def connect(server, protocol="http", **options):
    if protocol == "grpc":
        return tritonclient.grpc.InferenceServerClient(server.grpc_url, **options)
    return tritonclient.http.InferenceServerClient(server.url.partition("://")[2], **options)


def inputs_of(client, tensors, binary=True):
    over_grpc = isinstance(client, tritonclient.grpc.InferenceServerClient)
    library, how = (tritonclient.grpc, ()) if over_grpc else (tritonclient.http, (binary,))
    return [
        library.InferInput(
            name, list(array.shape), np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array, *how)
        for name, array in tensors.items()
    ]


def infer(client, model, tensors, binary=True, **options):
    if not binary:
        names = ["items", "scores"] if "history" in tensors else ["probability"]
        options["outputs"] = [tritonclient.http.InferRequestedOutput(name, False) for name in names]
    return client.infer(model, inputs_of(client, tensors, binary), **options)


def texts(array):
    return [[v.decode() if isinstance(v, bytes) else v for v in row] for row in array]


def history(*items):
    return {"history": np.array([items], object)}


def row_tensors(rows):
    """Of `samples.shop_rows`."""
    tags = [cell.split("|") for cell in rows["tags"].to_pylist()]
    return {
        "price": rows["price"].to_numpy().astype(np.float32)[:, None],
        "shop_id": np.array([[str(v or "")] for v in rows["shop_id"].to_pylist()], object),
        "device": rows["device"].to_numpy()[:, None],
        "tags": np.array([bag + [""] * (5 - len(bag)) for bag in tags], object),
    }


def send(server, path, body=None, headers=None, method=None):
    """The status, and the reply as JSON if it is that."""
    method = method or ("GET" if body is None else "POST")
    with contextlib.closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as link:
        link.request(
            method,
            path,
            body if isinstance(body, bytes | None) else json.dumps(body),
            headers or {},
        )
        reply = link.getresponse()
        raw = reply.read()
        is_json = "json" in reply.getheader("content-type", "")
        return reply.status, json.loads(raw) if is_json else raw


def metric(server, name, headers=None, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(send(server, "/metrics", headers=headers)[1].decode())
    samples = [
        s for family in families for s in family.samples if s.name in (name, f"{name}_total")
    ]
    values = [s.value for s in samples if labels.items() <= s.labels.items()]
    assert values, f"there is no {name} with {labels}"
    return sum(values)


@contextlib.contextmanager
def running(command, http_port, grpc_port, **options):
    process = subprocess.Popen(list(map(str, command)), **options)
    server = SimpleNamespace(
        url=f"http://127.0.0.1:{http_port}", grpc_url=f"127.0.0.1:{grpc_port}", process=process
    )

    def is_ready():
        assert process.poll() is None, "the server ended"
        with contextlib.suppress(ConnectionError):
            return send(server, "/v2/health/ready")[0] == 200

    try:
        eventually(is_ready, 180)
        yield server
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(60)
        finally:
            process.kill()


def serving(path, *flags, **options):
    """The `serve` command."""
    ports = free_port(), free_port()
    command = [*COMMAND, "serve", path, "--http-port", ports[0], "--grpc-port", ports[1], *flags]
    return running(command, *ports, **options)
