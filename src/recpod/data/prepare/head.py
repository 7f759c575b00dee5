"""How to read the data, as its sample shows. `train` draws the same sample from the whole."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from recpod.data.attributes.titles import column_to_count
from recpod.data.expected import NOTHING_EXPECTED, Expected
from recpod.errors import RecpodError
from recpod.io import sources
from recpod.io.cells.id_normalization import (
    Spellings,
    decimal_spellings,
    entity_spellings,
    feature_spellings,
    has_points,
)
from recpod.io.evidence.assign import with_rating_scale
from recpod.io.evidence.sample import empty_columns, sample_of_pieces
from recpod.io.filters import ignored_columns, passing_rows
from recpod.io.frame import Frame
from recpod.io.readers.files import File
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig


class Head(NamedTuple):
    header: Frame
    """The columns, without any rows."""
    roles: Roles
    config: DataConfig
    """With what was worked out."""
    ignored: list[str]
    filled: set[str] | None
    """The columns with a value in the first rows. None if all rows were searched for others."""
    spellings: Spellings
    respelled: bool
    """Whether the sample has ids that are read otherwise than they are written."""
    expected_names: tuple[str, ...] = ()
    title: str | None = None
    """The column of the items' titles."""

    @property
    def source(self) -> str:
        return self.header.source


def read_head(
    inputs: Sequence[File | Frame],
    config: DataConfig,
    piece_bytes: int,
    to_the_end: bool,
    expected: Expected = NOTHING_EXPECTED,
) -> Head:
    """With `to_the_end`, it reads all of the data to find the columns that begin late.

    Data that is read for one run has that run's `expected`.
    """
    pieces = (sources.pieces(source, config, piece_bytes, expected.names) for source in inputs)
    sample = sample_of_pieces((piece.read() for piece in chain.from_iterable(pieces)), to_the_end)
    empty = empty_columns(sample)
    try:
        roles = expected.roles_in(sample, config)
    except RecpodError:
        if to_the_end or not (empty or len(inputs) > 1):
            raise
        return read_head(inputs, config, piece_bytes, True, expected)
    config = with_rating_scale(config, sample, roles)
    entities = entity_spellings(sample, roles, config)
    if expected.spellings is None:
        decimals = decimal_spellings(passing_rows(sample, roles, config), roles)
        spellings = decimals | entities | feature_spellings(sample, roles, config)
    else:
        spellings = entities | expected.spellings
    return Head(
        header=replace(sample, table=sample.table.schema.empty_table(), locate=str, rejects=()),
        roles=roles,
        config=config,
        ignored=ignored_columns(sample, roles, config),
        filled=None if to_the_end else set(sample.names).difference(empty),
        spellings=spellings,
        respelled=any(has_points(sample.column(name)) for name in entities),
        expected_names=expected.names,
        title=column_to_count(sample, roles, config, spellings),
    )
