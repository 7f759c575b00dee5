"""Counter-based random bits: each is a hash of a seed and a position.

They cost a few integer operations, fuse into their consumer, and do not depend on how an array
is split between devices or micro-batches.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold(seeds: jax.Array, salt: int | jax.Array) -> jax.Array:
    """New uint32 seeds, unrelated for each value of `salt`."""
    return _mix(seeds ^ _mix(jnp.asarray(salt).astype(jnp.uint32) + jnp.uint32(0x9E3779B9)))


def bits(seeds: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """uint32 `[len(seeds), *shape]`."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return _mix(seeds.reshape(-1, *[1] * len(shape)) + counter * jnp.uint32(0x9E3779B9))


def uniform(seeds: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """float32 `[len(seeds), *shape]` in [-1, 1)."""
    return (bits(seeds, shape) >> 8).astype(jnp.float32) * 2.0**-23 - 1.0


class Dropout(NamedTuple):
    """Inverted dropout. Call it on an array, as in `drop.at(1)(x)`."""

    rate: float
    """The share of values to drop."""
    seeds: jax.Array | None
    """A seed for each row of the input. With None, nothing is dropped."""
    salt: int = 0
    """The number that selects the mask. Each use in a model needs its own."""

    @property
    def on(self) -> bool:
        return self.seeds is not None and self.rate > 0

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.keeps(x.shape), x / (1 - self.rate), 0) if self.on else x

    def at(self, salt: int) -> "Dropout":
        """Return a dropout with its own mask. Give each use a different salt from 1 to 63."""
        return self._replace(salt=64 * self.salt + salt)

    def keeps(self, shape: tuple[int, ...]) -> jax.Array:
        assert self.seeds is not None
        return bits(fold(self.seeds, self.salt), shape[1:]) >= jnp.uint32(int(self.rate * 2**32))

    def streams(self, shape: tuple[int, ...]) -> jax.Array:
        """What `bits` hashes at the start of each vector. A kernel counts on from there."""
        seeds = jnp.zeros(shape[0], jnp.uint32) if self.seeds is None else self.seeds
        counter = jnp.arange(shape[1], dtype=jnp.uint32) * shape[2]
        return fold(seeds, self.salt)[:, None] + counter * jnp.uint32(0x9E3779B9)
