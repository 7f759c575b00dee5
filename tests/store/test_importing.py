import numpy as np
import pytest

from recpod import RecpodError
from recpod.store import Store
from recpod.store.sources import dumps
from services import run_python
from tables import holds, hps_folder, hps_rocksdb, made_up, rocksdb_rows, sok_dump

KEYS, VECTORS = made_up()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(dumps, "chunk_rows", lambda row_bytes: 64)


def test_an_hps_folder_goes_in_and_is_stored_as_it_was(tmp_path):
    folder = hps_folder(tmp_path / "sparse [0].model", KEYS, VECTORS)
    (folder / "slot_id").write_bytes(bytes(8 * len(KEYS)))
    assert holds(Store(tmp_path / "s").add("m/t", folder), KEYS, VECTORS)
    assert holds(Store().add("m/t", str(folder / "key"), width=4), KEYS, VECTORS)
    for name in ("key", "emb_vector"):
        assert (tmp_path / "s/m/t/0" / name).read_bytes() == (folder / name).read_bytes()


def test_both_kinds_of_sok_dump(tmp_path):
    short = np.arange(300, dtype=np.uint32) * 14_000_000
    tables = {
        "emb/user:0": (KEYS.view(np.uint64), VECTORS.astype(np.float64)),
        "b": (short, VECTORS[:, :3].astype(np.float16)),
    }
    new, store = sok_dump(tmp_path / "new", tables), Store()
    (new / "b-Adam-m").write_bytes(b"optimizer state")
    assert holds(store.add("new/a", new, from_table="emb/user:0"), KEYS, VECTORS)
    assert holds(store.add("new/b", new / "b-weight"), *tables["b"])
    with pytest.raises(RecpodError, match="several tables: b, emb_user_0"):
        store.add("new/c", new)
    with pytest.raises(RecpodError, match="meta_info gives b 300 rows of width 3"):
        store.add("new/c", new, from_table="b", width=1)
    (new / "b-key").write_bytes(short.tobytes())
    with pytest.raises(RecpodError, match="b-key lacks the header"):
        store.add("new/c", new, from_table="b")

    VECTORS.tofile(tmp_path / "Variable_values.file")
    KEYS.tofile(tmp_path / "Variable_keys.file")
    assert holds(store.add("old/a", tmp_path), KEYS, VECTORS)
    short.tofile(tmp_path / "Variable_keys.file")
    assert holds(store.add("old/b", tmp_path, key_bytes=4), short, VECTORS)
    with pytest.raises(RecpodError, match="only if its keys have 32 bits"):
        store.add("old/c", tmp_path, width=4)


def test_rocksdb_is_read_and_written_in_hps_layout(tmp_path):
    source = hps_rocksdb(tmp_path / "hps", "hps_et.dlrm.sparse_embedding0", KEYS, VECTORS)
    with Store(tmp_path / "s") as store:
        table = store.add("m/t", source, disk="rocksdb")
        table.upsert([77], np.ones((1, 4)))
        table.delete(KEYS[:1])
        wanted = dict(zip(map(bytes, KEYS[1:, None]), map(bytes, VECTORS[1:]), strict=True))
        wanted[np.int64(77).tobytes()] = np.ones(4, np.float32).tobytes()
        assert rocksdb_rows(tmp_path / "s/.rocksdb", "hps_et.m.t") == wanted
        assert not list((tmp_path / "s/m").rglob("emb_vector"))
        store.remove("m/t")
    with pytest.raises(RecpodError, match="holds no table"):
        store.add("m/t", tmp_path / "s/.rocksdb")


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    ("keys", "vectors", "options", "message"),
    [
        (KEYS, VECTORS, {"width": 3}, "emb_vector has 4,800 bytes.*need 3,600. It fits width 4"),
        (KEYS, VECTORS[:-1], {}, "emb_vector has 4,784 bytes.*300 keys"),
        (KEYS, VECTORS[:0], {}, "emb_vector has 0 bytes"),
        (KEYS[:0], VECTORS, {}, "key holds no keys"),
        ([*KEYS[:-1], 5], VECTORS, {}, "key: the key 5 occurs twice, the second time in row 299"),
        ([5, *KEYS[1:]], VECTORS, {}, "key: the key 5 occurs twice, the second time in row 5"),
        (KEYS, VECTORS + np.where(KEYS == 5, np.inf, 0)[:, None], {}, "key 5 holds inf"),
        (KEYS, VECTORS, {"default": [1, 2]}, "default must be a finite number, or 4"),
        (KEYS, VECTORS, {"dtype": "fp16"}, "Unknown dtype"),
    ],
)
def test_bad_files_are_named_and_change_nothing(
    tmp_path, keys, vectors, options, message, in_memory
):
    store = Store(None if in_memory else tmp_path / "s")
    folder = hps_folder(tmp_path / "in", keys, vectors)
    with pytest.raises(RecpodError, match=message):
        store.add("m/t", folder, **options)
    assert not store.names() and not (tmp_path / "s").exists()
    table = store.add("m/t", (KEYS, VECTORS))
    with pytest.raises(RecpodError, match=message):
        store.add("m/t", folder, replace=True, **options)
    assert table.version == 0 and holds(table, KEYS, VECTORS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.table("shop/item"), "no table 'shop/item'. Did you mean 'shop/items'"),
        (lambda s: s.table("shops/items"), "no model 'shops'"),
        (lambda s: s.remove("sho"), "no model 'sho'"),
        (lambda s: s.table("items"), "MODEL/TABLE"),
        (lambda s: s.add("../t", width=2), "model's name"),
        (lambda s: s.add("shop/items", width=4), "exists"),
        (lambda s: s.add("shop/items", width=5, replace=True), "has width 4"),
        (lambda s: s.add("shop/items", width=4, dtype="int8", replace=True), "has dtype"),
        (lambda s: s.add("shop/new", s.path / "nowhere"), "nowhere: No such file"),
        (lambda s: s.add("shop/new", s.path), "holds no table"),
        (lambda s: s.add("shop/new", {1: [2]}), "a pair of keys and vectors"),
        (lambda s: s.add("shop/new", ([1], [[1e6]]), dtype="float16"), "finite float16"),
        (lambda s: s.table("shop/items", hot_keys=[1]), "open already"),
    ],
)
def test_a_wrong_name_or_source_is_named(tmp_path, call, message):
    store = Store(tmp_path)
    store.add("shop/items", (KEYS, VECTORS))
    with pytest.raises(RecpodError, match=message):
        call(store)
    assert store.names() == ["shop/items"] and store.table("shop/items").version == 0


def test_the_store_loads_nothing_heavy_and_names_each_missing_extra(tmp_path):
    code = """
        import pytest
        absent = "jax pyarrow redis rocksdict confluent_kafka tensorflow torch"
        sys.modules.update(dict.fromkeys(absent.split()))
        from recpod import RecpodError
        from recpod.store import Store, Tiers
        store = Store(sys.argv[1], Tiers(cache=0.5, ram="shared"))
        assert store.add("m/t", (["a"], [[1]])).lookup("a") == 1
        for extra, call in {
            "redis": lambda: Store(sys.argv[1], Tiers(ram="redis://127.0.0.1:1")).table("m/t"),
            "rocksdb": lambda: store.add("m/u", width=1, disk="rocksdb"),
            "kafka": lambda: store.follow("127.0.0.1:1"),
            "torch": lambda: __import__("recpod.layers.torch"),
            "tensorflow": lambda: __import__("recpod.layers.tensorflow"),
        }.items():
            with pytest.raises(RecpodError, match=rf"pip install 'recpod\\[{extra}]'"):
                call()
    """
    run_python(code, tmp_path)
