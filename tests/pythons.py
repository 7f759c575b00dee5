"""Other Pythons than the one that runs the tests."""

import subprocess
import sys

import pytest


def find_python(version):
    command = [sys.executable, "-m", "uv", "python", "find", "--system", "--no-project", version]
    path = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return path or pytest.skip(f"python{version} is not on PATH")
