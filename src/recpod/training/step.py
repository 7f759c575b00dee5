"""One global step: look up, differentiate, update the dense weights and the tables."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from recpod.distributed.devices import AXES, COPIED, SPLIT, Devices
from recpod.embedding.backend import EmbeddingBackend, InitialRows, Rows, TableState
from recpod.embedding.choice import find_backend
from recpod.errors import TooLargeError
from recpod.hardware.rules import choose
from recpod.hardware.settings import HardwareConfig
from recpod.messages import size_text
from recpod.models.weights import AbstractModel, named_weights
from recpod.ops.target import Target, targeting
from recpod.schema import Feature, TableShape
from recpod.training.compiling import check_batch, compile_step, device_bytes
from recpod.training.dense import Arrays, DenseLayout, DenseState, named_leaves
from recpod.training.feed import (
    Batches,
    CallInput,
    DeviceBatch,
    Feeder,
    Inputs,
    LossInputs,
    split_batch,
)
from recpod.training.optimizer import dense_optimizer, schedule
from recpod.training.settings import TrainConfig

Model = TypeVar("Model", bound=nnx.Module)

_MOST_LOGITS = 1 << 25
"""The default for a micro-batch on a CPU. On an accelerator they take an eighth of its memory."""
_REPLICATED_BYTES = 1 << 30
"""Dense state up to this, and up to a tenth of a device, is replicated by default."""
_SAMPLE_STEPS = 8


class Objective(Protocol[Model, Inputs]):
    """What a step needs of a model and its data."""

    tables: tuple[TableShape, ...]
    features: tuple[Feature, ...]
    targets_per_row: int
    logits_per_row: int
    create_model: Callable[[nnx.Rngs], Model]

    @property
    def batches(self) -> Batches[Inputs]: ...

    def loss(self, model: Model, vectors: Arrays, inputs: Inputs) -> jax.Array:
        """The float32 sum of the targets' losses, each times its entry of `inputs.weights`."""


class TrainState(DenseState):
    tables: TableState


class StepReport(NamedTuple):
    """What a call gives beside its state: a number for each step, the same on every host."""

    loss: jax.Array
    targets: jax.Array
    paused: jax.Array
    """Above 0 if any host asked for a pause."""


StepFunction = Callable[[TrainState, DeviceBatch, jax.Array], tuple[TrainState, StepReport]]
"""One device's part of a step. The array is 1 if that device's host asks for a pause."""


class TrainedModel(NamedTuple, Generic[Model]):
    """The model as it is evaluated and exported: with averaged weights if those are kept."""

    model: Model
    read: Callable[[Rows], dict[str, np.ndarray]]
    """Vectors by table. Every host must call it when one does."""
    devices: Devices
    large: bool
    """Whether the tables may be more than one device can hold."""


class Stepper(Generic[Model]):
    """Compiles an objective into the training step. Every host makes the same calls."""

    def __init__(
        self,
        objective: Objective[Model, Any],
        config: TrainConfig,
        hardware: HardwareConfig,
        starts: Mapping[str, InitialRows] | None = None,
        devices: Devices | None = None,
        dense: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`starts` and `dense` are initial values for some table rows and some dense weights."""
        assert config.epochs and config.table_optimizer, "not yet chosen"
        self._objective, self._config = objective, config
        self._average = config.average or 0.0
        self._initial_dense = dense or {}
        self.seed = config.seed
        self.devices = devices = devices or Devices(hardware=hardware)
        self.choice = choose(devices.accelerator, hardware)
        self.is_as_usual = (
            devices.count == 1 and replace(hardware, pad_batch=None) == HardwareConfig()
        )
        """Whether it has one device, and no `hardware.` setting was given."""
        self.hardware = hardware = self.choice.settings
        self._large = devices.count > 1 or hardware.tables_on_host
        self.target = Target(devices.platform, hardware.attention or "plain")
        create_backend = find_backend(hardware, devices.accelerator, config.table_optimizer)
        check_batch(objective.batches.rows, objective.targets_per_row, self.choice)
        self.steps_per_epoch = objective.batches.steps_per_epoch
        self.total_steps = config.epochs * self.steps_per_epoch
        self._rows_each = -(-objective.batches.rows // devices.count)
        self.memory = int(hardware.device_gb * 1e9) if hardware.device_gb else devices.memory
        self._set_micro_batches(hardware.micro_batches or self._fitting_parts())

        self._abstract_model = AbstractModel(objective.create_model)
        is_matrix = {name: len(shape) > 1 for name, shape in self._abstract_model.shapes.items()}
        self._optimizer = dense_optimizer(config, decays=is_matrix)
        self._schedule = schedule(config, self.total_steps)
        shapes = jax.eval_shape(self._create, np.uint32(0))
        self._dense_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        is_large = self._dense_bytes > min(_REPLICATED_BYTES, (self.memory or np.inf) / 10)
        sharded = hardware.dense == "sharded" if hardware.dense else is_large
        self.layout = DenseLayout(shapes, devices, sharded)
        self.backend: EmbeddingBackend[object] = create_backend(
            objective.tables,
            objective.features,
            config.table_optimizer,
            self._average,
            starts=starts,
            devices=devices,
            hardware=hardware,
            sample=self._sample_rows,
            memory=self.memory,
        )
        self._programs: dict[object, jax.stages.Compiled] = {}

    @functools.cached_property
    def _pause_flags(self) -> dict[bool, jax.Array]:
        return {
            pause: self.devices.split([np.full(1, pause, np.float32) for _ in self.devices.local])
            for pause in (False, True)
        }

    def describe(self) -> list[str]:
        """Lines that name the hardware's rule, and say how the work is spread, if it is."""
        devices, lines = self.devices, list(self.choice.describe())
        if devices.count > 1:
            where = f"on {devices.hosts.count} hosts " if devices.hosts.count > 1 else ""
            lines.append(
                f"{devices.count} devices {where}take {self._rows_each:,} each of the batch's "
                f"{self._objective.batches.rows:,} rows."
            )
        if self.micro_batches > 1:
            lines.append(f"Each step adds up {self.micro_batches} micro-batches.")
        if devices.count > 1:
            lines.append(
                f"Dense weights with their optimizer state: {size_text(self._dense_bytes)}, "
                f"{'sharded' if self.layout.sharded else 'replicated'}."
            )
        if self._large:
            lines += self.backend.describe()
        return lines

    def init(self) -> TrainState:
        random = jax.jit(self._create)(np.uint32(self.seed))
        leaves = [self._initial_dense.get(name, x) for name, x in named_leaves(random).items()]
        dense = self.layout.place(jax.tree.unflatten(jax.tree.structure(random), leaves))
        return {**dense, "tables": self.backend.init(self.seed)}

    def step(
        self,
        state: TrainState,
        batch: CallInput,
        pause: bool = False,
        function: StepFunction | None = None,
    ) -> tuple[TrainState, StepReport]:
        """Take a step, or run a `function` in its place, for each batch. It consumes the state."""
        if isinstance(batch, DeviceBatch):
            state = {**state, "tables": self.backend.enter(state["tables"], batch.prepared)}
        return self.compiled(batch, function)(state, batch, self._pause_flags[pause])

    def compiled(self, batch: CallInput | None = None, function: StepFunction | None = None) -> Any:
        """The step, or a `function` like it, compiled for such a batch: by default the first."""
        batch = batch or self.feeder.shapes()
        key = jax.tree.structure(batch), self.micro_batches, function
        if key not in self._programs:
            with self._tracing():
                self._programs[key] = compile_step(self.traced(batch, function).lower())
        return self._programs[key]

    def traced(
        self, batch: CallInput | None = None, function: StepFunction | None = None
    ) -> jax.stages.Traced:
        dense = self.layout.placed_shapes()
        specs = self.layout.specs | {"tables": SPLIT}
        state = dense | {"tables": self.backend.shapes()}
        shardings = jax.tree.map(lambda like: like.sharding, dense) | {
            "tables": self.backend.state_sharding
        }
        program = self.devices.per_device(
            functools.partial(self._call, function or self._step),  # new, so JAX traces it
            (specs, SPLIT, SPLIT),
            (specs, COPIED),
            donate_argnums=0,
            out_shardings=(shardings, None),
            compiler_options=self.choice.options or None,
        )
        pause = self.devices.split_shapes(np.zeros(1, np.float32))
        with self._tracing():
            return program.trace(state, batch or self.feeder.shapes(), pause)

    def fit_memory(self) -> None:
        """Micro-batches double until the compiler's own count of the step's bytes fits."""
        before = None
        while self.memory:
            try:
                on_this_host: int | None = device_bytes(self.compiled())
            except TooLargeError as error:  # a TPU's compiler refuses at once
                on_this_host = error.needed
            by_host = self.devices.hosts.gather("compiling", on_this_host)
            known = [count for count in by_host if count is not None]
            needed = max(known) if len(known) == len(by_host) else None
            if needed and needed <= self.memory:
                return
            # All further doublings save about as much as the last one did.
            futile = needed and before and 2 * (before - needed) < needed - self.memory
            if futile or self.hardware.micro_batches or self.micro_batches == self._rows_each:
                raise TooLargeError(
                    f"A step of {self.micro_batches} micro-batches needs "
                    f"{size_text(needed) if needed else 'more memory'} on a device, which has "
                    f"{size_text(self.memory)}. Use more devices or micro-batches, a smaller batch "
                    "or model, or hardware.remat_save.",
                    needed,
                )
            self._set_micro_batches(2 * self.micro_batches)
            before = needed

    def trained(self, state: TrainState) -> TrainedModel[Model]:
        dense = self.layout.fetch(state, "average" if self._average else "dense")
        step = int(state["step"])
        unbias = np.float32(1 - self._average**step)
        model = self._abstract_model.fill({name: weight / unbias for name, weight in dense.items()})
        read = functools.partial(self.backend.read, state["tables"], step)
        return TrainedModel(model, read, self.devices, self._large)

    def _set_micro_batches(self, count: int) -> None:
        """A device's rows are padded to a multiple of it, so the input's shapes change too."""
        self.micro_batches = min(count, self._rows_each)
        self.feeder = Feeder(self._device_batches, self.devices, self.hardware)

    def _fitting_parts(self) -> int:
        """The fewest micro-batches whose logits are within the default limit."""
        most_logits = _MOST_LOGITS
        if self.memory and self.devices.platform != "cpu":
            most_logits = self.memory // 32
        most_rows = max(most_logits // self._objective.logits_per_row, 1)
        return -(-self._rows_each // most_rows)

    def _create(self, seed: jax.Array) -> DenseState:
        model = self._objective.create_model(nnx.Rngs(jax.random.key(seed, impl="rbg")))
        dense = named_weights(model)
        state = DenseState(step=jnp.int32(0), dense=dense, optimizer=self._optimizer.init(dense))
        if self._average:
            state["average"] = optax.tree.zeros_like(dense)
        return state

    def _split_batch(self, step: int, devices: range) -> Sequence[tuple[Rows, LossInputs]]:
        objective = self._objective
        padded = -(-self._rows_each // self.micro_batches) * self.micro_batches
        return split_batch(objective.batches, objective.features, step, devices, padded)

    def _sample_rows(self) -> list[Rows]:
        """The table rows of the first device in the first few steps."""
        batches = [self._split_batch(step, range(1))[0] for step in range(_SAMPLE_STEPS)]
        return [rows for rows, _ in batches]

    def _device_batches(self, step: int, devices: range) -> list[DeviceBatch]:
        rows, inputs = zip(*self._split_batch(step, devices), strict=True)
        return list(map(DeviceBatch, self.backend.prepare(rows), inputs))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Exact products must be asked for, or an accelerator multiplies float32 in fewer bits."""
        exact = "highest" if self.hardware.precision == "float32" else None
        mesh = jax.sharding.use_abstract_mesh(self.devices.mesh.abstract_mesh)
        with targeting(self.target), jax.default_matmul_precision(exact), mesh:
            yield

    def _call(
        self, step: StepFunction, state: TrainState, batch: CallInput, pause: jax.Array
    ) -> tuple[TrainState, StepReport]:
        if isinstance(batch, DeviceBatch):
            return step(state, batch, pause)

        def one_step(
            index: jax.Array, carry: tuple[TrainState, StepReport]
        ) -> tuple[TrainState, StepReport]:
            state, report = step(carry[0], self.feeder.packer.read(batch, index), pause)
            return state, jax.tree.map(
                lambda array, new: array.at[index].set(new), carry[1], report
            )

        reports = StepReport(*jnp.zeros((3, self.feeder.steps_per_call)))
        return jax.lax.fori_loop(0, batch.count[0], one_step, (state, reports))

    def _step(
        self, state: TrainState, batch: DeviceBatch, pause: jax.Array
    ) -> tuple[TrainState, StepReport]:
        config = self._config
        assert config.learning_rate and config.table_learning_rate, "not yet chosen"
        step, dense = state["step"], state["dense"]
        targets, paused = jax.lax.psum(jnp.append(batch.inputs.weights.sum(), pause), AXES)
        vectors = self.backend.lookup(state["tables"], batch.prepared)
        divisor = jnp.where(targets > 0, targets, 1)  # every row may have a weight of 0
        loss, d_dense, d_vectors = self._gradients(
            self.layout.whole(dense), vectors, batch.inputs, divisor
        )
        scale = self._schedule(step)
        directions, optimizer = self._optimizer.update(
            self.layout.summed(d_dense), state["optimizer"], dense
        )
        dense = optax.tree.add_scale(dense, -scale * config.learning_rate, directions)
        tables = self.backend.update(
            state["tables"], batch.prepared, d_vectors, step, scale * config.table_learning_rate
        )
        state = {
            **state,
            "step": step + 1,
            "dense": dense,
            "optimizer": optimizer,
            "tables": tables,
        }
        if self._average:
            state["average"] = optax.incremental_update(dense, state["average"], 1 - self._average)
        return state, StepReport(jax.lax.psum(loss, AXES), targets, paused)

    def _gradients(
        self, dense: Arrays, vectors: Arrays, inputs: LossInputs, targets: jax.Array
    ) -> tuple[jax.Array, Arrays, Arrays]:
        """This device's part of the global batch's mean loss, and the gradients of that part."""
        shared = {f.name: vectors[f.name] for f in self._objective.features if f.shared}
        by_row = {name: array for name, array in vectors.items() if name not in shared}

        def mean_loss(
            dense: Arrays, shared: Arrays, by_row: Arrays, inputs: LossInputs
        ) -> jax.Array:
            weights, vectors = optax.tree.cast((dense, shared | by_row), self.hardware.precision)
            model = self._abstract_model.fill(weights)
            # A batch may hold nothing but returns and dislikes.
            return self._objective.loss(model, vectors, inputs) / jnp.maximum(targets, 1)

        remat = self.choice.remat
        with_gradients = jax.value_and_grad(
            remat.wrap(mean_loss) if remat else mean_loss, (0, 1, 2)
        )

        def micro_batch(part: tuple[Arrays, LossInputs]) -> tuple[Any, Arrays]:
            part_by_row, part_inputs = part
            loss, (d_dense, d_shared, d_by_row) = with_gradients(
                dense, shared, part_by_row, part_inputs
            )
            return (loss, d_dense, d_shared), d_by_row

        (loss, d_dense, d_shared), d_by_row = _accumulate(
            micro_batch, (by_row, inputs), self.micro_batches
        )
        return loss, d_dense, d_shared | d_by_row


def _accumulate(function: Callable[[Any], Any], batch: Any, parts: int) -> Any:
    """Run `function` on equal parts of `batch`: sum its first results, and join its second."""
    if parts == 1:
        return function(batch)
    split = jax.tree.map(lambda x: x.reshape(parts, len(x) // parts, *x.shape[1:]), batch)
    shapes, _ = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split))

    def add(total: Any, part: Any) -> Any:
        summed, joined = function(part)
        return optax.tree.add(total, summed), joined

    total, stacked = jax.lax.scan(add, optax.tree.zeros_like(shapes), split)
    return total, jax.tree.map(lambda x: x.reshape(parts * x.shape[1], *x.shape[2:]), stacked)
