"""Training to recommend the next item: from the split to the bundle."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
from flax import nnx

from recpod.bundle.format import Contents
from recpod.config import build, with_defaults
from recpod.data.events.histories import Catalogue
from recpod.data.events.repeats import count_repeats
from recpod.data.events.windows import StepRandom
from recpod.data.horizon import last_time
from recpod.errors import RecpodError
from recpod.evaluation.evaluate import sample
from recpod.evaluation.findings import Findings
from recpod.evaluation.lists import HORIZON
from recpod.evaluation.report import sections
from recpod.io import spool
from recpod.keys.ids import check_no_collision, keys_of
from recpod.keys.index import KeyIndex
from recpod.models.base import DataStats
from recpod.models.registry import find_loss
from recpod.models.sequence.encoder import EncoderConfig
from recpod.schema import RESERVED_ROWS, SECOND, Seen
from recpod.tasks.histories.defaults import history_defaults, history_pace
from recpod.tasks.histories.plan import HistoryPlan
from recpod.tasks.histories.probing import refuse_leaks
from recpod.tasks.histories.sides import SideInputs
from recpod.tasks.histories.task import ITEMS
from recpod.tasks.items import row_shares
from recpod.tasks.next_item.batches import Sampling, SequenceBatches, TrainingEvents
from recpod.tasks.next_item.blending import (
    Blender,
    recounted,
    with_late_items,
    with_late_vectors,
)
from recpod.tasks.next_item.evaluation.evaluator import Cases, NextItemEvaluator, probe_of
from recpod.tasks.next_item.evaluation.gate_cases import gate_cases
from recpod.tasks.next_item.evaluation.list_cases import validation_lists
from recpod.tasks.next_item.evaluation.report import list_sections
from recpod.tasks.next_item.evaluation.simple_methods import FittingData, checked_weights
from recpod.tasks.next_item.live import attributes
from recpod.tasks.next_item.live.model import TITLE_COLUMN
from recpod.tasks.next_item.objective import NextItemObjective
from recpod.tasks.next_item.scoring import similar
from recpod.tasks.next_item.scoring.scorer import SequenceScorer
from recpod.tasks.next_item.scoring.sharded import ShardedScorer
from recpod.tasks.next_item.signals.blend import FILE as BLEND_FILE
from recpod.tasks.next_item.signals.blend import Blend
from recpod.tasks.plan import Setup
from recpod.tasks.predictor import Predictor
from recpod.training.step import TrainedModel
from recpod.training.warm_start.source import TRAINED_ROWS

REPEAT_SHARE = 0.01
"""People count as repeating items when at least this share of training events are repeats."""
_SIDE_SCALE = 0.1
"""A state has a length of 1, and a candidate's vector one of 10 or more."""
_MOST_LOADED_ITEMS = 2_000_000
"""For the report's examples, a job on several devices loads no larger catalogue on one."""


class NextItemPlan(HistoryPlan):
    main_metric = "ndcg@10"
    rare_items_train = False
    prefers_time = True
    model: EncoderConfig

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trained = self._trained_catalogue()
        self.keys = {ITEMS: trained.index.keys}
        events = TrainingEvents.of(self._log, self._events, self._new_events, trained)
        if retired := len(self._events) - len(events.items):
            self.notes.append(f"{retired:,} old events are left out: their items have no row.")
        self._warm_state[TRAINED_ROWS + ITEMS] = np.array([len(trained.counts)])
        targets = events.targets(self._log.scratch)
        if not len(targets.items):
            raise RecpodError(
                "Every training event is a return or a dislike, so there is nothing to recommend. "
                "To learn from them all the same, add --set data.every_row=true."
            )
        self._seen = self._choose_seen_rule(targets, len(trained.counts))
        self._join_items(ITEMS, trained.index.keys, trained.ids[0].as_py())
        self._choose_what_follows_training()
        self._catalogue = self._with_added_items(trained)
        self._items_with_vectors = len(self._catalogue.counts)
        if self.train.signals and self.split.periods and not setup.holds_out_nothing:
            self._catalogue = with_late_items(self._catalogue, self._log, self.split)
        self._blend: Blend | None = None
        if setup.spec.fit:
            if self.split.periods:  # such a model fades its counts from the latest time it is given
                targets = targets.no_later_than(self._now() // SECOND, self._log.scratch)
            self._interactions = targets.interactions(trained.counts)
        else:
            self._plan_steps(events, trained.counts)

    @property
    def served_keys(self) -> dict[str, np.ndarray]:
        return {ITEMS: self._catalogue.index.keys}

    def complete(self, trained: TrainedModel | None) -> None:
        if trained is None:
            self._tune()
        elif self.train.signals:
            self._fit_signals(trained)

    def evaluator(self, trained: TrainedModel) -> NextItemEvaluator:
        served, counts = self._as_served(trained), self._catalogue.counts
        blend, sides = self._blend, self._served_sides(trained)
        scorer: ShardedScorer | SequenceScorer
        if trained.large:
            scorer = ShardedScorer(served, counts, self._seen, blend, sides)
        else:
            vectors = served.read({ITEMS: np.arange(len(counts)) + RESERVED_ROWS})[ITEMS]
            scorer = SequenceScorer(trained.model, vectors, counts, self._seen, None, blend, sides)
        return NextItemEvaluator(
            self._log,
            self.data,
            self.setup.spec,
            scorer,
            self._catalogue,
            self.model.table_width,
            reads_context=sides is not None,
            devices=trained.devices,
        )

    def describe(self) -> dict[str, Any]:
        description = super().describe() | {"config": asdict(self.model), "seen": self._seen}
        if self._items and self._items.file.columns["title"]:
            description[TITLE_COLUMN] = self._items.file.columns["title"]
        if self._blend:
            description["trained_until"] = self._counted_until() - 1
            description["blend"] = self._blend.weights.tolist()
        return description

    def contents(self, trained: TrainedModel | None) -> Contents:
        """The table of a model without gradients holds each item's count."""
        fit = self.setup.spec.fit
        if fit is None:
            files = {BLEND_FILE: self._blend.to_arrays()} if self._blend else {}
            contents = super().contents(trained)
            return replace(contents, files={**contents.files, **files, **self._neighbours()})
        weights = checked_weights(self.setup.spec.name, fit(self.model, self._interactions))
        counts = np.append(np.zeros(RESERVED_ROWS), self._catalogue.counts).astype(np.float32)
        contents = self._contents(weights, lambda rows: {ITEMS: counts[rows[ITEMS], None]})
        return replace(contents, files=self._neighbours())

    def report_sections(
        self, findings: Findings, load: Callable[[], Predictor], is_sharded: bool
    ) -> list[sections.Section]:
        is_too_large = is_sharded and len(self._catalogue.counts) > _MOST_LOADED_ITEMS
        name = self.setup.spec.name
        return list_sections(findings, name, None if is_too_large else load, self._log, self.split)

    def gate_cases(self) -> pa.Table | None:
        cases = gate_cases(self._log, self.split)
        return None if cases is None else self._as_kept(cases)

    def _trained_catalogue(self) -> Catalogue:
        """The items that get a row, counted over this run and those before it."""
        events = self._events if self._new_events is None else self._new_events
        catalogue, source = Catalogue.of(self._log, events, self._log.is_target), self.setup.source
        if source:
            old = source.bundle.items().select(["id", "count"])
            # Release 0.1.0 did not record this, but an item without a row has no count.
            trained_rows = np.array([np.count_nonzero(old["count"].to_numpy())])
            source.warm_state.setdefault(TRAINED_ROWS + ITEMS, trained_rows)
            old = old[: source.warm_state[TRAINED_ROWS + ITEMS][0]]
            new = pa.table({"id": catalogue.ids, "count": catalogue.counts}).cast(old.schema)
            sums = pa.concat_tables([old, new]).group_by("id").aggregate([("count", "sum")])
            ids = sums["id"].combine_chunks()
            keys = keys_of(ids)
            check_no_collision(ids, keys, "item")
            catalogue = Catalogue.counted(ids, keys, sums["count_sum"].to_numpy())
        stays = self._retire(catalogue.index, events)
        if stays.all():
            return catalogue
        index = KeyIndex(catalogue.index.keys[stays])
        return Catalogue(catalogue.ids.filter(stays), index, catalogue.counts[stays])

    def _with_added_items(self, trained: Catalogue) -> Catalogue:
        if self._items is None or not len(self._items.added):
            return trained
        ids = pa.concat_arrays([trained.ids, self._items.file.ids.take(self._items.added)])
        counts = np.pad(trained.counts, (0, len(self._items.added)))
        return Catalogue(ids, KeyIndex(self._items.keys), counts)

    def _row_shares(self) -> np.ndarray:
        return row_shares(self._catalogue.counts[: len(self.keys[ITEMS])])

    def _as_served(self, trained: TrainedModel) -> TrainedModel:
        return with_late_vectors(super()._as_served(trained), self._items_with_vectors)

    def _choose_what_follows_training(self) -> None:
        by_time, has_steps = self.split.periods is not None, not self.setup.spec.fit
        if self.train.signals and not (by_time and has_steps):
            raise RecpodError(
                "train.signals needs a sequence model and a split in time. Leave it out."
            )
        may_blend = by_time and has_steps and not self.setup.is_first_release
        self.train = with_defaults(self.train, refit=by_time, signals=may_blend)
        self.catches_up = may_blend and not (self.setup.source or self.train.frozen)

    def _counted_until(self) -> int:
        """The signals count the events before this moment."""
        assert self.split.periods
        return self._now() + 1 if self.setup.holds_out_nothing else self.split.periods.test_from

    def _now(self) -> int:
        assert self.split.periods and self._log.times is not None
        return last_time(self._log.times, self.split.periods.horizon)

    def _fit_signals(self, trained: TrainedModel) -> None:
        periods, selection, source = self.split.periods, self.setup.selection, self.setup.source
        assert periods
        items = self._attribute_maps.get("item")
        unlearned = items.unlearned_vectors(trained) if items else None
        blender = Blender(
            self._log,
            self._catalogue,
            self._seen,
            periods.horizon,
            self.train.seed,
            self._as_served(trained),
            len(self.keys[ITEMS]),
            unlearned,
        )
        if selection is None:
            # The part of a day that a warm start validates on cannot choose the weights anew.
            if source and "blend" in source.bundle.manifest:
                self._blend = blender.refit(
                    periods.validation_from, source.bundle.manifest["blend"]
                )
            else:
                question, _ = validation_lists(self._log, self.split)
                if blend := blender.fit(periods.validation_from, users_return=question == HORIZON):
                    scorer = self.evaluator(trained).scorer
                    self._blend = blender.weigh(blend, periods.test_from, scorer)
            if blend := self._blend:
                self._validation = self.validation_scores(self.evaluator(trained))
                self._blend = recounted(blend, self._log, self._catalogue, periods.test_from)
        elif "blend" in selection.manifest:
            self._blend = blender.refit(self._counted_until(), selection.manifest["blend"])

    def _tune(self) -> None:
        """The settings of a model without gradients."""
        spec = self.setup.spec
        if self.setup.selection:
            self.model = build(spec.config, self.setup.selection.manifest["config"], "model")
            return
        catalogue = Catalogue.of(self._log, self.split.train, self._log.is_target)
        training = FittingData.of(self._log, self.split.train, catalogue, self._seen)
        _, cases = validation_lists(self._log, self.split)
        self.model = build(spec.config, asdict(training.tuned(spec, self.model, cases)), "model")
        if self.split.periods:
            scorer = training.fitted(spec, self.model)
            earlier = NextItemEvaluator(self._log, self.data, spec, scorer, catalogue, 1)
            self._validation = self.validation_scores(earlier)

    def _choose_seen_rule(self, events: TrainingEvents, items: int) -> Seen:
        repeats = count_repeats(events.items, events.starts, items) / len(events.items)
        seen: Seen = self.data.seen or ("allow" if repeats >= REPEAT_SHARE else "exclude")
        self.data = with_defaults(self.data, seen=seen)
        self.notes.append(
            f"Lists {'may hold' if seen == 'allow' else 'leave out'} items that the user already "
            f"had. Such repeats are {repeats:.1%} of the training events."
        )
        return seen

    def _plan_steps(self, events: TrainingEvents, counts: np.ndarray) -> None:
        spans = self._spans(np.diff(events.starts), events.new_lengths)
        if self.setup.selection and spans.max() < 2:  # only users' first events were held out
            spans = np.diff(events.starts)
        has_times = self._log.times is not None
        stats = DataStats(has_times, lengths=spans, items=len(counts), seen=self._seen)
        if not (stats.targets and events.has_next_item()):
            raise RecpodError(
                "No user has two training events, so there is no next item to learn from. "
                "Give longer histories, or use --model popularity."
            )
        if self.train.pretrained:  # or a candidate's vector would not be the one given
            self.model = with_defaults(self.model, tied=True)
        self._choose_model(stats)
        model, create_model = self.model, self._builder_with_sides(_SIDE_SCALE)
        if self.setup.spec.is_plugin:
            probe = probe_of(create_model(nnx.Rngs(0)), model.table_width)
            refuse_leaks(self.setup.spec, probe, looks_both_ways=model.masked_share > 0)
        train = with_defaults(history_defaults(self.train, stats), negatives=256, recency=0.5)
        is_small = len(counts) <= (train.negatives or 0)
        train = with_defaults(train, loss="full" if is_small else "sampled")
        assert model.max_length and train.batch_size and train.negatives
        from_row = train.negatives // 4 if self._seen == "allow" else 0
        batches = SequenceBatches(
            events.items,
            events.seconds,
            events.starts,
            counts,
            length=model.max_length,
            batch_size=train.batch_size,
            sampling=Sampling() if train.loss == "full" else Sampling(train.negatives, from_row),
            recency=bool(model.repeat_term),
            seed=train.seed,
            spans=spans,
            scratch=self._log.scratch,
            masked=model.masked_share,
            fading=train.recency or 0.0,
            alpha=train.stochastic_length,
            is_target=events.is_target,
            sides=self._side_inputs(),
        )
        self.watched = sample(self.split.validation, train.validation_size)
        histories = Cases.of(self._log, self.watched, self._catalogue).histories
        watched_events = np.minimum(histories.lengths, model.max_length).sum()
        self.train = history_pace(train, batches.steps_per_epoch, watched_events / stats.targets)
        loss = find_loss(train.criterion)
        objective = NextItemObjective(
            create_model, batches, len(counts), model.table_width, self._seen, loss
        )
        self._set_objective(objective, [ITEMS], {model.width, model.table_width})

    def _side_inputs(self) -> Callable[[np.ndarray, StepRandom], SideInputs] | None:
        """By position among the training events, which lack those whose item has no row."""
        log, sides = self._log, self._sides
        if sides is None:
            return None
        has_row = np.isin(log.item_keys, self.keys[ITEMS])
        events = spool.among(log.scratch, self._events, lambda part: has_row[log.items[part]])
        return sides.by_place_in(events)

    def _item_listing(self) -> pa.Table:
        catalogue = self._catalogue
        listing = pa.table({"id": catalogue.ids, "count": catalogue.counts})
        if self._items is None:
            return listing
        return attributes.with_cells(listing, self._items.file, catalogue.index.keys)

    def _neighbours(self) -> dict[str, dict[str, np.ndarray]]:
        """The file for similar items. A run that a refit will replace needs none."""
        if self.train.refit and not self.setup.holds_out_nothing:
            return {}
        positions = self._log.of_some_users(self._events, similar.MOST_EVENTS)
        events = TrainingEvents.of(self._log, positions, None, self._catalogue).targets(None)
        return {similar.FILE: similar.Neighbours.of(events, len(self._catalogue.ids))._asdict()}
