"""The dense weights and their optimizer on the devices: a copy on each, or a part on each."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from recpod.distributed.devices import ACROSS, AXES, COPIED, WITHIN, Devices
from recpod.schema import AnyArray

SHARDED = PartitionSpec(WITHIN)
Arrays = dict[str, jax.Array]


class DenseState(TypedDict):
    """All of the training state but the tables. A checkpoint stores its arrays by these names."""

    step: jax.Array
    dense: Arrays
    optimizer: optax.OptState
    average: NotRequired[Arrays]  # the moving average of `dense`, if one is kept


class DenseLayout:
    """Where the arrays of a `DenseState` lie. `shapes` are theirs as a host has them.

    A sharded array is flattened and padded, so any shape fits any number of devices. Each slice
    has all of it, so the weights are never gathered over the slow links.
    """

    def __init__(self, shapes: dict[str, Any], devices: Devices, sharded: bool) -> None:
        self.shapes, self._devices = shapes, devices
        self._parts = devices.mesh.shape[WITHIN]
        self.sharded = sharded and self._parts > 1
        self.specs = jax.tree.map(lambda x: SHARDED if self.sharded and x.ndim else COPIED, shapes)

    def place(self, arrays: DenseState) -> DenseState:
        """Put on the devices a state that every host has whole."""

        def put(array: AnyArray, spec: PartitionSpec) -> jax.Array:
            array = np.asarray(array)
            return self._devices.place(self._flat(array, np) if spec == SHARDED else array, spec)

        return jax.tree.map(put, arrays, self.specs)

    def placed_shapes(self) -> dict[str, Any]:
        def placed(like: jax.ShapeDtypeStruct, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
            flat = jax.eval_shape(lambda x: self._flat(x, jnp), like) if spec == SHARDED else like
            sharding = jax.NamedSharding(self._devices.mesh, spec)
            return jax.ShapeDtypeStruct(flat.shape, flat.dtype, sharding=sharding)

        return jax.tree.map(placed, self.shapes, self.specs)

    def fetch(self, state: Mapping[str, object], part: str) -> Any:
        """A whole copy of `state[part]`, on every host."""
        arrays = jax.tree.map(self._devices.to_host, state[part])
        return jax.tree.map(_unflatten, arrays, self.shapes[part])

    def whole(self, weights: Arrays) -> Arrays:
        """Inside the step: all the weights, from this device's."""
        if not self.sharded:
            return weights
        joined = jax.tree.map(lambda shard: jax.lax.all_gather(shard, WITHIN, tiled=True), weights)
        return jax.tree.map(_unflatten, joined, self.shapes["dense"])

    def summed(self, gradients: Arrays) -> Arrays:
        """Inside the step: for this device's weights, the sum of every device's gradients."""
        if self.sharded:
            flat = jax.tree.map(lambda gradient: self._flat(gradient, jnp), gradients)
            return jax.lax.psum(jax.lax.psum_scatter(flat, WITHIN, tiled=True), ACROSS)
        if self._devices.count == 1:
            return gradients
        flat, unravel = ravel_pytree(gradients)  # one collective, and not one for each array
        return unravel(jax.lax.psum(flat, AXES))

    def _flat(self, array: AnyArray, library: ModuleType) -> AnyArray:
        return library.pad(array.ravel(), (0, -array.size % self._parts))


def _unflatten(array: AnyArray, like: jax.ShapeDtypeStruct) -> AnyArray:
    return array.ravel()[: math.prod(like.shape)].reshape(like.shape)


def named_leaves(tree: object) -> dict[str, AnyArray]:
    """A pytree's arrays under flat names, so that no file depends on a library's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}
