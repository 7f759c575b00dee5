"""Work in a process of its own.

An accelerator's library reads its environment once, holds its device until the end, and may abort
or hang. None of that should reach the caller.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from recpod.errors import RecpodError, quote
from recpod.messages import speaking


class Outcome(NamedTuple):
    results: list[Any]
    failure: str | None
    """Why there are not all of them."""


def run_apart(
    name: str, arguments: tuple[Any, ...], environment: Mapping[str, str], seconds: float
) -> Outcome:
    """What the generator `module:function` yields. A `RecpodError` there is raised here."""
    environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="recpod-") as folder:
        Path(folder, "call").write_bytes(pickle.dumps((name, arguments)))
        with Path(folder, "log").open("w+", errors="replace") as log:
            try:
                status = subprocess.run(
                    [sys.executable, "-P", "-m", __name__, folder],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=seconds,
                ).returncode
                log.seek(0)
                failure = _cause(status, log.read()) if status else None
            except subprocess.TimeoutExpired:
                failure = f"it took over {seconds:g} s"
        results = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.out"))]
    if results and isinstance(results[-1], RecpodError):
        raise results[-1]
    return Outcome(results, failure)


def _cause(status: int, log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    fatal = (line for line in lines if line.startswith(("ERROR: ", "F0", "F1", "failed: ")))
    ending = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
    return f"its process ended with {ending}: {quote(next(fatal, ' '.join(lines[-3:])), 1000)}"


def _main(folder: Path) -> None:
    import pkgutil

    def keep(at: int, result: Any) -> None:
        (folder / "draft").write_bytes(pickle.dumps(result))
        (folder / "draft").rename(folder / f"{at:06}.out")

    name, arguments = pickle.loads((folder / "call").read_bytes())
    work: Callable[..., Any] = pkgutil.resolve_name(name)
    try:
        with speaking():
            for at, result in enumerate(work(*arguments)):
                keep(at, result)
    except RecpodError as error:
        keep(999_999, RecpodError(str(error)))
    except Exception as error:
        print(f"failed: {type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
        raise


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
