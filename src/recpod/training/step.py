"""One global step: look up, differentiate, update the dense weights and the tables."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from recpod.distributed.devices import AXES, COPIED, SPLIT, Devices
from recpod.embedding.backend import EmbeddingBackend, InitialRows, Rows
from recpod.embedding.choice import find_backend
from recpod.errors import TooLargeError
from recpod.hardware.rules import choose
from recpod.hardware.settings import HardwareConfig
from recpod.messages import size_text
from recpod.models.weights import AbstractModel, named_weights
from recpod.ops.target import Target, targeting
from recpod.schema import Feature, TableShape
from recpod.training.compiling import check_batch, compile_step, device_bytes
from recpod.training.dense import DenseLayout, named
from recpod.training.feed import Batches, deal
from recpod.training.optimizer import dense_optimizer, schedule
from recpod.training.settings import TrainConfig

Arrays = dict[str, jax.Array]
State = dict[str, Any]
"""`step`, `dense`, `optimizer`, `tables` and, if weights are averaged, `average`."""

_MOST_LOGITS = 1 << 25
"""In a micro-batch on a CPU, by default. An accelerator starts from an eighth of its memory."""
_REPLICATED_BYTES = 1 << 30
"""Dense state up to this, and up to a tenth of a device, is replicated by default."""
_SAMPLE_STEPS = 8


class Objective(Protocol):
    """What a step needs of a model and its data."""

    tables: tuple[TableShape, ...]
    features: tuple[Feature, ...]
    targets_per_row: int
    logits_per_row: int
    create_model: Callable[[nnx.Rngs], Any]

    @property
    def batches(self) -> Batches: ...

    def loss(self, model: Any, vectors: Arrays, inputs: Any) -> jax.Array:
        """The float32 sum of the targets' losses, each times its entry of `inputs.weights`."""


class Batch(NamedTuple):
    """A global batch on the devices, ready for `Stepper.step`."""

    prepared: Any
    inputs: Any


class Report(NamedTuple):
    """Of a global step, and the same on every host."""

    loss: Any
    targets: Any
    paused: Any
    """Above 0 if any host asked for a pause."""


class Trained(NamedTuple):
    """The model as it is evaluated and exported: with averaged weights if those are kept."""

    model: Any
    read: Callable[[Rows], dict[str, np.ndarray]]
    """Vectors by table. Every host must call it when one does."""
    devices: Devices
    large: bool
    """Whether the tables may be more than one device can hold."""


class Stepper:
    """Compiles an objective into the training step. Every host makes the same calls."""

    def __init__(
        self,
        objective: Objective,
        config: TrainConfig,
        hardware: HardwareConfig,
        starts: Mapping[str, InitialRows] | None = None,
        devices: Devices | None = None,
        dense: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`starts` and `dense` are first values, as `Pretrained` has them."""
        assert config.epochs and config.table_optimizer, "not yet chosen"
        self._objective, self._config, self._average = objective, config, config.average or 0.0
        self.devices = devices = devices or Devices(hardware=hardware)
        self.choice, self.seed = choose(devices.accelerator, hardware), config.seed
        self.hardware = hardware = self.choice.settings
        self._large = devices.count > 1 or hardware.tables_on_host
        self.target = Target(devices.platform, hardware.attention or "plain")
        backend = find_backend(hardware, devices.accelerator, config.table_optimizer)
        check_batch(objective.batches.rows, objective.targets_per_row, self.choice)
        self.steps_per_epoch = objective.batches.steps_per_epoch
        self.total_steps = config.epochs * self.steps_per_epoch
        self._share = -(-objective.batches.rows // devices.count)
        self.memory = memory = (
            int(hardware.device_gb * 1e9) if hardware.device_gb else devices.memory
        )
        logits = memory // 32 if memory and devices.platform != "cpu" else _MOST_LOGITS
        fitting = max(logits // objective.logits_per_row, 1)
        self.micro_batches = min(hardware.micro_batches or -(-self._share // fitting), self._share)

        self._blueprint = AbstractModel(objective.create_model)
        matrices = {name: len(shape) > 1 for name, shape in self._blueprint.shapes.items()}
        self._optimizer = dense_optimizer(config, matrices)
        self._schedule = schedule(config, self.total_steps)
        shapes = jax.eval_shape(self._create, np.uint32(0))
        self._dense_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        large = self._dense_bytes > min(_REPLICATED_BYTES, (memory or np.inf) / 10)
        self.layout = DenseLayout(shapes, devices, (hardware.dense or large) in ("sharded", True))
        self.backend: EmbeddingBackend = backend(
            objective.tables,
            objective.features,
            config.table_optimizer,
            self._average,
            starts=starts,
            devices=devices,
            hardware=hardware,
            sample=lambda: [self._deal(step, range(1))[0][0] for step in range(_SAMPLE_STEPS)],
            memory=memory,
        )
        self._first_dense = dense or {}
        self._programs: dict[Any, Any] = {}

    @functools.cached_property
    def _pauses(self) -> list[jax.Array]:
        own = len(self.devices.local)
        return [self.devices.split([np.full(1, on, np.float32)] * own) for on in (0, 1)]

    def describe(self) -> list[str]:
        """The hardware's rule, and how the work is spread, if it is."""
        devices, parts = self.devices, self.micro_batches
        lines = [f"Each step adds up {parts} micro-batches."] * (parts > 1)
        if devices.count == 1:
            return [*self.choice.describe(), *lines, *(self.backend.describe() * self._large)]
        where = f"on {devices.hosts.count} hosts " * (devices.hosts.count > 1)
        return [
            *self.choice.describe(),
            f"{devices.count} devices {where}take {self._share:,} each of the batch's "
            f"{self._objective.batches.rows:,} rows.",
            *lines,
            f"Dense weights with their optimizer state: {size_text(self._dense_bytes)}, "
            f"{'sharded' if self.layout.sharded else 'replicated'}.",
            *self.backend.describe(),
        ]

    def init(self) -> State:
        random = jax.jit(self._create)(np.uint32(self.seed))
        leaves = [self._first_dense.get(name, own) for name, own in named(random).items()]
        dense = self.layout.place(jax.tree.unflatten(jax.tree.structure(random), leaves))
        return {**dense, "tables": self.backend.init(self.seed)}

    def batch(self, step: int) -> Batch:
        return self.devices.split(self._parts(step, self.devices.local))

    def step(
        self, state: State, batch: Batch, pause: bool = False, function: Any = None
    ) -> tuple[State, Report]:
        """It consumes the old state."""
        state = state | {"tables": self.backend.enter(state["tables"], batch.prepared)}
        return self.compiled(batch, function)(state, batch, self._pauses[pause])

    def compiled(self, batch: Batch | None = None, function: Any = None) -> Any:
        """The step, or a `function` like it, for such a batch. By default, for the first."""
        batch = batch or self._first_batch()
        key = jax.tree.structure(batch), self.micro_batches, function
        if key not in self._programs:
            with self._tracing():
                self._programs[key] = compile_step(self.traced(batch, function).lower())
        return self._programs[key]

    def traced(self, batch: Batch | None = None, function: Any = None) -> Any:
        dense = self.layout.placed_shapes()
        specs, state = (
            self.layout.specs | {"tables": SPLIT},
            dense | {"tables": self.backend.shapes()},
        )
        held = jax.tree.map(lambda like: like.sharding, dense) | {"tables": self.backend.held}
        program = self.devices.each(
            functools.partial(function or self._step),  # a new one, which JAX has not traced
            (specs, SPLIT, SPLIT),
            (specs, COPIED),
            donate_argnums=0,
            out_shardings=(held, None),
            compiler_options=self.choice.options or None,
        )
        pause = self.devices.split_shapes(np.zeros(1, np.float32))
        with self._tracing():
            return program.trace(state, batch or self._first_batch(), pause)

    def fit_memory(self) -> None:
        """Micro-batches double until the compiler's own count of the step's bytes fits."""
        before = None
        while self.memory:
            try:
                own: int | None = device_bytes(self.compiled())
            except TooLargeError as error:  # a TPU's compiler refuses at once
                own = error.needed
            counts = self.devices.hosts.gather("compiling", own)
            needed = None if None in counts else max(counts)
            if needed and needed <= self.memory:
                return
            # All further doublings save about as much as the last one did.
            futile = needed and before and 2 * (before - needed) < needed - self.memory
            if futile or self.hardware.micro_batches or self.micro_batches == self._share:
                raise TooLargeError(
                    f"A step of {self.micro_batches} micro-batches needs "
                    f"{size_text(needed) if needed else 'more memory'} on a device, which has "
                    f"{size_text(self.memory)}. Use more devices or micro-batches, a smaller batch "
                    "or model, or hardware.remat_save.",
                    needed,
                )
            self.micro_batches, before = min(2 * self.micro_batches, self._share), needed

    def trained(self, state: State) -> Trained:
        dense, step = (
            self.layout.fetch(state, "average" if self._average else "dense"),
            int(state["step"]),
        )
        unbias = np.float32(1 - self._average**step)
        model = self._blueprint.fill({name: weight / unbias for name, weight in dense.items()})
        read = functools.partial(self.backend.read, state["tables"], step)
        return Trained(model, read, self.devices, self._large)

    def _create(self, seed: jax.Array) -> State:
        model = self._objective.create_model(nnx.Rngs(jax.random.key(seed, impl="rbg")))
        dense = named_weights(model)
        state = {"step": jnp.int32(0), "dense": dense, "optimizer": self._optimizer.init(dense)}
        return state | ({"average": optax.tree.zeros_like(dense)} if self._average else {})

    def _deal(self, step: int, devices: range) -> list[tuple[Any, Any]]:
        each = -(-self._share // self.micro_batches) * self.micro_batches
        return deal(self._objective.batches, self._objective.features, step, devices, each)

    def _parts(self, step: int, devices: range) -> list[Batch]:
        rows, inputs = zip(*self._deal(step, devices), strict=True)
        return list(map(Batch, self.backend.prepare(rows), inputs))

    def _first_batch(self) -> Batch:
        """Its shapes alone."""
        return self.devices.split_shapes(self._parts(0, range(1))[0])

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Unasked, an accelerator multiplies float32 with fewer bits."""
        exact = "highest" if self.hardware.precision == "float32" else None
        mesh = jax.sharding.use_abstract_mesh(self.devices.mesh.abstract_mesh)
        with targeting(self.target), jax.default_matmul_precision(exact), mesh:
            yield

    def _step(self, state: State, batch: Batch, pause: jax.Array) -> tuple[State, Report]:
        step, dense, config = state["step"], state["dense"], self._config
        targets, paused = jax.lax.psum(jnp.append(batch.inputs.weights.sum(), pause), AXES)
        vectors = self.backend.lookup(state["tables"], batch.prepared)
        loss, d_dense, d_vectors = self._gradients(
            self.layout.whole(dense), vectors, batch.inputs, targets
        )
        scale = self._schedule(step)
        directions, optimizer = self._optimizer.update(
            self.layout.summed(d_dense), state["optimizer"], dense
        )
        dense = optax.tree.add_scale(dense, -scale * config.learning_rate, directions)
        tables = self.backend.update(
            state["tables"], batch.prepared, d_vectors, step, scale * config.table_learning_rate
        )
        state = state | {"step": step + 1, "dense": dense, "optimizer": optimizer, "tables": tables}
        if self._average:
            state["average"] = optax.incremental_update(dense, state["average"], 1 - self._average)
        return state, Report(jax.lax.psum(loss, AXES), targets, paused)

    def _gradients(
        self, dense: Arrays, vectors: Arrays, inputs: Any, targets: jax.Array
    ) -> tuple[jax.Array, Arrays, Arrays]:
        """This device's part of the global batch's mean loss, and the gradients of that part."""
        shared = {f.name: vectors[f.name] for f in self._objective.features if f.shared}
        own = {name: array for name, array in vectors.items() if name not in shared}

        def mean_loss(common: Any, own: Arrays, inputs: Any) -> jax.Array:
            floats = common[0], {**common[1], **own}
            weights, vectors = optax.tree.cast(floats, self.hardware.precision)
            return self._objective.loss(self._blueprint.fill(weights), vectors, inputs) / targets

        remat = self.choice.remat
        with_gradients = jax.value_and_grad(remat.wrap(mean_loss) if remat else mean_loss, (0, 1))

        def micro_batch(part: Any) -> Any:
            loss, (d_common, d_own) = with_gradients((dense, shared), *part)
            return (loss, d_common), d_own

        (loss, (d_dense, d_shared)), d_own = _accumulate(
            micro_batch, (own, inputs), self.micro_batches
        )
        return loss, d_dense, {**d_shared, **d_own}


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
