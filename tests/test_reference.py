"""The pages of docs/reference are what the code says, and the code describes everything on them."""

import runpy
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_the_reference_is_current_and_complete(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    for path, page in runpy.run_path(str(SCRIPTS / "reference.py"))["pages"]().items():
        assert page.undescribed == [], f"Describe these in the code, for {path.name}."
        assert path.read_text(encoding="utf-8") == page.text(), "Run `make reference`."
