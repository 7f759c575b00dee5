"""What the TPU's and the GPU's attention kernels share: their inputs, and one tile's math."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from recpod.schema import BUCKET_WIDTH, LAST_BUCKET, LOW_SECONDS, UNTIMED_BUCKET, Layout

START, REQUEST_HIGH, REQUEST_LOW, TIMED, TIME_HIGH, TIME_LOW = range(6)
"""What `Tiling.marks` has of an event. `START` is the place of its window's first event."""
BUCKET_SLOTS = 256
"""The time bias is padded to this."""


class Tiling(NamedTuple):
    """A `Layout` in blocks. Each event that fills up the last block is a window of its own."""

    marks: jax.Array  # [rows, 6, length]
    first: jax.Array  # [rows, blocks]: the first block of keys that a block of queries sees
    last: jax.Array  # [rows, blocks]: the last block of queries that sees a block of keys


class Tile(NamedTuple):
    """`[queries, keys]`, and the same for every head."""

    visible: jax.Array
    bias: jax.Array
    buckets: jax.Array | None


def tiling(layout: Layout, block: int) -> Tiling:
    positions, times, asked, timed = (pad(part.astype(jnp.int32), 1, block) for part in layout)
    starts = jnp.arange(positions.shape[1]) - positions
    marks = [starts, asked[..., 0], asked[..., 1], timed, times[..., 0], times[..., 1]]
    first = starts[:, ::block] // block
    seeing = first[:, None, :] <= jnp.arange(first.shape[1])[:, None]
    return Tiling(jnp.stack(marks, 1), first, seeing.sum(-1) - 1)


def pad(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    widths = [(0, -size % multiple * (index == axis)) for index, size in enumerate(array.shape)]
    return jnp.pad(array, widths)


def buckets_of(high: jax.Array, low: jax.Array, timed: jax.Array) -> jax.Array:
    """From the differences of two times' halves."""
    apart = high.astype(jnp.float32) * LOW_SECONDS + low.astype(jnp.float32)
    buckets = (jnp.log(jnp.maximum(jnp.abs(apart), 1)) / BUCKET_WIDTH).astype(jnp.int32)
    return jnp.where(timed, jnp.minimum(buckets, LAST_BUCKET), UNTIMED_BUCKET)


def timed_buckets(tile: Tile) -> tuple[jax.Array, jax.Array]:
    """The range of the visible ones. Far from the diagonal it holds only two or three."""
    assert tile.buckets is not None
    counted = tile.visible & (tile.buckets != UNTIMED_BUCKET)
    buckets = tile.buckets.astype(jnp.float32)
    low = jnp.where(counted, buckets, float(UNTIMED_BUCKET)).min()
    return low.astype(jnp.int32), jnp.where(counted, buckets, -1.0).max().astype(jnp.int32) + 1


def product(left: jax.Array, right: jax.Array, over: tuple[int, int]) -> jax.Array:
    """Summed in float32 over one axis of each, in the type of `right`."""
    exact = right.dtype == jnp.float32
    return jax.lax.dot_general(
        left.astype(right.dtype),
        right,
        (((over[0],), (over[1],)), ((), ())),
        precision=jax.lax.Precision.HIGHEST if exact else jax.lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def weights_of(tile: Tile, q: jax.Array, k: jax.Array) -> jax.Array:
    scores = product(q, k, (1, 1)) + tile.bias
    return jnp.where(tile.visible, scores * jax.nn.sigmoid(scores), 0)


def weights_and_gradient(
    tile: Tile, q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The second is that of the scores, and so of the bias."""
    scores = product(q, k, (1, 1)) + tile.bias
    gate = jax.nn.sigmoid(scores)
    d_scores = product(d_out, v, (1, 1)) * gate * (1 + scores * (1 - gate))
    return jnp.where(tile.visible, scores * gate, 0), jnp.where(tile.visible, d_scores, 0)
