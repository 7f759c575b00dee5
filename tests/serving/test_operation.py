import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
from tritonclient.utils import InferenceServerException

import recpod
from clients import connect, history, infer, inputs_of, metric, row_tensors, send, serving
from recpod import RecpodError
from recpod.serving.backends.bundle import BundleBackend
from recpod.serving.telemetry import request_log
from samples import cli, shop_rows
from services import eventually, free_port

ASKED = {"history": ["sku-é1"]}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def test_tokens(popular_run, tmp_path, protocol):
    recpod.export(popular_run, tmp_path, "m")
    how = {"model_control_mode": "explicit", "token": "user", "admin_token": "root"}
    with recpod.serve(tmp_path, http_port=0, **how) as server, connect(server, protocol) as client:
        assert client.is_server_live() and client.is_server_ready()
        for token, cause in (("", "401|UNAUTHENTICATED"), ("user", "403|PERMISSION_DENIED")):
            with pytest.raises(InferenceServerException, match=cause):
                client.load_model("m", headers=bearer(token))
        client.load_model("m", headers=bearer("root"))
        for headers in ({}, bearer("users"), {"authorization": "user"}):
            with pytest.raises(InferenceServerException, match="401|UNAUTHENTICATED"):
                infer(client, "m", history("a"), headers=headers)
        for token in ("user", "root"):
            assert (
                infer(client, "m", history("a"), headers=bearer(token)).as_numpy("items").size == 10
            )
        assert send(server, "/metrics")[0] == 401
        assert send(server, "/v1/models/m/withdraw", {"items": []}, bearer("user"))[0] == 403
        assert recpod.verify(popular_run, server.url, rows=3, token="user")["passed"]
        if protocol == "grpc":
            errors = []
            client.start_stream(lambda result, error: errors.append(error))
            eventually(lambda: errors)
            assert "UNAUTHENTICATED" in errors[0].status()


def test_the_admin_routes_need_a_token_off_loopback_and_from_a_web_page(
    popular_run, server, monkeypatch
):
    with pytest.raises(RecpodError, match="admin routes need a token"):
        recpod.serve(popular_run, host="0.0.0.0", http_port=0, token="user")
    assert send(server, "/v1/models/shop/withdraw", {"items": []}, {"Origin": "null"})[0] == 403
    monkeypatch.setenv("RECPOD_TOKEN", "")
    with pytest.raises(RecpodError, match="A token is one or more"):
        recpod.serve(popular_run, http_port=0)


def test_tls_on_both_protocols(popular_run, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    pem, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", pem], check=True, capture_output=True)
    with recpod.serve(popular_run, http_port=0, tls_cert=pem, tls_key=key) as server:
        assert recpod.verify(popular_run, server.url, rows=3, tls_ca=pem)["passed"]
        with pytest.raises(RecpodError, match="SSL"):
            recpod.verify(popular_run, server.url)
        with connect(server, "grpc", ssl=True, root_certificates=pem) as client:
            assert client.is_server_ready()
    with recpod.serve(
        popular_run, http_port=0, tls_cert=pem, tls_key=key, tls_client_ca=pem
    ) as server:
        with pytest.raises(RecpodError, match="Cannot reach"):
            recpod.verify(popular_run, server.url, tls_ca=pem)
        with (
            connect(server, "grpc", ssl=True, root_certificates=pem) as client,
            pytest.raises(InferenceServerException),
        ):
            client.is_server_ready()
        context = ssl.create_default_context(cafile=pem)
        context.load_cert_chain(pem, key)
        link = HTTPSConnection(server.url.removeprefix("https://"), context=context)
        link.request("GET", "/v2/health/ready")
        assert link.getresponse().status == 200
        link.close()
    with pytest.raises(RecpodError, match="as PEM files"):
        recpod.serve(popular_run, http_port=0, tls_cert=key, tls_key=key)


@pytest.fixture
def held(monkeypatch):
    """Batches wait while `going` is clear, and set `entered`."""
    state, run = (
        SimpleNamespace(going=threading.Event(), entered=threading.Event()),
        BundleBackend.run,
    )

    def waiting(self, works):
        state.entered.set()
        assert state.going.wait(60)
        return run(self, works)

    monkeypatch.setattr(BundleBackend, "run", waiting)
    monkeypatch.setattr(BundleBackend, "computes", False)
    yield state
    state.going.set()


def test_it_is_live_while_it_warms_and_answers_all_that_it_took_before_it_stops(popular_run, held):
    port, streamed = free_port(), []
    early = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    with ThreadPoolExecutor(4) as pool:
        starting = pool.submit(recpod.serve, popular_run, name="m", http_port=port)
        assert held.entered.wait(60)
        assert [send(early, f"/v2/health/{each}")[0] for each in ("live", "ready")] == [200, 400]
        assert send(early, "/v1/models/m/recommend", ASKED)[0] == 503
        held.going.set()
        with starting.result() as server, connect(server, "grpc") as client:
            held.going.clear(), held.entered.clear()
            first = pool.submit(send, server, "/v1/models/m/recommend", ASKED)
            assert held.entered.wait(60)
            with pytest.raises(InferenceServerException, match="UNAVAILABLE.*deadline"):
                infer(client, "m", history("a"), timeout=50_000)
            second = pool.submit(infer, client, "m", history("a"))
            client.start_stream(lambda result, error: streamed.append(error or result))
            client.async_stream_infer("m", inputs_of(client, history("a")))
            eventually(lambda: metric(server, "nv_inference_pending_request_count") == 2)
            assert metric(server, "nv_inference_request_failure", reason="REJECTED") == 1
            stopping = pool.submit(server.stop)
            eventually(lambda: pool.submit(send, server, "/v2").exception())
            assert not stopping.done()
            held.going.set()
            assert first.result()[0] == 200 and second.result().as_numpy("items").size == 10
            stopping.result()
            eventually(lambda: len(streamed) == 2)
            assert streamed[0].as_numpy("items").size == 10 and "stopping" in str(streamed[1])


def test_the_log_reads_back(rows_run, shop_run, cycle_run, tmp_path):
    for name, run in (("rows", rows_run), ("shop", shop_run)):
        recpod.export(run, tmp_path / "models", name)
    rows, logs = shop_rows(20), tmp_path / "logs"
    with (
        recpod.serve(tmp_path / "models", http_port=0, request_log=logs) as server,
        connect(server, "grpc") as client,
    ):
        served = infer(client, "rows", row_tensors(rows), request_id="r1").as_numpy("probability")[
            :, 0
        ]
        send(server, "/v1/models/rows/rank", {"rows": rows.drop(["clicked"]).to_pylist()})
        infer(client, "shop", history("", "sku-é1", "new") | {"timestamps": np.int64([[0, 5, 6]])})
        asked = ASKED | {"k": 3, "allow": ["sku-é2", "sku-é3"], "block": ["sku-é3"]}
        send(server, "/v1/models/shop/recommend", asked)
    assert recpod.predict(rows_run, logs / "rows") == pytest.approx(np.tile(served, 2), abs=1e-6)
    first, second = pyarrow.parquet.read_table(logs / "shop").to_pylist()
    assert (first["history"], first["timestamps"], first["recpod_version"]) == (
        ["sku-é1", "new"],
        [5, 6],
        1,
    )
    assert (second["recpod_items"], second["k"]) == (["sku-é2"], 3)
    assert (
        pyarrow.parquet.read_table(logs / "rows")["recpod_id"].to_pylist()
        == ["r1"] * 20 + [None] * 20
    )
    for name, run, cases in (("rows", rows_run, 40), ("shop", shop_run, 2)):
        result = recpod.verify(run, cases=logs / name)
        assert (result["passed"], result["cases"]) == (True, cases)
    assert not recpod.verify(cycle_run, cases=logs / "shop")["passed"]
    with recpod.serve(shop_run, http_port=0) as server:
        assert recpod.verify(shop_run, server.url, cases=logs / "shop")["passed"]


def test_a_log_that_cannot_be_written_is_counted_and_fails_no_request(
    popular_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(request_log, "SECONDS", 0.01)
    (tmp_path / "m").write_text("in the way")
    with recpod.serve(popular_run, name="m", http_port=0, request_log=tmp_path) as server:
        assert send(server, "/v1/models/m/recommend", ASKED)[0] == 200
        eventually(lambda: metric(server, "recpod_log_dropped") == 1)


def test_verify_is_a_gate(server, rows_run, shop_run, popular_run, tmp_path):
    for name, run in (("rows", rows_run), ("shop", shop_run)):
        result = recpod.verify(run, server.url, name=name, rows=150)
        assert result["passed"] and result["cases"] == 150 and result["largest_difference"] < 1e-4
    assert not recpod.verify(rows_run, server.url, name="shop")["passed"]
    changed = recpod.export(rows_run, tmp_path, "int8", quantize="int8")
    assert not recpod.verify(changed, server.url, name="rows", cases=rows_run)["passed"]
    assert recpod.verify(changed, server.url, name="rows", cases=rows_run, tolerance=0.02)["passed"]
    with pytest.raises(RecpodError, match="Give `name`"):
        recpod.verify(rows_run, server.url)
    with pytest.raises(RecpodError, match="Cannot reach"):
        recpod.verify(rows_run, f"127.0.0.1:{free_port()}")
    done = cli("verify", popular_run, "--url", server.url, "--name", "shop", "--rows", 5)
    assert done.returncode == 1 and "DIFFERS" in done.stdout and "has the score" in done.stdout


def children_of(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]


@pytest.mark.slow
def test_workers_share_the_tables_and_every_decision_and_outlive_a_death(
    popular_run, mapped_run, tmp_path
):
    recpod.export(mapped_run, tmp_path, "rows", force=True)
    recpod.export(popular_run, tmp_path, "m")

    def answers():
        """Each request has a connection of its own, so both workers get some."""
        replies = [send(server, "/v1/models/m/recommend", ASKED)[1] for _ in range(40)]
        return {(reply["version"], reply["items"][0]["id"]) for reply in replies}

    def mapped(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "emb_vector" in line}

    flags = "--workers", 2, "--model-control-mode", "explicit", "--load-model", "*"
    with serving(tmp_path, *flags) as server:
        ((_, top),), (child,) = answers(), children_of(server.process)
        assert len(mapped(child)) == 1 and mapped(child) == mapped(server.process.pid)
        assert {metric(server, "nv_inference_count", model="m") for _ in range(10)} == {40}
        recpod.export(popular_run, tmp_path, "m")
        assert send(server, "/v2/repository/models/m/load", b"")[0] == 200
        send(server, "/v1/models/m/withdraw", {"items": [top]})
        ((version, second),) = answers()
        assert version == "2" and second != top
        before = metric(server, "nv_inference_count", model="m")
        shutil.rmtree(tmp_path / "rows/1")  # the successor needs neither of these
        (tmp_path / "m/2/dense.safetensors").write_bytes(b"")
        os.kill(child, signal.SIGKILL)
        eventually(lambda: set(children_of(server.process)) - {child})
        assert 0 < metric(server, "nv_inference_count", model="m") < before  # so both had served
        (successor,) = children_of(server.process)
        eventually(lambda: answers() == {("2", second)} and mapped(successor), 120)
        assert (
            send(server, "/v2/repository/models/m/rollback", b"")[0] == 200
        )  # it waits for the successor
        assert answers() == {("1", second)}
    assert server.process.returncode == 0 and not Path(f"/proc/{successor}").exists()


def test_a_script_without_a_main_guard_can_have_workers(popular_run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import recpod\n"
        "print('started')\n"
        f"recpod.serve({str(popular_run)!r}, http_port=0, workers=2).stop()\n"
    )
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert (ran.returncode, ran.stdout.count("started")) == (0, 1), ran.stderr
