import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def installed_package(tmp_path_factory):
    """The example package, built and installed outside the checkout."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(Path(__file__).parents[2] / "examples/plugin_package", folder / "source")
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target"]
    subprocess.run(
        [sys.executable, "-m", "uv", *install, folder / "site", folder / "source"], check=True
    )
    return folder / "site"


@pytest.fixture
def plugin_package(installed_package, monkeypatch):
    monkeypatch.syspath_prepend(installed_package)
    monkeypatch.setenv("PYTHONPATH", str(installed_package), prepend=os.pathsep)
