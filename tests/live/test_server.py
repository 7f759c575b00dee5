"""A server by user: events, trends, items, erasing, and who may do each."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import numpy as np
import pyarrow as pa
import pytest

import recpod
from clients import send, serving
from samples import DAY, TREND_START, trend_log
from services import Redis, eventually, python


def scores(reply):
    return {item["id"]: item["score"] for item in reply["items"]}


@pytest.fixture(scope="module")
def trending_run(shared_run):
    log = trend_log()
    ratings = pa.array(np.resize([5, 4, 5, 1, 3], len(log)))
    log = log.append_column("rating", ratings).append_column("kind", [["buy"] * len(log)])
    return shared_run("trending", log, model="trending", where=["kind=buy"])


def test_a_user_of_the_run_is_answered_as_offline_and_nothing_is_written(shop, run):
    offline = recpod.load(run).recommend(user=7)
    for user in ("7", 7, 7.0, " 7.0"):
        reply = shop.ask("recommend", {"user": user})
        assert scores(reply) == pytest.approx(scores(offline), abs=1e-5)
    assert [item.get("title") for item in reply["items"]] == [i["title"] for i in offline["items"]]
    assert shop.history(7) == offline["history"]
    assert not list(run.glob("*.sqlite*"))


def test_a_new_user_gets_what_is_popular_and_then_a_personal_list(shop):
    first = shop.ask("recommend", {"user": "new/ü"})
    assert first["popular"] and first["items"][0]["id"] == "i1"
    assert shop.tell("new/ü", "i30") == {"accepted": 1, "duplicates": 0}
    (event,) = shop.ask("users/new%2F%C3%BC")["events"]
    assert event["item"] == "i30" and abs(event["time"] - time.time()) < 600
    second = shop.ask("recommend", {"user": "new/ü"})
    as_history = shop.ask("recommend", {"history": ["i30"], "timestamps": [event["time"]]})
    assert not second["popular"] and "i30" in scores(second) and "i30" not in scores(first)
    assert scores(second) == pytest.approx(scores(as_history), abs=1e-5)


def test_one_event_today_wipes_out_neither_the_trends_nor_a_users_habits(shop):
    popular, habits = shop.ids(history=[], block=["i40"]), shop.ids(user=11, k=4)
    shop.tell(11, "i40")
    assert shop.ids(history=[], block=["i40"]) == popular
    assert shop.ids(history=[], k=1) == ["i1"]
    assert set(habits[:3]) <= set(shop.ids(user=11, k=6))
    assert shop.history(11)[-1] == "i40"


def test_a_retry_counts_once_and_events_are_put_in_time_order(shop):
    events = [
        {"user": "r", "item": "i3", "id": 1, "time": "2024-01-02T00:00:00Z", "price": 2.5},
        {"user": "r", "item": "i4", "id": 2, "time": 1_704_067_200},
    ]
    assert shop.ask("events", {"events": events})["accepted"] == 2
    assert shop.ask("events", {"events": events * 2}) == {"accepted": 0, "duplicates": 4}
    shop.tell("r", "i5", time=1_704_100_000_000)
    assert shop.ask("users/r")["events"] == [
        {"item": "i4", "time": 1_704_067_200, "id": "2"},
        {"item": "i5", "time": 1_704_100_000},
        {"item": "i3", "time": 1_704_153_600, "id": "1", "price": "2.5"},
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"user": None}, "The user must be"),
        ({"user": "undefined"}, "stands for no user"),
        ({"user": True}, "The user must be"),
        ({"item": " "}, "The item must be"),
        ({"item": "x" * 513}, "1 to 512 characters"),
        ({"time": "soon"}, "'soon'"),
        ({"time": 9_999_999_999}, "in the future"),
        ({"time": 0}, "after 1 January 1970"),
        ({"time": 1_700_000_000, "timestamp": 1_700_000_001}, "two values for `time`"),
        ({"customer_id": 3}, "Send 'customer_id' as `user`"),
        ({"note": {"a": 1}}, "must be a value"),
        ({"note": "x" * 2000}, "1,024 characters"),
    ],
)
def test_a_bad_event_is_named_and_none_of_its_request_is_stored(shop, fields, message):
    good = {"user": "careless", "item": "i3"}
    error = shop.ask("events", {"events": [good, good | fields]}, 400)["error"]
    assert "events[1]" in error and message in error
    assert shop.history("careless") == []


def test_a_time_is_read_in_any_form_and_under_the_logs_own_name(shop):
    midnight = 1_699_920_000
    times = midnight, midnight + 0.5, midnight * 1000, "2023-11-14T01:00:00+01:00"
    shop.ask("events", {"events": [{"user": "clock", "item": "i3", "time": t} for t in times]})
    shop.tell("clock", "i3", timestamp=20231114)
    assert shop.ask("users/clock")["events"] == [{"item": "i3", "time": midnight}] * 5


def test_requests_that_cannot_be_answered_say_why(shop):
    for body in ({}, {"user": 1, "history": []}):
        assert "either" in shop.ask("recommend", body, 400)["error"]
    assert "go with a history" in shop.ask("recommend", {"user": 1, "timestamps": []}, 400)["error"]
    for count in (10_001, 50_000):
        assert "10,000" in shop.ask("events", {"events": [{"user": 1}] * count}, 400)["error"]
    assert "GET or DELETE" in shop.ask("users/1", {}, 405)["error"]
    assert "no `id`" in shop.ask("items", {"items": [{"title": "A"}]}, 400)["error"]
    shop.ask("users/1", None, 403, method="DELETE", headers={"Origin": "http://127.0.0.1:1"})


def test_an_erased_user_stays_erased_here_and_in_batch(shop, run):
    loaded, count = recpod.load(run), len(shop.history(5))
    shop.tell(5, "i9")
    shop.tell("5/", "i9")
    assert shop.ask("users/5%2F", method="DELETE") == {"user": "5/", "erased_events": 1}
    assert shop.ask("users/5/", method="DELETE") == {"user": "5", "erased_events": count + 1}
    assert shop.history(5) == [] and shop.ask("recommend", {"user": 5})["popular"]
    shop.tell(5, "i8")
    assert shop.history(5) == ["i8"]
    users = set(loaded.recommend_all(k=1)["user"].to_pylist())
    assert "5" not in users and "6" in users
    with pytest.raises(recpod.RecpodError, match="was erased"):
        loaded.recommend(user=5)


def test_stock_changes_at_once_and_a_new_item_is_recommended(shop):
    assert (
        "No item has the attribute"
        in shop.ask("recommend", {"user": 1, "where": ["stock>0"]}, 400)["error"]
    )
    shop.ask("items", {"items": [{"id": f"i{n}", "stock": n % 2} for n in range(73)]})
    listed = shop.ids(user=1, where=["stock>0"], k=100)
    assert {int(id_[1:]) for id_ in listed} == set(range(1, 73, 2))
    assert "is none" in shop.ask("items", {"items": [{"id": "i1", "Stock": "few"}]}, 400)["error"]
    twin = {"id": "twin", "title": "Thing 21", "group": "g3", "stock": 4}
    stored = shop.ask("items", {"items": [{"id": listed[0], "stock": 0}, twin, {"id": "blank"}]})
    assert stored == {"accepted": 3, "new": 2, "undescribed": 1}
    reply = shop.ask("recommend", {"user": 1, "where": ["stock>0"], "k": 100})
    assert set(scores(reply)) == {"twin", *listed[1:]}
    assert scores(reply)["twin"] == pytest.approx(scores(reply)["i21"], abs=1e-3)
    assert {"id": "twin", "score": scores(reply)["twin"], "title": "Thing 21"} in reply["items"]
    assert shop.ids("similar", items=["twin"])[0] == "i21"
    for size in (42, "XL"):
        shop.ask("items", {"items": [{"id": "i1", "size": size}]})
    assert not shop.ask("recommend", {"history": ["twin"]})["popular"]
    assert shop.ask("recommend", {"history": ["blank"]})["popular"]
    assert "blank" not in shop.ids(user=1, k=100) and shop.ids(user=1, allow=["blank"]) == ["blank"]
    assert shop.ask("withdraw", {"items": ["twin"]})["unknown"] == 0
    assert "twin" not in shop.ids(user=1, k=100)
    shop.ask("restore", {"items": ["twin"]})


@pytest.mark.parametrize(
    ("served", "listed"), [("run", "run"), ("run/bundle", "run/bundle"), ("models", "models/m/1")]
)
def test_batch_lists_leave_out_what_a_server_has_withdrawn(trending_run, tmp_path, served, listed):
    recpod.export(shutil.copytree(trending_run, tmp_path / "run"), tmp_path / "models", "m")
    best, *others = scores(recpod.recommend(tmp_path / listed, history=["i3"], k=4))
    with recpod.serve(tmp_path / served, name="m", http_port=0) as server:
        assert send(server, "/v1/models/m/withdraw", {"items": [best]})[0] == 200
    assert list(scores(recpod.recommend(tmp_path / listed, history=["i3"], k=3))) == others
    assert (
        best not in recpod.similar(tmp_path / listed, all_items=True, k=99)["similar"].to_pylist()
    )
    if listed == "run":
        assert best not in recpod.recommend(tmp_path / "run", all_users=True)["item"].to_pylist()


def test_many_visits_set_a_trend_but_verify_sees_the_bundles_own(shop, run):
    shop.ask("items", {"items": [{"id": "hit"}]})
    shop.tell("fan", *["i33"] * 300)
    assert "i33" not in shop.ids(history=[], k=3)
    before = shop.ids(user=20, k=100).index("i50")
    for item in ("i50", "hit", "never-listed"):
        shop.ask("events", {"events": [{"user": f"v{n}", "item": item} for n in range(100)]})
    eventually(lambda: set(shop.ids(user="nobody", k=2)) == {"i50", "hit"})
    assert shop.ids(user=20, k=100).index("i50") < before and "hit" in shop.ids(user=20)
    assert recpod.verify(run, shop.server.url, rows=30)["passed"]


def test_batch_knows_the_events_and_the_stock_that_a_server_was_sent(
    trending_run, shop_of, tmp_path
):
    rules, place = {"new_only": True, "where": ["stock>0"]}, tmp_path / "h"
    with recpod.serve(trending_run, name="shop", http_port=0, histories=place) as server:
        shop = shop_of(server)
        shop.ask("items", {"items": [{"id": f"i{n}", "stock": n % 2} for n in range(73)]})
        first = shop.ids(user=3, **rules)[0]
        shop.tell(3, first)
        shop.tell("newcomer", first)
        shop.ask("items", {"items": [{"id": "i0", "stock": 0}]})  # it waits for the trends too
        served = {user: shop.ids(user=user, **rules) for user in ("3", "4", "newcomer")}
    model = recpod.load(trending_run, histories=place)
    rows = model.recommend_all(**rules).to_pylist()
    for user, listed in served.items():
        assert [row["item"] for row in rows if row["user"] == user] == listed != []
        assert list(scores(model.recommend(user=user, **rules))) == listed
    assert first not in served["3"] + served["newcomer"]
    from_bundle = recpod.recommend(trending_run / "bundle", all_users=True, histories=place)
    assert set(from_bundle["user"].to_pylist()) == {"3", "newcomer"}


def test_events_are_read_as_training_read_its_rows(trending_run, shop_of, tmp_path):
    with recpod.serve(trending_run, name="shop", http_port=0, histories=tmp_path / "h") as server:
        shop = shop_of(server)
        for item, fields in (("i30", {"Rating": 1}), ("i31", {"kind": "view"}), ("i32", {})):
            events = [{"user": f"{item}-{n}", "item": item, **fields} for n in range(300)]
            shop.ask("events", {"events": events})
        eventually(lambda: shop.ids(user=3, k=1) == ["i32"])
        assert not {"i30", "i31"} & set(shop.ids(history=[], k=3))
        assert not shop.ask("recommend", {"user": "i30-0"})["popular"]
        assert shop.ask("recommend", {"user": "i31-0"})["popular"]
        assert shop.history("i31-0") == ["i31"]
        old = [{"user": f"o{n}", "item": "i33", "time": TREND_START + DAY} for n in range(900)]
        shop.ask("events", {"events": old})
        assert "i33" not in shop.ids(history=[], k=3)
    assert recpod.export_histories(tmp_path / "h", tmp_path / "live.csv") == 1800
    assert recpod.inspect(tmp_path / "live.csv")["rows"] == 1800


def test_histories_outlast_swaps_and_restarts_and_enter_no_export(trending_run, shop_of, tmp_path):
    models = tmp_path / "models"
    recpod.export(trending_run, models, "shop")
    options = {"model_control_mode": "explicit", "load_models": ["shop"], "history_length": 3}
    with recpod.serve(models, http_port=0, **options) as server:
        shop = shop_of(server)
        assert shop.ask("recommend", {"user": 7})["popular"]
        recpod.import_histories(trend_log(), tmp_path / "models.histories.sqlite")
        assert len(shop.history(7)) == 3
        shop.tell("secret-user", "i2", "i3", "i4", "i5")
        shop.ask("items", {"items": [{"id": "i9", "stock": 1}]})
        recpod.export(trending_run, models, "shop")
        for call, version in (("load", "2"), ("rollback", "1")):
            assert send(server, f"/v2/repository/models/shop/{call}", {})[0] == 200
            reply = shop.ask("recommend", {"user": "secret-user", "where": ["stock>0"]})
            assert (reply["version"], reply["popular"], list(scores(reply))) == (
                version,
                False,
                ["i9"],
            )
    with recpod.serve(models, http_port=0) as server:
        assert shop_of(server).history("secret-user") == ["i3", "i4", "i5"]
    assert not any(b"secret-user" in f.read_bytes() for f in models.rglob("*") if f.is_file())


def test_a_logged_reply_that_events_shaped_is_not_checked_offline(trending_run, shop_of, tmp_path):
    options = {"name": "shop", "http_port": 0, "histories": tmp_path / "h"}
    with recpod.serve(trending_run, request_log=tmp_path / "log", **options) as server:
        shop = shop_of(server)
        shop.ids(user=1, new_only=True)
        shop.ids("similar", items=["i30"])
        shop.ask("items", {"items": [{"id": "i9", "stock": 1}]})
        shop.ids(user=1, where=["stock>0"])
        shop.tell(1, "i9")
        shop.ids(user=1)
    result = recpod.verify(trending_run, cases=tmp_path / "log/shop")
    assert (result["passed"], result["cases"], result["live_cases_left_out"]) == (True, 2, 2)
    with recpod.serve(trending_run, **options) as server:
        result = recpod.verify(trending_run, server.url, cases=tmp_path / "log/shop")
    assert (result["passed"], result["cases"]) == (True, 4)


def test_two_servers_share_redis_and_outlive_it(trending_run, shop_of, tmp_path):
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis(tmp_path / "redis"))
        options = {"name": "shop", "http_port": 0, "histories": redis.url}
        first, second = (
            shop_of(stack.enter_context(recpod.serve(trending_run, **options))) for _ in range(2)
        )
        first.tell("u", "i30", id="a")
        assert second.tell("u", "i30", id="a")["duplicates"] == 1
        assert second.history("u") == ["i30"]
        first.ask("items", {"items": [{"id": "i9", "stock": 1}]})
        assert second.ids(user="u", where=["stock>0"]) == ["i9"]
        redis.process.kill()
        redis.process.wait()
        assert second.ids(history=["i30"], where=["stock>0"]) == ["i9"]
        second.ask("recommend", {"user": "u"}, 503)
        second.ask("events", {"events": [{"user": "u", "item": "i3"}]}, 503)


def test_a_run_in_a_read_only_place_serves_and_says_where_events_can_go(
    trending_run, shop_of, tmp_path, monkeypatch
):
    def refuse(*arguments, **options):
        raise OSError(30, "Read-only file system")

    run = shutil.copytree(trending_run, tmp_path / "shop")
    with recpod.serve(run, http_port=0) as server:
        monkeypatch.setattr("tempfile.TemporaryDirectory", refuse)
        shop = shop_of(server)
        assert shop.ids(user=7)
        error = shop.ask("events", {"events": [{"user": 7, "item": "i3"}]}, 503)["error"]
        assert "Read-only" in error and "--histories" in error


@pytest.mark.slow
def test_off_loopback_users_need_a_token_and_items_the_admins(trending_run, tmp_path):
    code = """
        import recpod
        from types import SimpleNamespace
        from clients import send

        for token in (None, "caller"):
            options = {"host": "0.0.0.0", "http_port": 0, "token": token, "admin_token": "admin"}
            with recpod.serve(sys.argv[1], name="m", histories=sys.argv[2], **options) as running:
                server = SimpleNamespace(url=running.url.replace("0.0.0.0", "127.0.0.1"))
                for holder in ("", "caller", "admin"):
                    def ask(route, body=None, method=None):
                        headers = {"Authorization": f"Bearer {holder}"}
                        return send(server, f"/v1/models/m/{route}", body, headers, method)[0]

                    print(
                        ask("recommend", {"history": []}),
                        ask("recommend", b'{"\\\\u0075ser": 1}'),
                        ask("events", {"events": []}),
                        ask("users/1"),
                        ask("users/1", method="DELETE"),
                        ask("items", {"items": []}),
                    )
    """
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("this needs root and iproute2")
    apart = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    command = [*apart, *python(code, trending_run, tmp_path / "h")]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "200 401 401 401 401 401",
        "200 401 401 401 401 401",
        "200 200 200 200 200 200",
        "401 401 401 401 401 401",
        "200 200 200 200 200 403",
        "200 200 200 200 200 200",
    ]


@pytest.mark.slow
def test_all_workers_see_an_event_at_once_and_it_survives_a_kill(trending_run, shop_of, tmp_path):
    flags, acknowledged = ("--name", "shop", "--histories", tmp_path / "h"), []
    with serving(trending_run, *flags, "--workers", 2) as server:
        shop = shop_of(server)
        for n in range(20):
            shop.tell("u", f"i{n}")
            shop.ask("items", {"items": [{"id": "i9", "stock": n}]})
            assert len(shop.history("u")) == n + 1
            assert shop.ids(history=[], where=[f"stock={n}"]) == ["i9"]

        def keep_telling(user):
            with contextlib.suppress(OSError, HTTPException, AssertionError):
                for n in range(10_000):
                    shop.tell(user, "i3", id=n)
                    acknowledged.append((user, str(n)))

        with ThreadPoolExecutor(4) as pool:
            for user in "abcd":
                pool.submit(keep_telling, user)
            eventually(lambda: len(acknowledged) > 200)
            server.process.send_signal(signal.SIGKILL)
    with recpod.serve(trending_run, name="shop", http_port=0, histories=tmp_path / "h") as server:
        events = {user: shop_of(server).ask(f"users/{user}")["events"] for user in "abcd"}
    assert set(acknowledged) <= {(user, e["id"]) for user in events for e in events[user]}
