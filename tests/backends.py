"""Small tables, and what any embedding back end must do with them."""

import functools

import jax
import numpy as np

from recpod.distributed.devices import COPIED, SPLIT
from recpod.embedding.backend import InitialRows
from recpod.embedding.banks.stack import CHUNK
from recpod.embedding.optimizers import ROW_OPTIMIZERS
from recpod.embedding.sharded import ShardedBackend
from recpod.hardware.settings import HardwareConfig
from recpod.ops.sums import NO_ROW
from recpod.schema import PADDING, Feature, TableShape
from samples import devices_of

TABLES = [TableShape("a", 7, 4), TableShape("b", 6000, 4), TableShape("c", 9, 3)]
FEATURES = [
    Feature("pair", ("a", "b")),
    Feature("many", ("b",)),
    Feature("sum", ("a",), "sum"),
    Feature("mean", ("c",), "mean"),
]


class Dense:
    """Whole-table updates in NumPy, masked to the rows that the batch touched."""

    def __init__(self, weights, optimizer):
        self.weights, self.optimizer = weights.astype(np.float64), optimizer
        self.first, self.second, self.average = np.zeros((3, *weights.shape))

    def step(self, gradient, touched, count, rate, decay):
        squares = gradient**2
        if self.optimizer == "sgd":
            direction = gradient
        elif self.optimizer == "adam":
            self.first[touched] = (0.9 * self.first + 0.1 * gradient)[touched]
            self.second[touched] = (0.98 * self.second + 0.02 * squares)[touched]
            direction = (
                self.first / (1 - 0.9**count) / (np.sqrt(self.second / (1 - 0.98**count)) + 1e-8)
            )
        else:
            self.second += (
                squares if self.optimizer == "adagrad" else squares.mean(1, keepdims=True)
            )
            direction = gradient / (np.sqrt(self.second) + 1e-8)
        self.weights[touched] -= rate * direction[touched]
        self.average = decay * self.average + (1 - decay) * self.weights
        return self.average / (1 - decay**count)


def random_rows(random, spread=6000, stride=1, size=12):
    return {
        "pair": np.stack([random.integers(1, 7, size), random.integers(0, 6000, size)], 1),
        "many": random.integers(0, spread, (size, 400)) // stride * stride,
        "sum": random.integers(0, 4, (size, 3)),
        "mean": random.integers(0, 9, (size, 3)) * (np.arange(size) > 0)[:, None],
    }


def backend_on(count, optimizer="sgd", decay=0.0, starts=None, kind=ShardedBackend, **hardware):
    return kind(
        TABLES,
        FEATURES,
        optimizer,
        decay,
        starts=starts,
        devices=devices_of(count, **hardware),
        hardware=HardwareConfig(**hardware),
        sample=lambda: [random_rows(np.random.default_rng(0), size=12 // count)],
    )


def read_all(backend, state, step=0):
    return backend.read(state, step, {table.name: np.arange(table.rows) for table in TABLES})


def check_updates(kind, optimizer, decay, count, **hardware):
    """Devices share ids, and in every third step nearly all ids belong to one device."""
    random, devices = np.random.default_rng(0), devices_of(count, **hardware)
    backend, plain = backend_on(count, optimizer, decay, kind=kind, **hardware), backend_on(1)
    update = devices.per_device(backend.update, (SPLIT, SPLIT, SPLIT, COPIED, COPIED), SPLIT)
    state, lookup = backend.init(1), devices.per_device(backend.lookup, SPLIT, SPLIT)
    dense = {name: Dense(w, optimizer) for name, w in read_all(plain, plain.init(1)).items()}
    for step in range(6):
        rows = random_rows(random, 6000 if step % 3 else 50, count if step % 3 == 2 else 1)
        prepared = devices.split(backend.prepare(shares_of(rows, count)))
        state = backend.enter(state, prepared)
        vectors = jax.device_get(lookup(state, prepared))
        gradients = {
            name: random.normal(size=v.shape).astype(np.float32) for name, v in vectors.items()
        }
        present = {name: (rows[name] != PADDING)[..., None] for name in ("sum", "mean")}
        mean = present["mean"] / np.maximum(present["mean"].sum(1, keepdims=True), 1)
        for name, table, share in [("sum", "a", present["sum"]), ("mean", "c", mean)]:
            expected = (dense[table].weights[rows[name]] * share).sum(1)
            np.testing.assert_allclose(vectors[name], expected, atol=1e-4)
        np.testing.assert_allclose(
            vectors["pair"][:, 1], dense["b"].weights[rows["pair"][:, 1]], atol=1e-4
        )

        uses = {
            "a": [
                (rows["pair"][:, 0], gradients["pair"][:, 0]),
                (rows["sum"], gradients["sum"][:, None] * present["sum"]),
            ],
            "b": [(rows["pair"][:, 1], gradients["pair"][:, 1]), (rows["many"], gradients["many"])],
            "c": [(rows["mean"], gradients["mean"][:, None] * mean)],
        }
        state = update(state, prepared, gradients, step, 0.1)
        actual = read_all(backend, state, step + 1)
        for table in TABLES:
            total, touched = np.zeros((table.rows, table.width)), np.zeros(table.rows, bool)
            for used, gradient in uses[table.name]:
                np.add.at(total, used, gradient)
                touched[used] = True
            expected = dense[table.name].step(total, touched, step + 1, 0.1, decay)
            np.testing.assert_allclose(actual[table.name], expected, atol=1e-4)
    return backend


def check_moves(kind, count, **hardware):
    """Rows start as given, frozen ones stay, and all of it goes to one plain device and back."""
    initial = np.random.default_rng(0).normal(size=(3000, 3)).astype(np.float32)
    starts = {"b": InitialRows(np.arange(0, 6000, 2), 3, True, initial.__getitem__)}
    backend = backend_on(count, "adam", 0.5, starts, kind, **hardware)
    plain, rows = backend_on(1, "adam", 0.5, starts), random_rows(np.random.default_rng(0))

    def moved(source, state, target):
        restored = target.init(2, starts=False)
        for name, (size, _) in source.stored.items():
            restored = target.restore(restored, name, 0, source.dump(state, name, range(size)))
        return restored

    def stepped(backend, state, count):
        def step(state, prepared):
            ones = jax.tree.map(jax.numpy.ones_like, backend.lookup(state, prepared))
            return backend.update(state, prepared, ones, 4, 0.1)

        devices = devices_of(count)
        prepared = devices.split(backend.prepare(shares_of(rows, count)))
        return devices.per_device(step, SPLIT, SPLIT)(backend.enter(state, prepared), prepared)

    jax.tree.map(
        np.testing.assert_array_equal, moved(backend, backend.init(1), plain), plain.init(1)
    )
    state = stepped(
        backend, moved(plain, wanted := stepped(plain, plain.init(1), 1), backend), count
    )
    actual, wanted = moved(backend, state, plain), stepped(plain, wanted, 1)
    for name in actual:  # whether padding counts as touched is a back end's own affair
        del actual[name]["averaged_at"], wanted[name]["averaged_at"]
        del actual[name]["average"], wanted[name]["average"]
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), actual, wanted
    )
    assert (read_all(backend, state, 5)["b"][::2, :3] == initial).all()


def check_overwrite(kind, width):
    """Over two chunks of rows, among them some that stand for no row."""
    random, stack = (
        np.random.default_rng(width),
        kind(8192, width, 1.0, ROW_OPTIMIZERS["adam"], 0.5),
    )
    rows = random.permutation(8192)[: 2 * CHUNK + 9].astype(np.int32)
    rows[::7] = NO_ROW
    new = {
        name: random.integers(1, 99, blank.shape).astype(blank.dtype)
        for name, blank in stack.blank(len(rows)).items()
    }
    wanted = stack.blank(8192)
    for name, array in wanted.items():
        array[rows[rows != NO_ROW]] = new[name][rows != NO_ROW]
    state = jax.jit(stack.overwrite)(stack.empty(), rows, new)
    actual = jax.jit(stack.stored)(state, 0, np.arange(8192))
    jax.tree.map(np.testing.assert_array_equal, actual, wanted)


def shares_of(rows, count):
    return [
        {name: np.split(r, count)[device] for name, r in rows.items()} for device in range(count)
    ]
