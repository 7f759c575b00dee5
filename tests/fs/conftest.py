import secrets

import pytest

import recpod
from samples import cycle_log
from services import object_storage

SCHEMES = [pytest.param("s3", marks=pytest.mark.slow), "gs"]


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with object_storage("s3", tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def gs(tmp_path_factory):
    with object_storage("gs", tmp_path_factory.mktemp("gs")) as bucket:
        yield bucket


@pytest.fixture(params=SCHEMES)
def prefix(request):
    """An unused `Url` on each kind of object storage."""
    return request.getfixturevalue(request.param) / secrets.token_hex(4)


@pytest.fixture(params=["disk", *SCHEMES])
def place(request, tmp_path):
    """The name of an unused folder, on a disk and on each kind of object storage."""
    if request.param == "disk":
        return str(tmp_path / "place")
    return str(request.getfixturevalue(request.param) / secrets.token_hex(4))


@pytest.fixture(scope="session")
def counts_run(tmp_path_factory):
    """It loads without compiling a model."""
    run = tmp_path_factory.mktemp("runs") / "counts"
    recpod.train(cycle_log(), run, model="popularity")
    return run
