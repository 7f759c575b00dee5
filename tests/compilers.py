"""Accelerators that are not here, for their compiler to aim at."""

import functools
import os
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recpod.distributed.devices import SPLIT, Devices
from recpod.embedding.choice import find_backend
from recpod.hardware.accelerators import find_accelerator
from recpod.hardware.settings import HardwareConfig
from recpod.hardware.virtual_devices import compiling_environment, missing_extra, virtual_devices
from recpod.ops.target import Target, targeting
from recpod.planning import hlo
from recpod.schema import Feature, TableShape
from recpod.training.compiling import compile_step


@functools.cache
def virtual(name, slices=1):
    accelerator = find_accelerator(name, slices)
    if extra := missing_extra(accelerator.chip.platform):
        pytest.skip(f"the {extra} extra is not installed")
    logs = tempfile.mkdtemp(dir=os.environ["RECPOD_HOME"])
    with mock.patch.dict(os.environ, compiling_environment(accelerator, logs)):
        return Devices(None, virtual_devices(accelerator), virtual=accelerator)


def table_copies(on, embedding, width, starts=None):
    """In a lookup whose vectors are used as bfloat16, an update, a start, a restore and a save."""
    devices, hardware = virtual(on), HardwareConfig(embedding=embedding)
    rows = {"f": np.arange(512) * 7919}
    backend = find_backend(hardware, devices.accelerator, "adam")(
        *([TableShape("t", 8_000_000, width)], [Feature("f", ("t",))], "adam", 0.9),
        starts=starts,
        devices=devices,
        sample=lambda: [rows],
    )

    def step(state, prepared):
        vectors = backend.lookup(state, prepared)["f"].astype(jnp.bfloat16)
        gradients = (vectors @ (vectors.T @ vectors)).astype(jnp.float32)
        return backend.update(state, prepared, {"f": gradients}, 3, 0.1)

    shapes, (name, bank) = backend.shapes(), next(iter(backend._banks.items()))
    transfer, nowhere = backend._transfers[name], np.zeros(0, np.int64)
    route, values = bank.route(nowhere, nowhere, 64)[0], bank.stack.blank(64)
    stepping = devices.per_device(
        step, SPLIT, SPLIT, donate_argnums=0, out_shardings=backend.state_sharding
    )
    with targeting(Target("tpu", "kernel")):
        programs = [
            stepping.lower(shapes, devices.split_shapes(backend.prepare([rows])[0])),
            transfer._put.lower(shapes[name], *devices.split_shapes((route, values))),
            transfer._stored.lower(shapes[name], np.int32(0), devices.split_shapes(route)),
        ]
    tables = [array for array in jax.tree.leaves(shapes) if array.ndim == 2]
    texts = [compile_step(program).as_text() for program in programs]
    copies = [name for text in texts for name in hlo.whole_copies(text, tables, devices.count)]
    starting = compile_step(backend._create.lower(np.uint32(0))).memory_analysis()
    return copies + ["start"] * (starting.temp_size_in_bytes > 2**26)
