import pytest

import recpod
from clients import connect
from samples import shop_log


@pytest.fixture(scope="session")
def popular_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "popular"
    recpod.train(shop_log(), run, model="popularity", split="last")
    return run


@pytest.fixture(scope="session")
def mapped_run(shared_run, rows_file):
    """DLRM with one table that is large enough to be mapped. Small ones are read into memory."""
    settings = {"data.hash_buckets": 4096, "data.hashed_cols": ["device"]}
    return shared_run("mapped", rows_file, epochs=1, settings=settings)


@pytest.fixture(scope="session")
def server(tmp_path_factory, shop_run, rows_run, cycle_run, popular_run):
    """No test changes what it serves."""
    folder = tmp_path_factory.mktemp("models")
    models = [("shop", cycle_run), ("shop", shop_run), ("rows", rows_run), ("cycle", cycle_run)]
    for name, run in [*models, ("popular", popular_run)]:
        recpod.export(run, folder, name, force=True)
    with recpod.serve(folder, http_port=0, metrics_port=0) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def client(server, protocol):
    with connect(server, protocol) as connected:
        yield connected
