"""The dense weights and their optimizer on the devices: a copy on each, or a part on each."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from recpod.distributed.devices import ACROSS, AXES, COPIED, WITHIN, Devices

SHARDED = jax.sharding.PartitionSpec(WITHIN)


class DenseLayout:
    """`shapes` are those of `step`, `dense`, `optimizer` and any `average`, as a host has them.

    A sharded array is flattened and padded, so any shape fits any number of devices. Each slice
    has all of it, so the weights are never gathered over the slow links.
    """

    def __init__(self, shapes: dict[str, Any], devices: Devices, sharded: bool) -> None:
        self.shapes, self._devices, self._parts = shapes, devices, devices.mesh.shape[WITHIN]
        self.sharded = sharded and self._parts > 1
        self.specs = jax.tree.map(lambda x: SHARDED if self.sharded and x.ndim else COPIED, shapes)

    def place(self, arrays: dict[str, Any]) -> dict[str, Any]:
        def put(array: Any, spec: Any) -> jax.Array:
            array = np.asarray(array)
            return self._devices.place(self._flat(array, np) if spec == SHARDED else array, spec)

        return jax.tree.map(put, arrays, self.specs)

    def placed_shapes(self) -> dict[str, Any]:
        def placed(like: Any, spec: Any) -> Any:
            flat = jax.eval_shape(lambda x: self._flat(x, jnp), like) if spec == SHARDED else like
            sharding = jax.NamedSharding(self._devices.mesh, spec)
            return jax.ShapeDtypeStruct(flat.shape, flat.dtype, sharding=sharding)

        return jax.tree.map(placed, self.shapes, self.specs)

    def fetch(self, state: dict[str, Any], part: str) -> Any:
        """A copy on every host."""
        arrays = jax.tree.map(self._devices.whole, state[part])
        return jax.tree.map(_shaped, arrays, self.shapes[part])

    def whole(self, weights: Any) -> Any:
        """Inside the step: all the weights, from this device's."""
        if not self.sharded:
            return weights
        joined = jax.tree.map(lambda own: jax.lax.all_gather(own, WITHIN, tiled=True), weights)
        return jax.tree.map(_shaped, joined, self.shapes["dense"])

    def summed(self, gradients: Any) -> Any:
        """Inside the step: for this device's weights, the sum of every device's gradients."""
        if self.sharded:
            flat = jax.tree.map(lambda own: self._flat(own, jnp), gradients)
            return jax.lax.psum(jax.lax.psum_scatter(flat, WITHIN, tiled=True), ACROSS)
        if self._devices.count == 1:
            return gradients
        flat, unravel = ravel_pytree(gradients)  # one collective, and not one for each array
        return unravel(jax.lax.psum(flat, AXES))

    def _flat(self, array: Any, library: Any) -> Any:
        return library.pad(array.ravel(), (0, -array.size % self._parts))


def _shaped(array: Any, like: Any) -> Any:
    return array.ravel()[: math.prod(like.shape)].reshape(like.shape)


def named(tree: Any) -> dict[str, Any]:
    """Flat names, so that the files do not depend on any library's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}
