import ast
import json
import os
import re
import shutil
from pathlib import Path

import pytest

import recpod
from recpod.kernel_cache import imported_files
from services import run_python

PACKAGE = Path(recpod.__file__).parent
# The kernel calls a function of a second file, which reads a constant of a third.
SOURCES = {
    "store/outer.py": """
from recpod.keys import (
    middle,
)
from recpod.kernel_cache import kernel

@kernel
def outer(x):
    return middle.scaled(x)
""",
    "keys/middle.py": """
from recpod.factor import FACTOR
from recpod.kernel_cache import inlined

@inlined
def scaled(x):
    return x * FACTOR
""",
    "factor.py": "FACTOR = 2\n",
    "store/__init__.py": "",
}
CALL = """
    import json
    from recpod.store.outer import outer
    print(json.dumps([outer(10), bool(outer.stats.cache_hits)]))
"""


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "recpod"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    for name, source in SOURCES.items():
        (copy / name).write_text(source)
    return copy


def call(package, before=""):
    """The kernel's result in a new process, and whether it came from the cache."""
    variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    # Python's own cache misses a change of the same size within one second.
    variables |= {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    variables |= {"HOME": str(package.parent), "XDG_CACHE_HOME": str(package.parent / "cache")}
    return tuple(json.loads(run_python(f"    {before}{CALL}", env=variables)))


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def test_a_kernel_is_compiled_again_when_a_file_that_it_reaches_changes(package):
    assert call(package) == (20, False)
    edit(package / "workflows/train.py", "import", "import ")
    assert call(package) == (20, True)
    edit(package / "keys/middle.py", "*", "+")
    assert call(package) == (12, False)
    edit(package / "factor.py", "2", "3")
    assert call(package) == (13, False)


def test_a_read_only_install_caches_in_the_users_folder_or_else_not_at_all(package):
    # Permissions do not stop root, but a file in the folder's place stops everyone.
    for folder in ("store", "keys"):
        (package / folder / "__pycache__").touch()
    assert [call(package), call(package)] == [(20, False), (20, True)]
    shutil.rmtree(package.parent / "cache")
    (package.parent / "cache").touch()
    assert call(package) == (20, False)


def test_a_kernel_runs_when_the_disk_has_no_room_for_its_cache(package):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert call(package, no_room) == (20, False)
    assert not list(package.rglob("*.nb[ic]"))


def test_no_kernel_uses_numbas_own_cache():
    cached = re.compile(r"\bcache=True|enable_caching")
    assert not [file for file in PACKAGE.rglob("*.py") if cached.search(file.read_text())]


def test_every_import_that_python_finds_at_the_top_of_a_file_is_followed():
    checked = 0
    for file in PACKAGE.rglob("*.py"):
        followed = imported_files(file)
        for statement in ast.parse(file.read_text()).body:
            if isinstance(statement, ast.ImportFrom):
                assert not statement.level, f"{file} has a relative import"
                for name in statement.names:
                    module = PACKAGE.parent.joinpath(*statement.module.split("."))
                    source = (module / name.name if module.is_dir() else module).with_suffix(".py")
                    if source.exists():
                        assert source in followed, file
                        checked += 1
    assert checked > 1000
