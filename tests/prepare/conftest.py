import pytest

from recpod.data.prepare import reader
from recpod.data.rows import labelled as rows
from recpod.io import spool
from recpod.io.evidence import sample


@pytest.fixture
def small(monkeypatch):
    """Sizes at which a few hundred rows take every path that a few billion would."""

    def shrink(piece=256, head=60, part=37):
        monkeypatch.setattr(reader, "PIECE_BYTES", piece)
        monkeypatch.setattr(sample, "MOST_ROWS", head)
        monkeypatch.setattr(sample, "LEAST_ROWS", head)
        monkeypatch.setattr(spool, "PART", part)
        monkeypatch.setattr(rows, "BLOCK", part)

    return shrink
