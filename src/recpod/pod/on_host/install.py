"""Installing uv, and with it an environment in the job's folder."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TOOLS = Path(os.environ.get("RECPOD_HOME") or Path.home() / ".recpod") / "tools/recpod-uv"
_MARK = "made-by-recpod"
"""In an environment that may be replaced."""
_STEP_SECONDS = 1800


def main(request: dict[str, Any], say: Any) -> None:
    folder = Path(request["folder"]).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(request["environment"])
    with (folder / ".recpod-setup.lock").open("w") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)  # hosts may share the folder
        _install(folder, request)


def _install(folder: Path, request: dict[str, Any]) -> None:
    uv, venv, python = _uv(), folder / ".venv", folder / ".venv/bin/python"
    version = f"import sys; sys.exit('%d.%d' % sys.version_info[:2] != {request['python']!r})"
    if not python.exists() or _run(python, "-c", version):
        if (venv / _MARK).exists():
            shutil.rmtree(venv)
        venv.mkdir(exist_ok=True)
        if any(venv.iterdir()):
            raise OSError(
                f"{venv} is no environment of Python {request['python']}, and recpod replaces "
                "only one that it marked as its own. Delete it, or choose another --dir."
            )
        (venv / _MARK).touch()
        _must(uv, "venv", "--allow-existing", "--no-project", "--python", request["python"], venv)
    with tempfile.TemporaryDirectory() as temporary:
        for name, content in request["files"].items():
            Path(temporary, name).write_bytes(base64.b64decode(content))
        os.chdir(temporary)
        _must(uv, "pip", "install", "--python", python, *request["arguments"])


def _uv() -> str:
    """From the package index that pip uses here, and no installer script."""
    own = TOOLS / "bin/uv"
    if found := shutil.which(own) or shutil.which("uv"):
        return str(found)
    if _run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", TOOLS, "uv"):
        _must(sys.executable, "-m", "venv", "--clear", TOOLS)
        _must(TOOLS / "bin/python", "-m", "pip", "install", "uv")
    return str(own)


def _run(*command: Any) -> str:
    """What it printed, if it failed."""
    pipes: Any = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    try:
        done = subprocess.run(list(map(str, command)), timeout=_STEP_SECONDS, **pipes)
    except subprocess.TimeoutExpired:
        return f"it took more than {_STEP_SECONDS} s"
    return (done.stdout.decode(errors="replace").strip() or "it failed") if done.returncode else ""


def _must(*command: Any) -> None:
    if problem := _run(*command):
        raise OSError(f"{Path(command[0]).name} {command[1]} {command[2]}: {problem[-1500:]}")
