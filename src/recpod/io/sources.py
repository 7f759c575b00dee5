"""Everything that can be given as DATA, read into one frame or piece by piece."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet

from recpod.errors import RecpodError
from recpod.fs.objects import Url
from recpod.io import synthetic
from recpod.io.frame import Frame, check_width, unique_names
from recpod.io.output import unescaped
from recpod.io.readers.delimited.pieces import text_pieces
from recpod.io.readers.files import File, find_files
from recpod.io.readers.joining import join
from recpod.io.readers.json_rows import is_by_line, is_json, read_json, refuse_other_json
from recpod.io.readers.lines import Lines
from recpod.io.readers.object_lists import Unnesting
from recpod.io.readers.published import Part, encoding_of
from recpod.io.readers.sheets import sheet_text
from recpod.io.readers.unpacking import Unpacked, check_expansion, is_zip, opened
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)


_SNIFFED_BYTES = 1 << 16
_TEXT_BYTES = 1 << 22
"""Text that is read whole is still parsed so much at a time."""
_CELL_BYTES = 16
"""What a cell of a typed table counts for in a piece's size."""
_MOST_SHARES = 8

T = TypeVar("T")


class Piece(NamedTuple):
    """Some rows of one source. Any thread may call `read`."""

    read: Callable[[], Frame]
    share: float
    """How much of the source has been read with it."""


class Share(NamedTuple):
    """One worker's part of some work that comes in numbered pieces: every so-manyth piece."""

    number: int = 0
    among: int = 1

    def has(self, piece: int) -> bool:
        return piece % self.among == self.number

    def of(self, all_pieces: Iterable[T]) -> Iterator[T]:
        return islice(all_pieces, self.number, None, self.among)


def shares_of(sizes: Sequence[int], workers: int) -> list[tuple[int, Share]]:
    """The tasks for files of these sizes, each with its file's number. Every task of a file scans
    all of it, so a file gets several only where workers would otherwise be idle."""
    per_worker = max(sum(sizes), 1) / workers
    counts = [min(max(round(size / per_worker), 1), _MOST_SHARES) for size in sizes]
    return [(n, Share(k, count)) for n, count in enumerate(counts) for k in range(count)]


def read(
    data: object, config: DataConfig, expected: Iterable[str] = (), part: Part = "log"
) -> Frame:
    """`data` is a path, folder, glob, `synthetic:` name or table in memory, or a list of them.

    `expected` are column names that mark a header, besides those that `config` gives.
    """
    frames = [
        piece.read()
        for source in listed(data, part)
        for piece in pieces(source, config, None, expected, part)
    ]
    return joined(frames)


def joined(frames: list[Frame]) -> Frame:
    filled = [frame for frame in frames if len(frame.table) or frame.rejects]
    if not any(len(frame.table) for frame in frames):
        raise RecpodError(f"{frames[0].source} is empty: it has no rows of data.")
    for source in {frame.source for frame in frames} - {frame.source for frame in filled}:
        log.warning(f"{source} is empty, and was passed over.")
    return join(filled)


def listed(data: object, part: Part = "log") -> list[File | Frame]:
    """Each file, and each table in memory."""
    inputs: list[File | Frame] = []
    for source in data if isinstance(data, list | tuple) else [data]:
        if isinstance(source, str) and source.startswith(synthetic.PREFIX):
            inputs.append(_numbered(synthetic.generate(source), source))
        elif isinstance(source, str | os.PathLike):
            inputs += find_files(source, part)
        else:
            inputs.append(from_memory(source))
    if not inputs:
        raise RecpodError("No data was given. Name a file, a folder or a glob.")
    return inputs


def shared_files(data: object) -> list[tuple[File, str]]:
    files: list[Any] = listed(data)
    if any(isinstance(file, Frame) or not file.is_file() for file in files):
        raise RecpodError("With --ray, DATA must be files that every node can read.")
    return by_shared_names(files)


def by_shared_names(files: Iterable[File]) -> list[tuple[File, str]]:
    """Each file by a name that holds on any machine that has it mounted, and as it was given."""
    return [(file if isinstance(file, Url) else file.absolute(), str(file)) for file in files]


def for_other_machines(data: Any) -> Any:
    """DATA with its paths made absolute, since another process has another working folder."""
    if isinstance(data, list | tuple):
        return [for_other_machines(source) for source in data]
    if not isinstance(data, str | os.PathLike) or str(data).startswith(synthetic.PREFIX):
        return data
    return data if Url.of(data) else Path(data).expanduser().absolute()


def pieces(
    source: File | Frame,
    config: DataConfig,
    size: int | None,
    expected: Iterable[str] = (),
    part: Part = "log",
) -> Iterator[Piece]:
    """The source in pieces of about `size` bytes, or without a size in one. There is always one."""
    single = config.user_col, config.item_col, config.time_col, config.label_col, config.weight_col
    several = config.categorical_cols + config.numeric_cols + config.multi_hot_cols
    several += config.other_label_cols
    names = {
        n for n in (*expected, *single, *several, *config.ignore_cols) if n and not n.isdigit()
    }
    unnesting = Unnesting(config.item_col, names) if part == "log" else None
    if isinstance(source, Frame):
        yield from _unnested(_slices(source, size), unnesting)
        return
    with opened(source, config.max_expansion, part) as file:
        if file.head.startswith(b"PAR1") and b"\0" in file.head[:200]:
            yield from _unnested(_parquet_pieces(file, source, config, size), unnesting)
            return
        for reader in _text_readers(file, str(source), config, size, names, unnesting):
            yield Piece(reader, file.share_read)


def _unnested(typed: Iterator[Piece], unnesting: Unnesting | None) -> Iterator[Piece]:
    for piece in typed:
        yield piece._replace(read=partial(unnesting.apply, piece.read())) if unnesting else piece


def from_memory(data: Any, source: str = "the table") -> Frame:
    """A pandas, Polars or Arrow table, or a mapping from names to columns."""
    library = type(data).__module__.partition(".")[0]
    try:
        if library == "polars" and hasattr(data, "lazy"):
            return _numbered(data.lazy().collect().to_arrow(), source)
        if library == "pandas" and hasattr(data, "columns"):
            return _from_pandas(data, source)
        table = _from_columns(data.items()) if isinstance(data, Mapping) else pa.table(data)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise RecpodError(
            f"Cannot read {source} from a {type(data).__name__}: {error}. Data is a path, or a "
            "pandas, Polars or Arrow table."
        ) from None
    return _numbered(table, source)


def _from_pandas(data: Any, source: str) -> Frame:
    """A named index counts as columns, and numbered columns as having no header."""
    levels = [name for name in data.index.names if name and name not in data.columns]
    columns = list((data.reset_index(levels) if levels else data).items())
    if all(isinstance(name, int) for name, _ in columns):
        columns = [(f"c{index}", values) for index, (_, values) in enumerate(columns)]
        return _numbered(_from_columns(columns), source, named=False)
    return _numbered(_from_columns(columns), source)


def _from_columns(columns: Iterable[tuple[Any, Any]]) -> pa.Table:
    names, arrays = [], []
    for name, values in columns:
        try:
            array = pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            array = None
        if array is None or "extension<pandas" in str(array.type):  # mixed, periods, intervals
            missing = values.isna() if hasattr(values, "isna") else [v is None for v in values]
            pairs = zip(values, missing, strict=True)
            array = pa.array([None if absent else str(value) for value, absent in pairs])
        names.append(str(name))
        arrays.append(array)
    return pa.table(arrays, names)


def _numbered(table: pa.Table, source: str, named: bool = True, first: int = 0) -> Frame:
    table = table.rename_columns(unique_names(table.column_names))
    return Frame(table, source, lambda row: f"{source}, row {first + row + 1}", named)


def _slices(frame: Frame, size: int | None) -> Iterator[Piece]:
    total = max(len(frame.table), 1)
    rows = _rows_in(size, len(frame.names)) if size else total
    for first in range(0, total, rows):
        piece = _numbered(frame.table.slice(first, rows), frame.source, frame.named, first)
        yield Piece(partial(replace, piece), min((first + rows) / total, 1))


def _rows_in(size: int, columns: int) -> int:
    return max(size // (_CELL_BYTES * max(columns, 1)), 1)


def _text_readers(
    file: Unpacked,
    source: str,
    config: DataConfig,
    size: int | None,
    names: set[str],
    unnesting: Unnesting | None,
) -> Iterator[Callable[[], Frame]]:
    if is_zip(file.head):
        lines = Lines(iter([sheet_text(file.read(), source, config.sheet).encode()]), source)
        yield from _delimited(lines, replace(config, separator=",", quoted=True), size, names)
        return
    start = file.read(_TEXT_BYTES)
    chunks = chain([start], file.chunks())
    lines = Lines(chunks, source, config.encoding or encoding_of(file.name, start))
    sample = lines.start(_SNIFFED_BYTES << 4).decode(errors="ignore")
    refuse_other_json(sample, source)
    as_json = partial(read_json, source=source, skip_bad=config.skip_bad, unnesting=unnesting)
    if not is_json(sample[:_SNIFFED_BYTES]):
        yield from _delimited(lines, config, size, names)
    elif not is_by_line(sample):
        yield partial(as_json, lines.start(sys.maxsize).decode())
    else:
        while text := lines.peek(size) if size else lines.start(sys.maxsize):
            yield partial(as_json, text.decode(), first_line=lines.number)
            lines.drop(text)


def _delimited(
    lines: Lines, config: DataConfig, size: int | None, names: set[str]
) -> Iterator[Callable[[], Frame]]:
    readers = text_pieces(lines, config, size or _TEXT_BYTES, names)
    if size is None:
        readers = iter([partial(join, [reader() for reader in readers])])
    for reader in readers:
        yield partial(lambda reader: unescaped(reader()), reader)


def _parquet_pieces(
    unpacked: Unpacked, path: File, config: DataConfig, size: int | None
) -> Iterator[Piece]:
    try:
        file = pyarrow.parquet.ParquetFile(
            unpacked.seekable_file(), buffer_size=1 << 16 if size else 0, pre_buffer=not size
        )
        metadata = file.metadata
        stated = sum(
            metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)
        )
        least = max(stated, metadata.num_rows * metadata.num_columns)
        check_expansion(path, unpacked.size, least, config.max_expansion)
        check_width(metadata.num_columns, str(path))
        if size and metadata.num_rows:
            rows = min(_rows_in(size, metadata.num_columns), size * metadata.num_rows // least + 1)
            tables = map(pa.table, file.iter_batches(rows, use_threads=False))
        else:
            tables = map(pa.table, [file.read()])
        first = 0
        for table in tables:
            index = [name for name in table.column_names if name.startswith("__index_level_")]
            frame = _numbered(table.drop_columns(index), str(path), first=first)
            first += len(table)
            yield Piece(partial(replace, frame), first / max(metadata.num_rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise RecpodError(f"{path} is a damaged Parquet file: {error}") from None
