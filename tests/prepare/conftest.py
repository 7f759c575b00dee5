import pytest

from recpod.data.prepare import reader
from recpod.data.rows import labelled as rows
from recpod.io import spool


@pytest.fixture
def small(monkeypatch):
    """Sizes at which a few hundred rows take every path that a few billion would."""

    def shrink(piece=256, head=2000, part=37):
        monkeypatch.setattr(reader, "PIECE_BYTES", piece)
        monkeypatch.setattr(reader, "_HEAD_BYTES", head)
        monkeypatch.setattr(spool, "PART", part)
        monkeypatch.setattr(rows, "BLOCK", part)

    return shrink
