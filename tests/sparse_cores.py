"""SparseCore's two operations in plain JAX, since jax-tpu-embedding cannot run them on a CPU.

They follow the library's description of its buffers, so they check all that recpod does around
them, and nothing about the hardware. A partition over its limits gives NaN.
"""

from dataclasses import replace

import jax
import jax.extend
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.interpreters import mlir

from recpod.distributed.devices import AXES
from recpod.hardware import accelerators

CORES_PER_DEVICE = 2


def emulate(monkeypatch):
    """From here on, each CPU device has `CORES_PER_DEVICE` SparseCores."""
    from jax_tpu_embedding.sparsecore.lib.core.primitives import (
        sparse_dense_matmul_csr,
        sparse_dense_matmul_optimizer_grad,
    )

    from recpod.embedding.sparsecore import backend as sparsecore

    cpu = replace(accelerators.CHIPS["cpu"], sparse_cores=CORES_PER_DEVICE)
    monkeypatch.setattr(accelerators, "_ALL", (cpu,))
    monkeypatch.setattr(sparsecore, "embedding_table_format", jax.NamedSharding)
    lookup = sparse_dense_matmul_csr.tpu_sparse_dense_matmul_csr_primitive
    update = sparse_dense_matmul_optimizer_grad.tpu_sparse_dense_matmul_optimizer_grad_primitive
    monkeypatch.setattr(lookup, "bind", _lookup)
    monkeypatch.setattr(update, "bind", _update)


def _entries(buffers, depth, samples, limits):
    """For each place in the buffers: its row among all devices', its sample, gain and use."""
    cores, entries = CORES_PER_DEVICE * jax.lax.axis_size(AXES), []
    for local_core, (ends, ids, sample, gains) in enumerate(
        zip(*(part.reshape(CORES_PER_DEVICE, -1) for part in buffers), strict=True)
    ):
        ends, places = ends[:cores], jnp.arange(len(ids))
        starts = jnp.append(0, -(-ends[:-1] // 8) * 8)
        core = jnp.searchsorted(starts, places, "right") - 1
        used = places < ends[core]
        fresh = used & ((ids != jnp.roll(ids, 1)) | (places == starts[core]))
        distinct = jnp.zeros(cores, int).at[core].add(fresh).max()
        over = (ends - starts).max() > limits["max_ids_per_partition"]
        over |= (distinct > limits["max_unique_ids_per_partition"]) | (ends[-1] > len(ids))
        gains = jnp.where(over, jnp.nan, jnp.where(used, gains, 0))
        row, sample = (
            core * (depth // CORES_PER_DEVICE) + ids,
            local_core * (samples // CORES_PER_DEVICE) + sample,
        )
        entries.append((row * used, sample * used, gains[:, None], used))
    return map(jnp.concatenate, zip(*entries, strict=True))


def _lookup(*operands, device_batch_size, **limits):
    *buffers, _, table = operands
    rows, samples, gains, _ = _entries(buffers, len(table), device_batch_size, limits)
    vectors = jax.lax.all_gather(table, AXES, tiled=True)[rows] * gains
    return jnp.zeros((device_batch_size, table.shape[1])).at[samples].add(vectors)


def _update(*operands, num_hyperparameters, stablehlo, **limits):
    buffers, (gradients, *rest) = operands[:4], operands[5:]
    numbers, arrays = rest[:num_hyperparameters], rest[num_hyperparameters:]
    depth, width = arrays[0].shape
    rows, samples, gains, used = _entries(buffers, depth, len(gradients), limits)
    total = jnp.zeros((jax.lax.axis_size(AXES) * depth, width + 1))
    total = total.at[rows].add(jnp.column_stack([gradients[samples] * gains, used]))
    total = jax.lax.psum_scatter(total, AXES, tiled=True)

    def advance(row):
        operands_of_row = [
            *(part[None] for part in row),
            *(jnp.full((1, width), n) for n in numbers),
        ]
        return _text.bind(*operands_of_row, text=stablehlo, results=len(arrays))

    moved = jax.lax.map(advance, [total[:, :-1], *arrays])
    pairs = zip(moved, arrays, strict=True)
    return [jnp.where(total[:, -1:] > 0, new[:, 0], old) for new, old in pairs]


def _call_text(context, *operands, text, results):
    """It runs the very program that the hardware would be given for a row."""
    outer = context.module_context
    module = ir.Module.parse(text, context=outer.context)
    name = mlir.merge_mlir_modules(outer.module, "row", module, dst_symtab=outer.symbol_table)
    attributes = {"callee": ir.FlatSymbolRefAttr.get(name)}
    return ir.Operation.create(
        "func.call", [operands[0].type] * results, operands, attributes
    ).results


_text = jax.extend.core.Primitive("stablehlo_text")
_text.multiple_results = True
_text.def_abstract_eval(lambda row, *_, text, results: [row] * results)
mlir.register_lowering(_text, _call_text)
