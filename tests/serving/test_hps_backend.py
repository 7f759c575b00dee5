import numpy as np
import onnx
import pytest
from onnx import helper
from tritonclient.utils import InferenceServerException

import recpod
from clients import connect, infer, metric, send
from recpod.store import Store
from samples import cli
from tables import hps_config, hps_folder, made_up

TABLES = [made_up(width=1), made_up(width=16, seed=1)]
CONFIG = """
name: "dlrm" backend: "hps" max_batch_size: 64,
input [ { name: "KEYS" data_type: TYPE_INT64 dims: [ -1 ] },
  { name: "NUMKEYS" data_type: TYPE_INT32 dims: [ -1] } ]
output [ { name: "OUTPUT0" data_type: TYPE_FP32 dims: [ -1 ] } ]
instance_group [ { count: 1 kind : KIND_GPU gpus:[0] } ]
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "models/dlrm/1").mkdir(parents=True)
    (tmp_path / "models/dlrm/config.pbtxt").write_text(CONFIG)
    return hps_config(
        tmp_path, TABLES, maxnum_catfeature_query_per_table_per_sample=[2, 26], max_batch_size=10
    )


def request(first=20, second=260):
    keys = np.concatenate([TABLES[0][0][:first], TABLES[1][0][:second]])
    return {"KEYS": keys[None], "NUMKEYS": np.int32([[first, second]])}


def test_keys_and_numkeys(config, tmp_path, protocol):
    with (
        recpod.serve(tmp_path / "models", http_port=0, hps_config=config) as server,
        connect(server, protocol) as client,
    ):
        tensors, wanted = request(), np.append(TABLES[0][1][:20], TABLES[1][1][:260])
        tensors["KEYS"][0, 19], wanted[19] = 12345, 1  # an absent key
        reply = infer(client, "dlrm", tensors)
        assert (
            reply.as_numpy("OUTPUT0").shape == (4180,)
            and (reply.as_numpy("OUTPUT0") == wanted).all()
        )
        head = reply.get_response()
        samples = (
            head["parameters"]["NumSample"]
            if protocol == "http"
            else head.parameters["NumSample"].int64_param
        )
        assert samples == 10 and metric(server, "recpod_store_defaulted") == 1
        assert infer(client, "dlrm", request(0, 0)).as_numpy("OUTPUT0").size == 0
        for wrong, message in (
            ({"NUMKEYS": np.int32([[20, 261]])}, "add up to the 280"),
            ({"NUMKEYS": np.int32([[280]])}, "each of 2 tables"),
            ({"NUMKEYS": np.int32([[-1, 281]])}, "NUMKEYS must"),
            ({"KEYS": tensors["KEYS"].astype(np.int32)}, "must be INT64"),
            (request(22, 286), "11 samples, and max_batch_size is 10"),
        ):
            with pytest.raises(InferenceServerException, match=message):
                infer(client, "dlrm", tensors | wrong)


def test_a_config_alone_is_served_and_follows_updates_and_new_files(config, tmp_path):
    def first():
        return infer(client, "dlrm", request(1, 0)).as_numpy("OUTPUT0").tolist()

    how = {"model_control_mode": "explicit", "load_models": ["dlrm"]}
    with recpod.serve(config, http_port=0, **how) as server, connect(server) as client:
        with Store.from_hps(config) as store:
            store.table("dlrm/sparse_embedding0").upsert(TABLES[0][0][:1], [[7]])
        assert first() == [7]
        hps_folder(tmp_path / "dlrm0", TABLES[0][0], np.full((300, 1), 9))
        client.load_model(
            "dlrm",
            config='{"backend": "hps", "parameters": {"freeze_sparse": {"string_value": "true"}}}',
        )
        assert first() == [7]
        with pytest.raises(InferenceServerException, match="would replace updates"):
            client.load_model("dlrm")
        assert first() == [7]
        assert cli("store", "import", config, "--replace").returncode == 0
        client.load_model("dlrm")
        assert first() == [9]


ENSEMBLE = """
platform: "ensemble"
input [ { name: "keys" data_type: TYPE_INT64 dims: [1, -1] },
  { name: "counts" data_type: TYPE_INT32 dims: [1, 2] } ]
output { name: "total" data_type: TYPE_FP32 dims: 1 }
ensemble_scheduling { step [
  { model_name: "dense" model_version: -1
    input_map { key: "x" value: "vectors" } output_map { key: "y" value: "total" } },
  { model_name: "dlrm" model_version: 1
    input_map [ { key: "KEYS" value: "keys" }, { key: "NUMKEYS" value: "counts" } ]
    output_map { key: "OUTPUT0" value: "vectors" } } ] }
"""


def test_an_ensemble_chains_the_tables_and_a_dense_network(config, tmp_path):
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [size])
        for n, size in (("x", "n"), ("y", 1))
    )
    graph = helper.make_graph([helper.make_node("ReduceSum", ["x"], ["y"])], "sum", [x], [y])
    for name in ("dense", "both"):
        (tmp_path / "models" / name / "1").mkdir(parents=True)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "models/dense/1/model.onnx")
    (tmp_path / "models/both/config.pbtxt").write_text(ENSEMBLE)
    how = {"hps_config": config, "model_control_mode": "explicit", "load_models": ["dlrm"]}
    with (
        recpod.serve(tmp_path / "models", http_port=0, **how) as server,
        connect(server, "grpc") as client,
    ):
        client.load_model("both")
        reply = infer(
            client, "both", dict(zip(("keys", "counts"), request(2, 3).values(), strict=True))
        )
        assert reply.as_numpy("total") == pytest.approx(
            TABLES[0][1][:2].sum() + TABLES[1][1][:3].sum(), abs=1e-5
        )
        with pytest.raises(InferenceServerException, match="must be FP32"):
            infer(client, "dense", {"x": np.zeros(3)})
        client.unload_model("both", unload_dependents=True)
        assert [client.is_model_ready(name) for name in ("both", "dense", "dlrm")] == [
            False,
            False,
            True,
        ]
        (tmp_path / "models/both/config.pbtxt").write_text(
            ENSEMBLE.replace('"OUTPUT0"', '"OUTPUT"')
        )
        assert (
            "Did you mean 'OUTPUT0'"
            in send(server, "/v2/repository/models/both/load", b"")[1]["error"]
        )
