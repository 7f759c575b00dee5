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
"""A file that marks an environment which may be replaced."""
_STEP_SECONDS = 1800


def main(request: dict[str, Any], say: object) -> None:
    folder = Path(request["folder"]).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(request["environment"])
    with (folder / ".recpod-setup.lock").open("w") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)  # hosts may share the folder
        _install(folder, request)


def _install(folder: Path, request: dict[str, Any]) -> None:
    uv = _uv()
    venv = folder / ".venv"
    python = venv / "bin/python"
    check_version = f"import sys; sys.exit('%d.%d' % sys.version_info[:2] != {request['python']!r})"
    if not python.exists() or _failure_of(python, "-c", check_version):
        if (venv / _MARK).exists():
            shutil.rmtree(venv)
        venv.mkdir(exist_ok=True)
        if any(venv.iterdir()):
            raise OSError(
                f"{venv} is no environment of Python {request['python']}, and recpod replaces "
                "only one that it marked as its own. Delete it, or choose another --dir."
            )
        (venv / _MARK).touch()
        _run_or_raise(
            uv, "venv", "--allow-existing", "--no-project", "--python", request["python"], venv
        )
    with tempfile.TemporaryDirectory() as temporary:
        for name, content in request["files"].items():
            Path(temporary, name).write_bytes(base64.b64decode(content))
        os.chdir(temporary)
        _run_or_raise(uv, "pip", "install", "--python", python, *request["arguments"])


def _uv() -> str:
    """The path of uv. If it is missing, it comes from pip's index, and by no installer script."""
    private_copy = TOOLS / "bin/uv"
    if installed := shutil.which(private_copy) or shutil.which("uv"):
        return str(installed)
    if _failure_of(sys.executable, "-m", "pip", "install", "--upgrade", "--target", TOOLS, "uv"):
        _run_or_raise(sys.executable, "-m", "venv", "--clear", TOOLS)
        _run_or_raise(TOOLS / "bin/python", "-m", "pip", "install", "uv")
    return str(private_copy)


def _failure_of(*command: str | Path) -> str | None:
    """Run a command. If it fails, return what it printed."""
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_STEP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it took more than {_STEP_SECONDS} s"
    if process.returncode == 0:
        return None
    return process.stdout.decode(errors="replace").strip() or "it failed"


def _run_or_raise(*command: str | Path) -> None:
    if problem := _failure_of(*command):
        raise OSError(f"{Path(command[0]).name} {command[1]} {command[2]}: {problem[-1500:]}")
