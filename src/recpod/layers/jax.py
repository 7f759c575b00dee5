"""HPS's layers for JAX. Inside `jax.jit` they call back to the host.

JAX silently cuts an int64 to 32 bits, so keys enter a compiled function as `Keys`:

    layer = LookupLayer("shop", 0, 16, ps_config_file="ps.json")
    jax.jit(lambda keys: layer(keys).sum())(Keys.of(np.array([2**40 + 1])))
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from recpod.errors import RecpodError
from recpod.layers.device_cache import DeviceCache
from recpod.layers.runtime import (
    Init,
    Reference,
    Shutdown,
    check_float32,
    checked_combiner,
    pool_rows,
)
from recpod.store.arguments import as_keys, as_max_norm

__all__ = ["Bags", "DeviceCache", "Init", "Keys", "LookupLayer", "Shutdown", "SparseLookupLayer"]


class Keys(NamedTuple):
    """64-bit keys as two uint32 arrays of one shape."""

    high: np.ndarray | jax.Array
    """The upper 32 bits of each key."""
    low: np.ndarray | jax.Array
    """The lower 32 bits of each key."""

    @classmethod
    def of(cls, keys: ArrayLike) -> "Keys":
        """Make keys from integers or ids on the host."""
        if isinstance(keys, jax.Array):
            _check_not_cut(keys)
        bits = as_keys(keys).astype(np.uint64)
        return cls(np.asarray(bits >> 32).astype(np.uint32), bits.astype(np.uint32))


class Bags(NamedTuple):
    """Rows of keys, padded to one length: `keys` and `mask` are both `[rows, length]`."""

    keys: Keys | ArrayLike
    """The keys of each row, with padding."""
    mask: np.ndarray | jax.Array
    """True for a real key, and false for padding."""

    @classmethod
    def of(
        cls, rows: Sequence[Sequence[int | str] | np.ndarray], length: int | None = None
    ) -> "Bags":
        """Make bags from a list of lists. Give `length` to keep one shape for `jax.jit`."""
        lengths = np.array([len(row) for row in rows], int)
        longest = lengths.max(initial=0)
        if length is not None and longest > length:
            raise RecpodError(f"A bag has {longest} keys, and length is {length}.")
        mask = np.arange(longest if length is None else length) < lengths[:, None]
        keys = np.zeros(mask.shape, np.int64)
        keys[mask] = np.concatenate([keys.ravel()[:0], *map(as_keys, rows)])
        return cls(Keys.of(keys), mask)


class _Layer:
    def __init__(
        self,
        model_name: str,
        table_id: int | str,
        emb_vec_size: int,
        emb_vec_dtype: DTypeLike = jnp.float32,
        ps_config_file: str | os.PathLike[str] = "",
        global_batch_size: int = 1,
    ) -> None:
        check_float32(emb_vec_dtype)
        self._reference = Reference.of(ps_config_file, model_name, table_id, emb_vec_size)

    def _keys(self, ids: Keys | ArrayLike) -> Keys:
        """As `Keys`. A mistake shows here, when tracing, and not inside the callback."""
        table = self._reference.table()
        if isinstance(ids, Keys):
            dtypes = [np.dtype(part.dtype) for part in ids]
            if dtypes != [np.uint32] * 2 or ids.high.shape != ids.low.shape:
                raise RecpodError("Keys holds two uint32 arrays of one shape. Keys.of makes them.")
            return ids
        if not isinstance(ids, jax.Array):
            return Keys.of(ids)
        if table.chain.spec.key_bytes == 8:
            _check_not_cut(ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise RecpodError(f"Keys are integers, not {ids.dtype}.")
        high = ids >> 32 if ids.dtype.itemsize == 8 else jnp.zeros_like(ids)
        return Keys(high.astype(jnp.uint32), ids.astype(jnp.uint32))

    def _on_host(
        self, function: Callable[..., np.ndarray], rows: tuple[int, ...], *arguments: Any
    ) -> jax.Array:
        """The table is frozen, and the weights get no gradient either."""
        if not _traced(arguments):
            return jnp.asarray(function(*arguments))
        result = jax.ShapeDtypeStruct((*rows, self._reference.width), jnp.float32)
        arguments = jax.lax.stop_gradient(arguments)
        return jax.pure_callback(function, result, *arguments, vmap_method="broadcast_all")


class LookupLayer(_Layer):
    """`layer(ids, max_norm=None)` gives float32 vectors of shape `ids.shape + (emb_vec_size,)`.

    On an accelerator, a call outside `jax.jit` uses a `DeviceCache` if the config has `gpucache`.
    """

    _cache: DeviceCache | None = None

    def __call__(self, ids: Keys | ArrayLike, max_norm: float | None = None) -> jax.Array:
        keys = self._keys(ids)
        as_max_norm(max_norm)
        if max_norm is None and not _traced(keys):
            cache = self._device_cache()
            if cache is not None:
                return cache.lookup(_joined(keys))

        def lookup(keys: Keys) -> np.ndarray:
            return self._reference.table().lookup(_joined(keys), max_norm=max_norm)

        return self._on_host(lookup, keys.low.shape, keys)

    def _device_cache(self) -> DeviceCache | None:
        settings = self._reference.settings() if jax.default_backend() != "cpu" else None
        if settings is None or not settings.device_cache:
            return None
        table, local = self._reference.table(), jax.local_devices()
        if self._cache is None or self._cache.table is not table:
            if absent := [index for index in settings.devices if index >= len(local)]:
                raise RecpodError(f"deployed_device_list has {absent[0]}, of {len(local)} devices.")
            devices = [local[index] for index in dict.fromkeys(settings.devices)]
            self._cache = DeviceCache(table, settings.device_cache, devices=devices)
        return self._cache


class SparseLookupLayer(_Layer):
    """Pools each row of `Bags`, with `sp_weights` in their shape. An empty row gives zeros."""

    def __call__(
        self,
        sp_ids: Bags,
        sp_weights: ArrayLike | None = None,
        name: str | None = None,
        combiner: str | None = None,
        max_norm: float | None = None,
    ) -> jax.Array:
        checked = checked_combiner(combiner)
        as_max_norm(max_norm)
        if not isinstance(sp_ids, Bags):
            raise TypeError("sp_ids must be Bags")
        keys = self._keys(sp_ids.keys)
        weights = None if sp_weights is None else jnp.asarray(sp_weights, jnp.float32)
        shapes = {
            np.shape(array) for array in (keys.low, sp_ids.mask, weights) if array is not None
        }
        if len(shapes) > 1 or not keys.low.shape:
            raise RecpodError(f"Keys, mask and weights need one shape, not {sorted(shapes)}.")

        def pool(keys: Keys, mask: ArrayLike, weights: ArrayLike | None) -> np.ndarray:
            table = self._reference.table()
            mask = np.asarray(mask, bool)
            count = int(np.prod(mask.shape[:-1]))
            rows = np.repeat(np.arange(count), mask.sum(-1).ravel())
            key_weights = None if weights is None else np.asarray(weights)[mask]
            pooled = pool_rows(
                table, _joined(keys)[mask], rows, count, key_weights, checked, max_norm
            )
            return pooled.reshape(*mask.shape[:-1], table.width)

        return self._on_host(pool, keys.low.shape[:-1], keys, sp_ids.mask, weights)


def _joined(keys: Keys) -> np.ndarray:
    high, low = (np.asarray(part).astype(np.int64) for part in keys)
    return np.asarray(high << 32 | low)


def _traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _check_not_cut(keys: jax.Array) -> None:
    if keys.dtype.itemsize < 8:
        raise RecpodError(
            f"These keys are a JAX array of {keys.dtype}, so JAX may have cut them from 64 bits. "
            "Give Keys.of(the NumPy array) instead, also as an argument of jax.jit."
        )
