import fcntl
import os
import sys
import tempfile
from pathlib import Path

# Nothing here may look for a cloud metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true")
# Only the tests of the sentence model load one.
os.environ["RECPOD_TEXT_MODEL"] = "words"
# Many tests compile the same small models, so a run's processes share what they have compiled.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    COMPILED = tempfile.TemporaryDirectory(prefix="recpod-compiled-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = COMPILED.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import hypothesis
import pyarrow.csv
import pytest

import recpod
from samples import BLENDED, LIKES, SMALL_HSTU, cycle_log, rated_log, shop_log, shop_rows, trend_log
from services import Redis, RedisCluster

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# jax-tpu-embedding needs Python 3.12.
collect_ignore_glob = ["*sparsecore*"] if sys.version_info < (3, 12) else []

GPU_MARK = b"pytest.mark.gpu"
LONGEST = (
    "pod/test_training.py",
    "cli/test_commands.py",
    "tests/test_devices.py",
    "tests/test_examples.py",
    "tests/test_guides.py",
    "tests/test_containers.py",
    "tests/test_install.py",
    "tasks/test_behaviour.py",
    "tasks/test_blended_run.py",
    "training/test_layouts.py",
    "training/test_learning.py",
    "training/test_daily.py",
    "training/test_runs.py",
    "training/test_pretrained.py",
    "training/test_presets.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--shared-runs", type=Path, help="keep the shared runs here, for the next suite"
    )


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files with that mark, since a GPU machine may lack the clients."""
    if config.option.markexpr != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any(GPU_MARK in file.read_bytes() for file in files) else True


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.path.as_posix().endswith(LONGEST))


def without_skips_in_ci(report):
    """A test or a file may skip for a user who lacks an extra, but never in CI."""
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return without_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return without_skips_in_ci((yield))


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """For jobs' logs and copies of object storage. uv and the hub keep their downloads."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    os.environ.setdefault("UV_CACHE_DIR", str(cache / "uv"))
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    for name in ("RECPOD_HOME", "XDG_CACHE_HOME"):
        os.environ[name] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def one_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis(one_redis):
    """An empty server, which a test must leave running."""
    one_redis.client.flushall()
    return one_redis


@pytest.fixture(scope="session")
def one_cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(one_cluster):
    for node in one_cluster.nodes:
        node.client.flushall()
    return one_cluster


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory, pytestconfig):
    """Trains a run once for all workers. No test may change it."""
    base = tmp_path_factory.getbasetemp()
    common = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = pytestconfig.getoption("--shared-runs") or common / "shared-runs"
    folder.mkdir(exist_ok=True)

    def train(name, data, **options):
        with (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / name / "metrics.json").exists():
                recpod.train(data, folder / name, **options)
        return folder / name

    return train


@pytest.fixture(scope="session")
def cycle_run(shared_run):
    """HSTU with every default, on a log without times or repeats."""
    return shared_run("hstu", cycle_log())


@pytest.fixture(scope="session")
def shop_run(shared_run):
    """HSTU on a log with times and repeats, and histories longer than its windows."""
    return shared_run("shop", shop_log(), epochs=8, settings=SMALL_HSTU)


@pytest.fixture(scope="session")
def blended_run(shared_run):
    """What a log with times gets by default: a split in time, HSTU with signals, and a refit."""
    return shared_run("blended", trend_log(), **BLENDED)


@pytest.fixture(scope="session")
def rated_run(shared_run):
    """HSTU for ranking with every default."""
    return shared_run("hstu-rank", rated_log(), actions=LIKES)


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.csv"
    pyarrow.csv.write_csv(shop_rows(), path)
    return path


@pytest.fixture(scope="session")
def rows_run(shared_run, rows_file):
    """DLRM on numbers, ids with a vocabulary, hashed ids and bags."""
    settings = {"data.hash_buckets": 64, "data.hashed_cols": ["device"]}
    return shared_run("rows [1]", rows_file, settings=settings)  # a path that a glob would misread


def pytest_make_parametrize_id(val, argname):
    """Packed bytes hold the time of packing, and all workers must give a test one name."""
    return argname if isinstance(val, bytes) else None
