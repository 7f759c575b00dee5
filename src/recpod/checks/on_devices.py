"""The checks that run on JAX's devices. Each fast path is compared with the plain one."""

import importlib.util
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from recpod.checks.finding import Finding
from recpod.distributed import startup
from recpod.distributed.check import check_sum
from recpod.distributed.devices import COPIED, SPLIT, Devices, PyTree
from recpod.embedding.choice import find_backend, sparse_core_obstacle
from recpod.errors import RecpodError
from recpod.hardware.rules import choose
from recpod.hardware.settings import HardwareConfig
from recpod.ops.attention_check import verify_kernel
from recpod.ops.interaction import interaction, plain_interaction
from recpod.ops.target import Target
from recpod.schema import Feature, TableShape

_TABLES = (TableShape("few", 40, 24), TableShape("many", 50_000, 24))
_FEATURES = (Feature("pair", ("few", "many")), Feature("bag", ("many",), "mean"))
_HEADS = ((2, 32), (1, 128))
"""Numbers of attention heads, each with the width of one."""
_TOLERANCE = 1e-3


def findings(plugged_in: list[str]) -> Iterator[Finding | str]:
    """Each check's name is yielded before it runs, so that a crash can be put down to it."""
    yield "devices"
    devices = Devices(startup.join())
    choice = choose(devices.accelerator, HardwareConfig())
    platform = devices.platform
    check_sum(devices)
    in_use = f"{devices.accelerator} ({devices.count} x {devices.kind}), rule {choice.rule.pattern}"
    if plugged_in and platform not in plugged_in:
        remedy = "Unset JAX_PLATFORMS, end any other job on the device, and check its driver."
        problem = f"JAX uses {in_use}, and not the {plugged_in[0]}"
        yield Finding("devices", "failed", problem, remedy)
    else:
        yield Finding("devices", "ok", in_use)
    for precision in dict.fromkeys(("float32", choice.settings.precision or "float32")):
        name = f"attention in {precision}"
        yield name
        yield _attention(name, Target(platform, choice.settings.attention or "plain"), precision)
    if platform == "cpu":
        yield "interaction"
        vectors = jax.random.normal(jax.random.key(0), (64, 27, 16))
        error = float(abs(interaction(vectors) - plain_interaction(vectors)).max())
        yield _compared("interaction", error, "Report this with the lines above.")
    if devices.accelerator.chip.sparse_cores:
        yield "SparseCore"
        yield _sparse_core(devices)


def sparse_core_error(devices: Devices) -> float:
    """The most that a vector or a row differs from the sharded back end's, over three steps."""
    pairs = zip(_trained(devices, "sparsecore"), _trained(devices, "sharded"), strict=True)
    return float(np.max([abs(actual - expected).max() for actual, expected in pairs]))


def _attention(name: str, target: Target, precision: str) -> Finding:
    try:
        error = max(verify_kernel(target, heads, width, precision) for heads, width in _HEADS)
    except RecpodError as problem:
        cause, _, remedy = str(problem).rpartition(" Set ")
        return Finding(name, "failed", cause, f"Set {remedy}")
    return Finding(name, "ok", f"{target.attention}, within {error:.1g} of the plain path")


def _sparse_core(devices: Devices) -> Finding:
    if obstacle := sparse_core_obstacle(devices.accelerator):
        return Finding("SparseCore", "note", "not checked", obstacle)
    if not importlib.util.find_spec("jax_tpu_embedding"):
        return Finding("SparseCore", "note", "not checked", "pip install 'recpod[tpu]'")
    remedy = "Leave hardware.embedding=sparsecore out, and report this with the lines above."
    return _compared("SparseCore", sparse_core_error(devices), remedy)


def _compared(name: str, error: float, remedy: str) -> Finding:
    if error <= _TOLERANCE:
        return Finding(name, "ok", f"within {error:.1g} of the plain path")
    return Finding(name, "failed", f"off by {error:.2g} from the plain path", remedy)


def _trained(devices: Devices, embedding: Literal["sparsecore", "sharded"]) -> list[np.ndarray]:
    """The vectors of three steps, and then the tables. Each exchange takes several rounds."""

    def rows(step: int, device: int) -> dict[str, np.ndarray]:
        random = np.random.default_rng([step, device])
        bags = random.integers(1, 50_000, (64, 5)) * (random.random((64, 5)) < 0.7)
        return {"pair": random.integers(1, [40, 2000], (64, 2)), "bag": bags}

    hardware = HardwareConfig(embedding=embedding, exchange_rows=max(64 // devices.count, 8))
    make_backend = find_backend(hardware, devices.accelerator, "adam")
    backend = make_backend(
        _TABLES,
        _FEATURES,
        "adam",
        0.5,
        devices=devices,
        hardware=hardware,
        sample=lambda: [rows(step, 0) for step in range(3)],
    )

    def advance(state: PyTree, prepared: PyTree, step: jax.Array) -> PyTree:
        vectors = backend.lookup(state, prepared)
        gradients = jax.tree.map(lambda x: 1 + 3 * x, vectors)  # far from 0, for Adam's sake
        return backend.update(state, prepared, gradients, step, jnp.float32(0.01)), vectors

    program = devices.per_device(
        advance, (SPLIT, SPLIT, COPIED), SPLIT, out_shardings=(backend.state_sharding, None)
    )
    state = backend.init(0)
    results: list[np.ndarray] = []
    for step in range(3):
        prepared = devices.split(backend.prepare([rows(step, index) for index in devices.local]))
        state, vectors = program(state, prepared, np.int32(step))
        results += map(devices.to_host, vectors.values())
    everything = {table.name: np.arange(table.rows) for table in _TABLES}
    return [*results, *backend.read(state, 3, everything).values()]
