import queue
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import recpod
from clients import connect, history, infer, inputs_of, metric, row_tensors, texts
from samples import histories_of, shop_log, shop_rows

WAYS = pytest.mark.parametrize(
    ("protocol", "binary"), [("http", True), ("http", False), ("grpc", True)]
)


def as_json(call, *arguments):
    over_grpc = isinstance(call.__self__, tritonclient.grpc.InferenceServerClient)
    return call(*arguments, **({"as_json": True} if over_grpc else {}))


def as_json_reply(reply):
    return (
        reply.get_response(True)
        if isinstance(reply, tritonclient.grpc.InferResult)
        else reply.get_response()
    )


def test_health_metadata_and_config(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("shop") and client.is_model_ready("shop", "2")
    assert not client.is_model_ready("shop", "1") and not client.is_model_ready("nothing")
    assert "binary_tensor_data" in as_json(client.get_server_metadata)["extensions"]
    metadata = as_json(client.get_model_metadata, "rows")
    assert [(t["name"], t["datatype"], list(map(int, t["shape"]))) for t in metadata["inputs"]] == [
        ("price", "FP32", [-1, 1]),
        ("shop_id", "BYTES", [-1, 1]),
        ("device", "BYTES", [-1, 1]),
        ("tags", "BYTES", [-1, -1]),
    ]
    config = as_json(client.get_model_config, "shop")
    config = config.get("config", config)
    assert (config["max_batch_size"], config["version_policy"]) == (
        1024,
        {"latest": {"num_versions": 1}},
    )
    assert [t["data_type"] for t in config["output"]] == ["TYPE_STRING", "TYPE_FP32"]
    with pytest.raises(InferenceServerException, match="(404|NOT_FOUND).*Did you mean 'shop'"):
        client.get_model_metadata("shops")


@WAYS
def test_served_recommendations_equal_offline_ones(client, shop_run, binary):
    items, times = max(histories_of(shop_log()).values(), key=lambda pair: len(pair[0]))
    lengths, model, seen = (1, 16, 21), recpod.load(shop_run), []  # the model reads 16 events
    ids, stamps = np.full((3, 25), "", object), np.zeros((3, 25), np.int64)
    for row, length in enumerate(lengths):
        part = slice(0, length) if row % 2 else slice(-length, None)  # padded on either side
        ids[row, part], stamps[row, part] = items[:length], times[:length]
    for wait in (1, 30 * 86400, None, "no times"):
        tensors = {"history": ids, "k": np.int32([5])}
        if wait != "no times":
            tensors["timestamps"] = stamps
        if isinstance(wait, int):
            tensors["request_time"] = stamps.max(1, keepdims=True) + wait
        reply = infer(client, "shop", tensors, binary, request_id="r1")
        head = as_json_reply(reply)
        assert (head["id"], head["model_version"]) == ("r1", "2")
        for row, length in enumerate(lengths):
            offline = model.recommend(
                items[:length],
                k=5,
                timestamps=times[:length] if "timestamps" in tensors else None,
                request_time=times[length - 1] + wait if "request_time" in tensors else None,
            )["items"]
            assert texts(reply.as_numpy("items"))[row] == [item["id"] for item in offline]
            assert reply.as_numpy("scores")[row] == pytest.approx(
                [i["score"] for i in offline], abs=1e-4
            )
        seen.append(reply.as_numpy("scores").tobytes())
    assert len(set(seen[:3])) == 3  # so the times did reach the model


@WAYS
def test_served_probabilities_equal_offline_ones(client, rows_run, binary):
    rows = shop_rows(100, seed=2)
    tensors = row_tensors(rows)
    offline = recpod.predict(rows_run, rows)
    served = infer(client, "rows", tensors, binary).as_numpy("probability")
    assert (served.shape, served.dtype) == ((100, 1), np.float32)
    assert served[:, 0] == pytest.approx(offline, abs=1e-6)

    alone = {name: tensor[:1] for name, tensor in tensors.items()}
    alone |= {
        "shop_id": np.int64([rows["shop_id"][0].as_py()]),
        "tags": rows["tags"].to_numpy()[:1],
    }
    assert infer(client, "rows", alone, binary).as_numpy("probability")[0, 0] == pytest.approx(
        offline[0], abs=1e-6
    )


def test_a_reply_has_k_columns_and_marks_popular_rows(server):
    ids = np.array([[f"i{n}" for n in range(18)] + ["new"], ["new"] * 19], object)
    with connect(server) as client:
        reply = infer(client, "cycle", {"history": ids, "k": np.int32([30])}, binary=False)
    assert sorted(texts(reply.as_numpy("items"))[0]) == [""] * 28 + ["i18", "i19"]
    facts = reply.get_response()["parameters"]
    assert facts == {"unknown_ids": 20, "popular_rows": 1, "popular_at": "1"}


def test_allow_and_block_lists_for_each_row_or_for_all(client):
    ids = np.array([["i1", "i2"], ["i5", "i6"]], object)
    lists = {
        "allow": np.array([["i3", "i9", "i2"], ["i7", "i3", ""]], object),
        "block": np.array(["i3"], object),
    }
    reply = infer(client, "cycle", {"history": ids, "k": np.int32([[2], [2]]), **lists})
    assert texts(reply.as_numpy("items")) == [["i9", ""], ["i7", ""]]


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_requests_and_replies_can_be_compressed(server, compression):
    tensors = {"history": np.array([["sku-é1"], [""]], object)}
    with connect(server) as http, connect(server, "grpc") as rpc:
        ways = dict.fromkeys(
            ["request_compression_algorithm", "response_compression_algorithm"], compression
        )
        replies = (
            infer(http, "popular", tensors, **ways),
            infer(rpc, "popular", tensors, compression_algorithm=compression),
        )
    for first, second in (reply.as_numpy("scores").tolist() for reply in replies):
        assert first == second == sorted(first, reverse=True)


def test_requests_at_once_each_get_their_own_reply(server, protocol):
    def ask(start):
        tensors = history(*(f"i{(start + n) % 20}" for n in range(4))) | {
            "k": np.int32([1 + start % 3])
        }
        with connect(server, protocol) as client:
            items = infer(client, "cycle", tensors).as_numpy("items")
        return items[0, 0].decode(), items.size

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(40))) == [
            (f"i{(n + 4) % 20}", 1 + n % 3) for n in range(40)
        ]


def test_a_stream_keeps_its_order_and_outlives_an_error(server):
    replies = queue.Queue()
    with connect(server, "grpc") as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for index in range(300):
            inputs = inputs_of(client, history(*(f"i{(index + n) % 20}" for n in range(4))))
            client.async_stream_infer(
                "none" if index == 7 else "cycle", inputs, request_id=str(index)
            )
        for index in range(300):
            reply = replies.get(timeout=60)
            if index == 7:
                assert "unknown model: 'none'" in str(reply)
            else:
                assert reply.get_response().id == str(index)
                assert reply.as_numpy("items")[0, 0].decode() == f"i{(index + 4) % 20}"


def test_grpc_takes_typed_contents(server, rows_run):
    cells = {
        "price": ("FP64", {"fp64_contents": [2.5]}),
        "shop_id": ("INT64", {"int64_contents": [2**60 + 3]}),
        "device": ("BYTES", {"bytes_contents": [b"d1"]}),
        "tags": ("BYTES", {"bytes_contents": [b"t0|t2"]}),
    }
    inputs = [
        {"name": n, "datatype": kind, "shape": [1, 1], "contents": c}
        for n, (kind, c) in cells.items()
    ]
    with grpc.insecure_channel(server.grpc_url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="rows", inputs=inputs))
    row = {"price": [2.5], "shop_id": [2**60 + 3], "device": ["d1"], "tags": ["t0|t2"]}
    assert np.frombuffer(reply.raw_output_contents[0], "f4") == pytest.approx(
        recpod.predict(rows_run, row), abs=1e-6
    )


def test_what_is_not_implemented_is_refused(client):
    calls = (
        client.get_system_shared_memory_status,
        client.get_trace_settings,
        client.get_log_settings,
    )
    for call in (*calls, client.unregister_cuda_shared_memory):
        with pytest.raises(InferenceServerException, match="not supported"):
            call()
    with pytest.raises(InferenceServerException, match="'sequence_id' is not supported"):
        infer(client, "cycle", history("i1"), sequence_id=5)
    library = tritonclient.grpc if hasattr(client, "start_stream") else tritonclient.http
    with pytest.raises(InferenceServerException, match="'classification' is not supported"):
        infer(
            client,
            "cycle",
            history("i1"),
            outputs=[library.InferRequestedOutput("scores", class_count=2)],
        )
    shared = library.InferInput("history", [1, 1], "BYTES").set_shared_memory("region", 8)
    with pytest.raises(InferenceServerException, match="'shared_memory_region' is not supported"):
        client.infer("cycle", [shared])
    with pytest.raises(InferenceServerException, match="need --model-control-mode explicit"):
        client.load_model("cycle")


def test_statistics_and_metrics_count_each_request(rows_run, protocol):
    tensors = row_tensors(shop_rows(5)) | {"shop_id": np.array([["new"]] * 5, object)}
    with (
        recpod.serve(rows_run, name="m", http_port=0, metrics_port=0) as server,
        connect(server, protocol) as client,
    ):
        for _ in range(3):
            infer(client, "m", tensors)
        with pytest.raises(InferenceServerException):
            infer(client, "m", {"price": tensors["price"]})
        (entry,) = as_json(client.get_inference_statistics)["model_stats"]
        durations = entry["inference_stats"]
        counts = (
            entry["inference_count"],
            entry["execution_count"],
            durations["success"]["count"],
            durations["fail"]["count"],
        )
        assert list(map(int, counts)) == [15, 3, 3, 1]
        assert int(durations["success"]["ns"]) > int(durations["compute_infer"]["ns"]) > 0
        assert [int(each["batch_size"]) for each in entry["batch_stats"]] == [5]
        with pytest.raises(InferenceServerException, match="not available"):
            client.get_inference_statistics("m", "2")
        assert metric(server, "nv_inference_count", model="m", version="1") == 15
        assert metric(server, "nv_inference_request_failure", reason="OTHER") == 1
        assert metric(server, "recpod_request_seconds_bucket", le="+Inf") == 3
        assert (
            metric(server, "recpod_unknown_ids") == metric(server, "recpod_store_defaulted") == 15
        )
        assert (
            metric(server, "recpod_store_tier_keys", table="device", tier="disk", outcome="hit")
            == 15
        )
        assert 0 < metric(server, "recpod_model_age_seconds") < 7200
        link = HTTPConnection(server.metrics_url.split("/")[2])
        for path, status, text in (
            ("/metrics", 200, 'nv_inference_count{model="m",version="1"} 15'),
            ("/v2", 404, ""),
        ):
            link.request("GET", path)
            reply = link.getresponse()
            assert reply.status == status and text in reply.read().decode()
        link.close()
