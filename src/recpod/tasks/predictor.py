"""A loaded model, as evaluation, batch output, the server, `verify` and exports all call it."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from recpod.bundle.format import Bundle
from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import LabelledRows
from recpod.data.split import Split
from recpod.errors import RecpodError
from recpod.evaluation.evaluate import Evaluator
from recpod.inference.live import LiveModel, SentHistories
from recpod.inference.tensors import Content, Preview, Query, Result, Tensors, TensorSpec
from recpod.io.settings import DataConfig
from recpod.io.sources import Share
from recpod.keys.ids import keys_of
from recpod.keys.index import KeyIndex
from recpod.store.settings import Tiers

Settings = Mapping[str, Any] | None


class OtherData(NamedTuple):
    """Data that a trained model is scored on."""

    content: EventLog | LabelledRows
    config: DataConfig
    summary: dict[str, Any]
    split: Split


class BatchRequest(NamedTuple):
    """What batch output is asked for: the rows of `data`, or `k` items for each user of the run."""

    data: Any = ()
    settings: Settings = None
    k: int = 10
    rules: Mapping[str, Any] = {}
    """As the Python call for one list takes them."""
    share: Share | None = None
    """With it, only those of the tables are made, and `data` is one file."""
    active_users: Sequence[str] | None = None
    """Those who have sent events to a server. All shares of a job must have the same."""


class Verdict(NamedTuple):
    """How one served reply compares with the offline one."""

    difference: float
    account: str
    hits: int = 0
    """How many of the `wanted` best items were in the reply."""
    wanted: int = 0


class DenseGraph(NamedTuple):
    """The model without its tables, as a function of the arrays that `dense_inputs` gives."""

    function: Callable[..., jax.Array]
    inputs: dict[str, jax.ShapeDtypeStruct]
    output: str
    max_rows: int = 0
    """Above 0 if the first axis of every array is the batch."""


class Predictor(abc.ABC, Generic[Content]):
    """Any thread may call it. Its tables are read through `tiers`."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    max_rows: int
    """In a request."""
    batch_cost: float
    """Requests run together up to this cost."""
    counted: tuple[str, ...] = ("unknown_ids",)
    """The parameters of its results that a server adds up."""
    item_table: str | None = None
    """The table whose ids can be withdrawn."""
    item_spelling: str | None = None
    """How those ids are normalized before they become keys."""
    batch_columns: Sequence[str] = ()
    """Those of its batch output."""
    unknown_in_batches = 0
    """How many ids of its batch output had no vector of their own."""
    live: LiveModel | None = None
    """If a server can send it users' events, and new items."""
    open_histories: Callable[[], AbstractContextManager[SentHistories]] | None = None
    """Outside a server, for a `live` model that knows its users as a server would."""

    def __init__(self, bundle: Bundle, tiers: Tiers) -> None:
        self.bundle, self.tiers = bundle, tiers
        self.tables, self._missing_vectors = bundle.tables(tiers)
        self._listing = bundle.items()
        self.has_titles = "title" in self._listing.column_names
        self._withdrawn: KeyIndex | None = None

    # Serving

    @abc.abstractmethod
    def check(self, preview: Preview) -> None:
        """Refuse a request that is past a limit, as far as the preview shows."""

    @abc.abstractmethod
    def parse(self, tensors: Tensors) -> Query[Content]:
        """Read a request. A mistake in it raises `RecpodError` here, and not in `run`."""

    def parse_quickly(self, tensors: Tensors) -> Query[Content] | None:
        """The same, or None if this request would hold an event loop up."""
        return self.parse(tensors)

    @abc.abstractmethod
    def run(self, queries: Sequence[Query[Content]]) -> list[Result]:
        """Answer several requests together."""

    @abc.abstractmethod
    def warm(self) -> Query[Content]:
        """Compile all that a request can need. Returns a request of one row, to time it with."""

    def inputs_as_read(self, tensors: Tensors, query: Query[Content]) -> dict[str, np.ndarray]:
        """A request's tensors with the values that the model took them for."""
        return tensors.arrays()

    def counters(self) -> dict[str, int]:
        """Any running counts besides the `counted` ones."""
        return {}

    # Items

    def withdraw(self, keys: np.ndarray) -> None:
        """From now on, offer none of these items. It replaces the earlier list."""
        self._withdrawn = KeyIndex(np.unique(keys)) if len(keys) else None

    def knows(self, keys: np.ndarray) -> np.ndarray:
        """Which of these items have a vector."""
        if self.item_table is None:
            return np.zeros(len(keys), bool)
        return self.bundle.index(self.item_table).find(keys) >= 0

    def titles_of(self, keys: np.ndarray) -> pa.Array:
        """Null for an item that has none."""
        if not self.has_titles:
            return pa.nulls(len(keys), pa.large_string())
        rows = self._listed_keys.find(keys)
        return self._listing["title"].take(pa.array(rows, mask=rows < 0)).combine_chunks()

    @functools.cached_property
    def _listed_keys(self) -> KeyIndex:
        return KeyIndex(keys_of(self._listing["id"].combine_chunks()))

    # Evaluation and verification

    @abc.abstractmethod
    def read_other_data(self, data: Any, settings: Settings) -> OtherData:
        """Read and split DATA as training did, with `settings` laid over training's."""

    @abc.abstractmethod
    def trained_cases(self, other: OtherData, run: Path | None) -> np.ndarray | None:
        """Which of its test cases the model trained on. None if no record can tell them apart.

        `run` is the folder that holds the bundle, if one does.
        """

    @abc.abstractmethod
    def evaluator(self, content: EventLog | LabelledRows, config: DataConfig) -> Evaluator:
        """For data of the form that it was trained on."""

    def requests_of(self, cases: pa.Table) -> pa.Table:
        """Held-out cases or logged requests, with a column for every input that they need."""
        return cases

    @abc.abstractmethod
    def metrics(self, exchanges: pa.Table) -> dict[str, float]:
        """How good the replies to held-out cases are. See `recpod.inference.exchanges`."""

    @abc.abstractmethod
    def check_replies(self, exchanges: pa.Table, tolerance: float) -> Iterator[Verdict]:
        """Compare each reply with what evaluation's way of scoring gives.

        A log has null for an item that was withdrawn when it was asked for, which is passed over.
        """

    # Batch output and exports

    def score_batch(self, request: BatchRequest) -> Iterator[pa.Table]:
        """Tables of `batch_columns`."""
        raise RecpodError(f"{self.bundle.manifest['model']} has no batch output.")

    @abc.abstractmethod
    def dense_graph(self) -> DenseGraph:
        """For an ONNX export."""

    def build_index(self, cases: pa.Table, file: Path) -> dict[str, Any]:
        """Write an approximate index of the items, tuned on held-out cases. Returns its facts."""
        raise RecpodError(f"{self.bundle.manifest['model']} takes no index.")
