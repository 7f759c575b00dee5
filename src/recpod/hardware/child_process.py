"""Running a generator in a child process.

An accelerator's library reads its environment once, holds its device until the end, and may abort
or hang. None of that should reach the caller. The child is started by `subprocess`, because
`multiprocessing.Process` cannot give it an environment, and would run the caller's script again.
"""

import contextlib
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from recpod.errors import RecpodError, quote
from recpod.messages import showing_logs

_IS_CHILD = "RECPOD_CHILD_PROCESS"
_FATAL_PREFIXES = ("ERROR: ", "F0", "F1", "failed: ")
"""How the lines begin in which libtpu, XLA and `_main` give the cause of a crash."""
_MAKE_IMPORTABLE = (
    "Define a class at the top level of a module that can be imported, and not in a function, a "
    "notebook or the script that makes this call."
)


class Outcome(NamedTuple):
    results: list[Any]
    """What the generator yielded, even if it did not finish."""
    failure: str | None
    """Why it did not finish."""


def run_in_child(
    generator: str, arguments: Sequence[object], environment: Mapping[str, str], seconds: float
) -> Outcome:
    """Run the generator `module:function` for at most `seconds`, with this process's `sys.path`.

    A `RecpodError` in the child is raised here.
    """
    if _IS_CHILD in os.environ:  # the caller's module makes this call as it is imported
        raise RecpodError(
            "This work runs in another process, which imported the module that asked for it. "
            'Put the call under `if __name__ == "__main__":`, or the class in another module.'
        )
    deadline = time.monotonic() + seconds
    path = os.pathsep.join(map(str, sys.path))
    reader, writer = multiprocessing.Pipe(duplex=False)
    with (
        reader,
        writer,
        tempfile.TemporaryFile() as call,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        call.write(_pickled((generator, arguments)))
        call.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(writer.fileno())],
            env={**os.environ, **environment, "PYTHONPATH": path, _IS_CHILD: "1"},
            stdin=call,
            stdout=log,
            stderr=log,
            pass_fds=[writer.fileno()],
        )
        try:
            writer.close()  # so that the pipe ends when the child does
            results = list(_receive(reader, deadline))
            status = child.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return Outcome(results, f"it took over {seconds:g} s")
        finally:
            child.kill()
            child.wait()
        log.seek(0)
        return Outcome(results, _describe_crash(status, log.read()) if status else None)


def _pickled(call: object) -> bytes:
    try:
        return pickle.dumps(call)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise RecpodError(
            f"This work runs in another process, and an argument cannot be sent to it: {error}. "
            f"{_MAKE_IMPORTABLE}"
        ) from None


def _receive(reader: Connection, deadline: float) -> Iterator[object]:
    with contextlib.suppress(EOFError, OSError):  # the child has ended
        while time.monotonic() < deadline and reader.poll(deadline - time.monotonic()):
            result = reader.recv()
            if isinstance(result, RecpodError):
                raise result
            yield result


def _describe_crash(status: int, log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    fatal = [line for line in lines if line.startswith(_FATAL_PREFIXES)]
    cause = fatal[0] if fatal else " ".join(lines[-3:])
    ending = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
    return f"its process ended with {ending}: {quote(cause, 1000)}"


class _CallUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            cause = "" if module == "__main__" else f" ({error})"
            raise RecpodError(
                f"This work runs in another process, which cannot import {module}.{name}{cause}. "
                f"{_MAKE_IMPORTABLE}"
            ) from None


def _main(writer: Connection) -> None:
    os.set_inheritable(writer.fileno(), False)
    try:
        generator, arguments = _CallUnpickler(sys.stdin.buffer).load()
        with showing_logs():
            for result in pkgutil.resolve_name(generator)(*arguments):
                writer.send(result)
    except RecpodError as error:
        writer.send(RecpodError(str(error)))
    except Exception as error:
        print(f"failed: {type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
        raise


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1]), readable=False))
