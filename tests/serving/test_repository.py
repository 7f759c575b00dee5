import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import recpod
from clients import connect, history, infer, metric, row_tensors, send
from recpod import RecpodError
from recpod.serving import model_config
from recpod.store import Tiers
from samples import shop_rows
from services import Redis, eventually


@pytest.fixture
def models(tmp_path, popular_run):
    for _ in range(3):
        recpod.export(popular_run, tmp_path / "models", "m")
    return tmp_path / "models"


def versions(server, name="m"):
    return list(map(int, send(server, f"/v2/models/{name}")[1].get("versions", [])))


def index(server):
    return {(e["name"], e.get("version")): e for e in send(server, "/v2/repository/index", b"")[1]}


def corrupt(version):
    (version / "dense.safetensors").write_bytes(b"torn")


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [3]),
        ("version_policy { latest { num_versions: 2 } }", [2, 3]),
        ("version_policy: { all: {} },", [1, 2, 3]),
        ("version_policy: {specific: {versions: 1}}", [1]),
    ],
)
def test_version_policies(models, policy, served):
    (models / "m/config.pbtxt").write_text(policy)
    (models / "m/table.model").mkdir()
    with recpod.serve(models, http_port=0) as server, connect(server) as client:
        assert versions(server) == served
        for asked, answered in (("", served[-1]), (str(served[0]), served[0])):
            reply = infer(client, "m", history("a"), model_version=asked)
            assert reply.get_response()["model_version"] == str(answered)


LOOSE = """
# As NVIDIA's samples are written.
name: "m", max_batch_size:2,
input [ { name: "history" data_type: TYPE_STRING dims: -1, } ],
instance_group [ { count: 2 kind : KIND_GPU gpus:[0] } ]
optimization { execution_accelerators { gpu_execution_accelerator : [ { name : "tensorrt"
  parameters { key: "precision_mode" value: "FP16" } } ] } }
parameters [ { key: "refresh_delay" value: { string_value: "0" } } ]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_write_it(encoding):
    config = model_config.parse_text(LOOSE.replace("\n", "\r\n").encode(encoding), "config.pbtxt")
    assert (config.name, config.input[0].dims, model_config.policy(config).instances) == (
        "m",
        [-1],
        2,
    )


@pytest.mark.parametrize(
    ("text", "misspelt"),
    [
        ('optimization { a: "}" } nmae: 1', '1:25 : Message type "ModelConfig"'),
        ("optimization # }\n< a { b: 1 } # >\n c: 1 >\nnmae: 1", "4:1 : "),
        ("model_warmup [{ a: 1 }, { b: 2 }] input { nmae: 1 }", '"Input"'),
        ("instance_group [{ rate_limiter { a: 1 } }, { nmae: 1 }]", '"InstanceGroup"'),
        ('name: "optimization {" nmae: 1', '"ModelConfig"'),
    ],
)
def test_only_sections_that_are_not_read_may_have_unknown_fields(text, misspelt):
    with pytest.raises(RecpodError, match=f'{misspelt}.*no field named "nmae"'):
        model_config.parse_text(text.encode(), "config.pbtxt")
    model_config.parse_text(text.replace("nmae: 1", "").encode(), "config.pbtxt")


@pytest.mark.parametrize("text", ["optimization { a: 1", "optimization { a: }", "optimization { >"])
def test_a_section_that_is_not_read_must_still_be_well_formed(text):
    with pytest.raises(RecpodError, match="not a model config"):
        model_config.parse_text(text.encode(), "config.pbtxt")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("max_batch_sise: 1", 'no field named "max_batch_sise"'),
        ("optimization { a: 1 } nmae: 1", 'no field named "nmae"'),
        ('name: "other"', "has the name 'other'"),
        ("sequence_batching { }", "sequence_batching, which recpod does not have"),
        ('input { name: "histroy" data_type: TYPE_STRING }', "Did you mean 'history'"),
        (
            "version_policy { specific { versions: 9 } }",
            "no version that its version_policy allows",
        ),
    ],
)
def test_a_bad_config_is_named(models, config, message):
    (models / "m/config.pbtxt").write_text(config)
    with pytest.raises(RecpodError, match=message):
        recpod.serve(models, http_port=0)


def test_explicit_mode(models, protocol):
    with (
        recpod.serve(models, http_port=0, model_control_mode="explicit") as server,
        connect(server, protocol) as client,
    ):
        assert client.is_server_ready() and list(index(server).values()) == [{"name": "m"}]
        client.load_model("m")
        assert versions(server) == [3] and "READY" in str(client.get_model_repository_index())
        config = {
            "max_batch_size": 1,
            "version_policy": {"all": {}},
            "optimization": {"cuda": {"graphs": True}},
        }
        client.load_model("m", config=json.dumps(config))
        assert versions(server) == [1, 2, 3]
        with pytest.raises(InferenceServerException, match="1 to 1 rows"):
            infer(client, "m", {"history": np.zeros((2, 1), np.int64)})
        client.unload_model("m")
        assert not client.is_model_ready("m") and index(server)["m", "3"]["reason"] == "unloaded"
        with pytest.raises(InferenceServerException, match="no available versions"):
            infer(client, "m", history("a"))

        bundle = models / "m/1"
        files = {
            f"file:7/{p.relative_to(bundle)}": p.read_bytes()
            for p in bundle.rglob("*")
            if p.is_file()
        }
        client.load_model("sent", config="{}", files=files)
        assert versions(server, "sent") == [7] and not (models / "sent").exists()
        for name in ("file:../1/x", "file:/tmp/1/x"):
            with pytest.raises(InferenceServerException, match="like 1/model.onnx"):
                client.load_model("sent", config="{}", files={name: b""})
        assert infer(client, "sent", history("a")).as_numpy("items").shape == (1, 10)


def test_a_name_never_leaves_the_repository(models, popular_run):
    outside = recpod.export(popular_run, models.parent, "outside").parent
    with (
        recpod.serve(models, http_port=0, model_control_mode="explicit") as server,
        connect(server, "grpc") as client,
    ):
        for name in ("../outside", str(outside), "..", ".", "", "m/1", "m\0"):
            with pytest.raises(InferenceServerException, match="cannot be a model's name"):
                client.load_model(name)
        for name in ("..", "%2e%2e%2foutside", "..%5Coutside"):
            assert send(server, f"/v2/repository/models/{name}/load", b"")[0] in (400, 404)
        assert list(index(server)) == [("m", None)]


def test_a_bad_version_leaves_the_old_one_serving_also_after_a_restart(models, popular_run):
    with recpod.serve(
        models, http_port=0, model_control_mode="explicit", load_models="*"
    ) as server:
        corrupt(recpod.export(popular_run, models, "m"))
        status, reply = send(server, "/v2/repository/models/m/load", b"")
        assert status == 400 and "Version 4: The bundle" in reply["error"]
        assert versions(server) == [3] and send(server, "/v2/health/ready")[0] == 200
        assert index(server)["m", "4"]["state"] == "UNAVAILABLE"
        assert metric(server, "recpod_load_failures", model="m") == 1
    with recpod.serve(models, http_port=0) as server:
        assert versions(server) == [3]


def test_a_model_that_cannot_load_does_not_stop_the_others(models):
    (models / "tf/1").mkdir(parents=True)
    (models / "tf/config.pbtxt").write_text('platform: "tensorflow_savedmodel"')
    with recpod.serve(models, http_port=0) as server, connect(server) as client:
        assert (
            client.is_model_ready("m") and client.is_server_live() and not client.is_server_ready()
        )
        assert "no back end 'tensorflow_savedmodel'" in index(server)["tf", "1"]["reason"]
        ports = (int(url.rpartition(":")[2]) for url in (server.url, server.grpc_url))
        for taken in (
            {"http_port": next(ports)},
            {"http_port": 0, "grpc_port": next(ports), "workers": 2},
        ):
            with pytest.raises(RecpodError, match="Cannot listen"):
                recpod.serve(models, **taken)


def test_polling_follows_the_folder_and_a_rollback_lasts(models, popular_run):
    with recpod.serve(models, http_port=0, model_control_mode="poll", poll_seconds=0.02) as server:
        (models / "m/4").mkdir()  # as when it is being copied
        eventually(
            lambda: (
                ("m", "4") in index(server) and index(server)["m", "4"]["state"] == "UNAVAILABLE"
            )
        )
        assert versions(server) == [3]
        shutil.copytree(models / "m/1", models / "m/4", dirs_exist_ok=True)
        eventually(lambda: versions(server) == [4])
        reply = send(server, "/v2/repository/models/m/rollback", b"")[1]
        assert reply == {"name": "m", "versions": ["3"], "saved": True}
        recpod.export(popular_run, models, "other")
        eventually(lambda: versions(server, "other") == [1])
        shutil.rmtree(models / "other")
        eventually(lambda: not versions(server, "other"))
        assert versions(server) == [3]
    with recpod.serve(models, http_port=0, model_control_mode="poll", poll_seconds=0.02) as server:
        assert versions(server) == [3]
        corrupt(models / "m/1")
        assert send(server, "/v2/repository/models/m/rollback", {"version": 1})[0] == 400
        assert send(server, "/v2/repository/models/m/rollback", {"version": "2"})[1][
            "versions"
        ] == ["2"]
        recpod.export(popular_run, models, "m")
        eventually(lambda: versions(server) == [5])
        assert send(server, "/v2/repository/models/m/rollback", b"")[1]["versions"] == ["2"]


def test_pruning_spares_what_is_in_use_and_what_a_restart_needs(models, popular_run):
    def left():
        return sorted(int(path.name) for path in (models / "m").iterdir() if path.is_dir())

    with recpod.serve(models, http_port=0):
        for _ in range(3):
            newest = recpod.export(popular_run, models, "m")
        corrupt(newest)
        assert [path.name for path in recpod.prune(models, keep=1)] == ["1", "2", "4"]
        assert left() == [3, 5, 6]
    (models / "m/config.pbtxt").write_text("version_policy { specific { versions: 3 } }")
    assert recpod.prune(models, keep=1) == []
    (models / "m/config.pbtxt").unlink()
    recpod.prune(models, keep=1)
    assert left() == [5, 6]


@pytest.mark.slow
def test_swaps_under_load_never_fail_or_mix_while_redis_dies(tmp_path, rows_run, rows_file):
    recpod.train(rows_file, tmp_path / "other", epochs=1, seed=5, quiet=True)
    runs, rows, done = (tmp_path / "other", rows_run), shop_rows(40, seed=3), threading.Event()
    wanted, tensors = [recpod.predict(run, rows) for run in runs], row_tensors(rows)
    assert np.abs(wanted[0] - wanted[1]).min() > 1e-5

    def keep_asking(protocol):
        seen = set()
        with connect(server, protocol) as client:
            while not done.wait(0.002):
                reply = infer(client, "m", tensors)
                head = reply.get_response()
                seen.add(
                    version := int(
                        head["model_version"] if protocol == "http" else head.model_version
                    )
                )
                np.testing.assert_allclose(
                    reply.as_numpy("probability")[:, 0], wanted[version % 2], atol=1e-6
                )
        return seen

    recpod.export(rows_run, tmp_path / "models", "m")
    with Redis(tmp_path / "redis") as redis, ThreadPoolExecutor(2) as pool:
        how = {
            "model_control_mode": "explicit",
            "load_models": ["m"],
            "tiers": Tiers(ram=redis.url),
        }
        with recpod.serve(tmp_path / "models", http_port=0, **how) as server:
            askers, keys = [pool.submit(keep_asking, each) for each in ("http", "grpc")], []
            try:
                for version in range(2, 17):
                    folder = recpod.export(runs[version % 2], tmp_path / "models", "m", force=True)
                    if version == 12:
                        corrupt(folder)
                    status = send(server, "/v2/repository/models/m/load", b"")[0]
                    assert status == (400 if version == 12 else 200)
                    if version <= 8:
                        keys.append({key.split(b".")[1] for key in redis.client.keys("hps_et*")})
                    if version == 8:
                        eventually(
                            lambda: metric(
                                server, "recpod_store_tier_keys", tier="ram", outcome="hit"
                            )
                        )
                        redis.process.kill()
                eventually(
                    lambda: metric(server, "recpod_store_tier_keys", tier="ram", outcome="down")
                )
            finally:
                done.set()
            assert all(len(asker.result()) > 8 for asker in askers)
    assert list(map(len, keys)) == [1] * 7  # a retired version's rows leave Redis


def test_no_request_waits_for_a_compile(server):
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    with connect(server) as client:
        for rows in (1, 2, 3, 9, 33, 100, 300, 1000):
            infer(client, "rows", row_tensors(shop_rows(rows)))
            ids = np.array([f"sku-é{n % 150}" for n in range(rows * 20)], object).reshape(rows, 20)
            tensors = {
                "history": ids,
                "k": np.int32([rows]),
                "timestamps": np.ones(ids.shape, np.int64),
            }
            infer(client, "shop", tensors)
            infer(client, "shop", tensors | {"allow": ids[0]})
    assert compiled == []
    jax.jit(lambda x: x + 1)(1)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled


def test_a_half_copied_or_corrupt_version_costs_no_good_one(models):
    corrupt(models / "m/2")
    (models / "m/4/tables").mkdir(parents=True)
    with recpod.serve(models, http_port=0) as server:
        assert send(server, "/v2/repository/models/m/rollback", b"")[1]["versions"] == ["1"]
    (models / "m/serving.json").unlink()
    assert [path.name for path in recpod.prune(models, keep=1)] == ["1"]


def test_readiness_names_no_model_without_the_token(models):
    with recpod.serve(models, http_port=0, token="t" * 16) as server:
        assert send(server, "/v2/models/zzz/ready") == (400, {"error": "The model is not ready."})
        known = send(
            server, "/v2/models/zzz/ready", headers={"Authorization": "Bearer " + "t" * 16}
        )
        assert "Choose from: m" in known[1]["error"]
