"""The shapes that data, tables and models agree on."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# The first rows of every training table, which no real id can take.
PADDING, MISSING, UNKNOWN = 0, 1, 2
RESERVED_ROWS = 3

NO_KEY = -(2**63)
"""In an array of keys, it stands for an empty cell."""
MOST_CONTEXT = 8
"""The columns of context that an event may have."""

Pooling = Literal["sum", "mean"]
Seen = Literal["exclude", "allow"]
Attention = Literal["kernel", "blockwise", "plain"]

AnyArray = Any
"""A NumPy array on the host, or a JAX array once it is inside a compiled function."""


@dataclass(frozen=True)
class Field:
    """One column of the data, whatever the task. Fields that name one `table` share it.

    `name` is the key under which the data holds the column. An `outcome` is what a model learns to
    predict: a row's label, or an event's actions. A field `of` the user has one value for each
    history, so data with such a field has histories. A `flag` says yes or no of each event, and
    `flags` are up to eight of those. A `key` is that of an event's context.
    """

    name: str
    kind: Literal["id", "bag", "sequence", "key", "number", "time", "outcome", "flag", "flags"]
    of: Literal["user", "item", "event"] = "event"
    table: str | None = None
    count: int = 1
    """How many values it holds together, as an event's actions do."""


Schema = tuple[Field, ...]


@dataclass(frozen=True)
class TableShape:
    """An embedding table. `rows` counts the reserved ones."""

    name: str
    rows: int
    width: int
    init_std: float = 0.02


@dataclass(frozen=True)
class Feature:
    """An array of rows in a batch, and the tables they point into.

    With several tables, the array's last axis runs over them. With `pooling`, its last axis is a
    bag, filled up with `PADDING`, that gives one vector. The first axis runs over the batch,
    unless the feature is `shared` by all of it.
    """

    name: str
    tables: tuple[str, ...]
    pooling: Pooling | None = None
    shared: bool = False


class Layout(NamedTuple):
    """The position and time of each slot in a packed batch. Every shape starts `[rows, length]`.

    A row holds several windows end to end. Times are whole seconds. Each is split into a high and a
    low part, on a last axis of two int32s, because JAX would truncate an int64. The low part has 16
    bits.
    """

    positions: AnyArray
    """The slot's position in its window, from 0 at the oldest event. Padding has 0."""
    times: AnyArray
    """The time of the slot's event."""
    request_times: AnyArray
    """The time at which the prediction after this event is requested."""
    timed: AnyArray
    """Whether that request time is known."""


class Repeats(NamedTuple):
    """What a user already had of each candidate, as uint8 codes; all 0 for a new item.

    A code is about `LOG_STEPS * log2(1 + x)`. `age` and `gap` are None where only `had`
    is needed.
    """

    had: AnyArray  # x: times the user had it
    age: AnyArray  # x: events since the last of them
    gap: AnyArray  # x: 1 + seconds since then; 0 when the request time is unknown


LOG_STEPS, REPEAT_SIGNALS = 8, 5
SECOND = 10**9
"""Times in data are int64 nanoseconds since 1970."""
SECONDS_A_DAY = 86_400
LOW_SECONDS = 1 << 16
"""A time in a `Layout` is `high * LOW_SECONDS + low`."""

# HSTU's time buckets: floor(ln(seconds) / BUCKET_WIDTH), and one more for an unknown request time.
BUCKET_WIDTH, LAST_BUCKET, UNTIMED_BUCKET = 0.301, 128, 129
