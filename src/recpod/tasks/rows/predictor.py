"""A loaded model of labelled rows: an input for each raw column, and `probability` out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from recpod.bundle.format import Bundle
from recpod.bundle.heldout import LABEL
from recpod.bundle.restoring import reading_config, restore, stored_roles
from recpod.data import prepared
from recpod.data.dataset import load_dataset, read_content
from recpod.data.events.log import EventLog
from recpod.data.holdout.overlap import copied_rows
from recpod.data.rows.labelled import LabelledRows, read_features
from recpod.data.rows.transforms import Transforms
from recpod.data.split import Split, split_rows
from recpod.errors import RecpodError, suggest
from recpod.evaluation.labels import reply_metrics
from recpod.inference.exchanges import REPLY
from recpod.inference.limits import MAX_ROWS
from recpod.inference.routes import withdrawn_parameters
from recpod.inference.tensors import Preview, Query, Result, Tensors, TensorSpec
from recpod.io import sources
from recpod.io.frame import Frame
from recpod.io.settings import DataConfig
from recpod.models.base import RankingModel
from recpod.models.tabular.history import RowHistory, row_logits
from recpod.store.kernels.group import Group
from recpod.store.settings import Tiers
from recpod.tasks.predictor import (
    BatchRequest,
    DenseGraph,
    OtherData,
    Predictor,
    Settings,
    Verdict,
)
from recpod.tasks.rows.evaluator import RowEvaluator
from recpod.tasks.rows.goals import Goals, checked_means
from recpod.tasks.rows.id_columns import find_id_column
from recpod.tasks.rows.route import FIRST_LABEL
from recpod.tasks.rows.scoring.histories import IdColumns, RowHistories, ServedHistories
from recpod.tasks.rows.scoring.packed import Packed
from recpod.tasks.rows.scoring.requests import RowReader
from recpod.tasks.rows.scoring.scorer import BATCH_SIZES, RankingScorer
from recpod.training.warm_start import watermark

_PIECE_BYTES = 1 << 25
"""Of a file that several nodes score, each part of the output is for so much."""


class RowPredictor(Predictor[Packed]):
    max_rows = MAX_ROWS
    batch_cost = BATCH_SIZES[-1]

    def __init__(self, bundle: Bundle, tiers: Tiers) -> None:
        super().__init__(bundle, tiers)
        manifest = bundle.manifest
        self.roles, self.config = stored_roles(bundle), reading_config(bundle, None)
        self._spellings = dict.fromkeys(self.roles.numeric, "trained") | manifest["spellings"]
        self._width = manifest["config"]["width"]
        self._transforms = transforms = Transforms.from_json(manifest["transforms"])
        self.item_table, self._user_column = (
            find_id_column(role, self.roles, self.config, manifest["source_columns"])
            for role in ("item", "user")
        )
        list_columns = [column["name"] for column in manifest["source_columns"] if column["lists"]]
        self.item_spelling = self._spellings.get(self.item_table)
        self.reader = RowReader(self.roles, self.config, self._spellings, list_columns)
        self.inputs = self.reader.inputs
        self._goals = Goals.of_bundle(bundle)
        self._output_names = names = self._goals.outputs
        self.outputs = [TensorSpec(name, "FP32", (-1, 1)) for name in names]
        self.batch_columns = [*names, "title"] if self.has_titles else names
        group = Group([self.tables[name] for name in transforms.tables], self._width)
        missing = np.array([self._missing_vectors[name] for name in transforms.tables], np.float32)
        model = restore(bundle)
        assert isinstance(model, RankingModel)
        histories = None
        if stored := RowHistories.of_bundle(bundle):
            assert self._user_column and self.item_table and self.config.history
            columns = IdColumns(self._user_column, self.item_table)
            histories = ServedHistories(stored, columns, self.config.history)
        self.scorer = RankingScorer(
            model, transforms, group.lookup, missing.reshape(-1, self._width), len(names), histories
        )

    def check(self, preview: Preview) -> None:
        self.reader.check(preview)

    def parse(self, tensors: Tensors) -> Query[Packed]:
        return self.reader.read(tensors)

    def parse_quickly(self, tensors: Tensors) -> Query[Packed] | None:
        return self.reader.read_quickly(tensors)

    def run(self, queries: Sequence[Query[Packed]]) -> list[Result]:
        packed = Packed.join([query.content for query in queries])
        logits, unknown = self.scorer.score(packed)
        values, unknown_before = self._goals.values(logits), [0, *unknown.cumsum().tolist()]
        is_withdrawn = self._is_withdrawn(packed)
        if is_withdrawn is not None:
            values[is_withdrawn] = 0
        columns = list(zip(self._output_names, values.T.copy()[..., None], strict=True))
        results, first = [], 0
        for query in queries:
            end = first + query.rows
            parameters: dict[str, int | str] = {
                "unknown_ids": unknown_before[end] - unknown_before[first]
            }
            if len(columns) > 1:
                parameters[FIRST_LABEL] = self._goals.names[0]
            if is_withdrawn is not None:
                parameters |= withdrawn_parameters(is_withdrawn[first:end])
            results.append(
                Result({name: column[first:end] for name, column in columns}, parameters)
            )
            first = end
        return results

    def warm(self) -> Query[Packed]:
        one_row = self.reader.warm()
        for rows in BATCH_SIZES:
            self.run([one_row] * rows)
        return one_row

    def inputs_as_read(self, tensors: Tensors, query: Query[Packed]) -> dict[str, np.ndarray]:
        return self.reader.as_read(tensors, query)

    def knows(self, keys: np.ndarray) -> np.ndarray:
        """In a hashed column, every id has a vector."""
        hashed = [column.name for column in self._transforms.categorical if column.hash_buckets]
        return np.ones(len(keys), bool) if self.item_table in hashed else super().knows(keys)

    def read_other_data(self, data: Any, settings: Settings) -> OtherData:
        """New rows are all scored. Of the data that it was trained on, only the test rows are."""
        config, roles = reading_config(self.bundle, settings), self.roles
        if prepared.folders_in(data):
            dataset = load_dataset(data, config, "rows", roles, self._spellings)
            rows, summary = dataset.content, dataset.summary
        else:
            frame = self._read_frame(data, config, *roles.labels)
            time, weight = (n if n in frame.names else None for n in (roles.time, roles.weight))
            present = replace(roles, time=time, weight=weight)
            rows, summary, _, _ = read_content(frame, present, config, self._spellings)
            summary["fingerprint"] = rows.fingerprint()
        assert isinstance(rows, LabelledRows)
        if summary["fingerprint"] == self.bundle.manifest["fingerprint"]:
            split = split_rows(rows, self.config)
        else:
            none = np.zeros(0, np.int64)
            split = Split(none, none, np.arange(len(rows.labels)), {"split": "none: every row"})
        checked_means(roles, rows, split.test, "the rows")
        return OtherData(rows, config, summary, split)

    def trained_cases(self, other: OtherData, run: Path | None) -> np.ndarray | None:
        rows, test = other.content, other.split.test
        assert isinstance(rows, LabelledRows)
        is_trained = self._trained_rows(rows, run)
        if is_trained is None:
            return None
        if len(left := test[~is_trained[test]]):
            checked_means(self.roles, rows, left, "the rows that the model has not trained on")
        return is_trained[test]

    def evaluator(self, content: EventLog | LabelledRows, config: DataConfig) -> RowEvaluator:
        assert isinstance(content, LabelledRows)
        vocabularies = {table: self.bundle.index(table) for table in self.tables}
        return RowEvaluator(
            content, self.scorer, self._transforms, vocabularies, self._goals, self._user_column
        )

    def metrics(self, exchanges: pa.Table) -> dict[str, float]:
        served, labels = exchanges[REPLY + "probability"].to_numpy(), exchanges[LABEL].to_numpy()
        return reply_metrics(served[:, None], labels[:, None])

    def check_replies(self, exchanges: pa.Table, tolerance: float) -> Iterator[Verdict]:
        """Offline, the rows are read as `predict` reads a table. An amount differs in its means."""
        packed = self.read_rows(exchanges.select([spec.name for spec in self.inputs]))
        ((outputs, *_),) = self.run([Query(len(exchanges), 0, packed)])
        names = self._output_names
        offline = np.hstack([outputs[name] for name in names])
        served = np.stack([exchanges[REPLY + name].to_numpy() for name in names], 1)
        gaps = np.nan_to_num(np.abs(offline - served) / self._goals.units)
        for row, label in enumerate(gaps.argmax(1).tolist()):
            account = (
                f"the {names[label]} is {served[row, label]}, and offline {offline[row, label]}."
            )
            yield Verdict(float(gaps[row, label]), account)

    def score_batch(self, request: BatchRequest) -> Iterator[pa.Table]:
        if request.share is None:
            yield self._batch_table(self.read_rows(request.data, request.settings))
            return
        config = self._reading(request.settings)
        as_table = replace(config, layout="table")
        pieces = sources.pieces(request.data, as_table, _PIECE_BYTES, self._source_names)
        for piece in request.share.of(pieces):
            if len((frame := piece.read()).table):
                yield self._batch_table(self._packed(self._renamed(frame), config))

    def _batch_table(self, packed: Packed) -> pa.Table:
        logits, unknown = self.scorer.score(packed)
        self.unknown_in_batches += int(unknown.sum())
        columns = list(self._goals.values(logits).T.copy())
        if self.has_titles:
            rows, keys = self._items_of(packed)
            places = np.full(len(logits), -1)
            places[rows] = np.arange(len(rows))
            columns.append(self.titles_of(keys).take(pa.array(places, mask=places < 0)))
        return pa.table(columns, self.batch_columns)

    def as_array(self, batch_output: Iterable[pa.Table]) -> np.ndarray:
        """`[rows]`, or with several labels `[rows, labels]`."""
        table = pa.concat_tables(batch_output)
        values = np.stack([table[name].to_numpy() for name in self._output_names], 1)
        return values[:, 0] if len(self._output_names) == 1 else values

    def dense_graph(self) -> DenseGraph:
        (batch,) = jax.export.symbolic_shape("batch")
        examples = self._dense_inputs(self.reader.warm().content)
        shapes = {name: (batch, *example.shape[1:]) for name, example in examples.items()}

        def probability(**inputs: jax.Array) -> jax.Array:
            numbers, vectors, *history = (
                inputs[name] if name in inputs else jnp.zeros(shapes[name]) for name in shapes
            )
            earlier = RowHistory(*history) if history else None
            logits = row_logits(self.scorer.model, numbers, vectors, earlier)
            logits = logits.reshape(batch, len(self.outputs))
            if not self._goals.is_amount.any():
                return jax.nn.sigmoid(logits)
            amounts = jnp.exp(logits) * self._goals.units
            return jnp.where(self._goals.is_amount, amounts, jax.nn.sigmoid(logits))

        inputs = {
            n: jax.ShapeDtypeStruct(shape, np.float32) for n, shape in shapes.items() if shape[1]
        }
        return DenseGraph(probability, inputs, "probability", MAX_ROWS)

    def read_rows(self, data: Any, settings: Settings = None) -> Packed:
        """The features of every row of `data`. One that cannot be read is an error."""
        config = self._reading(settings)
        return self._packed(self._read_frame(data, config), config)

    def _reading(self, settings: Settings) -> DataConfig:
        return replace(reading_config(self.bundle, settings), skip_bad=False)

    def _packed(self, frame: Frame, config: DataConfig) -> Packed:
        return Packed.of(read_features(frame, self.roles, config, self._spellings))

    @property
    def _source_names(self) -> list[str]:
        return [column["name"] for column in self.bundle.manifest["source_columns"]]

    def _dense_inputs(self, packed: Packed) -> dict[str, np.ndarray]:
        numbers, vectors, _ = self.scorer.inputs(packed, len(packed.numbers))
        history = self.scorer.history(packed, vectors)
        earlier = (
            {f"history_{n}": array for n, array in history._asdict().items()} if history else {}
        )
        return {"numbers": numbers, "vectors": vectors} | earlier

    def _trained_rows(self, rows: LabelledRows, run: Path | None) -> np.ndarray | None:
        """With times, and without a hash to tell each row by, all up to the last that trained."""
        manifest, warm_state = self.bundle.manifest, watermark.stored(run)
        sample, until = watermark.sampled_rows(warm_state), manifest["trained_until"]
        if rows.times is not None and until is not None and not (sample and sample.tells_every_row):
            return rows.times <= until
        first_rows = warm_state.get(watermark.ROWS, manifest.get("trained_rows"))
        count = 0 if first_rows is None else watermark.same_labels(rows, *map(int, first_rows))
        if sample is None:
            return np.arange(len(rows.labels)) < count if count else None
        is_copy = copied_rows(rows, sample, count)
        if is_copy is None:
            raise RecpodError(
                "Far more of these rows equal a training row than chance explains, and the copies "
                "cannot be told from the others. Give only the rows that the model has not seen."
            )
        return is_copy

    def _read_frame(self, data: Any, config: DataConfig, *also_needed: str) -> Frame:
        frame = sources.read(data, replace(config, layout="table"), self._source_names)
        return self._renamed(frame, *also_needed)

    def _renamed(self, frame: Frame, *also_needed: str) -> Frame:
        """The frame under the column names of training. It must have the features."""
        names = self._source_names
        for layout in (names, [name for name in names if name not in self.roles.labels]):
            if not frame.named and len(layout) == len(frame.names):
                frame = replace(frame, table=frame.table.rename_columns(layout), named=True)
        if not frame.named:
            raise RecpodError(
                f"{frame.source} has no header and {len(frame.names)} columns, and the training "
                f"data had {len(names)}. Keep those columns, with or without the label."
            )
        for name in (*self.roles.features, *also_needed):
            if not frame.has(name):
                hint = suggest(name, frame.names)
                raise RecpodError(f"{frame.source} lacks the model's column {name!r}. {hint}")
            if name in frame.lacking:
                raise RecpodError(f"{frame.lacking[name]} lacks the model's column {name!r}.")
        return frame

    def _items_of(self, packed: Packed) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have an item, and its key."""
        assert self.item_table
        return packed.first_keys(self.reader.id_columns.index(self.item_table))

    def _is_withdrawn(self, packed: Packed) -> np.ndarray | None:
        withdrawn = self._withdrawn
        if withdrawn is None or self.item_table is None:
            return None
        rows, keys = self._items_of(packed)
        is_withdrawn = np.zeros(len(packed.numbers), bool)
        is_withdrawn[rows] = withdrawn.find(keys) >= 0
        return is_withdrawn
