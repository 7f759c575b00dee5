"""The folder of compiled programs, as a new process finds it."""

import os
import subprocess
import sys

PROGRAM = """
from recpod.hardware.start_up import start_quickly
start_quickly()
import jax
print(jax.jit(lambda x: x + 1)(1))
"""


def compile_in(cache):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("2\n", "")
    return sorted((cache / "recpod/compiled").iterdir())


def test_a_damaged_entry_is_passed_over_and_an_old_one_removed(tmp_path):
    (entry,) = compile_in(tmp_path)
    os.truncate(entry, 100)
    (old := entry.with_name("old-cache")).touch()
    os.utime(old, (0, 0))
    assert compile_in(tmp_path) == [entry]


def test_a_folder_that_others_can_write_is_not_used(tmp_path):
    (folder := tmp_path / "recpod/compiled").mkdir(parents=True)
    folder.chmod(0o777)
    assert compile_in(tmp_path) == []
