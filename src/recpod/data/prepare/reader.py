"""Reading the sources piece by piece on several threads, with the result of reading them whole."""

import contextlib
import functools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from recpod.data.dataset import check_drift, check_shaping, columns_of
from recpod.errors import RecpodError
from recpod.io import rejects, sources
from recpod.io.cells.id_normalization import learn_spellings
from recpod.io.cells.values import blank
from recpod.io.filters import Dropped, filtered
from recpod.io.frame import Frame, Reject, UndecidedError
from recpod.io.readers.files import File
from recpod.io.readers.joining import known_as
from recpod.io.roles import Roles, assign_roles
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)

PIECE_BYTES = 1 << 22
_HEAD_BYTES = 1 << 24
"""Of the first cells, from which the columns' roles are told."""

Place = tuple[int, int]
"""A source, and a piece of it."""
Convert = Callable[[Frame], Any]


class Converted(NamedTuple):
    """`content` is what `Convert` gave. It has `dropped`."""

    place: Place
    share: float
    content: Any
    filtered: Dropped
    left: int  # rows that the filters passed
    rejects: tuple[Reject, ...]
    choices: dict[str, str]
    passed_over: list[str]  # columns with values that the first rows did not show


class Reader:
    def __init__(self, found: list[File | Frame], config: DataConfig) -> None:
        self._sources, self._config = found, config
        self._head = head = self._read_head()
        self.source, self.columns = head.source, columns_of(head)
        self.roles: Roles = assign_roles(head, config)
        check_shaping(self.roles, config)
        if config.actions:
            raise RecpodError("`prepare` keeps no actions. Give the files to `train` itself.")
        self.ignored = self.roles.unused(head.names)
        self._blank = {name for name in self.ignored if blank(head.column(name)).all()}
        self.spellings = learn_spellings(self._wanted(head), self.roles, config.decimal)
        self._head = replace(head, table=head.table.schema.empty_table(), locate=str, rejects=())
        self._names: dict[int, dict[str, str]] = {}

    def converted(
        self, first: Place, convert: Convert, choices: dict[str, str], workers: int
    ) -> Generator[Converted, None, None]:
        """In order, from `first` on. `choices` gains what each decides for those after it."""
        with ThreadPoolExecutor(workers, "recpod-prepare") as pool:
            running: deque[tuple[Callable[..., Converted], Future[Converted]]] = deque()
            tasks, failure = self._tasks(first, convert), None
            while True:
                try:
                    while not failure and len(running) <= workers and (task := next(tasks, None)):
                        running.append((task, pool.submit(task, dict(choices))))
                except RecpodError as error:  # a fault in an earlier piece comes first
                    failure = error
                if not running:
                    break
                yield self._settled(*running.popleft(), convert, choices)
            if failure:
                raise failure

    def _settled(
        self, task: Any, future: Future[Converted], convert: Convert, choices: dict[str, str]
    ) -> Converted:
        """A piece that began before others had chosen is read again if that could matter."""
        done = None if future.exception() else future.result()
        if not done or done.choices != choices:
            done = self._decided(task, convert, choices)
        choices |= done.choices
        return done

    def _decided(self, task: Any, convert: Convert, choices: dict[str, str]) -> Converted:
        while True:
            try:
                return task(dict(choices))
            except UndecidedError as error:
                log.info(f"Reading on to settle the {error.choice.replace(' ', ' of ', 1)}.")
                with contextlib.closing(self._tasks(task.args[0], convert)) as later:
                    found = (_choice_of(own, choices, error.choice) for own in later)
                    if not (how := next(filter(None, found), None)):
                        raise
                choices[error.choice] = how

    def _tasks(self, first: Place, convert: Convert) -> Generator[Any, None, None]:
        for at in range(first[0], len(self._sources)):
            for number, piece in enumerate(self._pieces(at)):
                if not number:  # here, so that its columns are matched once, and in order
                    piece = piece._replace(read=functools.partial(replace, piece.read()))
                    self._match(at, piece.read())
                if (at, number) >= first:
                    yield functools.partial(self._convert, (at, number), piece, convert)

    def _pieces(self, at: int) -> Iterator[sources.Piece]:
        return sources.pieces(self._sources[at], self._config, PIECE_BYTES)

    def _read_head(self) -> Frame:
        frames, size = [], 0
        for piece in (own for at in range(len(self._sources)) for own in self._pieces(at)):
            frames.append(piece.read())
            if (size := size + frames[-1].table.nbytes) >= _HEAD_BYTES:
                break
        return sources.joined(frames)

    def _wanted(self, head: Frame) -> Frame:
        """The rows that the filters pass, or all if that is none or cannot be told yet."""
        with contextlib.suppress(UndecidedError):
            kept = filtered(replace(head, choices={}), self.roles, self._config)[0]
            return kept if len(kept.table) else head
        return head

    def _match(self, at: int, frame: Frame) -> None:
        if len(frame.table) and at not in self._names:
            known = known_as(frame, self._head.names, self._head)
            self._names[at] = dict(zip(frame.names, known, strict=True))
            present = set(known)
            check_drift({n: frame.source for n in self._head.names if n not in present}, self.roles)

    def _convert(
        self, place: Place, piece: sources.Piece, convert: Convert, choices: dict[str, str]
    ) -> Converted:
        frame, config = piece.read(), self._config
        known = self._names.get(place[0], {})
        table = frame.table.rename_columns([known.get(name, name) for name in frame.names])
        frame = replace(frame, table=table)
        new = [n for n in frame.names if not self._head.has(n) or n in self._blank]
        lacking = {n: frame.source for n in self._head.names if known and not frame.has(n)}
        cells = {n: table[n] if frame.has(n) else pa.nulls(len(table)) for n in self._head.names}
        late = [n for n in new if not blank(frame.column(n)).all()]
        own = replace(
            frame, table=pa.table(cells), named=self._head.named, lacking=lacking, choices=choices
        )
        own, dropped = filtered(own, self.roles, config)
        own, content = rejects.reading(own, lambda rest: (rest, convert(rest)), config.skip_bad)
        return Converted(
            place, piece.share, content, dropped, len(own.table), own.rejects, choices, late
        )


def _choice_of(task: Any, choices: dict[str, str], wanted: str) -> str | None:
    with contextlib.suppress(UndecidedError):
        task(choices := dict(choices))
    return choices.get(wanted)
