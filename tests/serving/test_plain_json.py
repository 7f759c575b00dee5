import json

import openapi_spec_validator
import pytest
from jsonschema import Draft202012Validator

import recpod
from clients import connect, history, infer, send, texts
from samples import shop_rows


def check_against_the_document(server, schema, value):
    document = send(server, "/openapi.json")[1]
    openapi_spec_validator.validate(document)
    Draft202012Validator({**document, "$ref": f"#/components/schemas/{schema}"}).validate(value)


def best(server, model, items, **asked):
    status, reply = send(server, f"/v1/models/{model}/recommend", {"history": items, **asked})
    assert status == 200, reply
    return [item["id"] for item in reply["items"]]


def test_recommend_equals_the_python_call(server, shop_run):
    asked = {
        "history": ["sku-é1", "new", "sku-é7"],
        "k": 4,
        "timestamps": [5, 6, 900],
        "request_time": 1000,
    }
    asked |= {"allow": [f"sku-é{n}" for n in range(40)], "block": ["sku-é7"]}
    status, reply = send(server, "/v1/models/shop/versions/2/recommend", asked | {"id": "r"})
    offline = recpod.load(shop_run).recommend(**asked)
    assert (status, reply["version"], reply["id"], reply["unknown"], reply["popular"]) == (
        200,
        "2",
        "r",
        1,
        False,
    )
    assert reply["items"] == [
        item | {"score": pytest.approx(item["score"], abs=1e-5)} for item in offline["items"]
    ]
    assert {item["id"] for item in reply["items"]} < set(asked["allow"]) - {"sku-é7"}
    check_against_the_document(server, "RecommendRequest", asked)
    check_against_the_document(server, "ListReply", reply)


def test_a_history_is_put_in_the_order_of_its_timestamps(server, shop_run):
    def scores(order):
        asked = {"history": [items[n] for n in order], "timestamps": [times[n] for n in order]}
        replies = send(server, "/v1/models/shop/recommend", asked)[1], model.recommend(**asked)
        served, offline = ([item["score"] for item in reply["items"]] for reply in replies)
        assert served == pytest.approx(offline, abs=1e-5)
        return served

    items, times = ["sku-é1", "sku-é9", "sku-é4", "sku-é7", ""], [5, 900, 900, 2000, 7]
    model = recpod.load(shop_run)
    wanted = scores([0, 1, 2, 3])
    assert scores([3, 2, 1, 0]) == scores([1, 3, 0, 2]) == scores([4, 3, 2, 1, 0]) == wanted
    assert scores([0, 2, 1, 3]) != wanted  # events of one second keep their order


def test_actions_follow_their_events_into_time_order(rated_run):
    def probabilities(step):
        events = {"history": [1, 2, 3], "actions": [1, 0, 2], "timestamps": [10, 20, 30]}
        asked = {name: values[::step] for name, values in events.items()} | {"candidates": [7]}
        (served,) = send(server, "/v1/models/m/candidates", asked)[1]["probabilities"]
        assert model.rank(**asked)["items"][0]["probabilities"] == pytest.approx(served, abs=1e-6)
        return served

    model = recpod.load(rated_run)
    with recpod.serve(rated_run, name="m", http_port=0) as server:
        assert probabilities(-1) == probabilities(1)


def test_unknown_ids_in_lists_are_counted(server, shop_run):
    asked = {"history": ["new"], "allow": ["sku-é1", "typo", "", "sku-e2"], "block": ["sku-é1"]}
    replies = (
        send(server, "/v1/models/shop/recommend", asked)[1],
        recpod.load(shop_run).recommend(**asked),
    )
    for reply in replies:
        assert (reply["unknown"], reply["unknown_allow"], reply["unknown_block"]) == (1, 2, 0)
    with connect(server) as client:
        blocked = {"block": history("typo", "", "sku-é3")["history"]}
        counts = infer(client, "shop", history("sku-é1") | blocked).get_response()["parameters"]
    assert counts == {"unknown_ids": 0, "unknown_block": 1, "popular_rows": 0}


@pytest.mark.parametrize("items", [[], ["never", 7]])
def test_a_history_with_no_known_item_gets_the_popular_ones_marked(server, items):
    assert send(server, "/v1/models/shop/recommend", {"history": items})[1]["popular"]
    assert best(server, "shop", items) == best(server, "popular", ["sku-é1"])
    assert best(server, "shop", items, allow=[]) == []


def test_rank_equals_predict(server, rows_run):
    table = shop_rows(30, seed=4).drop(["clicked"])
    rows = table.to_pylist()
    rows[0]["tags"], rows[1]["price"] = rows[0]["tags"].split("|"), str(rows[1]["price"])
    status, reply = send(
        server, "/v1/models/rows/rank", {"rows": [*rows[:-1], {}], "context": rows[-1]}
    )
    offline = recpod.predict(rows_run, table)
    assert status == 200 and reply["probabilities"] == pytest.approx(offline, abs=1e-6)
    assert reply["order"] == (-offline).argsort().tolist()
    check_against_the_document(server, "RankReply", reply)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("shop/recommend", {"histroy": []}, "unknown field `histroy`"),
        ("shop/recommend", {"history": ["a"], "timestamps": []}, "1 items but 0 timestamps"),
        ("shop/rank", {"rows": []}, "Use /v1/models/shop/recommend"),
        ("rows/withdraw", {"items": []}, "Train it with --item-col"),
        ("rows/rank", {"rows": [{}] * 9000, "context": {"tags": "a" * 9000}}, "over 64 MiB"),
        ("rows/rank", {"rows": [{"prize": 1}]}, "Did you mean 'price'"),
        ("rows/rank", {"rows": [{"price": 1}]}, "Row 0 lacks 'shop_id'"),
        (
            "rows/rank",
            {"rows": [{"price": "x", "shop_id": 1, "device": 1, "tags": 1}]},
            "'x' is not a number",
        ),
    ],
)
def test_a_mistake_is_named(server, route, body, message):
    status, reply = send(server, f"/v1/models/{route}", body)
    assert status == 400 and message in reply["error"]


def test_a_withdrawn_item_stays_away_across_versions_and_restarts(cycle_run, tmp_path):
    recpod.export(cycle_run, tmp_path, "m")
    items = ["i1", "i2", "i3", "i4"]
    with recpod.serve(
        tmp_path, http_port=0, model_control_mode="explicit", load_models=["m"]
    ) as server:
        everything = best(server, "m", items, k=20)
        assert everything[0] == "i5"
        reply = send(server, "/v1/models/m/withdraw", {"items": [" i5", "not yet known"]})[1]
        assert reply == {"name": "m", "withdrawn": 2, "unknown": 1, "saved": True}
        assert best(server, "m", items, k=20) == everything[1:]
        assert "i5" not in best(server, "m", [], k=20) + best(server, "m", items, allow=["i5"])
        recpod.export(cycle_run, tmp_path, "m")
        with connect(server, "grpc") as client:
            client.load_model("m")
            assert (
                texts(infer(client, "m", history(*items)).as_numpy("items"))[0] == everything[1:11]
            )
        assert recpod.verify(cycle_run, server.url, rows=20)["passed"]
    assert json.loads((tmp_path / "m/serving.json").read_text())["format"] == 1
    with recpod.serve(tmp_path, http_port=0) as server:
        assert send(server, "/v1/models/m/withdrawn")[1] == {"items": ["i5", "not yet known"]}
        assert best(server, "m", items, k=20) == everything[1:]
        send(server, "/v1/models/m/restore", {"items": ["i5"]})
        assert best(server, "m", items, k=20) == everything
    (tmp_path / "m/serving.json").write_text("{")
    with pytest.raises(recpod.RecpodError, match="serving.json is damaged"):
        recpod.serve(tmp_path, http_port=0)
