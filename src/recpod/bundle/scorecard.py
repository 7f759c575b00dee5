"""What a version records of its run, so that `export` can judge the next. It names no user."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from recpod.fs.atomic import write_json

FILE, FORMAT = "gate.json", 1
"""It is no part of the bundle. It sorts before `model.onnx`, which must be uploaded last."""


@dataclass(frozen=True)
class Scorecard:
    bundle: str
    """The checksum of the run's bundle, before any quantizing or indexing."""
    rows: int
    """Of its data, or of the largest data of the runs that it was a warm start from."""
    last_time: str | None
    test_cases: str
    """Runs that were tested on the same cases have the same text here."""
    users: int
    metric: str
    scores: dict[str, list[float]]
    """For each question: the test score, and the ends of its interval."""

    def write(self, version: Path) -> None:
        write_json(version / FILE, {"format": FORMAT, **asdict(self)})

    @staticmethod
    def parse(content: bytes) -> "Scorecard | None":
        """None if it is damaged, or of another format."""
        try:
            stored = dict(json.loads(content))
            return Scorecard(**stored) if stored.pop("format") == FORMAT else None
        except (ValueError, KeyError, TypeError):
            return None
