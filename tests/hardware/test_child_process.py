import importlib
import os
import subprocess
import sys

import pytest

from recpod import RecpodError
from recpod.hardware.child_process import run_in_child

WORK = """
import os, sys, time
from recpod import RecpodError

class Mine:
    pass

def run(code, argument=None):
    yield os.getpid()
    yield eval(code)

def refuse():
    raise RecpodError("No room.")
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A module that only this process's `sys.path` leads to."""
    (tmp_path / "child_work.py").write_text(WORK)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("child_work")
    del sys.modules["child_work"]


def test_the_child_gets_its_environment_and_a_class_from_the_callers_path(work):
    code = "os.environ['COLOUR'], argument, 'jax' in sys.modules, bytes(1 << 20)"
    results, failure = run_in_child("child_work:run", (code, work.Mine), {"COLOUR": "red"}, 60)
    assert (results[1], failure) == (("red", work.Mine, False, bytes(1 << 20)), None)
    assert "COLOUR" not in os.environ


@pytest.mark.parametrize(
    ("code", "seconds", "cause"),
    [
        ("os.kill(os.getpid(), 9)", 60, "its process ended with signal SIGKILL"),
        ("1 / 0", 60, "status 1: 'failed: ZeroDivisionError: division by zero'"),
        ("time.sleep(600)", 3, "it took over 3 s"),
    ],
)
def test_a_crash_or_a_hang_keeps_earlier_results_and_leaves_no_process(work, code, seconds, cause):
    (pid,), failure = run_in_child("child_work:run", (code,), {}, seconds)
    assert cause in failure
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_users_mistake_is_raised_in_the_caller(work):
    with pytest.raises(RecpodError, match="No room"):
        run_in_child("child_work:run", ("refuse()",), {}, 60)


def test_a_class_inside_a_function_is_refused():
    class Local:
        pass

    with pytest.raises(RecpodError, match="cannot be sent.*Local.*top level of a module"):
        run_in_child("builtins:iter", ([Local],), {}, 60)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["script.py"], "cannot import __main__.Mine. Define a class at the top level"),
        (["-c", "import script"], "Put the call under"),
    ],
)
def test_a_script_needs_no_guard_but_cannot_send_its_class(tmp_path, arguments, message):
    (tmp_path / "script.py").write_text(
        "from recpod.hardware.child_process import run_in_child\n"
        "class Mine: pass\n"
        "print(run_in_child('builtins:range', (2,), {}, 60).results)\n"
        "run_in_child('builtins:iter', ([Mine],), {}, 60)\n"
    )
    ended = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.stdout == "[0, 1]\n" and message in ended.stderr
