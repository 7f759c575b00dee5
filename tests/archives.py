"""The archives in `promises/stored/`, each of which holds what one release wrote.

`VERSION.tar.xz` and `VERSION-PART.tar.xz` are never written again. For a release that changes a
format, add one with `PYTHONPATH=tests python FILE`, where FILE is the test that reads that part.
"""

import contextlib
import json
import tarfile
import tempfile
from pathlib import Path

import pytest

import recpod

ARCHIVES = Path(__file__).absolute().parent / "promises/stored"
TINY = {"model.width": 4, "model.blocks": 1, "model.max_length": 8}
TINY_DLRM = {"model.width": 4, "model.bottom": [4], "model.top": [4]}


def each_release(part=""):
    """A decorator for a fixture that runs once for each archive of this part."""
    paths = [path for path in sorted(ARCHIVES.iterdir()) if _part_of(path) == part]
    return pytest.fixture(scope="module", params=paths, ids=lambda path: path.name)


def unpack(path, folder):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder


def recorded(folder):
    return json.loads((folder / "answers.json").read_text())


def scores(reply):
    return {str(item["id"]): item["score"] for item in reply["items"]}


def add_archive(write, part=""):
    """Pack what `write()` leaves in the working folder, with the answers that it returns."""
    name = "-".join(filter(None, (recpod.__version__, part)))
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        Path("answers.json").write_text(json.dumps(write()))
        local_paths = [str(path).encode() for path in (temporary, ARCHIVES.parents[2], Path.home())]
        for file in filter(Path.is_file, Path().rglob("*")):
            assert not any(path in file.read_bytes() for path in local_paths), f"{file} has a path"
        with tarfile.open(ARCHIVES / f"{name}.tar.xz", "x:xz") as archive:
            archive.add(".", filter=_anonymous)


def _part_of(path):
    return path.name.removesuffix(".tar.xz").partition("-")[2]


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)
