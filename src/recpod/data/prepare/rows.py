"""Labelled rows out of core. They are stored as they come, and DuckDB finds their time order."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from recpod.data.prepare.budget import Budget
from recpod.data.prepare.journal import Journal
from recpod.data.prepare.reader import Reader
from recpod.data.prepared import open_array, open_content
from recpod.data.rows.labelled import EMPTY, LabelledRows, read_rows, summary_of
from recpod.data.rows.stored import record_type
from recpod.errors import RecpodError
from recpod.io import spool
from recpod.io.filters import Dropped
from recpod.io.frame import Frame
from recpod.io.settings import DataConfig
from recpod.keys.ids import collision

_IDS = pa.schema([("place", pa.int32()), ("key", pa.int64()), ("id", pa.large_string())])
_TIMES = pa.schema([("time", pa.int64()), ("position", pa.int64())])


class Piece(NamedTuple):
    files: dict[str, np.ndarray]
    ids: pa.Table  # each column's distinct ones
    dropped: Dropped


class RowWriter:
    """See `Writer`."""

    growth = 1.5

    def __init__(
        self, reader: Reader, config: DataConfig, journal: Journal, budget: Budget
    ) -> None:
        self._reader, self._config, self._journal, self._budget = reader, config, journal, budget
        self._roles = roles = reader.roles
        self._columns = (*roles.categorical, *roles.multi_hot)
        self._places = {name: at for at, name in enumerate(self._columns)}

    def convert(self, frame: Frame) -> Piece:
        roles, ids = self._roles, [_IDS.empty_table()]

        def met(column: str, distinct: pa.Array, keys: np.ndarray) -> None:
            places = np.full(len(keys), self._places[column], np.int32)
            ids.append(pa.table([places, keys, distinct], schema=_IDS))

        rows, summary = read_rows(frame, roles, self._config, self._reader.spellings, met)
        features = rows.features.take(np.arange(len(rows.labels)))
        records = np.zeros(len(rows.labels), record_type(roles))
        records["numbers"], files = features.numbers, {"records": records, "labels": rows.labels}
        for at, cells in enumerate(map(features.cells.__getitem__, roles.categorical)):
            records["present"][:, at] = cells.counts
            records["keys"][cells.counts > 0, at] = cells.keys
        for at, cells in enumerate(map(features.cells.__getitem__, roles.multi_hot)):
            records["firsts"][:, at], records["sizes"][:, at] = cells.firsts, cells.counts
            files[f"bag{at}"] = cells.keys
        files |= {} if rows.times is None else {"times": rows.times}
        dropped = {EMPTY: summary["dropped"].get(EMPTY, 0)}
        return Piece(files, pa.concat_tables(ids).combine_chunks(), dropped)

    def append(self, piece: Piece) -> None:
        for at in range(len(self._roles.multi_hot)):
            piece.files["records"]["firsts"][:, at] += self._journal.sizes.get(f"bag{at}", 0) // 8
        for name, array in piece.files.items():
            self._journal.append(name, array)
        self._journal.append_table("ids", piece.ids)

    def finish(self, folder: Path, dropped: Dropped) -> tuple[LabelledRows, dict[str, Any]]:
        journal, reader = self._journal, self._reader
        if not journal.sizes.get("labels"):
            raise RecpodError(f"{reader.source} is empty: it has no rows of data.")
        for name in journal.sizes.keys() - {"ids", "rejects"}:
            journal.keep(name, folder)
        with _database(journal.folder, self._budget) as database:
            self._check_keys(database)
            if self._roles.time and not _rises(times := open_array(folder / "times", "<i8")):
                _write_order(database, times, folder / "order")
        rows = open_content(folder, self._roles, journal.folder)
        assert isinstance(rows, LabelledRows)
        return rows, summary_of(rows, self._roles, reader.ignored, dropped)

    def _check_keys(self, database: Any) -> None:
        """Hashes are compared, since DuckDB cannot spill an aggregate of text."""
        database.register("ids", _Stream(self._journal.batches("ids")))
        shared = "min(hash(id)) <> max(hash(id))"
        query = f"select place, key from ids group by all having {shared} order by all limit 1"
        if found := database.execute(query).fetchall():
            database.register("ids", _Stream(self._journal.batches("ids")))
            query = "select min(id), max(id) from ids where place = ? and key = ?"
            [ids] = database.execute(query, found[0]).fetchall()
            raise collision(self._columns[found[0][0]], *ids)


class _Stream:
    """Given Arrow's own reader, DuckDB has Arrow's scanner read ahead without a limit."""

    def __init__(self, batches: pa.RecordBatchReader) -> None:
        self._batches = batches

    def __arrow_c_schema__(self) -> Any:
        return self._batches.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._batches.__arrow_c_stream__(requested_schema)


@contextlib.contextmanager
def _database(folder: Path, budget: Budget) -> Iterator[Any]:
    settings: dict[str, Any] = {
        "memory_limit": f"{budget.free * 2 // 3}B",  # it counts only its own buffers
        "threads": budget.workers,
        "temp_directory": str(folder / "duckdb"),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as database:
            database.execute("set enable_progress_bar = false")
            yield database
    except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
        raise RecpodError(
            f"Sorting ran out of memory or disk in {folder}: {str(error).splitlines()[0]}. Make "
            "room or raise --memory, and repeat the command: it goes on from here."
        ) from None


def _rises(times: np.ndarray) -> bool:
    last = times[0]
    for part in spool.parts(times):
        if last > part[0] or (part[1:] < part[:-1]).any():
            return False
        last = part[-1]
    return True


def _write_order(database: Any, times: np.ndarray, target: Path) -> None:
    spans = zip(spool.parts(times), spool.slices(len(times)), strict=True)
    batches = (
        pa.record_batch([own.copy(), np.arange(at.start, at.stop)], _TIMES) for own, at in spans
    )
    database.register("times", _Stream(pa.RecordBatchReader.from_batches(_TIMES, batches)))
    ordered = database.sql("select position from times order by time, position")
    with target.open("wb") as file:
        for batch in pa.RecordBatchReader.from_stream(ordered):
            file.write(batch.column(0).to_numpy().data)
