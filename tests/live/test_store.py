"""The histories in SQLite and in Redis, against lists in memory."""

import itertools
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow.csv
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import recpod
from recpod.inference.live import Event, History, Use
from recpod.serving.users import sqlite
from recpod.serving.users.database import Position
from recpod.serving.users.records import merged
from recpod.workflows.histories import Limits, opened
from samples import cli, cycle_log
from services import python

NOW = 1_700_000_000


@pytest.fixture(params=["sqlite", "redis", "cluster"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "folder" / "h.sqlite")
    return request.getfixturevalue(request.param).url


batches = st.lists(
    st.tuples(
        st.sampled_from("ab"),
        st.sampled_from(["x", "y", "é'; --"]),
        st.integers(0, 5).map(lambda step: NOW + 1000 * step),
        st.sampled_from(Use),
        st.sampled_from(["", "", "1", "2"]),
    ),
    max_size=6,
)


def test_the_store_holds_what_plain_lists_would(place):
    examples = itertools.count()

    @settings(max_examples=25, suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(batches, max_size=4))
    def check(requests):
        example, position = next(examples), store.database.position()
        kept, visits = {f"{example}{user}": [] for user in "ab"}, []
        for request in requests:
            events, is_new = [Event(f"{example}{user}", *rest) for user, *rest in request], []
            for event in events:
                earlier = kept[event.user]
                is_new.append(not event.id or all(e.id != event.id for e in earlier))
                in_visit = [e for e in earlier if 0 <= event.second - e.second <= 1800]
                if is_new[-1]:
                    is_repeat = any((e.item, e.use) == (event.item, Use.TARGET) for e in in_visit)
                    if event.use == Use.TARGET and not is_repeat:
                        visits.append((event.item, event.second))
                    kept[event.user] = sorted([*earlier, event], key=lambda e: e.second)
            assert store.add(events) == is_new
            kept = {user: events[-4:] for user, events in kept.items()}
        for user, events in kept.items():
            assert store.events(user, None) == events
            read = [event.item for event in events if event.use != Use.LEFT_OUT]
            assert store.history(user, None).items == read
        assert store.news(position).visits == visits

    with opened(place, Limits(length=4)) as store:
        check()


def test_writers_at_once_lose_nothing_and_count_a_retry_once(place):
    def write(writer):
        with opened(place) as store:
            for n in range(30):
                store.add([Event("u", f"i{writer}", NOW + n), Event("u", "all", NOW, id=str(n))])

    with opened(place) as store:
        store.database.prepare()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, range(3)))
        items = store.history("u", None).items
    assert sorted(items) == sorted(["all", "i0", "i1", "i2"] * 30)


def test_an_item_keeps_what_a_later_record_leaves_out(place):
    with opened(place) as store:
        store.put_items([{"id": "a", "stock": "3", "title": "A"}, {"id": "b", "stock": "1"}])
        position, items, _ = store.news(Position())
        store.put_items([{"id": "a", "stock": "0"}, {"id": "a", "colour": None}])
        assert len(items) == 2
        assert store.news(position).items == [
            {"id": "a", "stock": "0", "title": "A", "colour": None}
        ]


def test_the_journal_keeps_only_the_latest_visits(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "JOURNAL_LENGTH", 3)
    with opened(str(tmp_path / "h")) as store:
        for n in range(10):
            store.add([Event(f"u{n}", f"i{n}", NOW)])
        assert [item for item, _ in store.news(Position()).visits] == ["i7", "i8", "i9"]


def test_old_events_are_hidden_at_once_and_deleted_by_a_sweep(place):
    now = int(time.time())
    with opened(place) as unlimited, opened(place, Limits(age=1000)) as store:
        unlimited.add([Event("gone", "a", now - 2000), Event("u", "a", now - 2000)])
        unlimited.add([Event("u", "b", now)])
        assert store.history("u", None).items == ["b"]
        assert unlimited.history("u", None).items == ["a", "b"]
        for page in store.database.scan_users():
            store.expire(page)
        assert sorted((r.user, r.items) for r in unlimited.records()) == [("", []), ("u", ["b"])]


def test_an_erased_user_is_in_no_file_and_no_log_brings_them_back(tmp_path):
    place = str(tmp_path / "h.sqlite")
    log = {"user": ["ada-lovelace", "b"] * 3, "item": ["private-thing", "x"] * 3}
    recpod.import_histories(log, place)
    with opened(place) as store:
        store.add([Event("ada-lovelace", "private-thing", NOW, Use.HISTORY_ONLY)])
        store.erase("ada-lovelace")
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert b"ada-lovelace" not in stored and b"private-thing" not in stored
        assert recpod.import_histories(log, place)["erased_users"] == 1
        assert store.history("ada-lovelace", None).items == []
    assert (tmp_path / "h.sqlite").stat().st_mode & 0o077 == 0


events = st.lists(st.tuples(st.sampled_from("xy"), st.integers(0, 3)), max_size=5)


@given(events, events)
def test_merging_counts_an_event_as_often_as_either_side_has_it(first, second):
    def as_history(pairs):
        pairs = sorted(pairs, key=lambda pair: pair[1])
        return History([item for item, _ in pairs], [time for _, time in pairs])

    both = merged(as_history(first), as_history(second))
    pairs = list(zip(*both, strict=True))
    assert both.seconds == sorted(both.seconds)
    assert all(pairs.count(p) == max(first.count(p), second.count(p)) for p in [*first, *second])


def test_an_import_deletes_nothing_that_a_server_with_wider_limits_stored(place):
    with opened(place) as store:
        store.add([Event("u", f"sent{n}", NOW + n, Use.TARGET) for n in range(5)])
    log = {"user": ["u"] * 3, "item": list("abc"), "time": range(NOW + 5, NOW + 8)}
    assert recpod.import_histories(log, place, history_length=2)["added"] == 2
    with opened(place) as store:
        assert store.record("u").items == [*(f"sent{n}" for n in range(5)), "b", "c"]


def test_a_log_comes_back_from_import_and_export_as_training_reads_it(place, tmp_path):
    users, items = ["=1+1", "007", 'é,"b"'] * 4, [f"i{n % 5}" for n in range(12)]
    log = {"user": users, "item": items, "time": range(NOW, NOW + 12), "quantity": [2] * 11 + [-1]}
    assert recpod.import_histories(log, place)["added"] == 12
    assert recpod.import_histories(log, place)["added"] == 0
    for name in ("events.csv", "events.parquet"):
        assert recpod.export_histories(place, tmp_path / name) == 12
        summary = recpod.inspect(tmp_path / name, rows=12)
        assert (summary["rows"], summary["users"], summary["non_targets"]) == (12, 3, 1)
        assert recpod.import_histories(tmp_path / name, place)["added"] == 0
    assert "=1+1" not in pyarrow.csv.read_csv(tmp_path / "events.csv")["user"].to_pylist()
    assert recpod.export_histories(place, tmp_path / "late.csv", since=NOW + 10) == 2


def test_the_commands_keep_the_order_of_a_log_without_times(tmp_path):
    pyarrow.csv.write_csv(cycle_log(), tmp_path / "log.csv")
    done = cli("histories", "import", tmp_path / "log.csv", "--at", tmp_path / "h")
    assert "Added 1,000 events of 100 users." in done.stdout
    cli("histories", "export", "--at", tmp_path / "h", "--out", tmp_path / "out.csv")
    table = pyarrow.csv.read_csv(tmp_path / "out.csv").select(["user", "item"])
    assert table.sort_by("user").to_pylist() == cycle_log().to_pylist()


def test_a_file_that_is_not_ours_is_refused_and_kept(tmp_path):
    (tmp_path / "notes.txt").write_text("Buy milk.\n" * 100)
    connection = sqlite3.connect(tmp_path / "shop.db")
    connection.execute("CREATE TABLE users (name)")
    connection.close()
    for file in list(tmp_path.iterdir()):
        before = file.read_bytes()
        with pytest.raises(recpod.RecpodError, match=file.name):
            recpod.import_histories(cycle_log(), file)
        assert file.read_bytes() == before
    with pytest.raises(recpod.RecpodError, match="does not exist"):
        recpod.export_histories(tmp_path / "typo", tmp_path / "out.csv")
    with pytest.raises(recpod.RecpodError, match=r"local file or at redis.*\*\*\*@"):
        recpod.import_histories(cycle_log(), "postgres://me:secret@127.0.0.1/shop")


def test_a_full_disk_refuses_events_and_keeps_the_earlier_ones(tmp_path):
    code = """
        import resource, signal
        from recpod.inference.live import Event
        from recpod.inference.refusal import RefusedError
        from recpod.workflows.histories import opened

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        with opened(sys.argv[1]) as store:
            try:
                for n in range(10_000):
                    store.add([Event("u", "x" * 400, n)])
            except RefusedError as error:
                print(n, error.status)
    """
    done = subprocess.run(python(code, tmp_path / "h"), capture_output=True, text=True, check=True)
    stored, status = map(int, done.stdout.split())
    with opened(str(tmp_path / "h")) as store:
        assert (len(store.history("u", None).items), status) == (stored, 503) and stored
