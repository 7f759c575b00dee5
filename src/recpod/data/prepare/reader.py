"""Reading the sources piece by piece on several threads, with the result of reading them whole.

Some things are decided by a whole column, such as whether its dates have the day first. The first
piece that shows one records it in `choices`, which binds the pieces after it.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa

from recpod.data.prepare.head import Head
from recpod.errors import RecpodError
from recpod.io import rejects, sources
from recpod.io.cells.values import blank
from recpod.io.filters import Dropped, filtered
from recpod.io.frame import Choices, Frame, Reject, UndecidedError
from recpod.io.readers.files import File
from recpod.io.readers.joining import match_names
from recpod.io.roles import check_lacking

log = logging.getLogger(__name__)

PIECE_BYTES = 1 << 22

Place = tuple[int, int]
"""The number of a source, and of a piece of it."""
T = TypeVar("T")


class LateColumnError(Exception):
    """A column that was empty or absent in the first rows has a value. The argument names it."""


@dataclass(frozen=True)
class Converted(Generic[T]):
    place: Place
    share: float
    """How much of its source has been read with it."""
    content: T
    filtered: Dropped
    dropped: Dropped
    """Of the rows that the filters passed."""
    passed: int
    rejects: tuple[Reject, ...]
    choices: Choices


class _Task(NamedTuple):
    place: Place
    piece: sources.Piece


def _read_ahead(tasks: Iterator[_Task]) -> Generator[_Task, None, None]:
    """Another thread reads and decodes the next piece while this one stores an earlier one."""
    with ThreadPoolExecutor(1, "recpod-read") as thread:
        upcoming = thread.submit(next, tasks, None)
        while task := upcoming.result():
            upcoming = thread.submit(next, tasks, None)
            yield task


class Reader(Generic[T]):
    def __init__(
        self,
        inputs: Sequence[File | Frame],
        head: Head,
        convert: Callable[[Frame], tuple[T, Dropped]],
        piece_bytes: int,
    ) -> None:
        self._inputs, self._head, self._config = inputs, head, head.config
        self._convert, self._piece_bytes = convert, piece_bytes
        self._renames: dict[int, dict[str, str]] = {}
        """For each source, the name that each of its columns has in the head."""
        self.lacking: dict[str, str] = {}
        """For each column that some source lacks, the first such source."""

    def converted(
        self, first: Place, choices: Choices, workers: int
    ) -> Generator[Converted[T], None, None]:
        """The pieces in order, from `first` on. `choices` gains what each of them decides."""
        return self._converted(self._tasks(first), choices, workers)

    def converted_among(
        self, source: int, is_wanted: Callable[[int], bool], choices: Choices
    ) -> Generator[Converted[T], None, None]:
        """Likewise, some pieces of one source, by their numbers. The others are not parsed."""
        tasks = self._tasks((source, 0), stop=source + 1)
        return self._converted((task for task in tasks if is_wanted(task.place[1])), choices, 1)

    def _converted(
        self, wanted: Iterator[_Task], choices: Choices, workers: int
    ) -> Generator[Converted[T], None, None]:
        with (
            ThreadPoolExecutor(workers, "recpod-prepare") as pool,
            contextlib.closing(_read_ahead(wanted)) as tasks,
        ):
            running: deque[tuple[_Task, Future[Converted[T]]]] = deque()
            failure = None
            while True:
                try:
                    while not failure and len(running) <= workers:
                        task = next(tasks, None)
                        if task is None:
                            break
                        running.append((task, pool.submit(self._run, task, dict(choices))))
                except RecpodError as error:  # a fault in an earlier piece comes first
                    failure = error
                if not running:
                    break
                task, future = running.popleft()
                piece = None if future.exception() else future.result()
                if piece is None or piece.choices != choices:
                    # It began before earlier pieces had chosen, and that could matter.
                    piece = self._run_until_decided(task, choices)
                choices |= piece.choices
                yield piece
            if failure:
                raise failure

    def _run_until_decided(self, task: _Task, choices: Choices) -> Converted[T]:
        """Where a piece can be read in two ways, later pieces may tell which."""
        while True:
            try:
                return self._run(task, dict(choices))
            except UndecidedError as error:
                log.info(f"Reading on to settle the {error.choice.replace(' ', ' of ', 1)}.")
                answer = self._look_ahead(task.place, choices, error.choice)
                if not answer:
                    raise
                choices[error.choice] = answer

    def _look_ahead(self, first: Place, choices: Choices, question: str) -> str | None:
        with contextlib.closing(self._tasks(first)) as tasks:
            for task in tasks:
                trial = dict(choices)
                with contextlib.suppress(UndecidedError):
                    self._run(task, trial)
                if trial.get(question):
                    return trial[question]
        return None

    def _tasks(self, first: Place, stop: int | None = None) -> Generator[_Task, None, None]:
        for source in range(first[0], stop or len(self._inputs)):
            names = self._head.expected_names
            pieces = sources.pieces(self._inputs[source], self._config, self._piece_bytes, names)
            for number, piece in enumerate(pieces):
                if number == 0:  # it is read here, so that columns are matched once, and in order
                    piece = piece._replace(read=partial(replace, piece.read()))
                    self._match_columns(source, piece.read())
                if (source, number) >= first:
                    yield _Task((source, number), piece)

    def _match_columns(self, source: int, frame: Frame) -> None:
        if source in self._renames or not len(frame.table):
            return
        header = self._head.header
        matched = match_names(frame, header.names, header)
        self._renames[source] = dict(zip(frame.names, matched, strict=True))
        present = set(matched)
        lacking = {name: frame.source for name in header.names if name not in present}
        self.lacking = lacking | self.lacking
        if lacking:
            check_lacking(self.lacking, self._head.roles)

    def _run(self, task: _Task, choices: Choices) -> Converted[T]:
        head, config = self._head, self._config
        frame = task.piece.read()
        renames = self._renames.get(task.place[0], {})
        table = frame.table.rename_columns([renames.get(name, name) for name in frame.names])
        frame = replace(frame, table=table)
        for name in () if head.filled is None else set(frame.names) - head.filled:
            if not blank(frame.column(name)).all():
                raise LateColumnError(name)
        names = head.header.names
        cells = {name: table[name] if frame.has(name) else pa.nulls(len(table)) for name in names}
        lacking = {name: frame.source for name in names if renames and not frame.has(name)}
        frame = replace(
            frame, table=pa.table(cells), named=head.header.named, lacking=lacking, choices=choices
        )
        frame, filtered_out = filtered(frame, head.roles, config)
        frame, (content, dropped) = rejects.read_or_skip(frame, self._convert, config.skip_bad)
        return Converted(
            place=task.place,
            share=task.piece.share,
            content=content,
            filtered=filtered_out,
            dropped=dropped,
            passed=len(frame.table),
            rejects=frame.rejects,
            choices=choices,
        )
